"""A peer's request body, and the keys in it that are not the sampler's to honour."""

import json
from pathlib import Path
from typing import Any

from ... import _native
from .files import LineError, naming, read_text

Body = dict[str, Any]
_MOST_KEYS = 1024
# For each of our flags, the peers' keys for it.
_KEYS = {
    "seed": "seed",
    "max_tokens": "max_tokens max_completion_tokens max_output_tokens max_new_tokens n_predict",
    "stop": "stop stop_strings",
    "ban": "banned_strings",
    "json_schema": "json_schema guided_json",
    "regex": "regex guided_regex",
    "choice": "guided_choice",
    "gbnf": "grammar guided_grammar",
}
_FLAGS = {key: name for name, keys in _KEYS.items() for key in keys.split()}


def read_body(given: str) -> Body:
    """`given` is JSON, or the name of a file of it."""
    is_json = given.lstrip().startswith(("{", "["))
    source = "--preset-params" if is_json else given
    if not is_json and not Path(given).exists():
        raise ValueError(f"--preset-params must be a JSON object or a file, got {given!r:.200}")
    with naming(source):
        text = given if is_json else read_text(Path(given))
        try:
            body = json.loads(text)
        except (ValueError, RecursionError) as error:
            line, cause = getattr(error, "lineno", 1), getattr(error, "msg", error)
            raise LineError(line, f"this is not valid JSON ({cause})") from None
    if not isinstance(body, dict):
        raise ValueError(f"{source} must hold a JSON object, got {type(body).__name__}")
    if len(body) > _MOST_KEYS:
        raise ValueError(f"{source} may have {_MOST_KEYS} keys, got {len(body)}")
    return body


def _number(key: str, value: Any) -> int:
    if type(value) not in (int, float) or value % 1 != 0 or not -1 <= value < 2**64:
        raise ValueError(f"{key} must be a whole number from -1 to 2^64 - 1, got {value!r:.60}")
    return int(value)


def _texts(key: str, value: Any) -> list[str]:
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise ValueError(f"{key} must be a text or a list of texts, got {value!r:.60}")
    return texts


def _response_format(value: Any) -> Body:
    kind = value.get("type") if isinstance(value, dict) else None
    if kind == "text":
        return {}
    if kind not in ("json_object", "json_schema"):
        raise ValueError(
            f"response_format's type must be text, json_object or json_schema, got {value!r:.60}"
        )
    holder = value["json_schema"] if isinstance(value.get("json_schema"), dict) else value
    return {"json_schema": json.dumps(holder.get("schema") or {"type": "object"})}


def _structured_outputs(value: Any) -> Body:
    if not isinstance(value, dict):
        raise ValueError(f"structured_outputs must be an object, got {value!r:.60}")
    given = {key: each for key, each in value.items() if each is not None and each is not False}
    if given.pop("json_object", False):
        given.setdefault("json", {"type": "object"})
    if unknown := [key for key in given if f"guided_{key}" not in _FLAGS]:
        raise ValueError(f"cannot honour {unknown[0]!r:.60} in structured_outputs")
    return merged_flags({f"guided_{key}": each for key, each in given.items()})


def request_flags(key: str, value: Any) -> Body | None:
    """The flags that a key stands for, or None if it is not that kind of key."""
    if value is None:
        return None
    if key == "response_format":
        return _response_format(value)
    if key == "structured_outputs":
        return _structured_outputs(value)
    name = _FLAGS.get(key)
    if name is None:
        return None
    if value in ("", []):
        return {}
    # For llama.cpp and vLLM, -1 is a random seed or no limit.
    if name == "seed":
        return {} if _number(key, value) < 0 else {name: int(value)}
    if name == "max_tokens":
        return {name: _native.MAX_HISTORY if _number(key, value) < 0 else int(value)}
    if name in ("stop", "ban", "choice"):
        return {name: _texts(key, value)}
    if name == "json_schema" and not isinstance(value, str):
        return {name: json.dumps(value)}
    if not isinstance(value, str):
        raise ValueError(f"{key} must be text, got {value!r:.60}")
    return {name: value}


def merged_flags(body: Body) -> Body:
    """The flags that all of a body's keys stand for."""
    flags: Body = {}
    sources: dict[str, str] = {}
    for key, given in body.items():
        for name, value in (request_flags(key, given) or {}).items():
            if flags.setdefault(name, value) != value:
                raise ValueError(f"{sources[name]} and {key} disagree: give one of them")
            sources[name] = key
    return flags

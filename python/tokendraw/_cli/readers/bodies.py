"""A peer's request body, and the flags that its keys stand for."""

import json
from pathlib import Path
from typing import Any, TypeVar

from ... import _native
from ..._text.tables import TokenTables
from ..._text.tokenizer import Tokenizer
from .files import LineError, naming, read_text

Body = dict[str, Any]
Kind = TypeVar("Kind")
# The flag for each of a request's arguments.
FLAGS = {
    "seed": "seed",
    "max_tokens": "max_tokens",
    "stop": "stop",
    "banned_strings": "ban",
    "banned_strings_ignore_case": "ban_any_case",
    "heal_prompt": "heal_prompt",
    "prediction": "prediction",
    "tools": "tools",
    "tool_choice": "tool_choice",
    "parallel_tool_calls": "parallel_tool_calls",
    "tool_format": "tool_format",
    "template": "chat_template_kwargs",
}


def read_json(flag: str, given: str, kind: type[Kind]) -> Kind:
    """`given` is JSON, or the name of a file of it."""
    is_json = given.lstrip().startswith(("{", "["))
    source, wanted = flag if is_json else given, "object" if kind is dict else "array"
    if not is_json and not Path(given).exists():
        raise ValueError(f"{flag} must be a JSON {wanted} or a file, got {given!r:.200}")
    with naming(source):
        text = given if is_json else read_text(Path(given))
        try:
            body = json.loads(text)
        except (ValueError, RecursionError) as error:
            line, cause = getattr(error, "lineno", 1), getattr(error, "msg", error)
            raise LineError(line, f"this is not valid JSON ({cause})") from None
    if not isinstance(body, kind):
        raise ValueError(f"{source} must hold a JSON {wanted}, got {type(body).__name__}")
    return body


def parse(
    body: Body, dialect: str, tokenizer: Tokenizer | None, defaults: Body | None = None
) -> _native.Parsed:
    """The prompt is not the body's to give."""
    rest = {key: value for key, value in body.items() if key not in ("prompt", "messages")}
    return _native.parse_request(rest, dialect, TokenTables(), tokenizer, defaults)


def flags_of(parsed: _native.Parsed) -> tuple[Body, dict[str, str]]:
    """The value of each flag that a body stands for, and the flag for each of those keys."""
    flags = {FLAGS[name]: value for name, value in parsed.arguments.items() if name in FLAGS}
    by_key = {key: FLAGS[meaning] for key, meaning in parsed.sources if meaning in FLAGS}
    given_by: dict[str, str] = {}
    if "template" in parsed.arguments:
        by_key |= dict.fromkeys(("chat_template_kwargs", "reasoning_effort"), FLAGS["template"])
    for grammar in parsed.grammars:
        (kind, source, after), key = grammar.__getnewargs__(), grammar.key or ""
        kind = kind.removeprefix("llamacpp_")
        if flags.setdefault(kind, source) != source:
            raise ValueError(f"{given_by[kind]} and {key} disagree: give one of them")
        by_key[key.partition(".")[0]], given_by[kind] = kind, key
        if after is not None:
            flags["after"], by_key["grammar_after"] = after, "after"
    return flags, by_key

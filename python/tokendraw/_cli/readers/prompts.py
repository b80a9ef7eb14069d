"""Files of prompts: a prompt on each line, or JSONL."""

import json
import re
from pathlib import PurePath
from typing import Any, NamedTuple

from ..._text.messages import checked_message
from .files import LineError, at_line, decode_text, json_records, naming, text_field

Messages = list[dict[str, Any]]
LAYOUTS = ("auto", "lines", "jsonl")
_RECORD_KEY = re.compile(r"""["'\u201c](prompt|messages)["'\u201d]\s*:""", re.IGNORECASE)
_IF_PLAIN = "if each line is a plain prompt, give --layout lines"


class Entry(NamedTuple):
    line: int
    prompt: str | Messages
    # The record's other fields.
    fields: dict[str, Any]
    # A request of OpenAI's Batch API has these two.
    custom_id: Any = None
    body: dict[str, Any] | None = None


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _is_jsonl(name: str, text: str) -> bool:
    """A brace at the start proves nothing: a plain prompt may be code, or a template."""
    suffix = PurePath(name).suffix.lower()
    if suffix in (".csv", ".tsv"):
        raise ValueError(f"{name} is a table: save it as JSONL, or {_IF_PLAIN}")
    return (
        suffix in (".jsonl", ".ndjson", ".json")
        or bool(_RECORD_KEY.search(text))
        or all(_is_object(line) for line in text.split("\n") if line.strip())
    )


def _with_lower(record: dict[str, Any], *names: str) -> dict[str, Any]:
    """Takes these keys in any letter case. The others are the user's, and stay as they are."""
    changed = {key.lower() if key.lower() in names else key: each for key, each in record.items()}
    if len(changed) != len(record):
        raise ValueError(f"a key comes twice, in different letter case: {list(record)!r:.200}")
    return changed


def _messages(given: Any) -> Messages:
    if not isinstance(given, list) or not given:
        raise ValueError(f'"messages" must be a list of one message or more, got {given!r:.60}')
    messages = [
        _with_lower(each, "role", "content") if isinstance(each, dict) else each for each in given
    ]
    for place, message in enumerate(messages):
        checked_message(place, message)
        # A template writes any role as it is, and the model has never seen "User".
        message["role"] = role = message["role"].strip().lower()
        if not re.fullmatch(r"[a-z][a-z0-9_-]*", role):
            raise ValueError(f'message {place} must have a role such as "user", got {role!r:.60}')
    return messages


def _batch_api_entry(line: int, record: dict[str, Any]) -> Entry:
    fields = dict(record)
    custom_id, body, url = fields.pop("custom_id"), fields.pop("body"), fields.pop("url", None)
    with at_line(line):
        if fields.pop("method", "POST") != "POST" or not str(url or "/completions").endswith(
            "/completions"
        ):
            raise ValueError(
                f"a request must be a POST for a completion or a chat, got {url!r:.60}"
            )
        if not isinstance(body, dict):
            raise ValueError(f'"body" must be an object, got {body!r:.60}')
    prompt, body = (inner := _entry(line, body)).prompt, inner.fields
    for message in prompt if isinstance(prompt, list) else ():
        # Chat templates know OpenAI's developer as the system.
        message["role"] = "system" if message["role"] == "developer" else message["role"]
    return Entry(line, prompt, fields, custom_id, body)


def _entry(line: int, record: dict[str, Any]) -> Entry:
    if {"custom_id", "body"} <= record.keys() and not {"prompt", "messages"} & record.keys():
        return _batch_api_entry(line, record)
    with at_line(line):
        fields = _with_lower(record, "prompt", "messages")
        text, messages = fields.pop("prompt", None), fields.pop("messages", None)
        if text is None and messages is None:
            raise ValueError(f'"prompt" or "messages" is missing or null in {record!r:.200}')
        if messages is None:
            return Entry(line, text_field(line, '"prompt"', text), fields)
        if text is not None:
            raise ValueError('give "prompt" or "messages", not both')
        return Entry(line, _messages(messages), fields)


def read_prompts(name: str, data: bytes, layout: str = "auto") -> list[Entry]:
    """Reads every prompt of the file `name`, whose contents are `data`, or raises."""
    with naming(name):
        text = decode_text(data)
        if layout == "lines" or (layout == "auto" and not _is_jsonl(name, text)):
            # Files that were joined each bring their byte order mark.
            lines = enumerate((line.removeprefix("\ufeff") for line in text.split("\n")), 1)
            entries = [Entry(number, line, {}) for number, line in lines if line.strip()]
        else:
            try:
                entries = [_entry(*record) for record in json_records(text, keep_case=True)]
            except LineError as error:
                if layout == "auto" and "json" not in PurePath(name).suffix.lower():
                    error.args = (f"{error}; {_IF_PLAIN}",)
                raise
    if not entries:
        raise ValueError(f"{name} holds no prompts")
    return entries

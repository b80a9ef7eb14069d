"""Logs of requests and their responses."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .files import LineError, json_records, naming, read_text, text_field


def _message_text(line: int, message: Any) -> str:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise LineError(
            line, f'each of "messages" must be an object with a "role", got {message!r:.60}'
        )
    content = message.get("content") or ""
    if isinstance(content, list):
        parts = (part.get("text", "") if isinstance(part, dict) else part for part in content)
        return "".join(text_field(line, 'a part of "content"', part) for part in parts)
    return text_field(line, '"content"', content)


def _requests(line: int, record: dict[str, Any]) -> Iterator[tuple[str, str]]:
    reply = next((name for name in ("response", "completion") if name in record), None)
    if "messages" not in record:
        if "prompt" not in record or reply is None:
            raise LineError(
                line,
                f'expected "prompt" and "response", or "messages", got the keys {list(record)}',
            )
        yield (
            text_field(line, '"prompt"', record["prompt"]),
            text_field(line, f'"{reply}"', record[reply]),
        )
        return
    messages = record["messages"]
    if not isinstance(messages, list):
        raise LineError(line, f'"messages" must be a list, got {messages!r:.60}')
    texts = [_message_text(line, message) for message in messages]
    if reply is not None:
        # A log of requests: the assistant's earlier turns are the responses of earlier lines.
        yield "\n".join(texts), text_field(line, f'"{reply}"', record[reply])
        return
    turns = [
        turn for turn, message in enumerate(messages) if message["role"].lower() == "assistant"
    ]
    if not turns:
        raise LineError(line, 'there is no response: no message has the role "assistant"')
    yield from (("\n".join(texts[:turn]), texts[turn]) for turn in turns)


def read_log(path: Path) -> list[tuple[str, str]]:
    """Each prompt with its response. In a chat, every turn of the assistant's is a response."""
    with naming(path):
        requests = [
            request
            for line, record in json_records(read_text(path))
            for request in _requests(line, record)
        ]
    if not any(response for _, response in requests):
        raise ValueError(f"{path} holds no responses")
    return requests

"""Logs of requests and their responses."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from .files import LineError, json_records, naming, read_text, text_field

# OpenAI's name for the model's turns, and then those in ShareGPT's layout.
_MODEL_ROLES = {"assistant", "gpt", "chatgpt", "bard", "bing", "model", "function_call"}


class Chat(NamedTuple):
    """Texts that follow one another, each on a new line, and the places of the responses."""

    texts: list[str]
    responses: list[int]


def _call_text(line: int, call: Any) -> str:
    """A call of a tool, as the JSON that most chat templates have the model write."""
    call = call.get("function", call) if isinstance(call, dict) else call
    if not isinstance(call, dict):
        raise LineError(line, f"a call of a tool must be an object, got {call!r:.60}")
    arguments = call.get("arguments", call.get("input", {}))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    name = json.dumps(call.get("name", ""), ensure_ascii=False)
    return text_field(line, "a call of a tool", f'{{"name": {name}, "arguments": {arguments}}}')


def _part_text(line: int, part: Any) -> str:
    if isinstance(part, dict):
        if part.get("type") == "tool_use":
            return _call_text(line, part)
        result = part.get("content")
        part = part.get("text", result if isinstance(result, str) else "")
    return text_field(line, 'a part of "content"', part)


def _message(line: int, key: str, message: Any) -> tuple[bool, str]:
    """Whether the model wrote it, and its text."""
    role = message.get("role", message.get("from")) if isinstance(message, dict) else None
    if not isinstance(role, str):
        raise LineError(
            line, f'each of "{key}" must be an object with a "role" or "from", got {message!r:.60}'
        )
    content = message.get("content", message.get("value")) or ""
    if isinstance(content, list):
        content = "".join(_part_text(line, part) for part in content)
    calls = message.get("tool_calls") or message.get("function_call") or []
    texts = [text_field(line, '"content"', content)]
    texts += [_call_text(line, call) for call in (calls if isinstance(calls, list) else [calls])]
    return role.lower() in _MODEL_ROLES, "\n".join(filter(None, texts))


def _chat(line: int, record: dict[str, Any]) -> Chat:
    def first(*names: str) -> str | None:
        return next((name for name in names if name in record), None)

    reply = first("response", "completion")
    is_pair = "prompt" in record and reply is not None
    key = first("messages") if is_pair else first("messages", "conversations", "conversation")
    if key is None:
        if not is_pair:
            raise LineError(
                line,
                'expected "prompt" and "response", "messages" or "conversations", '
                f"got the keys {list(record)}",
            )
        return Chat(
            [text_field(line, f'"{name}"', record[name]) for name in ("prompt", reply or "")], [1]
        )
    if not isinstance(record[key], list):
        raise LineError(line, f'"{key}" must be a list, got {record[key]!r:.60}')
    messages = [_message(line, key, message) for message in record[key]]
    texts = [text for _, text in messages]
    if reply is not None:
        # A log of requests: the assistant's earlier turns are the responses of earlier lines.
        return Chat(["\n".join(texts), text_field(line, f'"{reply}"', record[reply])], [1])
    responses = [turn for turn, (is_models, _) in enumerate(messages) if is_models]
    # Collections in ShareGPT's layout hold chats that were never answered.
    if not responses and key == "messages":
        raise LineError(line, 'there is no response: no message has the role "assistant"')
    return Chat(texts, responses)


def read_chats(path: Path) -> list[Chat]:
    with naming(path):
        chats = [_chat(line, record) for line, record in json_records(read_text(path))]
    if not any(chat.texts[turn] for chat in chats for turn in chat.responses):
        raise ValueError(f"{path} holds no responses")
    return chats


def read_log(path: Path) -> list[tuple[str, str]]:
    """Each response after its whole prompt, which repeats all the earlier turns of its chat."""
    return [
        ("\n".join(texts[:turn]), texts[turn])
        for texts, responses in read_chats(path)
        for turn in responses
    ]

"""From messages as OpenAI's clients send them to the form that chat templates expect."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from .._native import MAX_MESSAGES
from .templates import CallHabits, template_source

_MISTRAL_ID_LENGTH = 9


def is_message(value: object) -> bool:
    """The `openai` package gives a reply's message as a pydantic object."""
    return isinstance(value, Mapping) or (hasattr(value, "model_dump") and hasattr(value, "role"))


def template_messages(
    tokenizer: Any, given: Sequence[Any], arguments: Mapping[str, Any]
) -> list[dict[str, Any]]:
    if len(given) > MAX_MESSAGES:
        raise ValueError(f"a prompt may have {MAX_MESSAGES} messages, got {len(given)}")
    messages = [checked_message(place, message) for place, message in enumerate(given)]
    for message in messages:
        if message["role"] == "developer" and "developer" not in template_source(tokenizer):
            message["role"] = "system"
    if any("tool_calls" in message for message in messages):
        _put_calls(messages, CallHabits.of(tokenizer, arguments))
    return messages


def checked_message(place: int, given: Any) -> dict[str, Any]:
    """A message whose content is one text, as every template takes."""
    given = given.model_dump() if hasattr(given, "model_dump") else given
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise TypeError(f'message {place} must be a mapping with a "role", got {given!r:.80}')
    content = given.get("content")
    if isinstance(content, list | tuple):
        parts = [
            part.get("text", part.get("refusal")) if isinstance(part, Mapping) else part
            for part in content
        ]
        if not all(isinstance(part, str) for part in parts):
            raise ValueError(f"message {place} has content that is not text")
        content = "\n".join(map(str, parts))
    if not content and given.get("refusal"):
        content = given["refusal"]
    # An assistant's turn may hold tool calls alone.
    if not (isinstance(content, str) or (content is None and given["role"] == "assistant")):
        raise TypeError(f'the "content" of message {place} must be text, got {content!r:.80}')
    # Templates ask whether a message has a key, and clients send null or [] for none.
    message = {key: value for key, value in given.items() if value is not None}
    if not isinstance(calls := message.pop("tool_calls", ()), list | tuple):
        raise TypeError(f'the "tool_calls" of message {place} must be a list, got {calls!r:.80}')
    if calls:
        message["tool_calls"] = [_checked_call(place, call) for call in calls]
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    return message | {"content": content or ""}


def _checked_call(place: int, call: Any) -> dict[str, Any]:
    call = call.model_dump() if hasattr(call, "model_dump") else getattr(call, "__dict__", call)
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise TypeError(f"each tool call of message {place} must name a function, got {call!r:.80}")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (RecursionError, ValueError) as error:
        raise ValueError(f"a tool call of message {place} has invalid JSON: {error}") from None
    if not isinstance(arguments, Mapping):
        raise ValueError(f"the arguments of a tool call of message {place} must be a JSON object")
    own = {"name": function["name"], "arguments": arguments}
    # transformers' own documentation has calls with no "function" around them.
    return {"type": "function", **call, **({} if "function" in call else own), "function": own}


def _put_calls(messages: list[dict[str, Any]], habits: CallHabits) -> None:
    is_mistral, names = habits.format and habits.format.name == "mistral", {}
    for message in messages:
        calls = message.get("tool_calls", ())
        for call in calls:
            names[str(call.get("id"))] = call["function"]["name"]
        if message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
            message.setdefault("name", name)
        for owner, key in [(message, "tool_call_id"), *((call, "id") for call in calls)]:
            if is_mistral and key in owner:
                owner[key] = _mistral_id(str(owner[key]))
        if calls and habits.format and not habits.shows_calls:
            written = habits.format.write(message.pop("tool_calls"))
            message["content"] = "\n".join(filter(None, [message["content"], written]))
        for function in (call["function"] for call in calls if not habits.takes_parsed_arguments):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)


def _mistral_id(given: str) -> str:
    """Mistral's templates refuse the ids of other services."""
    if len(given) == _MISTRAL_ID_LENGTH and given.isascii() and given.isalnum():
        return given
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:_MISTRAL_ID_LENGTH]

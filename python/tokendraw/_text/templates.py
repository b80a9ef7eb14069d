"""Running a chat template, and finding out how it treats tool calls."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .._native import ToolFormat

Message = Mapping[str, Any]
# A tokenizer's own options. With them a request could cut the prompt, or run its own template.
_NOT_FOR_TEMPLATES = frozenset((
    "self", "conversation", "conversations", "messages", "chat_template", "tokenize", "padding",
    "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask",
    "tokenizer_kwargs", "bos_token", "eos_token", "raise_exception", "strftime_now",
))  # fmt: skip


def template_source(tokenizer: Any) -> str:
    """The text of its chat template, or of all of them. It is empty if that cannot be read."""
    return str(getattr(tokenizer, "chat_template", None) or "")


def check_arguments(arguments: Mapping[str, Any]) -> None:
    for key in arguments:
        if not isinstance(key, str) or key in _NOT_FOR_TEMPLATES:
            raise ValueError(f"{key!r:.60} cannot be an argument for the chat template")


def _with_every_field(tools: Any) -> Any:
    """OpenAI's API lets a function leave out what some templates cannot do without."""
    filled = copy.deepcopy(tools)
    with suppress(AttributeError, TypeError):
        for function in (tool.get("function", tool) for tool in filled):
            function.setdefault("description", "")
            function.setdefault("parameters", {"type": "object"}).setdefault("properties", {})
    return filled


def render(tokenizer: Any, messages: Any, arguments: Mapping[str, Any], tokenize: bool) -> Any:
    opens_turn = {"add_generation_prompt": not arguments.get("continue_final_message")}
    try:
        return tokenizer.apply_chat_template(
            messages, tokenize=tokenize, **opens_turn | {**arguments}
        )
    except ImportError:
        raise
    except Exception as error:
        if (tools := arguments.get("tools")) and (filled := _with_every_field(tools)) != tools:
            return render(tokenizer, messages, {**arguments, "tools": filled}, tokenize)
        # A template is a program, and refuses what it dislikes with errors of its own.
        raise ValueError(f"the chat template cannot take these messages: {error}") from error


def _text_if_taken(tokenizer: Any, messages: Any, arguments: Any, opens_turn: bool) -> str:
    ending = {"add_generation_prompt": opens_turn, "continue_final_message": False}
    with suppress(ValueError):
        return str(render(tokenizer, messages, {**arguments, **ending}, tokenize=False))
    return ""


def generation_prompt(tokenizer: Any, messages: Sequence[Any], arguments: Mapping[str, Any]) -> str:
    """The end of the prompt that belongs to the model's own turn."""
    earlier = messages[:-1] if arguments.get("continue_final_message") else messages
    whole: str = render(tokenizer, messages, arguments, tokenize=False)
    before = _text_if_taken(tokenizer, earlier, arguments, opens_turn=False)
    differ = (place for place, (a, b) in enumerate(zip(whole, before, strict=False)) if a != b)
    return whole[len(before) if whole.startswith(before) else next(differ, len(whole)) :]


@dataclass(frozen=True)
class CallHabits:
    """What a template does with a made-up tool and a call of it."""

    format: ToolFormat | None
    shows_calls: bool
    takes_parsed_arguments: bool

    @classmethod
    def of(cls, tokenizer: Any, arguments: Mapping[str, Any]) -> "CallHabits":
        check_arguments(arguments)
        probe = ToolFormat.probe()
        messages, arguments = probe["messages"], {**arguments, "tools": probe["tools"]}
        prompt = _text_if_taken(tokenizer, messages[:1], arguments, opens_turn=True)
        with_call = _text_if_taken(tokenizer, messages, arguments, opens_turn=False)
        function = messages[1]["tool_calls"][0]["function"]
        parsed, (value,) = function["arguments"], function["arguments"].values()
        # One that wants a text fails on a dict, or prints it as Python does.
        takes_parsed = value in with_call and repr(parsed) not in with_call
        if not takes_parsed:
            function["arguments"] = repr(parsed).replace("'", '"')
            as_text = _text_if_taken(tokenizer, messages, arguments, opens_turn=False)
            takes_parsed, with_call = value not in as_text, as_text or with_call
        shows_calls = value in with_call or not with_call
        return cls(ToolFormat.detect(prompt, with_call), shows_calls, takes_parsed)


def tool_format(tokenizer: Any, given: Any, arguments: Mapping[str, Any]) -> ToolFormat:
    """A format may have several layouts, and a template that has one of them picks it."""
    named = None if given is None else ToolFormat(given)
    found = CallHabits.of(tokenizer, arguments).format
    if found and (named is None or named.name == found.name):
        return found
    if named is None:
        model = getattr(tokenizer, "name_or_path", None) or type(tokenizer).__name__
        raise ValueError(
            f"tools cannot be used: the chat template of {model} has none of the known formats of "
            f"tool calls ({', '.join(ToolFormat.NAMES)}). Name or describe one as tool_format"
        )
    return named

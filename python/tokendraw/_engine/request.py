"""A request's arguments on their way to the core, which fills them in from the model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._sampling.settings import Settings
from .._sizes import at_most
from .._text import templates
from .._text.messages import template_messages
from .._text.prompts import Prompt, is_chat
from .._text.windows import longest_prompt
from .constraint import Constraint
from .model import Model

Processor = Callable[[NDArray[np.int32], NDArray[np.float32]], Any]
_A_GRAMMAR = "a grammar, such as tokendraw.grammar.json_schema(schema),"


class RequestOptions(TypedDict, total=False):
    stop: str | Sequence[str] | None
    constraint: Constraint | Sequence[Constraint] | None
    logprobs: int | None
    logprob_mode: str
    survivors: bool
    banned_strings: str | Sequence[str] | None
    banned_strings_ignore_case: bool
    processors: Sequence[Processor] | None
    heal_prompt: bool
    template: Mapping[str, Any] | None
    reasoning: bool | Literal["auto"]
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    tool_format: str | Mapping[str, Any] | None
    cache_salt: str | bytes | None
    prediction: str | Sequence[int] | None
    watermark: _native.Watermark | None


def check_option_names(options: Mapping[str, Any], known: type) -> None:
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(
            f"unexpected keyword argument {min(unknown)!r}: "
            f"the options are {', '.join(known.__annotations__)}"
        )


def checked_prompt(backend: Any, prompt: Prompt, longest: int | None) -> list[int]:
    """For a caller that needs the ids themselves."""
    ids = Model(backend).prompt_ids(prompt, longest or _native.MAX_HISTORY)
    _native.check_prompt_length(len(ids), longest)
    return ids


def checked_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {type(value).__name__}")
    return bool(value)


def _callbacks(name: str, value: Any, method: str, kind: str) -> list[Any]:
    """One or several objects that have `method`, as a list."""
    if value is None:
        return []
    is_several = isinstance(value, Iterable) and not isinstance(value, str | dict)
    is_one = hasattr(value, method) and not isinstance(value, list | tuple)
    items = at_most(name, value if is_several and not is_one else [value], _native.MAX_CALLBACKS)
    for item in items:
        if not hasattr(item, method):
            raise TypeError(f"{name} must be {kind} or a list of them, got {type(item).__name__}")
    return items


class RequestMaker:
    """Makes requests that have the same model and options."""

    def __init__(
        self,
        model: Model,
        context_length: int | None,
        *,
        stop: str | Sequence[str] | None = None,
        constraint: Constraint | Sequence[Constraint] | None = None,
        logprobs: int | None = None,
        logprob_mode: str = "raw",
        survivors: bool = False,
        banned_strings: str | Sequence[str] | None = None,
        banned_strings_ignore_case: bool = False,
        processors: Sequence[Processor] | None = None,
        heal_prompt: bool = False,
        template: Mapping[str, Any] | None = None,
        reasoning: bool | Literal["auto"] = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        tool_format: str | Mapping[str, Any] | None = None,
        cache_salt: str | bytes | None = None,
        prediction: str | Sequence[int] | None = None,
        watermark: _native.Watermark | None = None,
        rule: str = "match",
        width: int | None = None,
        has_text: bool = True,
    ) -> None:
        self._model, self._context_length = model, context_length
        if template is not None and not isinstance(template, Mapping):
            raise TypeError(f"template must be a dict, got {type(template).__name__}")
        self._template = self._chat_arguments = template or {}
        self._has_text, self._prediction, self._watermark = has_text, prediction, watermark
        self._reasoning = None if reasoning == "auto" else checked_flag("reasoning", reasoning)
        is_parallel = parallel_tool_calls is None or checked_flag(
            "parallel_tool_calls", parallel_tool_calls
        )
        callable_tools = _native.Tools(tools, tool_choice, is_parallel)
        self.constraints = _callbacks("constraint", constraint, "start", _A_GRAMMAR)
        self._processors = _callbacks("processors", processors, "__call__", "a function")
        self._builder = _native.RequestBuilder(
            stop,
            banned_strings,
            checked_flag("banned_strings_ignore_case", banned_strings_ignore_case),
            checked_flag("heal_prompt", heal_prompt),
            logprobs,
            logprob_mode,
            checked_flag("survivors", survivors),
            rule,
            width,
            cache_salt,
            callable_tools,
            self._show_tools(callable_tools.definitions, tool_format),
            watermark,
        )

    def _show_tools(self, tools: list[Any] | None, given_format: Any) -> _native.ToolFormat | None:
        """Gives them to the chat template, and returns the format of their calls."""
        if tools is None:
            return None if given_format is None else _native.ToolFormat(given_format)
        if "tools" in self._template:
            raise ValueError("tools is given twice: as an option, and in template")
        self._chat_arguments = {**self._template, "tools": tools}
        return templates.tool_format(self._model.chat_tokenizer, given_format, self._template)

    def _thinking(self, prompt: Any, settings: Any) -> tuple[bool, str | None]:
        """Whether the output may think, and the part of a chat that can open the block."""
        has_budget = getattr(settings, "reasoning_budget", None) is not None
        if not is_chat(prompt) or (self._reasoning is False and not has_budget):
            return bool(self._reasoning), None
        tokenizer, arguments = self._model.chat_tokenizer, self._chat_arguments
        if (reasoning := self._reasoning) is None:
            end = getattr(settings, "reasoning_end", Settings.reasoning_end)
            tag = end if isinstance(end, str) else tokenizer.decode(list(end))
            reasoning = tag in templates.template_source(tokenizer)
        if not (reasoning or has_budget):
            return False, None
        messages = template_messages(tokenizer, prompt, arguments)
        return reasoning, templates.generation_prompt(tokenizer, messages, arguments)

    def make(
        self,
        prompt: Prompt,
        settings: Settings | None,
        seed: int | None,
        max_tokens: int,
        constraint: Constraint | Sequence[Constraint] | None = None,
        cache_salt: str | bytes | None = None,
        prediction: str | Sequence[int] | None = None,
    ) -> _native.NewRequest:
        """The last three are for this request alone."""
        model, longest = self._model, longest_prompt(self._context_length)
        arguments = self._chat_arguments if is_chat(prompt) else self._template
        return self._builder.build(
            model.backend,
            model.tables,
            self._context_length,
            self._has_text,
            model.prompt_ids(prompt, longest, template=arguments),
            settings,
            seed,
            max_tokens,
            self.constraints + _callbacks("constraints", constraint, "start", _A_GRAMMAR),
            self._processors,
            cache_salt,
            self._prediction if prediction is None else prediction,
            *self._thinking(prompt, settings),
        )

    def restore(self, state: bytes) -> _native.NewRequest:
        model, unstored = self._model, (self.constraints, self._processors, self._watermark)
        return _native.restore_request(
            state, model.backend, model.tables, self._context_length, *unstored
        )

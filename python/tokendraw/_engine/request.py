"""A request's arguments, checked against the model and filled in from it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol, TypedDict

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._native import Sampler
from .._sampling.settings import Settings, end_tokens
from .._sampling.sizes import at_most
from .._text.prompts import Prompt, prompt_ids
from .._text.tokenizer import Tokenizer
from .._text.windows import longest_prompt
from .constraint import Constraint
from .registry import tables_of

Processor = Callable[[NDArray[np.int32], NDArray[np.float32]], Any]
_A_GRAMMAR = "a grammar, such as tokendraw.grammar.json_schema(schema),"


class ModelInfo(Protocol):
    """What a request needs to know of a model. A backend has it all."""

    @property
    def vocab_size(self) -> int: ...
    @property
    def tokenizer(self) -> Tokenizer | None: ...
    @property
    def eos_tokens(self) -> Sequence[int]: ...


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
    cache_salt: str | bytes | None


def check_option_names(options: dict[str, Any], known: type) -> None:
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(
            f"unexpected keyword argument {min(unknown)!r}: "
            f"the options are {', '.join(known.__annotations__)}"
        )


def checked_prompt(model: ModelInfo, prompt: Prompt, longest: int | None) -> list[int]:
    ids = prompt_ids(model.tokenizer, tables_of(model), prompt, longest or _native.MAX_HISTORY)
    if not ids:
        raise ValueError("prompt must have at least one token, got none")
    if longest is not None and len(ids) > longest:
        raise ValueError(
            f"prompt has {len(ids)} tokens, and the model's context or cache holds {longest}"
        )
    return ids


def filled_settings(
    model: ModelInfo, settings: Settings | None, must_end: bool = False
) -> Settings:
    """Takes from the model what the settings leave open."""
    settings = Settings() if settings is None else settings
    if not isinstance(settings, Settings):
        raise TypeError(f"settings must be a tokendraw.Settings, got {type(settings).__name__}")
    vocab_size = min(settings.vocab_size or model.vocab_size, model.vocab_size)
    model_ends = [token for token in model.eos_tokens if token < vocab_size]
    changes: dict[str, Any] = {"vocab_size": vocab_size}
    if settings.eos_tokens is None:
        changes["eos_tokens"] = model_ends
    elif must_end and not end_tokens(settings):
        # The end tokens are ignored, so the text goes on for as long as its grammar can.
        changes |= {"eos_tokens": model_ends, "min_tokens": _native.MAX_HISTORY}
        changes["min_tokens_holds_stops"] = (
            settings.min_tokens_holds_stops and settings.min_tokens > 0
        )
    if settings.reasoning_budget is not None and model.tokenizer is not None:
        changes |= _reasoning_ids(model, model.tokenizer, settings)
    return settings.replace(**changes)


def _reasoning_ids(model: ModelInfo, tokenizer: Tokenizer, settings: Settings) -> dict[str, Any]:
    """A tag that is a special token is that token alone, so text that spells it stays text. The
    message is always plain text."""
    tables = tables_of(model)
    ids = {spelling: [token] for token, spelling in tables.specials(tokenizer).items()}
    tags = {name: getattr(settings, name) for name in ("reasoning_start", "reasoning_end")}
    changes = {name: ids.get(tag, tag) for name, tag in tags.items()}
    message = settings.reasoning_message
    if isinstance(message, str) and any(spelling in message for spelling in ids):
        changes["reasoning_message"] = tables.plain_encoder(tokenizer)(message)
    return changes


def make_sampler(
    model: ModelInfo, prompt: list[int], settings: Settings, seed: int | None
) -> Sampler:
    has_texts = settings.dry_multiplier and any(
        isinstance(breaker, str) for breaker in settings.dry_breakers
    )
    has_size = hasattr(model.tokenizer, "__len__") or hasattr(model.tokenizer, "get_vocab_size")
    is_budgeted = settings.reasoning_budget is not None and has_size
    tokenizer = model.tokenizer if has_texts or is_budgeted else None
    vocabulary = None if tokenizer is None else tables_of(model).vocabulary(tokenizer)
    return Sampler(settings, seed, prompt, vocabulary)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {type(value).__name__}")
    return bool(value)


def _texts(value: Any) -> Any:
    return [value] if isinstance(value, str) else () if value is None else value


def _callbacks(name: str, value: Any, method: str, kind: str) -> list[Any]:
    """One or several objects that have `method`, as a list."""
    is_several = isinstance(value, Iterable) and not isinstance(value, str | dict)
    is_one = hasattr(value, method) and not isinstance(value, list | tuple)
    given = value if is_several and not is_one else () if value is None else [value]
    items = at_most(name, given, _native.MAX_CALLBACKS)
    for item in items:
        if not hasattr(item, method):
            raise TypeError(f"{name} must be {kind} or a list of them, got {type(item).__name__}")
    return items


class RequestMaker:
    """Makes requests that have the same model and options."""

    def __init__(
        self,
        model: ModelInfo,
        longest: int = _native.MAX_HISTORY,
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
        cache_salt: str | bytes | None = None,
        rule: str = "match",
        width: int | None = None,
        has_text: bool = True,
    ) -> None:
        self._model, self._longest = model, longest
        self._constraints = _callbacks("constraint", constraint, "start", _A_GRAMMAR)
        self.constraint_count = len(self._constraints)
        self._heals = _flag("heal_prompt", heal_prompt)
        stops = _native.StopStrings(_texts(stop))
        ignores_case = _flag("banned_strings_ignore_case", banned_strings_ignore_case)
        banned = _native.BannedStrings(_texts(banned_strings), ignores_case)
        tokenizer = model.tokenizer if has_text else None
        needs_text = {"stop strings": stops, "banned strings": banned, "heal_prompt": heal_prompt}
        for name, is_given in needs_text.items():
            if is_given and tokenizer is None:
                raise ValueError(f"there is no tokenizer, so a request cannot have {name}")
        self._options: dict[str, Any] = {
            "detokenizer": None if tokenizer is None else tables_of(model).detokenizer(tokenizer),
            "stops": stops,
            "banned": banned,
            "processors": _callbacks("processors", processors, "__call__", "a function"),
            "logprobs": logprobs,
            "logprob_mode": logprob_mode,
            "survivors": _flag("survivors", survivors),
            "rule": rule,
            "width": width,
            "cache_salt": cache_salt,
        }

    def make(
        self,
        prompt: Prompt,
        settings: Settings | None,
        seed: int | None,
        max_tokens: int,
        constraint: Constraint | Sequence[Constraint] | None = None,
        cache_salt: str | bytes | None = None,
    ) -> _native.NewRequest:
        """The last two are for this request alone."""
        model: Any = self._model
        constraints = self._constraints + _callbacks("constraints", constraint, "start", _A_GRAMMAR)
        options: dict[str, Any] = self._options | (
            {} if cache_salt is None else {"cache_salt": cache_salt}
        )
        ids = checked_prompt(model, prompt, longest_prompt(self._longest))
        must_end = any(getattr(each, "_must_end", False) for each in constraints)
        settings = filled_settings(model, settings, must_end)
        ids, healing = _healed(model, ids, settings) if self._heals else (ids, None)
        sampler = make_sampler(model, ids, settings, seed)
        room = min(_native.checked_count("max_tokens", max_tokens), self._longest - len(ids))
        starts = [partial(each.start, model, end_tokens(settings)) for each in constraints]
        return _native.NewRequest(sampler, room, constraints=starts, healing=healing, **options)


def _healed(
    model: Any, prompt: list[int], settings: Settings
) -> tuple[list[int], _native.Healing | None]:
    """The prompt less its last token, unless that has no other spelling."""
    tables, tokenizer = tables_of(model), model.tokenizer
    specials = [*tables.specials(tokenizer), *model.eos_tokens, *end_tokens(settings)]
    size = settings.vocab_size or model.vocab_size
    healing = _native.Healing.of(tables.spellings(tokenizer), prompt[-1], specials, size)
    if healing is None:
        return prompt, None
    if not (shorter := prompt[:-1] or prompt_ids(tokenizer, tables, [])):
        raise ValueError("heal_prompt needs a prompt of two tokens, or a model with a start token")
    return shorter, healing

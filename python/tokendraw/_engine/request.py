"""A request's arguments, checked against the model and filled in from it."""

from collections.abc import Sequence
from typing import Any, Protocol, TypedDict

from .. import _native
from .._native import Sampler
from .._sampling.settings import Settings, end_tokens
from .._text.prompts import Prompt, prompt_ids
from .._text.tokenizer import Tokenizer
from .constraint import Constraint
from .registry import tables_of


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
    constraint: Constraint | None
    logprobs: int | None
    logprob_mode: str


def check_option_names(options: dict[str, Any], known: type) -> None:
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(
            f"unexpected keyword argument {min(unknown)!r}: "
            f"the options are {', '.join(known.__annotations__)}"
        )


def checked_prompt(model: ModelInfo, prompt: Prompt, longest: int | None) -> list[int]:
    ids = prompt_ids(model.tokenizer, tables_of(model), prompt)
    if not ids:
        raise ValueError("prompt must have at least one token, got none")
    if longest is not None and len(ids) > longest:
        raise ValueError(
            f"prompt has {len(ids)} tokens, and the model's context or cache holds {longest}"
        )
    return ids


def make_sampler(
    model: ModelInfo,
    prompt: list[int],
    settings: Settings | None,
    seed: int | None,
    must_end: bool = False,
) -> Sampler:
    """A sampler whose settings take from the model what they leave open."""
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
    settings = settings.replace(**changes)
    has_texts = settings.dry_multiplier and any(
        isinstance(breaker, str) for breaker in settings.dry_breakers
    )
    tokenizer = model.tokenizer if has_texts else None
    vocabulary = None if tokenizer is None else tables_of(model).vocabulary(tokenizer)
    return Sampler(settings, seed, prompt, vocabulary)


class RequestMaker:
    """Makes requests that have the same model and options."""

    def __init__(
        self,
        model: ModelInfo,
        longest: int = _native.MAX_HISTORY,
        *,
        stop: str | Sequence[str] | None = None,
        constraint: Constraint | None = None,
        logprobs: int | None = None,
        logprob_mode: str = "raw",
        rule: str = "match",
        width: int | None = None,
        has_text: bool = True,
    ) -> None:
        self._model, self._longest, self._constraint = model, longest, constraint
        self._options = logprobs, logprob_mode, rule, width
        self._stops = _native.StopStrings([stop] if isinstance(stop, str) else stop or ())
        tokenizer = model.tokenizer if has_text else None
        if self._stops and tokenizer is None:
            raise ValueError("the model has no tokenizer, so it cannot have stop strings")
        if constraint is not None and not hasattr(constraint, "start"):
            raise TypeError(f"constraint must be a grammar, got {type(constraint).__name__}")
        self._detokenizer = None if tokenizer is None else tables_of(model).detokenizer(tokenizer)

    def make(
        self, prompt: Prompt, settings: Settings | None, seed: int | None, max_tokens: int
    ) -> _native.NewRequest:
        model, constraint = self._model, self._constraint
        ids = checked_prompt(model, prompt, self._longest)
        sampler = make_sampler(model, ids, settings, seed, getattr(constraint, "_must_end", False))
        room = min(_native.checked_count("max_tokens", max_tokens), self._longest - len(ids))
        ends = end_tokens(sampler.settings)
        state = None if constraint is None else constraint.start(model, ends)  # type: ignore[arg-type]
        return _native.NewRequest(
            sampler, room, self._detokenizer, self._stops, state, *self._options
        )

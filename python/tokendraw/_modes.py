"""From the arguments of `generate` to a speculator."""

import math
from typing import Any, Literal, TypeVar

from . import _native
from ._cursor import Clock, Cursor
from ._draft_model import NAMED_BAR, Fastest, FromModel
from ._known import check_backend_type, known_about, vocabulary_of
from ._native import CandidatePool, Drafter, Sampler
from ._ouroboros import FromOuroboros, Ouroboros
from ._speculators import FromDrafter, FromPool, Speculator
from .backends._protocol import Backend

Store = TypeVar("Store", CandidatePool, Drafter)
MODES = ("off", "auto", "pool", "model", "ouroboros")
Speculate = (
    Literal["off", "auto", "pool", "model", "ouroboros"] | CandidatePool | Drafter | Ouroboros
)


def _mode(speculate: Speculate, has_draft_model: bool) -> str:
    if isinstance(speculate, CandidatePool):
        return "ouroboros" if has_draft_model else "pool"
    if isinstance(speculate, Drafter | Ouroboros):
        return "auto" if isinstance(speculate, Drafter) else "ouroboros"
    if speculate not in MODES:
        error = ValueError if isinstance(speculate, str) else TypeError
        raise error(f"speculate must be one of {MODES}, a pool or a drafter, got {speculate!r}")
    return speculate


def _check_same_tokens(model: Backend, draft_model: Backend) -> None:
    if (
        model.tokenizer is None
        or draft_model.tokenizer is None
        or model.tokenizer is draft_model.tokenizer
    ):
        return
    ours, theirs = vocabulary_of(model), vocabulary_of(draft_model)
    assert ours is not None and theirs is not None
    if (token := ours._first_difference(theirs)) is not None:
        raise ValueError(
            f"draft_model must have the model's tokenizer, but its token {token} is "
            f"{theirs.token_bytes(token)!r} where the model's is {ours.token_bytes(token)!r}"
        )


def _fitting(store: Store, model: Backend) -> Store:
    if store.vocab_size != model.vocab_size:
        kind = type(store).__name__
        raise ValueError(
            f"the {kind} must have the model's vocab_size {model.vocab_size}, "
            f"got {store.vocab_size}"
        )
    return store


def _ouroboros_pool(parts: Ouroboros, model: Backend, draft_model: Backend) -> CandidatePool:
    pool = parts.pool if parts.pool is not None else CandidatePool(model.vocab_size)
    if parts.pool is None and parts.warm_start:
        pool = known_about(draft_model).derived.setdefault(("pool", model.vocab_size), pool)
    return _fitting(pool, model)


def choose_speculator(
    model: Backend,
    prompt: list[int],
    sampler: Sampler,
    speculate: Speculate,
    draft_model: Backend | None,
    rule: str,
    width: int | None,
    clock: Clock,
) -> tuple[Speculator | None, str | None]:
    """Returns the speculator, if there is one, and why not, if one was asked for."""
    mode = _mode(speculate, draft_model is not None)
    if rule not in ("match", "rejection", "block"):
        raise ValueError(f'rule must be "match", "rejection" or "block", got {rule!r}')
    if rule != "match" and mode != "model":
        raise ValueError(f'the rule {rule!r} needs speculate="model", got {mode!r}')
    if width is not None and _native.checked_count("width", width) > 1024:
        raise ValueError(f"width must be at most 1024, got {width}")
    if mode in ("off", "pool"):
        draft_model = None
    elif draft_model is not None:
        check_backend_type("draft_model", draft_model)
        _check_same_tokens(model, draft_model)
    elif mode != "auto":
        raise ValueError(f"speculate={mode!r} needs a draft_model")

    if mode == "off" or width == 0:
        return None, None
    if model.supports == "append":
        return None, "the model cannot roll back, so it decodes plainly"
    if draft_model is not None and draft_model.supports == "append":
        if mode != "auto":
            return None, "the draft model cannot roll back, so the model decodes plainly"
        draft_model = None

    if mode == "pool":
        pool = (
            speculate if isinstance(speculate, CandidatePool) else CandidatePool(model.vocab_size)
        )
        return FromPool(_fitting(pool, model), prompt, width), None
    costs = known_about(model).costs
    if mode == "auto":
        drafter = _fitting(
            speculate if isinstance(speculate, Drafter) else Drafter(model.vocab_size), model
        )
        from_drafter = FromDrafter(drafter, prompt, width, costs)
    if draft_model is None:
        return from_drafter, None

    options: dict[str, Any] = {
        "cursor": Cursor(draft_model, clock),
        "target": model,
        "costs": costs,
        "sampler": sampler,
        "width": width,
    }
    if mode == "model":
        return FromModel(rule=rule, bar=NAMED_BAR, **options), None
    if mode == "auto":
        return Fastest(
            from_drafter,
            FromOuroboros(
                Ouroboros(), CandidatePool(model.vocab_size), prompt, bar=math.inf, **options
            ),
        ), None
    parts = (
        speculate
        if isinstance(speculate, Ouroboros)
        else Ouroboros(pool=None if isinstance(speculate, str | Drafter) else speculate)
    )
    return FromOuroboros(
        parts, _ouroboros_pool(parts, model, draft_model), prompt, bar=NAMED_BAR, **options
    ), None

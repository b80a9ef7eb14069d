"""From the arguments of `generate` to a speculator."""

import math
from typing import Literal, TypeVar

from .. import _native
from .._cursor import Clock, Cursor
from .._known import known_about, vocabulary_of
from .._native import CandidatePool, Drafter, Sampler
from ..backends._protocol import Backend, check_backend_type
from .draft_model import NAMED_BAR, Fastest, FromModel, Pairing
from .ouroboros import FromOuroboros, Ouroboros
from .speculators import FromDrafter, FromPool, Speculator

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


def _check_options(mode: str, rule: str, width: int | None) -> None:
    if rule not in ("match", "rejection", "block"):
        raise ValueError(f'rule must be "match", "rejection" or "block", got {rule!r}')
    if rule != "match" and mode != "model":
        raise ValueError(f'the rule {rule!r} needs speculate="model", got {mode!r}')
    if width is not None and _native.checked_count("width", width) > 1024:
        raise ValueError(f"width must be at most 1024, got {width}")


def _store(kind: type[Store], given: object, model: Backend) -> Store:
    """The caller's pool or drafter, if `given` is one, and else a new one."""
    store = given if isinstance(given, kind) else kind(model.vocab_size)
    if store.vocab_size != model.vocab_size:
        raise ValueError(
            f"the {kind.__name__} must have the model's vocab_size {model.vocab_size}, "
            f"got {store.vocab_size}"
        )
    return store


def _from_drafter(
    speculate: Speculate, model: Backend, prompt: list[int], width: int | None
) -> FromDrafter:
    return FromDrafter(_store(Drafter, speculate, model), prompt, width, known_about(model).costs)


def _with_draft_model(
    mode: str, speculate: Speculate, pairing: Pairing, prompt: list[int], rule: str
) -> Speculator:
    model = pairing.target
    if mode == "model":
        return FromModel(pairing, NAMED_BAR, rule)
    parts = speculate if isinstance(speculate, Ouroboros) else Ouroboros()
    given = speculate if isinstance(speculate, CandidatePool) else parts.pool
    pool = _store(CandidatePool, given, model)
    if mode == "auto":
        drafter = _from_drafter(speculate, model, prompt, pairing.width)
        return Fastest(drafter, FromOuroboros(pairing, math.inf, parts, pool, prompt))
    if given is None and parts.warm_start:
        pool = pairing.cursor.known.derived.setdefault(("pool", model.vocab_size), pool)
    return FromOuroboros(pairing, NAMED_BAR, parts, pool, prompt)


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
    _check_options(mode, rule, width)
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
    if mode == "pool":
        return FromPool(_store(CandidatePool, speculate, model), prompt, width), None
    if draft_model is not None and draft_model.supports != "append":
        pairing = Pairing(Cursor(draft_model, clock), model, sampler, width)
        return _with_draft_model(mode, speculate, pairing, prompt, rule), None
    if mode == "auto":
        return _from_drafter(speculate, model, prompt, width), None
    return None, "the draft model cannot roll back, so the model decodes plainly"

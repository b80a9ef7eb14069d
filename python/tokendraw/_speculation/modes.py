"""From the argument `speculate` to the sources that the core drafts from."""

from dataclasses import dataclass, field
from typing import Literal, TypeVar

from .. import _native
from .._native import CandidatePool, Drafter
from .ouroboros import Ouroboros

Store = TypeVar("Store", CandidatePool, Drafter)
MODES = ("off", "auto", "pool", "model", "ouroboros")
Speculate = (
    Literal["off", "auto", "pool", "model", "ouroboros"] | CandidatePool | Drafter | Ouroboros
)


@dataclass
class Learnt:
    """What an engine learns about one backend."""

    times: _native.Learnt = field(default_factory=_native.Learnt)
    # For a draft model: Ouroboros's warm pool, by the target's vocabulary size.
    pools: dict[int, CandidatePool] = field(default_factory=dict)


def mode_of(speculate: Speculate, has_draft_model: bool) -> str:
    if isinstance(speculate, CandidatePool):
        return "ouroboros" if has_draft_model else "pool"
    if isinstance(speculate, Drafter):
        return "auto"
    mode = "ouroboros" if isinstance(speculate, Ouroboros) else speculate
    if not isinstance(mode, str) or mode not in MODES:
        error = ValueError if isinstance(mode, str) else TypeError
        raise error(f"speculate must be one of {MODES}, a pool or a drafter, got {mode!r}")
    if mode in ("model", "ouroboros") and not has_draft_model:
        raise ValueError(f"speculate={mode!r} needs a draft_model")
    return mode


def store(kind: type[Store], given: object, vocab_size: int) -> Store:
    """The caller's pool or drafter, if `given` is one, and else a new one."""
    made = given if isinstance(given, kind) else kind(vocab_size)
    if made.vocab_size != vocab_size:
        raise ValueError(
            f"the {kind.__name__} must have the model's vocab_size {vocab_size}, "
            f"got {made.vocab_size}"
        )
    return made


def make_speculator(
    mode: str,
    speculate: Speculate,
    vocab_size: int,
    draft_model: tuple[Learnt, _native.CostTable] | None,
    remembers: bool,
) -> _native.Speculator:
    """`remembers` is for a drafter of our own. The caller's always does."""
    times = (draft_model[0].times, draft_model[1]) if draft_model else None
    if mode == "auto":
        return _native.Speculator(
            drafter=store(Drafter, speculate, vocab_size),
            remembers=remembers or isinstance(speculate, Drafter),
            pool=CandidatePool(vocab_size) if draft_model else None,
            draft_model=times,
        )
    if mode == "pool":
        return _native.Speculator(pool=store(CandidatePool, speculate, vocab_size))
    if mode != "ouroboros" or draft_model is None:
        return _native.Speculator(draft_model=times)
    parts = speculate if isinstance(speculate, Ouroboros) else Ouroboros()
    given = speculate if isinstance(speculate, CandidatePool) else parts.pool
    pool = store(CandidatePool, given, vocab_size)
    if given is None and parts.warm_start:
        pool = draft_model[0].pools.setdefault(vocab_size, pool)
    return _native.Speculator(pool=pool, draft_model=times, parts=parts)

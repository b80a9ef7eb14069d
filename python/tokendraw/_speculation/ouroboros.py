"""Ouroboros (Zhao et al. 2024): a pool speeds up the draft model and lengthens its drafts."""

from dataclasses import dataclass

from .. import _native
from .._native import CandidatePool


@dataclass(frozen=True, kw_only=True)
class Ouroboros:
    """The parts of `speculate="ouroboros"`, to turn some off or to bring a pool.

    `phrases` and `jacobi` speed up the draft model, `branches` phrases lengthen its draft, and
    `harvest` and `refine` feed the pool from the target's rows. With `warm_start` and no `pool` of
    yours, one is kept with the draft model from request to request. `runners_up` is our addition:
    that many of the draft model's other choices may go beside each token of its draft.
    """

    pool: CandidatePool | None = None
    phrases: bool = True
    jacobi: bool = True
    branches: int = 3
    harvest: bool = True
    refine: bool = True
    warm_start: bool = True
    runners_up: int = 3

    def __post_init__(self) -> None:
        if not isinstance(self.pool, CandidatePool | None):
            raise TypeError(f"pool must be a CandidatePool, got {type(self.pool).__name__}")
        for name in ("branches", "runners_up"):
            if _native.checked_count(name, getattr(self, name)) > 64:
                raise ValueError(f"{name} must be at most 64, got {getattr(self, name)}")

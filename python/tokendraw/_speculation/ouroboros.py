"""Ouroboros (Zhao et al. 2024): a pool speeds up the draft model and lengthens its drafts."""

import math
from contextlib import suppress
from dataclasses import dataclass

from .. import _native
from .._native import CandidatePool, CostModel, Draft, Lengthened, LogitsError, Verified
from ..backends._protocol import Rows
from .draft_model import FromModel, Pairing
from .speculators import Proposal, observe_step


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


class FromOuroboros(FromModel):
    def __init__(
        self, pairing: Pairing, bar: float, parts: Ouroboros, pool: CandidatePool, prompt: list[int]
    ) -> None:
        super().__init__(pairing, bar)
        self._parts, self._pool = parts, pool
        self._top = parts.runners_up and parts.runners_up + 1
        self._window = _native.JacobiWindow()
        # The phrases in the draft model's pass under way, and in the target's.
        self._guessed: Lengthened | None = None
        self._lengthened: Lengthened | None = None
        pool.observe(prompt)

    def _lengthen(self, text: list[int], chain: list[int], branches: int, tree: bool) -> Lengthened:
        own, tail = self._own_probs if chain else [], text[-self._pool.phrase_length :]
        runners_up = [
            (place, token, min(math.exp(logprob) / max(1 - prob, 1e-3), 1.0))
            for place, (report, prob) in enumerate(zip(self._reports, own, strict=False))
            for token, logprob in zip(report.top_tokens, report.top_logprobs, strict=True)
            if tree and token != report.token
        ]
        branches = branches if tree else min(branches, 1)
        return Lengthened(self._pool, self.payoff, tail, chain, own, branches, runners_up)

    def _guess(self, text: list[int], room: int) -> Draft:
        cursor, length = self._cursor, self._pool.phrase_length
        costs, tree = cursor.known.costs, cursor.takes_trees(text)
        space = (cursor.backend.context_length or _native.MAX_HISTORY) - len(text)
        self._guessed = self._lengthen(text, [], 3 if self._parts.phrases else 0, tree)
        guess = self._guessed.draft.first(min(room, space))
        if self._width is None:
            guess = guess.first(costs.choose(guess.probs or [])[0])
        # The window takes only the width that costs the draft model next to nothing.
        free = costs.widest_free(len(guess), 0.1) if self._width is None else len(guess) + length
        columns = (
            min((min(free, space) - len(guess)) // length, 2) if self._parts.jacobi and tree else 0
        )
        return self._window.attach(self._pool, guess, text[-2 * length :], max(columns, 0))

    def _read(self, rows: Rows, verified: Verified) -> None:
        if self._guessed is not None:
            self._guessed.judge(self.payoff, verified.tokens)
        with suppress(LogitsError):
            self._window.advance(self._pool, rows)

    def propose(self, text: list[int], room: int, tree: bool) -> Proposal:
        """While the draft model does not pay, the pool still drafts."""
        return self.draft(text, room, tree, with_model=room > 0 and self.should_run())

    def draft(self, text: list[int], room: int, tree: bool, with_model: bool = True) -> Proposal:
        nodes = min(room, CostModel.WIDEST if self._width is None else self._width)
        kept_back = nodes // 3 if self._width and self._parts.branches else 0
        chain, _ = self._draw_chain(text, nodes - kept_back if with_model else 0)
        branches = 0 if self._ends.intersection(chain) else self._parts.branches
        self._lengthened = self._lengthen(text, chain, branches, tree)
        draft = self._lengthened.draft.first(nodes)
        if self._width is None:
            # The chain is drawn and paid for, so it goes in whole.
            draft = draft.first(max(self._costs.choose(draft.probs or [])[0], len(chain)))
        # The draft model's own nodes hang off the text or off its chain, before the end.
        sources = ["model" if parent < len(chain) - 1 else "pool" for parent in draft.parents]
        self._proposal = Proposal(draft, sources)
        return self._proposal

    def learn(self, text: list[int], proposal: Proposal, rows: Rows, verified: Verified) -> None:
        super().learn(text, proposal, rows, verified)
        if proposal is self._proposal and self._lengthened is not None:
            self._lengthened.judge(self.payoff, verified.tokens)
            # Only rows that the text reaches may fail it, as in plain decoding.
            with suppress(LogitsError):
                if self._parts.harvest:
                    self._lengthened.harvest(self._pool, rows, self._accepted(verified))
                if self._parts.refine:
                    self._lengthened.refine(self._pool, rows)
        observe_step(self._pool, text, verified)

"""Sources of drafts for the decode loop that need no second model."""

from contextlib import suppress
from dataclasses import dataclass, field

from .._native import CandidatePool, CostModel, Distribution, Draft, Drafter, LogitsError, Verified
from ..backends._protocol import Rows


@dataclass
class Proposal:
    draft: Draft = field(default_factory=lambda: Draft(()))
    sources: list[str] = field(default_factory=list)
    rule: str = "match"
    distributions: list[Distribution] | None = None


class Speculator:
    """The interface, and plain decoding."""

    @property
    def model_seconds(self) -> float:
        """The time so far in a draft model."""
        return 0.0

    def propose(self, text: list[int], room: int, tree: bool) -> Proposal:
        """A draft of at most `room` nodes that follows `text`."""
        return Proposal()

    def learn(self, text: list[int], proposal: Proposal, rows: Rows, verified: Verified) -> None:
        """Sees each step, whoever drafted it. `text` now ends with the verified tokens."""

    def finish(self) -> None:
        """Called when the text is complete, and not if it is given up."""


def observe_step(pool: CandidatePool, text: list[int], verified: Verified) -> None:
    """Inserts the phrases that a step's tokens, which end `text`, have completed."""
    pool.observe(text[-len(verified.tokens) - pool.phrase_length :])


class FromPool(Speculator):
    """The width is fixed, so the steps do not depend on the clock."""

    def __init__(self, pool: CandidatePool, prompt: list[int], width: int | None) -> None:
        self._pool, self._width = pool, 15 if width is None else width
        pool.observe(prompt)

    def propose(self, text: list[int], room: int, tree: bool) -> Proposal:
        draft = self._pool.propose(text[-self._pool.phrase_length :], min(self._width, room), tree)
        return Proposal(draft, ["pool"] * len(draft))

    def learn(self, text: list[int], proposal: Proposal, rows: Rows, verified: Verified) -> None:
        observe_step(self._pool, text, verified)


class FromDrafter(Speculator):
    def __init__(
        self, drafter: Drafter, prompt: list[int], width: int | None, costs: CostModel
    ) -> None:
        self._request, self._width, self._costs = drafter.start(prompt), width, costs
        # The tokens a second that the last proposal promises, or 0 while nothing is measured.
        self.rate = 0.0
        self._last_width = 0

    def propose(self, text: list[int], room: int, tree: bool) -> Proposal:
        if self._width is not None:
            draft = self._request.propose(min(room, self._width), tree)
            return Proposal(draft, draft._sources)
        # Where even a small draft does not pay, the time to grow a large one is saved.
        for nodes in (CostModel.WIDEST,) if self._last_width else (3, CostModel.WIDEST):
            draft = self._request.propose(min(room, nodes), tree)
            probs = draft.probs or []
            self._last_width, self.rate = self._costs.choose(probs)
            if self._last_width == 0 and sum(probs) < 1.5:
                break
        draft = draft.first(self._last_width)
        return Proposal(draft, draft._sources)

    def learn(self, text: list[int], proposal: Proposal, rows: Rows, verified: Verified) -> None:
        # Only rows that the text reaches may fail it, as in plain decoding.
        with suppress(LogitsError):
            self._request.observe(proposal.draft, rows)
        self._request.accept(verified.tokens)

    def finish(self) -> None:
        self._request.finish()

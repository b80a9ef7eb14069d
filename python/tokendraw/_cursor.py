"""Keeps a backend's cached text in step with one request's text."""

from collections.abc import Callable, Sequence

from ._known import known_about
from ._native import Draft
from .backends._protocol import Backend, Rows

Clock = Callable[[], float]


def shared_length(a: list[int], b: list[int]) -> int:
    """How many tokens two texts start with in common. It is quick when they part near the end."""
    length, step = min(len(a), len(b)), 16
    equal = length
    while a[:equal] != b[:equal]:
        equal, step = max(equal - step, 0), step * 4
    return next((place for place in range(equal, length) if a[place] != b[place]), length)


class Cursor:
    """Callers hold `known.lock` from `forward` to `keep`."""

    def __init__(self, backend: Backend, clock: Clock) -> None:
        self.backend, self.known = backend, known_about(backend)
        self.seconds = 0.0
        # How many tokens of the text the last pass had to feed before its draft.
        self.caught_up = 0
        self._clock, self._identity = clock, object()
        self._cached: list[int] = []
        self._fed: list[int] = []

    def takes_trees(self, text: list[int]) -> bool:
        """A long stretch of new text goes in as a chain, which needs no attention mask."""
        cached = len(self._cached) if self.known.user is self._identity else 0
        return self.backend.supports == "tree" and len(text) - cached <= 64

    def forward(self, text: list[int], draft: Draft) -> Rows:
        """Returns a row for the end of `text`, and one for each node of `draft`."""
        start = self._clock()
        # Another request may have used the backend since our last pass.
        intact = self.known.user is self._identity
        shared = min(shared_length(self._cached, text), len(text) - 1) if intact else 0
        if not intact or shared < len(self._cached):
            self.backend.truncate(shared)
            del self._cached[shared:]
        self.known.user = None
        self.caught_up = lead = len(text) - shared
        self._fed = text[shared:] + draft.tokens
        parents = [*range(-1, lead - 1), *(parent + lead for parent in draft.parents)]
        rows = self.backend.forward(self._fed, parents, list(range(lead - 1, len(parents))))
        self.seconds += self._clock() - start
        return rows

    def keep(self, path: Sequence[int]) -> None:
        start = self._clock()
        nodes = [*range(self.caught_up), *(node + self.caught_up for node in path)]
        self.backend.keep(nodes)
        self._cached += [self._fed[node] for node in nodes]
        self.known.user = self._identity
        self.seconds += self._clock() - start

    def record_cost(self, draft: Draft, seconds: float) -> None:
        """Notes how long the last step took in all."""
        if self.caught_up <= 4:
            self.known.costs.record(self.caught_up - 1 + len(draft), seconds)
        else:
            self.known.costs.record_prompt(self.caught_up + len(draft), seconds)

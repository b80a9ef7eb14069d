"""Plans one sequence's runs, also where RoPE's frequencies depend on a text's length.

transformers picks those frequencies from the largest position in a pass. So a sequence has a short
cache for texts up to that switch and a long one for texts past it, and no run mixes the two. Either
may lag behind the text, and catches up when it is next used.

Importing this needs torch and transformers.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

from .._sequences import SequenceState
from .architecture import Architecture
from .kv_cache import KVCache, Run


class TextCache:
    def __init__(self, architecture: Architecture) -> None:
        self._architecture, self._switch = architecture, architecture.rope_switch
        self._short, self._long = KVCache(), KVCache()

    def is_long(self, text: SequenceState, node: int) -> bool:
        return self._switch is not None and len(text.tokens) + text.depths[node] >= self._switch

    def reaches_long(self, text: SequenceState) -> bool:
        return self._switch is not None and len(text.tokens) + max(text.depths) >= self._switch

    def short_run(self, text: SequenceState, wanted: Sequence[int]) -> Run:
        """Runs the nodes before the switch. If there are others, `keep` ignores this run."""
        if self.reaches_long(text):
            nodes = [node for node in range(len(text.nodes)) if not self.is_long(text, node)]
            places = {-1: -1} | {node: place for place, node in enumerate(nodes)}
            wanted = [places[node] for node in wanted]
            text = SequenceState(
                text.tokens,
                [text.nodes[node] for node in nodes],
                [places[text.parents[node]] for node in nodes],
                [text.depths[node] for node in nodes],
            )
        return self._run(self._short, text, wanted)

    def long_run(self, text: SequenceState, wanted: Sequence[int]) -> Run:
        return self._run(self._long, text, wanted)

    def _run(self, cache: KVCache, text: SequenceState, wanted: Sequence[int]) -> Run:
        positions = self._architecture.positions
        if not (lag := len(text.tokens) - cache.length):
            return Run(cache, text.nodes, text.parents, text.depths, positions(text), wanted)
        text = SequenceState(
            text.tokens[:-lag],
            [*text.tokens[-lag:], *text.nodes],
            [*range(-1, lag - 1), *(lag + parent for parent in text.parents)],
            [*range(lag), *(lag + depth for depth in text.depths)],
        )
        return self._run(cache, text, [lag + node for node in wanted])

    def keep(self, text: SequenceState, path: Sequence[int]) -> None:
        if not self.reaches_long(text):
            self._keep(self._short, text, path)
            return
        self._keep_long(text, path)
        if len(path) and self.is_long(text, path[-1]):
            self._short = KVCache()
        else:
            self._short.cut(len(text.tokens))

    def _keep_long(self, text: SequenceState, path: Sequence[int]) -> None:
        self._keep(self._long, text, path)

    def _keep(self, cache: KVCache, text: SequenceState, path: Sequence[int]) -> None:
        lag = len(text.tokens) - cache.length
        cache.keep([*range(lag), *(lag + node for node in path)] if lag else path)

    def cut(self, text: SequenceState, length: int) -> None:
        self._short.cut(length)
        self._long.cut(length)

    def prefix(self, length: int) -> Self:
        copy = type(self)(self._architecture)
        copy._short, copy._long = self._short.prefix(length), self._long.prefix(length)
        return copy


class DynamicRopeCache(TextCache):
    """Past the switch, dynamic RoPE has other frequencies for each length, so keys depend on how
    they were fed. This feeds them as `generate` does: the prompt at once, then token by token.

    A prompt ends at the first wanted row after a chunk of new text, a cut or a copy.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self._prompt: int | None = None
        # The tokens in the long cache, and how many of them went in at once.
        self._held: list[int] = []
        self._at_once = 0

    def note(self, text: SequenceState, wanted: Sequence[int]) -> None:
        """Sees every feed, to tell where the prompt ends."""
        depth = min((text.depths[node] for node in wanted), default=None)
        if depth is None:
            self._prompt = None
        elif depth or self._prompt is None:
            self._prompt = len(text.tokens) + depth + 1

    def long_row(self, text: SequenceState, node: int, call: Callable[[Run], Any]) -> Any:
        tokens = text.tokens + [text.nodes[above] for above in text.path_to(node)]
        at_once = min(max(self._prompt or 0, self._switch or 0), len(tokens))
        pairs = enumerate(zip(self._held[: self._long.length], tokens[:-1], strict=False))
        shared = min(len(self._held), self._long.length, len(tokens) - 1)
        shared = next((place for place, (held, token) in pairs if held != token), shared)
        self._long.cut(shared if at_once == self._at_once <= shared else 0)
        self._held, self._at_once = tokens, at_once
        while (start := self._long.length) < len(tokens):
            count = 1 if start else at_once
            nodes = tokens[start : start + count]
            chain = SequenceState(tokens[:start], nodes, range(-1, count - 1), range(count))
            row = call(self._run(self._long, chain, [count - 1]))
            self._long.keep(range(count))
        return row

    def _keep_long(self, text: SequenceState, path: Sequence[int]) -> None:
        """`long_row` finds for itself what it can reuse."""

    def cut(self, text: SequenceState, length: int) -> None:
        super().cut(text, length)
        if length < len(text.tokens):
            self._prompt = None

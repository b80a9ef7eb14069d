"""A recurrent or hybrid model in llama.cpp: one text, with snapshots and checkpoints."""

import math
from collections.abc import Sequence
from typing import Any

from .._protocol import Rows
from .context import LlamaContext, Token

# llama.cpp allocates the state this many more times, in the architectures that can take snapshots.
SNAPSHOTS = 8


class LlamaState:
    """Sequence 0 of a context, which it empties."""

    def __init__(self, context: LlamaContext, suppressed: list[int]) -> None:
        self._context, self._suppressed = context, suppressed
        self.most_undone, self._last_batch = context.snapshots, 0
        context.clear()

    def feed(self, tokens: Sequence[int], past: int, wanted: Sequence[int], undo: int) -> Rows:
        rows = set(wanted)
        batch = [
            Token(token, past + node, [0], node if node in rows else None)
            for node, token in enumerate(tokens)
        ]
        self._last_batch = len(batch)
        block = self._context.decode(batch).copy()
        block[:, self._suppressed] = -math.inf
        return block

    def undo(self, count: int, length: int) -> bool:
        # llama.cpp takes snapshots only in a batch that is short enough to have one for each token.
        if not 0 < count < self._last_batch <= self.most_undone + 1:
            return False
        self._context.remove(0, length)
        return True

    def save(self) -> Any:
        return self._context.recurrent_state(0)

    def restore(self, checkpoint: Any, length: int, source: Any) -> None:
        if checkpoint is None:
            self._context.clear()
        else:
            self._context.set_recurrent_state(0, checkpoint)
            self._context.remove(0, length)

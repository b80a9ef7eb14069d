"""A backend on a model of mlx-lm, with a cache for each sequence, fed as chains."""

import copy
from collections.abc import Sequence
from typing import Any

from ..._extras import require
from ..._text.tokenizer import Tokenizer
from .._checkpoints import CheckpointedBackend, State
from .._protocol import BatchBackend, Feed, Rows, Support
from .._sequences import CheckedBackend


class _MlxBackend(CheckedBackend):
    supports: Support

    def __init__(self, runner: Any, tokenizer: Tokenizer | None) -> None:
        super().__init__()
        self._runner, self.tokenizer, self.supports = runner, tokenizer, "chain"
        self.vocab_size, self.context_length = runner.vocab_size, runner.context_length
        ends = getattr(tokenizer, "eos_token_ids", None) or getattr(tokenizer, "eos_token_id", None)
        self.eos_tokens = [ends] if isinstance(ends, int) else sorted(set(ends or ()) - {None})

    @property
    def weights_version(self) -> int:
        """Changes when one of the model's arrays or modules is replaced."""
        return int(self._runner.watch.version())


class MlxBackend(_MlxBackend):
    """Every layer has a KV cache, which can be cut anywhere."""

    def __init__(self, runner: Any, tokenizer: Tokenizer | None) -> None:
        super().__init__(runner, tokenizer)
        self._caches: dict[int, list[Any]] = {}

    def _run(self, feeds: Sequence[Feed]) -> Rows:
        rows = []
        for feed in feeds:
            if feed.sequence not in self._caches:
                self._caches[feed.sequence] = self._runner.new_cache()
            nodes = self._texts[feed.sequence].nodes
            rows += self._runner.run(self._caches[feed.sequence], nodes, feed.wanted)
        return rows

    def _keep(self, sequence: int, path: Sequence[int]) -> None:
        self._cut(sequence, len(self._texts[sequence].tokens) + len(path))

    def _cut(self, sequence: int, length: int) -> None:
        if length == 0:
            self._caches.pop(sequence, None)
        for layer in self._caches.get(sequence, ()):
            layer.trim(layer.offset - length)

    def _copy(self, source: int, target: int, length: int) -> None:
        # An array's copy shares its memory until either is written to.
        self._caches[target] = copy.deepcopy(self._caches[source])
        self._cut(target, length)


class _HybridState:
    most_undone = 0

    def __init__(self, runner: Any) -> None:
        self._runner, self.cache = runner, runner.new_cache()

    def feed(self, tokens: Sequence[int], past: int, wanted: Sequence[int], undo: int) -> Rows:
        rows: Rows = self._runner.run(self.cache, tokens, wanted)
        return rows

    def undo(self, count: int, length: int) -> bool:
        return False

    def save(self) -> list[Any]:
        return [None if self._runner.can_cut(each) else copy.deepcopy(each) for each in self.cache]

    def restore(self, checkpoint: Any, length: int, source: Any) -> None:
        if checkpoint is None:
            self.cache = self._runner.new_cache()
            return
        pairs = zip(checkpoint, source.cache, strict=True)
        self.cache = [copy.deepcopy(live if saved is None else saved) for saved, live in pairs]
        for layer in filter(self._runner.can_cut, self.cache):
            layer.trim(layer.offset - length)


class MlxHybridBackend(_MlxBackend, CheckpointedBackend):
    def _new_state(self) -> State:
        return _HybridState(self._runner)


def from_mlx(model: Any, tokenizer: Tokenizer | None = None) -> BatchBackend:
    """A backend for a model and its tokenizer, as `mlx_lm.load` returns them.

    Without a tokenizer, prompts must be ids and texts are empty.
    """
    require("mlx.core", "mlx")
    require("mlx_lm", "mlx")
    from .runner import Runner

    runner = Runner(model)
    is_attention = all(map(runner.can_cut, runner.new_cache()))
    return (MlxBackend if is_attention else MlxHybridBackend)(runner, tokenizer)

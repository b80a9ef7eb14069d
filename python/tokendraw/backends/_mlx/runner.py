"""The calls of an mlx-lm model, and its caches. Importing this needs mlx and mlx-lm."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import mlx.core as mx
import mlx.nn
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

from .._weights import WeightWatch

_CHUNK = 512
# A call computes the rows of all its tokens or of none, so a longer run of text goes in alone.
_MOST_UNWANTED_ROWS = 32


class _WindowCache(KVCache):  # type: ignore[misc]
    """A sliding-window layer that keeps all its keys. A full `RotatingKVCache` cannot be cut."""

    def __init__(self, window: int) -> None:
        super().__init__()
        self._window = window

    def make_mask(self, count: int, window_size: int | None = None, **options: Any) -> Any:
        options = {"return_array": False, "window_size": window_size or self._window} | options
        return super().make_mask(count, **options)


def _nested(node: Any) -> Iterator[Iterable[Any]]:
    """A module is a dict of its arrays and its children."""
    if isinstance(node, dict | list | tuple):
        yield (members := dict.values(node) if isinstance(node, dict) else node)
        for member in members:
            yield from _nested(member)


class _MlxWatch(WeightWatch):
    """`update`, `load_weights` and the optimisers all put new arrays in the place of the old."""

    def _containers(self) -> list[Iterable[Any]]:
        return list(_nested(self._model))


class Runner:
    def __init__(self, model: Any) -> None:
        if not isinstance(model, mlx.nn.Module) or not hasattr(model, "layers"):
            raise TypeError(f"model must be a model of mlx-lm, got {type(model).__name__}")
        self._model, self.watch = model, _MlxWatch(model)
        # A lazy array belongs to the thread that made it, and any thread may run a pass.
        mx.eval(model.state)
        self.vocab_size = len(self.run(self.new_cache(), [0], [0])[0])
        arguments = getattr(model, "args", None)
        limits = (getattr(arguments, name, None) for name in ("max_position_embeddings", "n_ctx"))
        # With scaled RoPE, a config may state the length from before the scaling.
        is_scaled = getattr(arguments, "rope_scaling", None)
        self.context_length: int | None = None if is_scaled else next(filter(None, limits), None)

    def new_cache(self) -> list[Any]:
        return [
            _WindowCache(layer.max_size)
            if type(layer) is RotatingKVCache and not layer.keep
            else layer
            for layer in make_prompt_cache(self._model)
        ]

    @staticmethod
    def can_cut(layer: Any) -> bool:
        return type(layer) in (KVCache, _WindowCache)

    def run(self, cache: list[Any], tokens: Sequence[int], wanted: Sequence[int]) -> list[Any]:
        """Waits for the pass, so that its time counts as the backend's."""
        first = min(wanted, default=0)
        cuts = {*range(0, len(tokens), _CHUNK), first * (first > _MOST_UNWANTED_ROWS), len(tokens)}
        rows: dict[int, Any] = {}
        for start, end in pairwise(sorted(cuts)):
            logits = self._model(mx.array(list(tokens[start:end]))[None], cache=cache)[0]
            found = {node: logits[node - start] for node in wanted if start <= node < end}
            mx.eval(found, [layer.state for layer in cache])
            rows |= found
        return [rows[node] for node in wanted]

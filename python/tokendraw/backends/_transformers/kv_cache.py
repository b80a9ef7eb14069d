"""One sequence's KV cache for transformers. Importing this needs torch and transformers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer

from ..._sampling.summaries import to_device
from .._protocol import is_chain


class _Layer(DynamicLayer):  # type: ignore[misc]
    """`keys` and `values` view buffers with room to spare, so a step copies only its own."""

    keys: Any
    values: Any

    def __init__(self) -> None:
        super().__init__()
        self.buffers: list[Any] = []
        self._filled = self._room = 0

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        start, count = self._filled, keys.shape[-2]
        end = start + count
        if end > self._room:
            self._grow(end + max(end // 2, 64), keys, values)
        all_keys, all_values = self.buffers
        all_keys.narrow(-2, start, count).copy_(keys)
        all_values.narrow(-2, start, count).copy_(values)
        self.keys, self.values = all_keys.narrow(-2, 0, end), all_values.narrow(-2, 0, end)
        self._filled = end
        return self.keys, self.values

    def _grow(self, room: int, *like: Any) -> None:
        buffers = [new.new_empty((*new.shape[:-2], room, new.shape[-1])) for new in like]
        for new, old in zip(buffers, self.buffers, strict=False):
            new[..., : self._filled, :] = old[..., : self._filled, :]
        self.buffers, self._room = buffers, room
        self.dtype, self.device, self.is_initialized = like[0].dtype, like[0].device, True

    def get_seq_length(self) -> int:
        return self._filled

    def cut(self, length: int) -> None:
        if length < self._filled:
            self.keys, self.values = (buffer.narrow(-2, 0, length) for buffer in self.buffers)
            self._filled = length


class KVCache(DynamicCache):  # type: ignore[misc]
    """Every layer keeps all its keys, so that sliding-window layers can roll back too."""

    def __init__(self) -> None:
        super().__init__()
        self.layer_class_to_replicate = _Layer
        # How many tokens are kept. The layers may hold a pass's nodes after them.
        self.length = 0

    def layer(self, index: int) -> Any:
        while len(self.layers) <= index:
            self.layers.append(_Layer())
        return self.layers[index]

    def keep(self, path: Sequence[int]) -> None:
        start, end = self.length, self.length + len(path)
        if len(path) and path[-1] != len(path) - 1:
            buffers = [buffer for layer in self.layers for buffer in layer.buffers]
            places = torch.tensor([start + node for node in path])
            on = {device: places.to(device) for device in {buffer.device for buffer in buffers}}
            with torch.inference_mode():
                for buffer in buffers:
                    moved = buffer.index_select(-2, on[buffer.device])
                    buffer.narrow(-2, start, len(path)).copy_(moved)
        self.length = end
        self.cut(end)

    def cut(self, length: int) -> None:
        # By length and not by count, since an interrupted pass leaves the layers uneven.
        self.length = min(self.length, length)
        for layer in self.layers:
            layer.cut(self.length)

    def prefix(self, length: int) -> "KVCache":
        copy = KVCache()
        copy.length = length = min(length, self.length)
        with torch.inference_mode():
            for index, layer in enumerate(self.layers):
                if layer.buffers:
                    copy.update(*(buffer[..., :length, :] for buffer in layer.buffers), index)
        return copy


class Run(NamedTuple):
    """Nodes that hang off what a cache has kept, and the position id of each."""

    cache: KVCache
    tokens: Sequence[int]
    parents: Sequence[int]
    depths: Sequence[int]
    positions: Sequence[int]
    wanted: Sequence[int]

    def mask(self, window: int | None, first: int, dtype: Any, device: Any) -> Any:
        """The additive attention mask of the nodes, over the keys from `first` on."""
        count, past = len(self.tokens), self.cache.length - first
        sees = np.ones((count, past + count), dtype=bool)
        if is_chain(self.parents):
            sees[:, past:] = np.tri(count, dtype=bool)
        else:
            for node, parent in enumerate(self.parents):
                sees[node, past:] = sees[parent, past:] if parent >= 0 else False
                sees[node, past + node] = True
        if window is not None:
            places = np.concatenate([np.arange(past), past + np.array(self.depths)])
            sees &= places > places[past:, None] - window
        hidden = to_device(torch, ~sees, device)
        return hidden.to(dtype) * torch.finfo(dtype).min

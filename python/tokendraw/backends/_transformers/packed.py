"""Several sequences in one row of a transformers model, each attending to its own cache alone.

The model's linear layers see one row with no padding. Its cache hands back only the new keys, and
its attention mask is a tensor subclass that takes over `scaled_dot_product_attention`, as
`torch.nn.attention.bias.CausalBias` does. So the model itself is never altered.

Importing this needs torch and transformers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import DynamicCache

from .._protocol import is_chain
from .kv_cache import Run

_attention = torch.nn.functional.scaled_dot_product_attention
_DESCRIBING = {"shape", "ndim", "dtype", "device", "dim", "size", "is_floating_point"}
_MOVING = {"to", "contiguous"}
# Up to this many nodes, the query heads that share a key head are run as rows of one head, which
# reads the keys once but needs a mask that many times larger.
_FEW_NODES = 64
# Up to this many keys, reading them once for each query head is quicker still on a CPU.
_FEW_KEYS = 1024


class CannotPack(Exception):
    """The model uses its mask or its cache in a way that a packed row would get wrong."""


class PackedCache(DynamicCache):  # type: ignore[misc]
    """Lasts for one pass. `verify` compares keys by value, which makes the host wait for them."""

    def __init__(self, runs: Sequence[Run], verify: bool) -> None:
        super().__init__()
        self._runs, self._verify = runs, verify
        self._counts = [len(run.tokens) for run in runs]
        self._nodes = sum(self._counts)
        self._masks: dict[Any, Any] = {}
        # From a layer's `update` to its attention: the new states, and all those of each run.
        self._new: tuple[Any, Any] | None = None
        self._states: list[tuple[Any, Any]] = []

    def mask(self, window: int | None, dtype: Any, device: Any) -> Any:
        shape = (1, 1, self._nodes, self._nodes)
        mask = torch.zeros((), dtype=dtype, device=device).expand(shape).as_subclass(_Mask)
        mask.cache, mask.window = self, window
        return mask

    def update(self, keys: Any, values: Any, layer_idx: int, *_: Any, **__: Any) -> tuple[Any, Any]:
        if self._new is not None or keys.ndim != 4 or keys.shape[2] != self._nodes:
            raise CannotPack("a layer cached states that it did not attend to")
        parts = (
            each.split_with_sizes(self._counts, 2) if self._runs[1:] else [each]
            for each in (keys, values)
        )
        self._states = [
            run.cache.layer(layer_idx).update(new_keys, new_values)
            for run, new_keys, new_values in zip(self._runs, *parts, strict=True)
        ]
        self._new = keys, values
        return keys, values

    def finish(self) -> None:
        if self._new is not None or not self._states:
            raise CannotPack("attention did not use the cache and the mask")

    def attend(
        self,
        window: int | None,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        if self._new is None or dropout_p or is_causal or query.shape[::2] != (1, self._nodes):
            raise CannotPack("attention does not follow a cache update")
        if not all(map(self._is_repeat, (key, value), self._new)):
            raise CannotPack("the states that reach attention are not the cached ones")
        heads, self._new = self._new[0].shape[1], None
        group = query.shape[1] // heads
        is_short = len(self._runs) == 1 and self._runs[0].cache.length <= _FEW_KEYS
        if is_short and query.is_cpu:
            return self._attend_alone(query, window, scale)
        # For each key head, a row for each node and each query head that shares it.
        rows = query.reshape(heads, group, self._nodes, -1).transpose(1, 2)
        rows = rows.reshape(1, heads, self._nodes * group, -1)
        parts = rows.split_with_sizes([count * group for count in self._counts], 2)
        outputs = [self._attend(index, part, window, scale) for index, part in enumerate(parts)]
        output = torch.cat(outputs, 2).reshape(heads, self._nodes, group, -1).transpose(1, 2)
        return output.reshape(1, heads * group, self._nodes, -1)

    def _is_repeat(self, given: Any, cached: Any) -> bool:
        """transformers repeats each key head for its query heads whenever there is a mask."""
        if given is cached:
            return True
        group, rest = divmod(given.shape[1], cached.shape[1])
        if rest or given.shape[2:] != cached.shape[2:]:
            return False
        return not self._verify or bool(
            torch.allclose(given, cached.repeat_interleave(group, 1).to(given), 0, 0, True)
        )

    def _attend_alone(self, query: Any, window: int | None, scale: float | None) -> Any:
        """For one short text on a CPU, regrouping the query heads costs more than it saves."""
        run, (keys, values) = self._runs[0], self._visible(0, window)
        if (name := (window, query.dtype)) not in self._masks:
            first = run.cache.length + self._nodes - keys.shape[2]
            self._masks[name] = run.mask(window, first, query.dtype, query.device)
        grouped = {"enable_gqa": True} if query.shape[1] > keys.shape[1] else {}
        return _attention(query, keys, values, self._masks[name], scale=scale, **grouped)

    def _visible(self, index: int, window: int | None) -> tuple[Any, Any]:
        """The keys and values that some node of a run can see."""
        keys, values = self._states[index]
        first = 0 if window is None else max(self._runs[index].cache.length + 1 - window, 0)
        return (keys[:, :, first:], values[:, :, first:]) if first else (keys, values)

    def _attend(self, index: int, rows: Any, window: int | None, scale: float | None) -> Any:
        run, count, (keys, values) = (
            self._runs[index],
            self._counts[index],
            self._visible(index, window),
        )
        if count == 1:
            return _attention(rows, keys, values, scale=scale)
        _, heads, height, _ = rows.shape
        group, few = height // count, count <= _FEW_NODES
        if (name := (index, window, group, rows.device)) not in self._masks:
            if few or run.cache.length or count > (window or count) or not is_chain(run.parents):
                first = run.cache.length + count - keys.shape[2]
                mask = run.mask(window, first, rows.dtype, rows.device)
                self._masks[name] = mask.repeat_interleave(group, 0) if few else mask
            else:
                self._masks[name] = None
        mask = self._masks[name]
        if few:
            return _attention(rows, keys, values, mask, scale=scale)
        rows = rows.reshape(heads, count, group, -1).transpose(1, 2)
        keys, values = (each.transpose(0, 1).expand(-1, group, -1, -1) for each in (keys, values))
        output = _attention(rows, keys, values, mask, is_causal=mask is None, scale=scale)
        return output.transpose(1, 2).reshape(1, heads, height, -1)


class _Mask(torch.Tensor):  # type: ignore[misc]
    """Has a mask's shape but no values, so it refuses every use that would read them."""

    cache: PackedCache
    window: int | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _attention:
            mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            if isinstance(mask, cls):
                return mask.cache.attend(mask.window, *args, **kwargs)
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        if args and isinstance(args[0], cls):
            if name in _DESCRIBING:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if name in _MOVING:
                return args[0]
        raise CannotPack(f"the model uses its mask in {name}")

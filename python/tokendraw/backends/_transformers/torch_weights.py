"""The ways in which a torch model's weights and adapters change. Importing this needs torch."""

import copy
import weakref
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._weights import WeightWatch

# Where PEFT's layers note their adapters. Merging writes through `.data`, which torch never counts.
_ADAPTER_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
_count_of = attrgetter("_version")


def _counts_changes(tensor: Any) -> bool:
    try:
        _count_of(tensor)
    except RuntimeError:
        # It was made in inference mode.
        return False
    return True


class TorchWatch(WeightWatch):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        _WATCHES.add(weakref.ref(self, _WATCHES.discard))

    def _containers(self) -> list[Iterable[Any]]:
        tables = []
        for module in self._model.modules():
            tables += [module._modules, module._parameters]
            # The model itself rewrites some buffers that it does not save, such as RoPE's.
            tables += [] if module._non_persistent_buffers_set else [module._buffers]
        # An offloaded module gets new placeholders in every pass.
        views = (table.values() for table in tables if table)
        return [view for view in views if not any(getattr(x, "is_meta", False) for x in view)]

    def _scan(self) -> None:
        super()._scan()
        tensors = [each for each in self._members if isinstance(each, torch.Tensor)]
        self._counted = list(filter(_counts_changes, tensors))
        # A sharded or quantised subclass may have no memory of its own.
        self._plain = [each for each in tensors if type(each) in (torch.Tensor, torch.nn.Parameter)]
        layers = [each for each in self._model.modules() if hasattr(each, "_disable_adapters")]
        self._adapters = [
            (attrgetter(name), [layer for layer in layers if hasattr(layer, name)])
            for name in _ADAPTER_STATE
        ]
        self._was_stepped = False
        counts, addresses, *adapters = self._state()
        self._seen = [counts, addresses, *([copy.copy(x) for x in each] for each in adapters)]

    def _state(self) -> list[list[Any]]:
        return [
            list(map(_count_of, self._counted)),
            list(map(torch.Tensor.data_ptr, self._plain)),
            *(list(map(read, layers)) for read, layers in self._adapters),
        ]

    def _has_changed(self) -> bool:
        return self._was_stepped or super()._has_changed() or self._state() != self._seen

    def note_step(self, optimizer: Any) -> None:
        stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
        self._was_stepped |= not stepped.isdisjoint(self._ids)


def _after_step(optimizer: Any, *_: Any) -> None:
    """A fused optimiser, or one that writes through `.data`, leaves `_version` as it is."""
    for reference in list(_WATCHES):
        if watch := reference():
            watch.note_step(optimizer)


# torch has one list of hooks for all optimisers, which must not change while it is being run.
_WATCHES: set[weakref.ref[TorchWatch]] = set()
register_optimizer_step_post_hook(_after_step)

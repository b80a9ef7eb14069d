"""One sequence of a hybrid model in transformers. Importing this needs torch and transformers."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import cache_utils

from .._protocol import Rows
from .architecture import Architecture

# These go on from their state by several tokens at once, as tests/backends/architectures.py checks.
# Others, such as Mamba 1, would forget the state and give wrong rows with no error.
_TAKE_CHAINS = """
    bailing_hybrid bamba falcon_h1 granitemoehybrid kimi_linear lara_mini lfm2 lfm2_moe mamba2
    nemotron_h olmo_hybrid qwen3_5_moe_text qwen3_5_text qwen3_next qwen4_moe_text qwen4_text zamba2
"""


def takes_chains(architecture: Architecture) -> bool:
    records_states = hasattr(cache_utils.Cache, "get_recurrent_states_to_keep")
    is_known = architecture.config.model_type in _TAKE_CHAINS.split()
    return records_states and is_known and architecture.rope_switch is None


def _only_grows(layer: Any) -> bool:
    """Whether its keys and values have an entry for each token, so that they can be cut."""
    return type(layer) in (
        cache_utils.DynamicLayer,
        cache_utils.LinearAttentionAndFullAttentionLayer,
    ) and bool(layer.is_initialized)


class HybridState:
    """The model's own cache, which records its recurrent state after each token of a draft."""

    most_undone = 16

    def __init__(self, passes: Any, as_rows: Callable[[Any], Rows]) -> None:
        self._passes, self._as_rows = passes, as_rows
        self.cache: Any = None
        self._is_recording = False

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def feed(self, tokens: Sequence[int], past: int, wanted: Sequence[int], undo: int) -> Rows:
        self._end_recording(0)
        if undo and self.cache is not None:
            self.cache.activate_past_recording(recurrent_states_to_keep=undo)
            self._is_recording = True
        logits, self.cache = self._passes.chain(self.cache, tokens, past, wanted)
        return self._as_rows(logits)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def undo(self, count: int, length: int) -> bool:
        # A layer that records nothing has only the state from before the call.
        is_recorded = self._is_recording and all(
            len(layer.recurrent_states_history[index]) > count
            for layer in self.cache.layers
            for index, is_set in getattr(layer, "is_recurrent_states_initialized", {}).items()
            if is_set
        )
        if is_recorded:
            self._end_recording(count)
        return is_recorded

    def _end_recording(self, dropped: int) -> None:
        """While it records, a layer keeps the inputs of every token, and copies its state."""
        if self._is_recording:
            self.cache.crop(-dropped)
            for layer in self.cache.layers:
                if hasattr(layer, "record_past"):
                    layer.record_past, layer.recurrent_states_to_keep = False, 0
            self._is_recording = False

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def save(self) -> Any:
        self._end_recording(0)
        grown = filter(_only_grows, self.cache.layers)
        left_out = {id(part): None for layer in grown for part in (layer.keys, layer.values)}
        return copy.deepcopy(self.cache, left_out)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def restore(self, checkpoint: Any, length: int, source: Any) -> None:
        cache = copy.deepcopy(checkpoint)
        for layer, live in zip(cache.layers, source.cache.layers, strict=True) if cache else ():
            if _only_grows(layer):
                # A layer grows by concatenation, so nothing writes to these.
                layer.keys, layer.values = live.keys[..., :length, :], live.values[..., :length, :]
        self.cache, self._is_recording = cache, False

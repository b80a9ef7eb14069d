"""The calls of a transformers model. Importing this needs torch and transformers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache

from .._protocol import is_chain
from .._sequences import SequenceState
from .architecture import Architecture, check_adapters
from .kv_cache import Run
from .packed import CannotPack, PackedCache


def _exchange(slots: Sequence[tuple[Any, str]], values: Sequence[Any]) -> list[Any]:
    before = [getattr(module, name) for module, name in slots]
    for (module, name), value in zip(slots, values, strict=True):
        setattr(module, name, value)
    return before


def input_device(model: Any) -> Any:
    """The model's own `device` is meta if its first weight is offloaded."""
    return next(
        (each.device for each in model.parameters() if not each.is_meta), torch.device("cpu")
    )


class Passes:
    """Each method returns the logits of the wanted nodes, on the model's device."""

    def __init__(self, model: Any, architecture: Architecture) -> None:
        self.model, self._architecture = model, architecture
        self.packs = architecture.packs
        self.suppressed: list[int] = []
        self._verified = False

    def attend(self, runs: Sequence[Run]) -> Any:
        """One call for all the runs where the model allows it, and else one for each."""
        self._forget_longer(0)
        # Alone, a first chain or one token needs no mask, and transformers' own path is as quick.
        first = runs[0]
        if self.packs and (len(runs) > 1 or (first.cache.length and len(first.tokens) > 1)):
            try:
                return self._packed(runs)
            except CannotPack:
                self.packs = False
                for run in runs:
                    run.cache.cut(run.cache.length)
        return torch.cat([self._alone(run) for run in runs]) if runs[1:] else self._alone(first)

    def _alone(self, run: Run) -> Any:
        inputs = {}
        if not is_chain(run.parents):
            dtype, device = self.model.dtype, input_device(self.model)
            inputs = self._masks(lambda window: run.mask(window, 0, dtype, device)[None, None])
        logits, _ = self._call(run.cache, run.tokens, run.positions, run.wanted, inputs)
        if not any(layer.get_seq_length() > run.cache.length for layer in run.cache.layers):
            raise ValueError(f"{type(self.model).__name__} did not fill the KV cache it was given")
        return logits

    def _packed(self, runs: Sequence[Run]) -> Any:
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for run in runs:
            wanted += [len(tokens) + node for node in run.wanted]
            tokens += run.tokens
            positions += run.positions
        cache = PackedCache(runs, verify=not self._verified)
        dtype, device = self.model.dtype, input_device(self.model)
        inputs = self._masks(lambda window: cache.mask(window, dtype, device))
        logits, _ = self._call(cache, tokens, positions, wanted, inputs)
        cache.finish()
        self._verified = True
        return logits

    def rescaled(self, run: Run) -> Any:
        """Runs a chain with dynamic RoPE's frequencies for exactly its text's length."""
        self._forget_longer(run.cache.length + len(run.tokens))
        return self._alone(run)

    def _forget_longer(self, length: int) -> None:
        """Dynamic RoPE keeps the longest text's frequencies until it sees a short text."""
        longest = max(length, self._architecture.rope_switch or 0)
        for module in self._architecture.dynamic_ropes:
            seen = (value for key, value in vars(module).items() if key.endswith("seq_len_cached"))
            if max(seen) > longest:
                self._call(None, [0], [0], [0], {})

    def recur(self, state: Any, text: SequenceState, wanted: Sequence[int]) -> tuple[Any, Any]:
        """Runs a model on its own kind of cache, which is None at first, and returns that too."""
        model, past = self._architecture, len(text.tokens)
        switch, rows = model.rope_switch, {}
        # Recurrent layers go on from their state only one token at a time.
        start, needed = 0, set(wanted)
        if not past:
            start = len(text.nodes)
            if switch and start > switch:
                # Rows on the two sides of RoPE's switch cannot share a call.
                start = min(wanted, default=start - 1) + 1
            first = [node for node in wanted if node < start]
            logits, state = self.chain(None, text.nodes[:start], 0, first)
            if start == len(text.nodes):
                return logits, state
            rows = dict(zip(first, logits.split(1), strict=False))
        for node in range(start, len(text.nodes)):
            if past + node == switch and not model.dynamic_rope:
                # The whole text goes in again, with RoPE's long frequencies.
                tokens = [*text.tokens, *text.nodes[: node + 1]]
                logits, state = self.chain(None, tokens, 0, [past + node])
            else:
                logits, state = self.chain(state, [text.nodes[node]], past + node, [0])
            if node in needed:
                rows[node] = logits
        return torch.cat([logits[:0], *(rows[node] for node in wanted)]), state

    def chain(
        self, state: Any, tokens: Sequence[int], past: int, wanted: Sequence[int]
    ) -> tuple[Any, Any]:
        """One call, which lends the model's modules any state that it keeps in them.

        Not every model takes several tokens on its state: `recur` suits them all.
        """
        self._forget_longer(past + len(tokens))
        model = self._architecture
        slots, positions = model.module_states, range(past, past + len(tokens))
        if not slots:
            logits, state = self._call(state, tokens, positions, wanted, {})
            if state is None:
                raise ValueError(f"{type(self.model).__name__} returned no cache to go on from")
            return logits, state
        cache, values = state or (DynamicCache(config=self.model.config), [None] * len(slots))
        before = _exchange(slots, values)
        try:
            logits, _ = self._call(cache, tokens, positions, wanted, {})
        finally:
            values = _exchange(slots, before)
        return logits, (cache, values)

    def _masks(self, make: Callable[[int | None], Any]) -> dict[str, Any]:
        masks = {kind: make(window) for kind, window in self._architecture.windows.items()}
        return {"attention_mask": masks if len(masks) > 1 else masks.popitem()[1]}

    def _call(
        self,
        cache: Any,
        tokens: Sequence[int],
        positions: Sequence[int],
        wanted: Sequence[int],
        inputs: dict[str, Any],
    ) -> tuple[Any, Any]:
        arguments, name = self._architecture.arguments, self._architecture.cache_name
        check_adapters(self.model)
        # accelerate would move a tensor to the first device, and the last one takes this index.
        places, selects = np.array(wanted, np.int64), "logits_to_keep" in arguments
        like = {"dtype": torch.long, "device": input_device(self.model)}
        if selects:
            inputs["logits_to_keep"] = places
        if "position_ids" in arguments:
            inputs["position_ids"] = torch.tensor([list(positions)], **like)
        inputs[name] = cache
        # A model that is being trained between passes would apply dropout, or drop its cache.
        modules = self.model.modules() if self.model.training else ()
        modes = [(module, "training") for module in modules]
        before = _exchange(modes, [False] * len(modes))
        try:
            ids = torch.tensor([list(tokens)], **like)
            output = self.model(input_ids=ids, use_cache=True, **inputs)
        finally:
            _exchange(modes, before)
        logits = output.logits[0] if selects else output.logits[0, places]
        if self.suppressed:
            logits[:, self.suppressed] = -torch.inf
        return logits, getattr(output, name, None)

"""A llama.cpp context: its unified KV cache, and the calls that fill it."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .gguf import GgufFile

# The most tokens in one call of llama.cpp.
BATCH = 512


class Token(NamedTuple):
    """`row` is the caller's number for this token's logits, or None if it wants none."""

    id: int
    position: int
    sequences: Sequence[int]
    row: int | None


def _free(api: Any, context: Any, file: GgufFile) -> None:
    """Takes the file too, so that the weights outlive the context."""
    api.llama_free(context)


class LlamaContext:
    """The first `pinned` sequences keep the cells that have left an attention window.

    llama.cpp overwrites such a cell, even with `swa_full`, unless two sequences share it. So each
    of these shares its cells with a twin that is never decoded, and can be cut or copied anywhere.
    """

    def __init__(
        self,
        file: GgufFile,
        cells: int,
        sequences: int,
        threads: int,
        *,
        snapshots: int = 0,
        pinned: int = 0,
        needs_flash_attention: bool = False,
    ) -> None:
        self._api, self._log = file.api, file.log
        api = file.api
        self._window: int = api.llama_model_n_swa(file.model)
        self._twins = {each: sequences + each for each in range(pinned if self._window else 0)}
        # The sequences that have changed since they were last pinned.
        self._changed: set[int] = set()
        self._vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(file.model))
        params = api.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_ubatch = cells, BATCH, BATCH
        params.n_seq_max, params.n_rs_seq = sequences + len(self._twins), snapshots
        params.kv_unified = params.swa_full = True
        params.n_threads = params.n_threads_batch = threads
        is_float32 = file.metadata("general.file_type") == str(api.LLAMA_FTYPE_ALL_F32)
        if is_float32 and not needs_flash_attention:
            # Whoever chose float32 weights wants logits that do not move with a step's width.
            params.type_k = params.type_v = api.GGML_TYPE_F32
            params.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self._log.take_errors()
        self._context = api.llama_init_from_model(file.model, params)
        if not self._context:
            raise MemoryError(
                f"llama.cpp cannot make a KV cache of {cells} tokens: {self._log.take_errors()}"
            )
        weakref.finalize(self, _free, api, self._context, file).atexit = False
        self._memory = api.llama_get_memory(self._context)
        if not self._memory:
            raise ValueError("the file must hold a causal language model, got one with no KV cache")
        # How many tokens a recurrent state can undo: 0 if its architecture takes no snapshots.
        self.snapshots: int = api.llama_n_rs_seq(self._context)
        # The batch points into these arrays, so that each is filled in one assignment.
        self._ids, self._positions, self._counts = np.zeros((3, BATCH), np.int32)
        self._wanted = np.zeros(BATCH, np.int8)
        self._sequences = np.zeros(BATCH * sequences, np.int32)
        self._starts = np.zeros(BATCH, np.uintp)
        self._batch, kinds = api.llama_batch(), dict(api.llama_batch._fields_)
        arrays: dict[str, Any] = {
            "token": self._ids,
            "pos": self._positions,
            "n_seq_id": self._counts,
            "seq_id": self._starts,
            "logits": self._wanted,
        }
        for name, array in arrays.items():
            setattr(self._batch, name, ctypes.cast(array.ctypes.data, kinds[name]))

    def decode(self, tokens: Sequence[Token]) -> np.ndarray[Any, Any]:
        """Caches the tokens, and returns their wanted rows, which are valid until the next call."""
        if len(tokens) <= BATCH:
            return self._decode(tokens)
        parts = (tokens[first : first + BATCH] for first in range(0, len(tokens), BATCH))
        return np.concatenate([self._decode(part).copy() for part in parts])

    def _decode(self, tokens: Sequence[Token]) -> np.ndarray[Any, Any]:
        ids, positions, sequences, rows = zip(*tokens, strict=True)
        self._batch.n_tokens = count = len(tokens)
        self._ids[:count], self._positions[:count] = ids, positions
        self._wanted[:count] = wanted = [row is not None for row in rows]
        self._counts[:count] = counts = np.array([len(owners) for owners in sequences])
        self._sequences[: counts.sum()] = [owner for owners in sequences for owner in owners]
        self._starts[:count] = self._sequences.ctypes.data + 4 * (counts.cumsum() - counts)
        if self._twins:
            self._pin()
            self._changed.update(*sequences)
        self._log.take_errors()
        if status := self._api.llama_decode(self._context, self._batch):
            cause = "its KV cache is full" if status == 1 else self._log.take_errors()
            raise RuntimeError(
                f"llama.cpp failed with status {status} on {count} nodes after "
                f"{min(positions)} tokens: {cause}"
            )
        if not any(wanted):
            return np.empty((0, self._vocab_size), np.float32)
        address = ctypes.addressof(self._api.llama_get_logits(self._context).contents)
        memory = (ctypes.c_float * (sum(wanted) * self._vocab_size)).from_address(address)
        memory.owner = self
        return np.frombuffer(memoryview(memory).cast("B"), np.float32).reshape(-1, self._vocab_size)

    def _pin(self) -> None:
        for sequence in self._changed & self._twins.keys():
            twin = self._twins[sequence]
            first, end = (
                self._api.llama_memory_seq_pos_max(self._memory, each) + 1
                for each in (twin, sequence)
            )
            # A cell leaves no window, sliding or chunked, before the next multiple of its size.
            if first // self._window < end // self._window:
                self._api.llama_memory_seq_cp(self._memory, sequence, twin, first, -1)
        self._changed.clear()

    def has_lost_cells(self, sequence: int) -> bool:
        """Whether llama.cpp has overwritten some of a sequence that is not pinned."""
        return bool(self._window and self._api.llama_memory_seq_pos_min(self._memory, sequence))

    def share(self, source: int, target: int, start: int = -1, end: int = -1) -> None:
        """Adds the source's cells at these positions to the target. No keys are copied."""
        self._changed.add(target)
        self._api.llama_memory_seq_cp(self._memory, source, target, start, end)

    def remove(self, sequence: int, start: int) -> None:
        if sequence in self._twins:
            self._changed.add(sequence)
            self._api.llama_memory_seq_rm(self._memory, self._twins[sequence], start, -1)
        if not self._api.llama_memory_seq_rm(self._memory, sequence, start, -1):
            raise RuntimeError("llama.cpp cannot roll this model back")

    def recurrent_state(self, sequence: int) -> Any:
        """A copy of all but the KV cache."""
        api, part = self._api, self._api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        size = api.llama_state_seq_get_size_ext(self._context, sequence, part)
        data = (ctypes.c_uint8 * size)()
        if not api.llama_state_seq_get_data_ext(self._context, data, size, sequence, part):
            raise RuntimeError("llama.cpp cannot save this model's state")
        return data

    def set_recurrent_state(self, sequence: int, data: Any) -> None:
        api, part = self._api, self._api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        if not api.llama_state_seq_set_data_ext(self._context, data, len(data), sequence, part):
            raise RuntimeError("llama.cpp cannot restore this model's state")

    def clear(self) -> None:
        self._api.llama_memory_clear(self._memory, True)

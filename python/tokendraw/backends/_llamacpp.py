"""A backend on llama.cpp. Sequence 0 holds the cached text, and each leaf of a tree has its own."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _native
from .._text.tokenizer import Tokenizer
from ._gguf import GgufFile, GgufTokenizer
from ._protocol import Backend, Rows, Support, check_length, check_path, checked_depths

_SEQUENCES = 64
# The most tokens in one call of llama.cpp, and the cache's room for branches past a full context.
_BATCH = 512


def _free(api: Any, context: Any, batch: Any, file: GgufFile) -> None:
    """Takes the file too, so that the weights outlive the context."""
    api.llama_batch_free(batch)
    api.llama_free(context)


class LlamaCppBackend:
    def __init__(self, file: GgufFile, context_length: int | None, threads: int) -> None:
        self._api = api = file.api
        tokenizer = GgufTokenizer(file)
        self.tokenizer: Tokenizer | None = tokenizer
        self.vocab_size = len(tokenizer)
        self.eos_tokens: Sequence[int] = [
            token
            for token in range(self.vocab_size)
            if api.llama_vocab_is_eog(tokenizer.vocab, token)
        ]
        context_length = context_length or min(
            api.llama_model_n_ctx_train(file.model) or 4096, 4096
        )
        self.context_length: int | None = context_length
        stateful = api.llama_model_is_recurrent(file.model) or api.llama_model_is_hybrid(file.model)
        self.supports: Support = "append" if stateful else "tree"
        if (
            api.llama_model_has_encoder(file.model)
            or file.metadata(f"{file.metadata('general.architecture')}.attention.causal") == "false"
        ):
            raise ValueError("the file must hold a causal language model, got an encoder")

        params = api.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_ubatch = context_length + _BATCH, _BATCH, _BATCH
        params.n_seq_max = 1 if stateful else _SEQUENCES
        params.kv_unified = params.swa_full = True
        params.n_threads = params.n_threads_batch = threads
        if file.metadata("general.file_type") == str(api.LLAMA_FTYPE_ALL_F32):
            # Whoever chose float32 weights wants logits that do not move with a step's width.
            params.type_k = params.type_v = api.GGML_TYPE_F32
            params.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self._context = api.llama_init_from_model(file.model, params)
        if not self._context:
            raise MemoryError(f"llama.cpp cannot make a context of {context_length} tokens")
        self._memory = api.llama_get_memory(self._context)
        self._batch = api.llama_batch_init(_BATCH, 0, _SEQUENCES)
        weakref.finalize(self, _free, api, self._context, self._batch, file).atexit = False
        self._length = 0
        # The nodes of the last forward, the sequences of those still in the cache, and how many
        # sequences may hold any.
        self._tokens: list[int] = []
        self._parents: list[int] = []
        self._owners: dict[int, list[int]] = {}
        self._in_use = 0

    def forward(self, tokens: Sequence[int], parents: Sequence[int], wanted: Sequence[int]) -> Rows:
        depths = checked_depths(self, self._length, tokens, parents, wanted)
        self.truncate(self._length)
        self._tokens, self._parents = list(tokens), list(parents)
        leaves = sorted(set(range(len(tokens))) - set(parents))
        rows: dict[int, Any] = {}
        for first in range(0, len(leaves), _SEQUENCES):
            self._decode(leaves[first : first + _SEQUENCES], depths, set(wanted), rows)
        return [rows[node] for node in wanted]

    def _decode(
        self, leaves: list[int], depths: Any, wanted: set[int], rows: dict[int, Any]
    ) -> None:
        """Puts the paths to `leaves` in the cache in place of any others, and adds to `rows`."""
        self._drop_nodes(self._length)
        owners: dict[int, list[int]] = {}
        for sequence, node in enumerate(leaves):
            self._in_use = sequence + 1
            if sequence:
                self._api.llama_memory_seq_cp(self._memory, 0, sequence, -1, -1)
            while node >= 0:
                owners.setdefault(node, []).append(sequence)
                node = self._parents[node]
        nodes, batch = sorted(owners), self._batch
        for first in range(0, len(nodes), _BATCH):
            # The next call reuses the memory of the rows so far.
            rows.update({node: row.copy() for node, row in rows.items() if row.base is not None})
            part = nodes[first : first + _BATCH]
            batch.n_tokens = len(part)
            for place, node in enumerate(part):
                batch.token[place] = self._tokens[node]
                batch.pos[place] = self._length + depths[node]
                batch.logits[place], batch.n_seq_id[place] = node in wanted, len(owners[node])
                for slot, sequence in enumerate(owners[node]):
                    batch.seq_id[place][slot] = sequence
            if status := self._api.llama_decode(self._context, batch):
                raise RuntimeError(
                    f"llama.cpp failed with status {status} on {len(nodes)} nodes after "
                    f"{self._length} tokens"
                )
            rows.update(
                {node: self._row(place) for place, node in enumerate(part) if node in wanted}
            )
        self._owners = owners

    def _row(self, place: int) -> Any:
        address = ctypes.addressof(self._api.llama_get_logits_ith(self._context, place).contents)
        memory = (ctypes.c_float * self.vocab_size).from_address(address)
        memory.owner = self  # type: ignore[attr-defined]
        return np.frombuffer(memoryview(memory).cast("B"), dtype=np.float32)

    def _remove(self, sequence: int, start: int) -> None:
        if not self._api.llama_memory_seq_rm(self._memory, sequence, start, -1):
            raise RuntimeError("llama.cpp cannot roll this model back")

    def _drop_nodes(self, length: int) -> None:
        for sequence in range(1, self._in_use):
            self._remove(sequence, 0)
        if self.supports != "append":
            self._remove(0, length)
        self._in_use, self._owners = 0, {}

    def keep(self, path: Sequence[int]) -> None:
        check_path(self, path, self._parents)
        if path and path[-1] not in self._owners:
            # The tree had more leaves than there are sequences, and this path made way for others.
            self._decode([path[-1]], dict(zip(path, range(len(path)), strict=True)), set(), {})
        if path and (sequence := self._owners[path[-1]][0]):
            self._remove(0, self._length)
            self._api.llama_memory_seq_cp(self._memory, sequence, 0, self._length, -1)
        self._drop_nodes(self._length + len(path))
        self._length, self._parents = self._length + len(path), []

    def truncate(self, length: int) -> None:
        check_length(self, length, self._length + len(self._parents) * (self.supports == "append"))
        if length == 0:
            self._api.llama_memory_clear(self._memory, self.supports == "append")
        if length < self._length or self._parents:
            self._drop_nodes(length)
        self._length, self._parents = length, []


def from_gguf(
    path: str | os.PathLike[str],
    *,
    context_length: int | None = None,
    threads: int | None = None,
    gpu_layers: int = 0,
    check: bool = True,
) -> Backend:
    """A llama.cpp backend for a GGUF file, with its own tokenizer, chat template and end tokens.

    The context is the model's own, up to 4,096 unless `context_length` says more. `check` first
    opens the file in another process, since llama.cpp aborts on some damaged files.
    """
    for name, value, most in (
        ("context_length", context_length, _native.MAX_HISTORY),
        ("threads", threads, 512),
    ):
        if value is not None and not 1 <= _native.checked_count(name, value) <= most:
            raise ValueError(f"{name} must be from 1 to {most}, got {value}")
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    file = GgufFile(os.fspath(path), gpu_layers=gpu_layers, check=check)
    # Past a few, half of the cores are likely to be hyper-threads, which only slow it.
    return LlamaCppBackend(file, context_length, threads or max(min(cores, 4), cores // 2))

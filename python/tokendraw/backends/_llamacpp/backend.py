"""A backend on llama.cpp. Texts and the leaves of their trees are sequences of one KV cache."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from ... import _native
from .. import _costs
from .._checkpoints import CheckpointedBackend, State
from .._protocol import BatchBackend, Feed, Rows, Support
from .._sequences import MAX_SEQUENCES, CheckedBackend, check_sizes
from .context import BATCH, LlamaContext, Token
from .gguf import GgufFile, GgufTokenizer
from .hybrid import SNAPSHOTS, LlamaState

# A tree's first leaf uses its text's sequence. Other leaves borrow one of these.
_SPARE = range(MAX_SEQUENCES, MAX_SEQUENCES + 64)


class _Branches(NamedTuple):
    """The paths to some leaves of one text's tree."""

    sequence: int
    leaves: Sequence[int]


class _GgufBackend(CheckedBackend):
    costs: dict[int, float]

    def __init__(self, file: GgufFile, context_length: int, cache_tokens: int) -> None:
        super().__init__()
        api = file.api
        self.tokenizer = tokenizer = GgufTokenizer(file)
        self.vocab_size = len(tokenizer)
        self.eos_tokens = [
            token
            for token in range(self.vocab_size)
            if api.llama_vocab_is_eog(tokenizer.vocab, token)
        ]
        self.sampling_defaults = file.sampling_defaults()
        self._suppressed = tokenizer.suppressed_tokens()
        self.context_length, self.cache_tokens = context_length, cache_tokens
        if (
            api.llama_model_has_encoder(file.model)
            or file.metadata(f"{file.metadata('general.architecture')}.attention.causal") == "false"
        ):
            raise ValueError("the file must hold a causal language model, got an encoder")


class LlamaCppHybridBackend(_GgufBackend, CheckpointedBackend):
    def __init__(
        self, file: GgufFile, context_length: int, cache_tokens: int, threads: int
    ) -> None:
        super().__init__(file, context_length, cache_tokens)
        # llama.cpp allocates the state of every sequence up front, and one can take 100 MB.
        self.max_sequences = 1
        self._context = LlamaContext(file, cache_tokens + BATCH, 1, threads, snapshots=SNAPSHOTS)

    def _new_state(self) -> State:
        return LlamaState(self._context, self._suppressed)


class LlamaCppBackend(_GgufBackend):
    supports: Support

    def __init__(
        self, file: GgufFile, context_length: int, cache_tokens: int, threads: int
    ) -> None:
        super().__init__(file, context_length, cache_tokens)
        # The extra cells are for the branches of a tree on a full context.
        cells = cache_tokens + BATCH
        if file.metadata("general.architecture") == "minimax-m3":
            # In any other context llama.cpp runs this model's sparse attention as dense attention.
            self.supports, self.max_sequences = "chain", 1
            self._context = LlamaContext(file, cells, 1, threads, needs_flash_attention=True)
        else:
            self.supports = "tree"
            self._context = LlamaContext(file, cells, _SPARE.stop, threads, pinned=MAX_SEQUENCES)
        # For each text, the sequences that hold each of its cached nodes, and those it borrowed.
        self._owners: dict[int, dict[int, list[int]]] = {}
        self._borrowed: dict[int, list[int]] = {}

    def _run(self, feeds: Sequence[Feed]) -> Rows:
        places: dict[tuple[int, int], int] = {}
        for feed in feeds:
            for node in feed.wanted:
                places.setdefault((feed.sequence, node), len(places))
        order = [places[feed.sequence, node] for feed in feeds for node in feed.wanted]
        groups = self._groups(feeds)
        rows: dict[int, Any] = {}
        for group in groups:
            tokens = self._place(group, places)
            block = self._context.decode(tokens)
            if self._suppressed:
                block[:, self._suppressed] = -math.inf
            given = [token.row for token in tokens if token.row is not None]
            if len(groups) == 1 and given == order:
                return block
            # The next call reuses the memory of these rows.
            rows.update(zip(given, block.copy(), strict=True))
        return [rows[place] for place in order]

    def _groups(self, feeds: Sequence[Feed]) -> list[list[_Branches]]:
        """Splits a pass where its leaves outnumber the spare sequences."""
        groups: list[list[_Branches]] = [[]]
        spare = len(_SPARE)
        for feed in feeds:
            parents = self._texts[feed.sequence].parents
            leaves = sorted(set(range(len(parents))) - set(parents))
            for first in range(0, len(leaves), len(_SPARE) + 1):
                part = leaves[first : first + len(_SPARE) + 1]
                if first or len(part) - 1 > spare:
                    groups.append([])
                    spare = len(_SPARE)
                groups[-1].append(_Branches(feed.sequence, part))
                spare -= len(part) - 1
        return groups

    def _place(self, group: list[_Branches], rows: dict[tuple[int, int], int]) -> list[Token]:
        """Gives each leaf a sequence, in place of earlier nodes where it must."""
        for sequence, _ in group:
            if sequence in self._owners:
                self._cut(sequence, len(self._texts[sequence].tokens))
        needed, spare = sum(len(leaves) - 1 for _, leaves in group), []
        if needed:
            if needed + sum(map(len, self._borrowed.values())) > len(_SPARE):
                for sequence in list(self._borrowed):
                    self._give_back(sequence)
            spare = sorted(set(_SPARE).difference(*self._borrowed.values()), reverse=True)
        tokens = []
        for sequence, leaves in group:
            text = self._texts[sequence]
            owners = self._owners[sequence] = {}
            borrowed = self._borrowed[sequence] = [spare.pop() for _ in leaves[1:]]
            for other in borrowed:
                self._context.share(sequence, other)
            for owner, leaf in zip([sequence, *borrowed], leaves, strict=True):
                for node in text.path_to(leaf):
                    owners.setdefault(node, []).append(owner)
            past = len(text.tokens)
            tokens += [
                Token(text.nodes[node], past + text.depths[node], held, rows.get((sequence, node)))
                for node, held in sorted(owners.items())
            ]
        return tokens

    def _give_back(self, sequence: int) -> None:
        """Frees the sequences that a text borrowed. Only the path to its first leaf stays."""
        if borrowed := self._borrowed.get(sequence):
            self._owners[sequence] = {
                node: [sequence]
                for node, owners in self._owners[sequence].items()
                if owners[0] == sequence
            }
            for other in borrowed:
                self._context.remove(other, 0)
        self._borrowed.pop(sequence, None)

    def _keep(self, sequence: int, path: Sequence[int]) -> None:
        past = len(self._texts[sequence].tokens)
        owners = self._owners.get(sequence, {}).get(path[-1]) if len(path) else [sequence]
        if not owners or (owners[0] != sequence and self._context.has_lost_cells(owners[0])):
            # The pass took several calls, and some of this path made way for a later one.
            self._context.decode(self._place([_Branches(sequence, [path[-1]])], {}))
        if len(path) and (owner := self._owners[sequence][path[-1]][0]) != sequence:
            self._context.remove(sequence, past)
            self._context.share(owner, sequence, past)
        if len(path) < len(self._texts[sequence].nodes):
            self._cut(sequence, past + len(path))
        self._owners.pop(sequence, None)

    def _cut(self, sequence: int, length: int) -> None:
        self._give_back(sequence)
        self._context.remove(sequence, length)
        self._owners.pop(sequence, None)

    def _copy(self, source: int, target: int, length: int) -> None:
        self._context.share(source, target, 0, length)


def _short_rope_override(
    file: GgufFile, context_length: int, cache_tokens: int
) -> tuple[str, int] | None:
    """llama.cpp uses LongRoPE's long factors if its whole cache exceeds the original context. Only
    a text's context should decide that, so we move the threshold past our larger cache."""
    scaling = f"{file.metadata('general.architecture')}.rope.scaling"
    key = f"{scaling}.original_context_length"
    # llama.cpp rounds its cache up to a multiple of 256 cells.
    original, cells = int(file.metadata(key) or 0), cache_tokens + BATCH + 256
    # YaRN computes its frequencies from that same number.
    if context_length <= original < cells and file.metadata(f"{scaling}.type") != "yarn":
        return key, cells
    return None


def from_gguf(
    path: str | os.PathLike[str],
    *,
    context_length: int | None = None,
    threads: int | None = None,
    gpu_layers: int = 0,
    check: bool = True,
    cache_tokens: int | None = None,
) -> BatchBackend:
    """A llama.cpp backend for a GGUF file, with its own tokenizer, chat template and end tokens.

    The context is the model's own, up to 4,096 unless `context_length` says more. `check` first
    opens the file in another process, since llama.cpp aborts on some damaged files. `cache_tokens`
    is the room that all texts share in the KV cache: by default, and at least, one context.
    """
    check_sizes(
        context_length=(context_length, _native.MAX_HISTORY),
        cache_tokens=(cache_tokens, _native.MAX_HISTORY),
        threads=(threads, 512),
    )
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    file = GgufFile(os.fspath(path), gpu_layers=gpu_layers, check=check)
    # Past a few, half of the cores are likely to be hyper-threads, which only slow it.
    context_length = context_length or min(
        file.api.llama_model_n_ctx_train(file.model) or 4096, 4096
    )
    cache_tokens = cache_tokens or context_length
    if cache_tokens < context_length:
        raise ValueError(
            f"cache_tokens must be at least the context of {context_length}, got {cache_tokens}"
        )
    if override := _short_rope_override(file, context_length, cache_tokens):
        del file
        file = GgufFile(os.fspath(path), gpu_layers=gpu_layers, check=False, override=override)
    threads = threads or max(min(cores, 4), cores // 2)
    api, model = file.api, file.model
    has_state = api.llama_model_is_recurrent(model) or api.llama_model_is_hybrid(model)
    kind = LlamaCppHybridBackend if has_state else LlamaCppBackend
    backend = kind(file, context_length, cache_tokens, threads)
    is_offloaded = (
        api.llama_supports_gpu_offload() and not 0 <= gpu_layers < api.llama_model_n_layer(model)
    )
    curve = _costs.ACCELERATOR if is_offloaded else _costs.llama_cpp(threads)
    backend.costs = _costs.in_seconds(curve, api.llama_model_size(model))
    return backend

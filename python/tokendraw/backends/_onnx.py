"""A backend on ONNX Runtime, through onnxruntime-genai: one text, fed as chains."""

import errno
import json
import mmap
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import _native
from .._extras import require
from . import _costs, _transformers
from ._protocol import BatchBackend, Feed, Rows
from ._sequences import CheckedBackend, SequenceState, check_sizes

CONFIG = "genai_config.json"
# The graph computes a row for every token that it is fed, so this bounds their memory.
_CHUNK = 128
# The tokens that are fed to try a model out.
_PROBED = 3


class OnnxBackend(CheckedBackend):
    def __init__(self, folder: str, context_length: int | None, threads: int | None) -> None:
        super().__init__()
        self._api = api = _runtime()
        self.max_sequences, self._generator = 1, None
        try:
            with open(os.path.join(folder, CONFIG), "rb") as file:
                described = json.load(file)["model"]
            self.vocab_size, ends = int(described["vocab_size"]), described.get("eos_token_id", [])
            self.eos_tokens = [ends] if isinstance(ends, int) else list(ends)
            longest, decoder = int(described["context_length"]), described["decoder"]
            switch = _rope_switch(folder, decoder) or longest
            self.context_length = context_length or min(longest, switch, 4096)
            if "encoder" in described:
                raise ValueError("it must hold a causal language model, and has an encoder")
            if self.context_length > longest:
                raise ValueError(f"context_length must be at most {longest}, got {context_length}")
            if self.context_length > switch:
                raise ValueError(
                    f"context_length must be at most {switch}, got {context_length}: past that, "
                    "LongRoPE changes its factors, and the cached keys would keep the old ones"
                )
            # A generator at its `max_length` is done, and a cache must hold a whole window.
            window = decoder.get("sliding_window", {}).get("window_size", 0)
            self._max_length = max(self.context_length + 1, _PROBED + 1, window)
            config = api.Config(folder)
            config.overlay(json.dumps(_overlay(decoder, self._max_length, threads)))
            self._model = api.Model(config)
            self._probe(decoder)
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            reason = f"{CONFIG} lacks {error}" if isinstance(error, KeyError) else error
            if isinstance(error, json.JSONDecodeError):
                reason = f"{CONFIG} is not JSON: {error}"
            raise ValueError(f"cannot load the ONNX model in {folder}: {reason}") from error
        self.tokenizer = _load_tokenizer(folder)
        weight_bytes = sum(file.stat().st_size for file in Path(folder).glob("*.onnx*"))
        self.costs = _costs.in_seconds(_costs.ONNX, weight_bytes)

    def _probe(self, decoder: dict[str, Any]) -> None:
        """Finds out whether the graph gives every token's row, and whether the runtime rewinds."""
        generator = self._new_generator()
        generator.append_tokens([0, 0])
        _, rows, width = generator.get_output("logits").shape
        if width < self.vocab_size:
            raise ValueError(f"its vocab_size is {self.vocab_size}, and a row has {width} logits")
        self._has_all_rows = rows == 2
        # Some execution providers, such as DirectML, refuse a second call.
        generator.append_tokens([0])
        # A state that is not a KV cache would stay where it is.
        names = " ".join(decoder.get("inputs", ()))
        self._rewinds = "conv" not in names and "recurrent" not in names
        try:
            generator.rewind_to(1)
        except RuntimeError:
            self._rewinds = False
        self.supports = "chain" if self._rewinds and self._has_all_rows else "append"
        self._why_plain = (
            "its graph was built with prune_lm_head, and gives only the last token's row"
            if self._rewinds
            else "onnxruntime-genai does not rewind its state"
        )

    def _new_generator(self) -> Any:
        params = self._api.GeneratorParams(self._model)
        params.set_search_options(max_length=self._max_length, num_beams=1, batch_size=1)
        return self._api.Generator(self._model, params)

    def _run(self, feeds: Sequence[Feed]) -> Rows:
        (feed,), text = feeds, self._texts[0]
        # If the pass fails, nothing is known of this generator, and the next one starts afresh.
        generator, self._generator = self._generator, None
        tokens, lag = list(text.nodes), 0
        if generator is None:
            generator = self._new_generator()
            tokens, lag = text.tokens + tokens, len(text.tokens)
        wanted = {lag + node for node in feed.wanted}
        ends = {*range(_CHUNK, len(tokens), _CHUNK), len(tokens)}
        ends |= set() if self._has_all_rows else {place + 1 for place in wanted}
        rows: dict[int, Any] = {}
        start = 0
        for end in sorted(ends):
            generator.append_tokens(tokens[start:end])
            if places := wanted.intersection(range(start, end)):
                block = generator.get_output("logits")[0]
                rows |= {place: block[place - end] for place in places}
            start = end
        self._generator = generator
        return [rows[lag + node] for node in feed.wanted]

    def _reaches(self, text: SequenceState, length: int) -> bool:
        return self._rewinds or super()._reaches(text, length)

    def _keep(self, sequence: int, path: Sequence[int]) -> None:
        if len(path) < len(self._texts[0].nodes):
            self._cut(0, len(self._texts[0].tokens) + len(path))

    def _cut(self, sequence: int, length: int) -> None:
        generator, self._generator = self._generator, None
        if generator is not None and self._rewinds:
            generator.rewind_to(length)
            self._generator = generator


def _runtime() -> Any:
    """onnxruntime-genai, whose telemetry is off unless the user has set its variable."""
    is_chosen = "ORT_DISABLE_TELEMETRY" in os.environ
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    api = require("onnxruntime_genai", "onnx")
    if not is_chosen:
        # An earlier import may have read the variable already.
        api.disable_telemetry_events()
    return api


def _rope_switch(folder: str, decoder: dict[str, Any]) -> int | None:
    """The longest text that has LongRoPE's short factors, in a model that has others too."""
    # For a provider with no If operator, the model builder writes that length among its options.
    options = json.dumps(decoder.get("session_options")).encode()
    found = re.search(rb'(?i)rotary_?cache_?concat_?offset": "(\d+)', options)
    path = Path(folder, decoder.get("filename", ""))
    if not found and path.is_file():
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as graph:
            # Else it names a constant, the last input of the node that picks the factors.
            if (end := graph.find(b"_caches_subgraph/Greater")) >= 0:
                found = re.search(rb"(?s)/(\d+)\x12./model/\w+$", graph[max(end - 64, 0) : end])
                if not found:
                    raise ValueError("it has LongRoPE, and does not say where the factors change")
    return int(found[1]) if found else None


def _load_tokenizer(folder: str) -> Any:
    require("transformers", "onnx")
    # Without this file transformers would make up an empty tokenizer.
    if not os.path.isfile(path := os.path.join(folder, "tokenizer.json")):
        raise FileNotFoundError(errno.ENOENT, "cannot load the tokenizer", path)
    try:
        return _transformers.load_tokenizer(folder)
    except OSError as error:
        raise OSError(f"cannot load the tokenizer in {folder}: {error.__cause__}") from error


def _overlay(decoder: dict[str, Any], max_length: int, threads: int | None) -> dict[str, Any]:
    """What we change in the folder's config."""
    changes: dict[str, Any] = {}
    if "sliding_window" in decoder:
        # The runtime would evict the keys that leave the window, and could then not rewind.
        changes["sliding_window"] = decoder["sliding_window"] | {"cache_slack": max_length}
    if threads:
        changes["session_options"] = {"intra_op_num_threads": threads}
    # The runtime would split a call into chunks of its own, and keep only the last one's rows.
    return {
        "model": {"context_length": max_length, "decoder": changes},
        "search": {"chunk_size": 0},
    }


def from_onnx(
    folder: str | os.PathLike[str], *, context_length: int | None = None, threads: int | None = None
) -> BatchBackend:
    """An ONNX Runtime backend for a folder that onnxruntime-genai's model builder wrote.

    The context is the model's own, up to 4,096 unless `context_length` says more: the KV cache is
    allocated whole. The folder's config names the execution provider. The runtime's telemetry is
    turned off, unless `ORT_DISABLE_TELEMETRY` is set.
    """
    check_sizes(context_length=(context_length, _native.MAX_HISTORY), threads=(threads, 512))
    if not is_onnx_folder(name := os.fspath(folder)):
        refuse_bare_graphs(name)
        raise FileNotFoundError(errno.ENOENT, f"no model folder with a {CONFIG}", name)
    return OnnxBackend(name, context_length, threads)


def refuse_bare_graphs(name: str) -> None:
    """Explains a folder whose only weights are ONNX graphs, as those of onnx-community are."""
    folder = Path(name)
    if any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin")):
        return
    graphs = [graph for depth in range(4) for graph in sorted(folder.glob("*/" * depth + "*.onnx"))]
    if usable := [str(graph.parent) for graph in graphs if is_onnx_folder(str(graph.parent))]:
        raise ValueError(f"{name} has no {CONFIG}: name an ONNX folder in it, such as {usable[0]}")
    if graphs:
        raise ValueError(
            f"{name} has ONNX graphs, and no {CONFIG} to run them by: "
            "export the model with onnxruntime-genai's model builder"
        )


def is_onnx_folder(name: str) -> bool:
    return os.path.isfile(os.path.join(name, CONFIG))

"""A backend on a transformers causal language model, with a KV cache for each sequence."""

import copy
from collections.abc import Sequence
from typing import Any

from .._extras import require
from .._text.tokenizer import Tokenizer
from ._architecture import Architecture
from ._protocol import Backend, BatchBackend, Feed, Rows
from ._sequences import CheckedBackend


class _DeviceRows:
    """Logits that stay on their device until a row is read."""

    def __init__(self, logits: Any) -> None:
        self._logits = logits

    def __len__(self) -> int:
        return len(self._logits)

    def __getitem__(self, row: int) -> Any:
        return self._logits[row].cpu()


class TransformersBackend(CheckedBackend):
    def __init__(self, model: Any, tokenizer: Tokenizer | None) -> None:
        super().__init__()
        self._torch = require("torch", "transformers")
        require("transformers", "transformers")
        from ._passes import Passes

        if not isinstance(model, self._torch.nn.Module) or not hasattr(model, "config"):
            raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
        if model.config.is_encoder_decoder or model.get_output_embeddings() is None:
            raise ValueError(f"model must be a causal language model, got {type(model).__name__}")
        architecture = Architecture(model)
        self._passes, self.tokenizer = Passes(model.eval(), architecture), tokenizer
        self.supports, self.context_length = architecture.supports, architecture.context_length
        self.vocab_size = model.get_output_embeddings().weight.shape[0]
        ends = getattr(model.generation_config, "eos_token_id", None)
        ends = getattr(tokenizer, "eos_token_id", None) if ends is None else ends
        self.eos_tokens = [ends] if isinstance(ends, int) else list(ends or ())
        # A sequence has a cache of ours, or the model's own if that cannot roll back.
        self._caches: dict[int, Any] = {}
        self._states: dict[int, Any] = {}

    @property
    def model(self) -> Any:
        return self._passes.model

    @model.setter
    def model(self, model: Any) -> None:
        self._passes.model = model

    def _run(self, feeds: Sequence[Feed]) -> Rows:
        torch = self._torch
        with torch.inference_mode():
            if self.can_roll_back:
                logits = self._attend(feeds)
            else:
                logits = torch.cat([self._recur(feed) for feed in feeds])
        if not logits.is_cpu:
            # Wait for the pass here, so that its time counts as the backend's.
            logits[:1, :1].cpu()
            return _DeviceRows(logits)
        rows: Rows = logits if logits.dtype == torch.bfloat16 else logits.numpy()
        return rows

    def _attend(self, feeds: Sequence[Feed]) -> Any:
        from ._kv_cache import KVCache, Run

        runs = []
        for feed in feeds:
            text = self._texts[feed.sequence]
            if feed.sequence not in self._caches:
                self._caches[feed.sequence] = KVCache()
            positions = [len(text.tokens) + depth for depth in text.depths]
            nodes = text.nodes, text.parents, text.depths
            runs.append(Run(self._caches[feed.sequence], *nodes, positions, feed.wanted))
        return self._passes.attend(runs)

    def _recur(self, feed: Feed) -> Any:
        text, state = self._texts[feed.sequence], self._states.get(feed.sequence)
        logits, state = self._passes.recur(state, len(text.tokens), text.nodes, feed.wanted)
        self._states[feed.sequence] = state
        return logits

    def _keep(self, sequence: int, path: Sequence[int]) -> None:
        if sequence in self._caches:
            self._caches[sequence].keep(path)

    def _cut(self, sequence: int, length: int) -> None:
        if length == 0:
            self._caches.pop(sequence, None)
            self._states.pop(sequence, None)
        else:
            self._caches[sequence].cut(length)

    def _copy(self, source: int, target: int, length: int) -> None:
        if source in self._caches:
            self._caches[target] = self._caches[source].prefix(length)
        else:
            with self._torch.inference_mode():
                self._states[target] = copy.deepcopy(self._states[source])


def from_transformers(hf_model: Any, tokenizer: Tokenizer | None = None) -> BatchBackend:
    """A backend for a transformers causal language model, which it puts in eval mode.

    The model stays on its device. Without a tokenizer, prompts must be ids and texts are empty.
    """
    return TransformersBackend(hf_model, tokenizer)


def load_tokenizer(name: str) -> Any:
    return _from_pretrained("AutoTokenizer", name)


def load(name: str, dtype: Any, device: str | None = None) -> Backend:
    torch = require("torch", "transformers")
    resolved = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if dtype != "auto" and not (isinstance(resolved, torch.dtype) and resolved.is_floating_point):
        raise ValueError(f'dtype must be "float32", "bfloat16", "float16" or "auto", got {dtype!r}')
    model = _from_pretrained("AutoModelForCausalLM", name, dtype=resolved or dtype)
    try:
        model = model.to(device) if device else model
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"cannot use the device {device!r}: {error}") from error
    return from_transformers(model, load_tokenizer(name))


def _from_pretrained(kind: str, name: str, **options: Any) -> Any:
    loader = getattr(require("transformers", "transformers"), kind)
    try:
        return loader.from_pretrained(name, **options)
    except Exception as error:
        # The hub, safetensors and the config parser each have errors of their own.
        reason = str(error).strip().split("\n")[0]
        raise OSError(f"cannot load the model {name!r}: {reason}") from error

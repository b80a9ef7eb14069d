"""A backend on a transformers causal language model, with a KV cache for each sequence."""

import copy
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..._extras import require
from ..._sampling.device import DeviceLogits
from ..._text.tokenizer import Tokenizer
from .. import _costs
from .._checkpoints import CheckpointedBackend, State
from .._protocol import Backend, BatchBackend, Feed, Rows, Support
from .._sequences import CheckedBackend, SequenceState
from .._weights import WeightWatch
from .architecture import Architecture

# What vLLM takes from a generation config for the requests that leave it out.
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class TransformersBackend(CheckedBackend):
    supports: Support
    _why_plain = "in transformers, its state is not known to take several tokens at once"
    _device_logits = False

    def __init__(self, model: Any, tokenizer: Tokenizer | None) -> None:
        super().__init__()
        self._torch = require("torch", "transformers")
        require("transformers", "transformers")
        from .passes import Passes

        if not isinstance(model, self._torch.nn.Module) or not hasattr(model, "config"):
            raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
        if model.config.is_encoder_decoder or model.get_output_embeddings() is None:
            raise ValueError(f"model must be a causal language model, got {type(model).__name__}")
        self._architecture = architecture = Architecture(model)
        self._passes, self.tokenizer = Passes(model.eval(), architecture), tokenizer
        self.supports, self.context_length = architecture.supports, architecture.context_length
        self.vocab_size = model.get_output_embeddings().weight.shape[0]
        ends = getattr(model.generation_config, "eos_token_id", None)
        ends = getattr(tokenizer, "eos_token_id", None) if ends is None else ends
        self.eos_tokens = [ends] if isinstance(ends, int) else list(ends or ())
        suppressed = getattr(model.generation_config, "suppress_tokens", None)
        self._suppress(() if suppressed is None else suppressed)
        given = {key: getattr(model.generation_config, key, None) for key in _SAMPLING_KEYS}
        self.sampling_defaults = {key: value for key, value in given.items() if value is not None}
        # A sequence has a cache of ours, or the model's own if that cannot roll back.
        self._caches: dict[int, Any] = {}
        self._states: dict[int, Any] = {}
        self._is_packed = False
        self._watch: WeightWatch | None = None
        weights = list(model.parameters())
        self._weight_bytes = sum(weight.numel() * weight.element_size() for weight in weights)
        self._is_on_cpu = all(weight.device.type in ("cpu", "meta") for weight in weights)

    def _suppress(self, tokens: Iterable[int]) -> None:
        """Gives these tokens, and no others, a logit of -inf."""
        self._passes.suppressed = [int(token) for token in tokens if 0 <= token < self.vocab_size]

    def _watch_weights(self) -> None:
        """Needed as soon as somebody else holds the model."""
        from .torch_weights import TorchWatch

        self._watch = self._watch or TorchWatch(self._passes.model)

    @cached_property
    def costs(self) -> dict[int, float]:
        """The seconds of a pass by its draft nodes, roughly."""
        on_cpu = _costs.TORCH_PACKED if self._is_packed else _costs.TORCH
        curve = on_cpu if self._is_on_cpu else _costs.ACCELERATOR
        return _costs.in_seconds(curve, self._weight_bytes)

    @property
    def weights_version(self) -> int:
        """Changes when the model's weights or its PEFT adapters do."""
        return self._watch.version() if self._watch else 0

    def _pack_weights(self) -> None:
        """Only for a model that nobody else holds."""
        from .linear import pack

        self._is_packed = pack(self._passes.model)

    @property
    def model(self) -> Any:
        """transformers' own model. Its taker may train, move or save it, so it is unpacked."""
        if self._is_packed:
            from .linear import unpack

            unpack(self._passes.model)
            self._is_packed = False
        self._watch_weights()
        return self._passes.model

    def _run(self, feeds: Sequence[Feed]) -> Rows:
        torch = self._torch
        with torch.inference_mode():
            if self.can_roll_back:
                logits = self._attend(feeds)
            else:
                logits = torch.cat([self._recur(feed) for feed in feeds])
        return self._as_rows(logits)

    def _as_rows(self, logits: Any) -> Rows:
        if self._device_logits or not logits.is_cpu:
            # Wait for the pass here, so that its time counts as the backend's.
            logits[:1, :1].cpu()
            return DeviceLogits(logits)
        rows: Rows = logits if logits.dtype == self._torch.bfloat16 else logits.numpy()
        return rows

    def _attend(self, feeds: Sequence[Feed]) -> Any:
        from .text_cache import DynamicRopeCache, TextCache

        dynamic = self._architecture.dynamic_rope
        for feed in feeds:
            if feed.sequence not in self._caches:
                kind = DynamicRopeCache if dynamic else TextCache
                self._caches[feed.sequence] = kind(self._architecture)
        parts = [(self._caches[f.sequence], self._texts[f.sequence], f.wanted) for f in feeds]
        for cache, text, wanted in parts if dynamic else ():
            cache.note(text, wanted)
        if any(cache.reaches_long(text) for cache, text, _ in parts):
            return self._attend_by_length(parts)
        return self._passes.attend([cache.short_run(text, wanted) for cache, text, wanted in parts])

    def _attend_by_length(self, parts: Sequence[tuple[Any, SequenceState, Sequence[int]]]) -> Any:
        """Runs the texts on each side of RoPE's switch apart, and puts their rows back in order."""
        short_runs, long_runs, long_rows, sides = [], [], [], []
        for cache, text, wanted in parts:
            short = [node for node in wanted if not cache.is_long(text, node)]
            long = [node for node in wanted if cache.is_long(text, node)]
            sides += [cache.is_long(text, node) for node in wanted]
            if short or not cache.reaches_long(text):
                short_runs.append(cache.short_run(text, short))
            if self._architecture.dynamic_rope:
                long_rows += [cache.long_row(text, node, self._passes.rescaled) for node in long]
            elif cache.reaches_long(text):
                long_runs.append(cache.long_run(text, long))
        blocks = [self._passes.attend(runs) for runs in (short_runs, long_runs) if runs]
        if not sides:
            return self._torch.empty(0, self.vocab_size)
        places = np.argsort(sides, kind="stable").argsort()
        return self._torch.cat(blocks + long_rows)[places.tolist()]

    def _recur(self, feed: Feed) -> Any:
        text, state = self._texts[feed.sequence], self._states.get(feed.sequence)
        logits, self._states[feed.sequence] = self._passes.recur(state, text, feed.wanted)
        return logits

    def _keep(self, sequence: int, path: Sequence[int]) -> None:
        if sequence in self._caches:
            self._caches[sequence].keep(self._texts[sequence], path)

    def _cut(self, sequence: int, length: int) -> None:
        if length == 0:
            self._caches.pop(sequence, None)
            self._states.pop(sequence, None)
        else:
            self._caches[sequence].cut(self._texts[sequence], length)

    def _copy(self, source: int, target: int, length: int) -> None:
        if source in self._caches:
            self._caches[target] = self._caches[source].prefix(length)
        else:
            with self._torch.inference_mode():
                self._states[target] = copy.deepcopy(self._states[source])


class HybridBackend(CheckpointedBackend, TransformersBackend):
    def _new_state(self) -> State:
        from .hybrid import HybridState

        return HybridState(self._passes, self._as_rows)


def _backend(model: Any, tokenizer: Tokenizer | None) -> TransformersBackend:
    backend = TransformersBackend(model, tokenizer)
    from .hybrid import takes_chains

    return HybridBackend(model, tokenizer) if takes_chains(backend._architecture) else backend


def _check_flags(**flags: bool) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, got {value!r}")


def from_transformers(
    hf_model: Any, tokenizer: Tokenizer | None = None, *, device_logits: bool = False
) -> BatchBackend:
    """A backend for a transformers causal language model, which it puts in eval mode.

    The model stays on its device. Off the CPU so do its logits, as `DeviceLogits`; `device_logits`
    does that on the CPU too, for tests. With no tokenizer, prompts must be ids and texts are empty.
    """
    _check_flags(device_logits=device_logits)
    backend = _backend(hf_model, tokenizer)
    backend._device_logits = device_logits
    backend._watch_weights()
    return backend


def load_tokenizer(name: str) -> Any:
    return _from_pretrained("AutoTokenizer", name)


def load(
    name: str,
    dtype: Any = "float32",
    device: str | None = None,
    pack_weights: bool = True,
    device_logits: bool = False,
) -> Backend:
    torch = require("torch", "transformers")
    _check_flags(pack_weights=pack_weights, device_logits=device_logits)
    resolved = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if dtype != "auto" and not (isinstance(resolved, torch.dtype) and resolved.is_floating_point):
        raise ValueError(f'dtype must be "float32", "bfloat16", "float16" or "auto", got {dtype!r}')
    model = _from_pretrained("AutoModelForCausalLM", name, dtype=resolved or dtype)
    try:
        model = model.to(device) if device else model
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"cannot use the device {device!r}: {error}") from error
    backend = _backend(model, load_tokenizer(name))
    backend._device_logits = device_logits
    if pack_weights:
        backend._pack_weights()
    return backend


def _from_pretrained(kind: str, name: str, **options: Any) -> Any:
    loader = getattr(require("transformers", "transformers"), kind)
    try:
        return loader.from_pretrained(name, **options)
    except Exception as error:
        # The hub, safetensors and the config parser each have errors of their own.
        reason = str(error).strip().split("\n")[0]
        raise OSError(f"cannot load the model {name!r}: {reason}") from error

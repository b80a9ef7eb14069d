"""A backend on a transformers causal language model, with a real KV cache."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._extras import require
from .._text.tokenizer import Tokenizer
from ._protocol import Backend, Rows, Support, check_length, check_path, checked_depths, is_chain

_FULL, _SLIDING = "full_attention", "sliding_attention"


class _DeviceRows:
    """Logits that stay on their device until a row is read."""

    def __init__(self, logits: Any) -> None:
        self._logits = logits

    def __len__(self) -> int:
        return len(self._logits)

    def __getitem__(self, row: int) -> Any:
        return self._logits[row].cpu()


def _layer_kinds(config: Any) -> set[str]:
    if getattr(config, "layer_types", None):
        return set(config.layer_types)
    return {_SLIDING if getattr(config, "sliding_window", None) else _FULL}


def _support(model: Any, config: Any, arguments: Any) -> Support:
    kinds = _layer_kinds(config)
    if getattr(model, "_is_stateful", False) or not kinds <= {_FULL, _SLIDING, "chunked_attention"}:
        return "append"
    # A tree needs attention that follows our mask and our positions, and nothing else.
    follows_mask = config._attn_implementation in ("eager", "sdpa") and kinds <= {_FULL, _SLIDING}
    own_pattern = any(
        getattr(config, name, None)
        for name in ("alibi", "attention_layers", "attention_chunk_size")
    )
    return "tree" if follows_mask and "position_ids" in arguments and not own_pattern else "chain"


class TransformersBackend:
    def __init__(self, model: Any, tokenizer: Tokenizer | None) -> None:
        self._torch = require("torch", "transformers")
        self._transformers = require("transformers", "transformers")
        if not isinstance(model, self._torch.nn.Module) or not hasattr(model, "config"):
            raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
        if model.config.is_encoder_decoder or model.get_output_embeddings() is None:
            raise ValueError(f"model must be a causal language model, got {type(model).__name__}")
        self.model, self.tokenizer = model.eval(), tokenizer
        self._config = config = model.config.get_text_config()
        self._arguments = inspect.signature(getattr(model, "_orig_mod", model).forward).parameters
        names = ("cache", "past_key_values", "cache_params", "state")
        self._cache_name = next((name for name in names if name in self._arguments), names[1])
        self.supports = _support(model, config, self._arguments)
        self.vocab_size: int = model.get_output_embeddings().weight.shape[0]
        limit = getattr(config, "max_position_embeddings", None)
        self.context_length: int | None = limit if limit and limit > 0 else None
        ends = getattr(model.generation_config, "eos_token_id", None)
        ends = getattr(tokenizer, "eos_token_id", None) if ends is None else ends
        self.eos_tokens: Sequence[int] = [ends] if isinstance(ends, int) else list(ends or ())
        self._cache: Any = None
        self._length = 0
        # The parents of nodes that are in the cache but not yet kept.
        self._parents: list[int] = []

    def forward(self, tokens: Sequence[int], parents: Sequence[int], wanted: Sequence[int]) -> Rows:
        depths = checked_depths(self, self._length, tokens, parents, wanted)
        torch = self._torch
        self.truncate(self._length)
        self._parents = list(parents)
        with torch.inference_mode():
            if self.supports != "append":
                # With no config every layer keeps all its keys, so sliding ones can roll back too.
                self._cache = (
                    self._transformers.DynamicCache() if self._cache is None else self._cache
                )
                logits = self._run(
                    tokens, wanted, {} if is_chain(parents) else self._tree_inputs(parents, depths)
                )
            elif self._length == 0:
                logits = self._run(tokens, wanted, {})
            else:
                logits = torch.cat(list(self._one_by_one(tokens)))[list(wanted)]
        if not logits.is_cpu:
            # Wait for the pass here, so that its time counts as the backend's.
            logits[:1, :1].cpu()
            return _DeviceRows(logits)
        rows: Rows = logits if logits.dtype == torch.bfloat16 else logits.numpy()
        return rows

    def _tensor(self, values: Sequence[int]) -> Any:
        return self._torch.tensor(list(values), dtype=self._torch.long, device=self.model.device)

    def _run(self, tokens: Sequence[int], wanted: Sequence[int], inputs: dict[str, Any]) -> Any:
        selects = "logits_to_keep" in self._arguments
        if selects:
            inputs["logits_to_keep"] = self._tensor(wanted)
        inputs[self._cache_name] = self._cache
        output = self.model(input_ids=self._tensor(tokens)[None], use_cache=True, **inputs)
        self._cache = getattr(output, self._cache_name)
        return output.logits[0] if selects else output.logits[0, self._tensor(wanted)]

    def _one_by_one(self, tokens: Sequence[int]) -> Iterator[Any]:
        """Recurrent layers go on from their state only one token at a time."""
        # In older releases Mamba needs a position, and counts it from past its convolution.
        asks = self._cache_name == "cache_params" and "cache_position" in self._arguments
        for position, token in enumerate(
            tokens, self._length + getattr(self._config, "conv_kernel", 0)
        ):
            yield self._run(
                [token], [0], {"cache_position": self._tensor([position])} if asks else {}
            )

    def _tree_inputs(self, parents: Sequence[int], depths: list[int]) -> dict[str, Any]:
        torch, past, dtype = self._torch, self._length, self.model.dtype
        sees = np.zeros((len(parents), past + len(parents)), dtype=bool)
        sees[:, :past] = True
        for node, parent in enumerate(parents):
            if parent >= 0:
                sees[node] = sees[parent]
            sees[node, past + node] = True
        positions = np.concatenate([np.arange(past), past + np.array(depths)])
        masks = {}
        for kind in _layer_kinds(self._config):
            near = kind == _FULL or positions[past:, None] - positions < self._config.sliding_window
            hidden = torch.from_numpy(~(sees & near)).to(self.model.device)
            masks[kind] = (hidden.to(dtype) * torch.finfo(dtype).min)[None, None]
        mask = masks if len(masks) > 1 else masks.popitem()[1]
        return {"attention_mask": mask, "position_ids": self._tensor(depths)[None] + past}

    def keep(self, path: Sequence[int]) -> None:
        check_path(self, path, self._parents)
        start, end = self._length, self._length + len(path)
        if path and path[-1] != len(path) - 1:
            with self._torch.inference_mode():
                places = self._tensor(path) + start
                for layer in self._layers():
                    for states in (layer.keys, layer.values):
                        states[..., start:end, :] = states[..., places.to(states.device), :]
        if len(path) < len(self._parents):
            self._crop(end)
        self._length, self._parents = end, []

    def truncate(self, length: int) -> None:
        check_length(self, length, self._length + len(self._parents) * (self.supports == "append"))
        if length == 0:
            self._cache = None
        elif length < self._length or self._parents:
            self._crop(length)
        self._length, self._parents = length, []

    def _layers(self) -> list[Any]:
        return [
            layer for layer in self._cache.layers if layer.keys is not None and layer.keys.ndim > 1
        ]

    def _crop(self, length: int) -> None:
        # By length and not by count, since an interrupted pass leaves the layers uneven.
        for layer in self._layers() if self.supports != "append" else ():
            layer.keys, layer.values = layer.keys[..., :length, :], layer.values[..., :length, :]


def from_transformers(hf_model: Any, tokenizer: Tokenizer | None = None) -> Backend:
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

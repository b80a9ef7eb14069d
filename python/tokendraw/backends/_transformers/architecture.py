"""What a transformers model can do, read from its config and its signature."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any

from .._protocol import Support
from .._sequences import SequenceState

_FULL, _SLIDING = "full_attention", "sliding_attention"
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_REFUSED = {
    "cpmant": "it needs the whole text again at each step",
    "openai-gpt": "it has no KV cache",
    "prophetnet": "its cache takes only one token at a time",
    "reformer": "its cache holds hidden states and hash buckets",
    "xlm": "it predicts a mask token that follows the text",
    "xlnet": "it predicts a dummy token that follows the text",
}
_REFUSED_ADAPTERS = {
    "LILY": "it averages its router over all the tokens of a pass",
    "SHADOW": "it needs a second KV cache",
    "XLORA": "it cannot use a KV cache",
}
# In earlier releases of transformers these let a token see later ones, and GIT fails.
_MENDED_IN = (5, 27)
_MENDED = {"big_bird", "doge", "git", "megatron-bert", "rembert", "roformer"}
# These need a cache of their own making, which we cannot roll back.
_OWN_CACHE = {"dory", "xlstm"}


def _ropes(config: Any) -> list[dict[str, Any]]:
    """RoPE's parameters, of which a config may have a set for each kind of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [each for each in rope.values() if isinstance(each, dict)] or [rope]


def _position_pad(model: Any) -> int | None:
    """RoBERTa's family counts positions from past its padding id, and skips padding tokens."""
    for module in model.modules():
        if hasattr(module, "create_position_ids_from_input_ids"):
            pad: int | None = getattr(module, "padding_idx", None)
            return pad
    return None


def check_adapters(model: Any) -> None:
    """Refuses the PEFT methods whose logits would depend on how a text is split into passes."""
    for name, config in getattr(model, "peft_config", {}).items():
        if config.is_prompt_learning:
            reason = "it puts its virtual tokens before those of every pass"
        elif getattr(config, "alora_invocation_tokens", None):
            reason = "it looks for its invocation tokens in each pass alone"
        elif not (reason := _REFUSED_ADAPTERS.get(config.peft_type, "")):
            continue
        raise ValueError(
            f"the adapter {name!r} ({type(config).__name__}) is not supported: {reason}"
        )


class Architecture:
    def __init__(self, model: Any) -> None:
        self.config = config = model.config.get_text_config()
        if reason := _REFUSED.get(config.model_type):
            raise ValueError(f"{type(model).__name__} is not supported: {reason}")
        release = sys.modules["transformers"].__version__
        if config.model_type in _MENDED and tuple(map(int, release.split(".")[:2])) < _MENDED_IN:
            raise ValueError(
                f"{type(model).__name__} is not supported in transformers {release}: "
                f"it is known to be right only from {'.'.join(map(str, _MENDED_IN))}"
            )
        check_adapters(model)
        if getattr(config, "is_decoder", None) is False and any(
            vars(module).get("is_decoder") is False for module in model.modules()
        ):
            raise ValueError(f"{type(model).__name__} is causal only with is_decoder=True")
        self.arguments = inspect.signature(getattr(model, "_orig_mod", model).forward).parameters
        # PEFT's wrapper passes the cache on without naming it.
        inner = model.get_base_model() if hasattr(model, "get_base_model") else None
        names = self.arguments if inner is None else inspect.signature(inner.forward).parameters
        self.cache_name = next((name for name in _CACHE_NAMES if name in names), "past_key_values")
        # Moshi's config has a window that its masks ignore.
        window = None if config.model_type == "moshi" else getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None) or [_SLIDING if window else _FULL]
        # The attention window of each kind of layer.
        self.windows = {kind: window if kind == _SLIDING else None for kind in kinds}
        self.supports = self._support(model)
        compiled = hasattr(model, "_orig_mod") or getattr(model, "_compiled_call_impl", None)
        self.packs = (
            self.supports == "tree" and config._attn_implementation == "sdpa" and not compiled
        )
        self._pad = _position_pad(model)
        limit = getattr(config, "max_position_embeddings", None)
        limit = limit if limit and limit > 0 else None
        self.context_length: int | None = limit
        if limit and self._pad is not None:
            self.context_length = limit - self._pad - 1
        # The longest text that has RoPE's short frequencies, if longer ones have others.
        self.rope_switch: int | None = None
        self.dynamic_rope = False
        for rope in _ropes(config):
            self._read_rope(rope, limit)
        self.dynamic_ropes = [
            module
            for module in model.modules()
            if self.dynamic_rope and "max_seq_len_cached" in vars(module)
        ]
        # RecurrentGemma keeps its state in its modules, not in a cache.
        self.module_states = [
            (module, name)
            for module in model.modules()
            for name in ("conv1d_state", "recurrent_states")
            if name in vars(module)
        ]

    def _read_rope(self, rope: dict[str, Any], limit: int | None) -> None:
        kind, original = rope.get("rope_type", ""), rope.get("original_max_position_embeddings")
        if kind == "longrope" or "long_mscale" in rope:
            self.rope_switch = original
        elif "dynamic" in kind:
            self.rope_switch, self.dynamic_rope, self.context_length = limit, True, None
        elif kind in ("yarn", "linear") and self.context_length and limit:
            # A config may state the length from before the scaling, or from after it.
            scaled = int((original or limit) * (rope.get("factor") or 1))
            self.context_length = max(self.context_length, scaled)

    def positions(self, text: SequenceState) -> Sequence[int]:
        """The position id of each node."""
        past, pad = len(text.tokens), self._pad
        if pad is None:
            return [past + depth for depth in text.depths]
        last = {-1: pad + past - text.tokens.count(pad)}
        for node, (token, parent) in enumerate(zip(text.nodes, text.parents, strict=True)):
            last[node] = last[parent] + (token != pad)
        return [pad if token == pad else last[node] for node, token in enumerate(text.nodes)]

    def _support(self, model: Any) -> Support:
        config, kinds = self.config, set(self.windows)
        stateful = getattr(model, "_is_stateful", False) or self.cache_name in _CACHE_NAMES[2:]
        stateful = stateful or config.model_type in _OWN_CACHE
        if stateful or kinds - {_FULL, _SLIDING, "chunked_attention"}:
            return "append"
        # A tree needs attention that follows our mask and our positions, and nothing else.
        follows = config._attn_implementation in ("eager", "sdpa") and kinds <= {_FULL, _SLIDING}
        own_pattern = any(
            getattr(config, name, None)
            for name in ("alibi", "attention_layers", "attention_chunk_size")
        )
        takes_trees = follows and "position_ids" in self.arguments and not own_pattern
        return "tree" if takes_trees else "chain"

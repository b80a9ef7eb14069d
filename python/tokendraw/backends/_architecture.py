"""What a transformers model can do, read from its config and its signature."""

import inspect
from typing import Any

from ._protocol import Support

_FULL, _SLIDING = "full_attention", "sliding_attention"
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class Architecture:
    def __init__(self, model: Any) -> None:
        self.config = config = model.config.get_text_config()
        self.arguments = inspect.signature(getattr(model, "_orig_mod", model).forward).parameters
        self.cache_name = next(
            (name for name in _CACHE_NAMES if name in self.arguments), "past_key_values"
        )
        window = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None) or [_SLIDING if window else _FULL]
        # The attention window of each kind of layer.
        self.windows = {kind: window if kind == _SLIDING else None for kind in kinds}
        self.supports = self._support(model)
        compiled = hasattr(model, "_orig_mod") or getattr(model, "_compiled_call_impl", None)
        self.packs = (
            self.supports == "tree" and config._attn_implementation == "sdpa" and not compiled
        )
        limit = getattr(config, "max_position_embeddings", None)
        self.context_length: int | None = limit if limit and limit > 0 else None

    def _support(self, model: Any) -> Support:
        config, kinds = self.config, set(self.windows)
        if getattr(model, "_is_stateful", False) or kinds - {_FULL, _SLIDING, "chunked_attention"}:
            return "append"
        # A tree needs attention that follows our mask and our positions, and nothing else.
        follows = config._attn_implementation in ("eager", "sdpa") and kinds <= {_FULL, _SLIDING}
        own_pattern = any(
            getattr(config, name, None)
            for name in ("alibi", "attention_layers", "attention_chunk_size")
        )
        takes_trees = follows and "position_ids" in self.arguments and not own_pattern
        return "tree" if takes_trees else "chain"

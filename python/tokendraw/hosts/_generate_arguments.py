"""What transformers' `generate` hands to `custom_generate`. All is honoured, or refused by name."""

from collections.abc import Mapping
from typing import Any

from .._extras import require
from .._sampling.settings import Settings

_torch = require("torch", "transformers")
_library = require("transformers", "transformers")
_REPORTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
_HONOURED = ("attention_mask", "use_cache", "logits_to_keep")
_CACHES = ("cache", "past_key_values", "cache_params")


def checked_settings(
    model: Any,
    input_ids: Any,
    processors: Any,
    config: Any,
    inputs: Mapping[str, Any],
    fields: Mapping[str, Any],
) -> Settings:
    options = config.to_dict()
    options["min_new_tokens"] = max(
        (options.pop("min_length", 0) or 0) - input_ids.shape[1], config.min_new_tokens or 0
    )
    settings = Settings.from_transformers(options, **fields)
    # A caller's processor takes the place of the config's own of the same type.
    own = model._get_logits_processor(
        config, input_ids.shape[1], input_ids, device=input_ids.device, model_kwargs=dict(inputs)
    )
    refused = [
        type(processor).__name__
        for processor in processors
        if not any(_is_same(processor, other) for other in own)
    ]
    refused += [name for name in _REPORTS if options.get(name)]
    refused += [name for name in inputs if not _changes_nothing(model, input_ids, name, inputs)]
    if refused:
        raise ValueError(
            f"custom_generate cannot honour {', '.join(dict.fromkeys(refused))}: "
            "use our LogitsProcessor in transformers' own loop"
        )
    return settings


def _is_same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, _torch.Tensor):
        return bool(_torch.equal(a, b))
    if isinstance(a, _library.LogitsProcessor):
        ours, theirs = vars(a), vars(b)
        return ours.keys() == theirs.keys() and all(_is_same(ours[k], theirs[k]) for k in ours)
    return bool(a == b)


def _changes_nothing(model: Any, input_ids: Any, name: str, inputs: Mapping[str, Any]) -> bool:
    value = inputs[name]
    if name in _HONOURED or value is None or value is False:
        return True
    if name in _CACHES:
        return _is_empty(value)
    if name == "position_ids":
        mask = inputs.get("attention_mask")
        is_text = (_torch.ones_like(input_ids) if mask is None else mask).bool().to(value.device)
        is_usual = value.shape[-1] == is_text.shape[-1]
        return is_usual and bool(((value == is_text.cumsum(-1) - 1) | ~is_text).all())
    if name.endswith("token_type_ids") and not value.any():
        from ..backends._transformers.passes import input_device

        # To some models 0 is the default, and others add an embedding for it.
        ids, types = (each[:1, -1:].to(input_device(model)) for each in (input_ids, value))
        return _is_same(model(input_ids=ids).logits, model(input_ids=ids, **{name: types}).logits)
    return False


def _is_empty(cache: Any) -> bool:
    try:
        return not cache.get_seq_length()
    except (AttributeError, ValueError):
        # A recurrent model's cache has no length.
        has_state = getattr(cache, "has_previous_state", False)
        return not (has_state() if callable(has_state) else has_state)

"""The request body of llama.cpp's server."""

import math
from collections.abc import Mapping
from typing import Any

from ... import _native
from ..._text.tokenizer import Tokenizer
from .. import sizes
from .common import OFF, common_stages
from .params import Fields, Params, bias_pairs, check_texts, clamp, is_id_text, listed

# For each stage: llama.cpp's letter and names for it, and the fields that turn it off.
_STAGES: dict[str, tuple[str, Fields]] = {
    "penalties": (
        "e penalties",
        {"repeat_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0},
    ),
    "dry": ("d dry", {"dry_multiplier": 0.0}),
    "top_n_sigma": ("s topnsigma", {"top_n_sigma": 0.0}),
    "top_k": ("k topk", {"top_k": 0}),
    "tail_free": ("f tfsz tfs", {}),
    "typical": ("y typp typ typical typicalp", {"typical_p": 1.0}),
    "top_p": ("p topp nucleus", {"top_p": 1.0}),
    "min_p": ("m minp", {"min_p": 0.0}),
    "xtc": ("x xtc", {"xtc_probability": 0.0}),
    "temperature": ("t temperature temp", {"temperature": 1.0, "dynatemp_range": 0.0}),
    "adaptive": ("a adaptivep", {"adaptive_target": None}),
}
_NAMES = {name: stage for stage, (names, _) in _STAGES.items() for name in names.split()}


def _order(params: Params) -> list[str]:
    names = params.take("samplers", "edskypmxt")
    if isinstance(names, str):
        names = names.split(";", sizes.MOST_NAMES) if ";" in names or "_" in names else iter(names)
    order = []
    for name in listed("samplers", names, sizes.MOST_NAMES):
        stage = _NAMES.get(str(name).lower().replace("_", "").replace("-", ""))
        if stage is None or stage in order:
            raise params.cannot(f"{name!r} in samplers", "it comes twice" if stage else "")
        order.append(stage)
    return order


def _bias(params: Params, tokenizer: Tokenizer | None) -> list[tuple[Any, Any]]:
    given = params.take("logit_bias", ())
    pairs = bias_pairs("logit_bias", given)
    # Only an object's keys have to spell ids as text. In a pair, "12" is a text.
    spells_ids = isinstance(given, Mapping) and params.take("logit_bias_type") != "tokens"

    def is_text(key: Any) -> bool:
        return isinstance(key, str) and not (spells_ids and is_id_text(key))

    check_texts("logit_bias", [key for key, _ in pairs if is_text(key)])
    return [
        (token, -math.inf if bias is False else bias)
        for key, bias in pairs
        for token in (params.encode("logit_bias", tokenizer, key) if is_text(key) else [key])
    ]


def _reasoning(params: Params) -> Fields:
    budget = params.integer("reasoning_budget_tokens thinking_budget_tokens", -1)
    ends = params.take("reasoning_budget_end_tags") or [params.take("reasoning_budget_end_tag")]
    start, message = map(params.take, ("reasoning_budget_start_tag", "reasoning_budget_message"))
    if budget < 0:
        return {}
    end, *others = listed("reasoning_budget_end_tags", ends, sizes.MOST_NAMES)
    if others:
        raise params.cannot("several reasoning_budget_end_tags", "give one")
    return {
        "reasoning_budget": budget,
        "reasoning_start": start,
        "reasoning_end": end,
        "reasoning_message": message,
    }


def from_llamacpp(body: Any, tokenizer: Tokenizer | None) -> Fields:
    params = Params("llama.cpp", body)
    number, integer = params.number, params.integer
    dry_base, target = number("dry_base", 1.75), number("adaptive_target", -1)
    fields = {
        "temperature": number("temperature temp", 0.8),
        "dynatemp_range": max(number("dynatemp_range", 0.0), 0.0),
        "dynatemp_exponent": number("dynatemp_exponent", 1.0),
        "top_n_sigma": max(number("top_n_sigma", 0.0), 0.0),
        "top_k": integer("top_k", 40),
        "top_p": clamp(number("top_p", 0.95)),
        "min_p": clamp(number("min_p", 0.05)),
        "typical_p": clamp(number("typical_p typ_p", 1.0)),
        "xtc_probability": clamp(number("xtc_probability", 0.0)),
        "xtc_threshold": clamp(number("xtc_threshold", 0.1)),
        "min_keep": max(integer("min_keep", 0, low=0), 1),
        "repeat_penalty": number("repeat_penalty penalty_repeat", 1.0),
        "frequency_penalty": number("frequency_penalty penalty_freq", 0.0),
        "presence_penalty": number("presence_penalty penalty_present", 0.0),
        "penalty_window": integer("repeat_last_n penalty_last_n", 64, low=-1),
        "dry_multiplier": number("dry_multiplier", 0.0),
        "dry_base": dry_base if dry_base >= 1 else 1.75,
        "dry_allowed_length": integer("dry_allowed_length", 2),
        "dry_window": integer("dry_penalty_last_n", 64, low=-1),
        "dry_breakers": params.take("dry_sequence_breakers"),
        "prompt_counts_for": ("repeat", "frequency", "presence", "dry"),
        "logit_bias": _bias(params, tokenizer),
        "min_tokens": _native.MAX_HISTORY if params.flag("ignore_eos") else 0,
        "mirostat": integer("mirostat mirostat_mode", 0),
        "mirostat_tau": number("mirostat_tau", 5.0),
        "mirostat_eta": number("mirostat_eta", 0.1),
        "adaptive_target": clamp(target) if target >= 0 else None,
        "adaptive_decay": number("adaptive_decay", 0.9, 0, 0.99),
        **common_stages(params),
        **_reasoning(params),
    }
    order = _order(params)
    if fields["mirostat"]:
        order, fields["dynatemp_range"] = ["temperature"], 0.0
        fields |= OFF
    for stage, (_, off) in _STAGES.items():
        fields |= {} if stage in order else off
    return params.finish(fields | {"order": [stage for stage in order if stage != "adaptive"]})

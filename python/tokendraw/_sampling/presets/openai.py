"""The request bodies of OpenAI, and of vLLM, which extends them."""

import math
from collections.abc import Mapping
from typing import Any

from ... import _native
from ..._text.tokenizer import Tokenizer
from .common import common_stages
from .params import Fields, Params, check_texts, clamp, listed, summed_bias

# vLLM's order, and then the stages that it lacks, in case the caller turns them on.
_ORDER = (
    "penalties", "dry", "temperature", "min_p", "top_k", "top_p",
    "top_n_sigma", "typical", "epsilon", "eta", "xtc",
)  # fmt: skip


def _loops(params: Params) -> Fields:
    given = params.take("repetition_detection", {})
    given = given if isinstance(given, Mapping) else getattr(given, "__dict__", given)
    if not isinstance(given, Mapping):
        raise TypeError(f"repetition_detection must be a dict, got {type(given).__name__}")
    names = ("min_count", "min_pattern_size", "max_pattern_size")
    if unknown := [key for key in given if key not in names]:
        raise params.cannot(f"{unknown[0]!r:.60} in repetition_detection")
    inner = Params(params.system, given)
    repeats, shortest, longest = (inner.integer(name, 0, low=0) for name in names)
    if shortest > longest or (longest and repeats < 2):
        raise ValueError(
            "repetition_detection must have a min_count of 2 or more, and a min_pattern_size "
            f"within its max_pattern_size, got {dict(given)}"
        )
    lengths = {"loop_min_length": max(shortest, 1), "loop_max_length": longest}
    return {"loop_repeats": repeats, **lengths} if longest else {}


def _openai_compatible(params: Params) -> Fields:
    number = params.number
    if params.integer("best_of", 1) > params.integer("n", 1):
        raise params.cannot("best_of", "draw several texts with Sampler.fork and rank them")
    stops = listed("stop_token_ids", params.take("stop_token_ids", ()))
    budget = params.integer("thinking_token_budget", -1)
    return {
        "temperature": number("temperature", 1.0, 0, 2),
        "top_p": number("top_p", 1.0, 0, 1),
        "top_k": max(params.integer("top_k", 0, low=-1), 0),
        "min_p": number("min_p", 0.0, 0, 1),
        "repeat_penalty": number("repetition_penalty", 1.0, low=math.ulp(0)),
        "frequency_penalty": number("frequency_penalty", 0.0, -2, 2),
        "presence_penalty": number("presence_penalty", 0.0, -2, 2),
        "logit_bias": summed_bias(params.take("logit_bias", ())),
        "min_tokens": params.integer("min_tokens", 0),
        "min_tokens_holds_stops": True,
        "eos_tokens": () if params.flag("ignore_eos") else None,
        "stop_tokens": _native.checked_ids("stop_token_ids", stops),
        "prompt_counts_for": ("repeat",),
        "order": _ORDER,
        "reasoning_budget": budget if budget >= 0 else None,
        **_loops(params),
        **common_stages(params),
    }


def from_openai(body: Any) -> Fields:
    params = Params("OpenAI", body)
    fields = _openai_compatible(params)
    for token, bias in fields["logit_bias"].items():
        if not -100 <= bias <= 100:
            raise ValueError(
                f"logit_bias must be from -100 to 100 for OpenAI, got {bias} for {token}"
            )
    return params.finish(fields)


def from_vllm(body: Any, tokenizer: Tokenizer | None) -> Fields:
    params = Params("vLLM", body)
    fields = _openai_compatible(params)
    if fields["top_p"] == 0:
        raise ValueError("top_p must be above 0 for vLLM, got 0")
    if fields["temperature"] > 0:
        fields["temperature"] = max(fields["temperature"], 0.01)
    fields["logit_bias"] = {
        token: clamp(bias, -100, 100) for token, bias in fields["logit_bias"].items()
    }
    words = [str(word).lstrip() for word in listed("bad_words", params.take("bad_words", ()))]
    check_texts("bad_words", words)
    # vLLM drops the form after a space if it has another number of tokens, and so lets it be said.
    forms = (space + word for word in words for space in ("", " "))
    banned = dict.fromkeys(tuple(params.encode("bad_words", tokenizer, form)) for form in forms)
    return params.finish(fields | {"banned_sequences": list(banned)})

"""The generation config of transformers."""

import math
from typing import Any

from ... import _native
from .. import sizes
from .common import common_stages
from .params import Fields, Params, bias_pairs, listed


def _sequences(name: str, value: Any) -> list[list[Any]]:
    words = sizes.nested_at_most(name, listed(name, value), sizes.MOST_IDS)
    return [listed(f"each of {name}", word) for word in words]


def _end_tokens(params: Params) -> list[int] | None:
    ends = params.take("eos_token_id")
    if ends is None:
        return None
    return _native.checked_ids(
        "eos_token_id", listed("eos_token_id", ends) if sizes.is_listed(ends) else [ends]
    )


def from_transformers(config: Any) -> Fields:
    params = Params("transformers", config)
    number, ends = params.number, _end_tokens(params)
    words = _sequences("bad_words_ids", params.take("bad_words_ids", ()))
    just_ends = {(token,) for token in ends or ()}
    banned = [
        word for word in words if tuple(_native.checked_ids("bad_words_ids", word)) not in just_ends
    ]
    banned += [[token] for token in listed("suppress_tokens", params.take("suppress_tokens", ()))]
    biases, pairs = [], bias_pairs("sequence_bias", params.take("sequence_bias", ()))
    keys = _sequences("the keys of sequence_bias", [key for key, _ in pairs])
    for sequence, (_, bias) in zip(keys, pairs, strict=True):
        if len(sequence) == 1:
            biases.append((sequence[0], bias))
        elif bias == -math.inf:
            banned.append(sequence)
        else:
            raise params.cannot("a finite sequence_bias on more than one token")
    fields = {
        "repeat_penalty": number("repetition_penalty", 1.0, low=math.ulp(0)),
        "no_repeat_ngram": max(params.integer("no_repeat_ngram_size", 0), 0),
        "min_tokens": max(params.integer("min_new_tokens", 0), 0),
        "eos_tokens": ends,
        "banned_sequences": banned,
        "logit_bias": biases,
        "prompt_counts_for": ("repeat",),
    }
    if fields["min_tokens"]:
        params.take("min_length")
    stages = common_stages(params)
    if not params.flag("do_sample"):
        params.take("top_h typical_p epsilon_cutoff eta_cutoff")
        return params.finish(fields | {"temperature": 0.0})
    cutoffs = {name: number(name, 0.0) for name in ("epsilon_cutoff", "eta_cutoff")}
    fields |= {name: value if 0 < value < 1 else 0.0 for name, value in cutoffs.items()}
    fields["temperature"] = number("temperature", 1.0, low=math.ulp(0))
    fields["top_k"] = params.integer("top_k", 50, low=0)
    fields["top_p"] = min(number("top_p", 1.0), 1.0)
    fields["min_p"] = number("min_p", 0.0)
    fields["typical_p"] = min(number("typical_p", 1.0), 1.0)
    # It is on whenever it is given, and then above 0.
    fields["top_h"] = number("top_h", 1.0, math.ulp(0), 1) if params.has("top_h") else None
    return params.finish(fields | stages)

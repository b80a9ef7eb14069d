"""The generation config of transformers."""

import math
from typing import Any

from .params import Fields, Params, bias_pairs, listed


def from_transformers(config: Any) -> Fields:
    params = Params("transformers", config)
    number = params.number
    ends = params.take("eos_token_id")
    ends = ends.tolist() if hasattr(ends, "tolist") else ends
    ends = [ends] if isinstance(ends, int) else ends
    words = [
        listed("each of bad_words_ids", word)
        for word in listed("bad_words_ids", params.take("bad_words_ids", ()))
    ]
    banned = [word for word in words if not (len(word) == 1 and word[0] in (ends or ()))]
    banned += [[token] for token in listed("suppress_tokens", params.take("suppress_tokens", ()))]
    biases = []
    for key, bias in bias_pairs("sequence_bias", params.take("sequence_bias", ())):
        sequence = listed("each key of sequence_bias", key)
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
    return params.finish(fields)

"""Sampling options of one system or another, with the values at which they do nothing.

A preset refuses each one that is set and that it has not read. Other unknown keys pass.
"""

from numbers import Real
from typing import Any

_OFF_AT_ONE = """
    repeat_penalty repetition_penalty encoder_repetition_penalty typical_p typ_p tfs_z tfs
    guidance_scale num_beams num_beam_groups top_h
"""
_OFF_AT_ZERO = """
    frequency_penalty presence_penalty dry_multiplier xtc_probability dynatemp_range mirostat
    mirostat_mode epsilon_cutoff eta_cutoff top_a smoothing_factor penalty_alpha min_length
    diversity_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size min_tokens min_new_tokens
    use_beam_search remove_invalid_values token_healing watermarking top_n_sigma
"""
_OFF_WHEN_EMPTY = """
    logit_bias sequence_bias bad_words bad_words_ids suppress_tokens begin_suppress_tokens
    forced_bos_token_id forced_eos_token_id forced_decoder_ids force_words_ids constraints
    exponential_decay_length_penalty watermarking_config dola_layers allowed_token_ids
    logits_processor logits_processors prefix_allowed_tokens_fn trace_decode_token_ids
    assistant_ensemble_weight thinking_token_budget repetition_detection
"""
_OFF_BELOW_ZERO = """
    adaptive_target top_n_sigma reasoning_budget_tokens thinking_budget_tokens thinking_token_budget
"""

_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_OFF_BELOW_ZERO.split(), ()),
    **dict.fromkeys(_OFF_AT_ONE.split(), (1,)),
    **dict.fromkeys(_OFF_AT_ZERO.split(), (0,)),
    **dict.fromkeys(_OFF_WHEN_EMPTY.split(), ([], (), {})),
    "reasoning_budget_message": ("",),
}
_SAME = (
    "repeat_penalty penalty_repeat repetition_penalty",
    "min_tokens min_new_tokens",
    "reasoning_budget_tokens thinking_budget_tokens thinking_token_budget",
)
# Each name, with all the names for the same setting.
SYNONYMS = {name: names.split() for names in _SAME for name in names.split()}
ADVICE = {
    "allowed_token_ids": "pass them to the sampler as a mask",
    "min_length": "it counts the prompt, so give min_new_tokens",
    "token_healing": "pass heal_prompt=True to generate",
    **dict.fromkeys(
        ("logits_processor", "logits_processors"), "pass them to generate as processors"
    ),
}


def does_nothing(name: str, value: Any) -> bool:
    if name not in _NEUTRAL:
        return True
    if name == "repetition_detection" and value:
        # vLLM's own default for it finds no pattern of any size.
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", None)
        return (
            fields is not None
            and not fields.get("max_pattern_size")
            and not fields.get("min_count")
        )
    if name in _OFF_BELOW_ZERO.split() and isinstance(value, Real) and value < 0:
        return True
    return (value.tolist() if hasattr(value, "tolist") else value) in _NEUTRAL[name]

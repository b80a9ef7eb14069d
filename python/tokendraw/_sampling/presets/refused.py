"""Sampling options of one system or another, with the values at which they do nothing.

A preset refuses each one that is set and that it has not read. Other unknown keys pass.
"""

from typing import Any

_OFF_AT_ONE = """
    repeat_penalty repetition_penalty encoder_repetition_penalty typical_p typ_p tfs_z tfs
    guidance_scale num_beams num_beam_groups top_h
"""
_OFF_AT_ZERO = """
    frequency_penalty presence_penalty dry_multiplier xtc_probability dynatemp_range mirostat
    mirostat_mode epsilon_cutoff eta_cutoff top_a smoothing_factor penalty_alpha min_length
    diversity_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size min_tokens min_new_tokens
    use_beam_search remove_invalid_values token_healing watermarking
"""
_OFF_WHEN_EMPTY = """
    logit_bias sequence_bias bad_words bad_words_ids suppress_tokens begin_suppress_tokens
    forced_bos_token_id forced_eos_token_id forced_decoder_ids force_words_ids constraints
    exponential_decay_length_penalty watermarking_config dola_layers allowed_token_ids
    logits_processor logits_processors prefix_allowed_tokens_fn thinking_token_budget
    trace_decode_token_ids assistant_ensemble_weight
"""

NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_OFF_AT_ONE.split(), (1,)),
    **dict.fromkeys(_OFF_AT_ZERO.split(), (0,)),
    **dict.fromkeys(_OFF_WHEN_EMPTY.split(), ([], (), {})),
    "top_n_sigma": (0, -1),
    "adaptive_target": (-1,),
    "reasoning_budget_tokens": (-1,),
}
ADVICE = {
    "allowed_token_ids": "pass them to the sampler as a mask",
    "min_length": "it counts the prompt, so give min_new_tokens",
}

"""A flag for each field of `Settings`, on top of a preset."""

import argparse
import dataclasses
import json
from collections.abc import Callable
from functools import partial
from typing import Any

from .. import Settings, Tokenizer
from . import options, presets

FIELDS: dict[str, Any] = {field.name: field.default for field in dataclasses.fields(Settings)}
_FAMILIES = {
    "temperature": {
        "temperature": "divide the logits by this; 0 is greedy",
        "dynatemp_range": "dynamic temperature: the entropy moves it by up to this; 0 is off",
        "dynatemp_exponent": "the power of the normalised entropy in dynamic temperature",
        "smoothing_factor": "quadratic sampling: lower a logit by this times its squared distance "
        "from the best; 0 is off",
        "smoothing_curve": "above 1, add a cubic term to quadratic sampling",
    },
    "truncation": {
        "top_k": "keep the N likeliest tokens; 0 is off",
        "top_p": "nucleus sampling: keep the likeliest tokens up to this total probability; "
        "1 is off",
        "min_p": "keep tokens with at least this share of the best one's probability; 0 is off",
        "top_n_sigma": "keep logits within this many standard deviations of the best; 0 is off",
        "typical_p": "locally typical sampling: keep this mass of the tokens whose surprise is "
        "nearest the entropy; 1 is off",
        "epsilon_cutoff": "keep tokens with at least this probability; 0 is off",
        "eta_cutoff": "like --epsilon-cutoff, but lower where the entropy is high; 0 is off",
        "tail_free": "tail-free sampling: cut where the sorted probabilities flatten; 1 is off",
        "top_a": "keep tokens with at least this times the best probability squared; 0 is off",
        "top_h": "keep the likeliest tokens up to this share of the entropy (default: off)",
        "min_keep": "the fewest tokens that top-p, min-p, typical, epsilon, eta, tail-free and "
        "top-a leave",
    },
    "repetition penalties": {
        "repeat_penalty": "divide a seen token's logit by this, or multiply it if negative; "
        "1 is off",
        "frequency_penalty": "subtract this from a logit for each time its token was seen",
        "presence_penalty": "subtract this from the logit of every token that was seen",
        "penalty_window": "how many of the last tokens these three see (default: all)",
        "prompt_counts_for": "which of repeat, frequency, presence and dry see the prompt",
        "no_repeat_ngram": "ban a token that would repeat an n-gram of this length; 0 is off",
    },
    "DRY (Don't Repeat Yourself)": {
        "dry_multiplier": "the penalty on a token that would extend a repeated sequence; 0 is off",
        "dry_base": "the penalty grows by this factor with each further repeated token",
        "dry_allowed_length": "the length of a repeat at which the penalty starts",
        "dry_window": "how many of the last tokens are searched for repeats (default: all)",
        "dry_breakers": "sequence breakers: texts or lists of ids that a repeat cannot cross",
    },
    "XTC (Exclude Top Choices)": {
        "xtc_probability": "the chance, at each token, of dropping the top choices; 0 is off",
        "xtc_threshold": "tokens this likely are top choices; the least likely of them stays",
    },
    "adaptive sampling": {
        "mirostat": "Mirostat version 1 or 2, which holds the surprise near a target; 0 is off",
        "mirostat_tau": "Mirostat's target surprise, in bits",
        "mirostat_eta": "Mirostat's learning rate",
        "adaptive_target": "adaptive-p: favour tokens near this probability (default: off)",
        "adaptive_decay": "the decay of adaptive-p's running average",
    },
    "bias, bans and the order of stages": {
        "logit_bias": "numbers to add to logits, by token id, as in '{\"28\": -5}'",
        "banned_sequences": "sequences of token ids that may not appear, as in '[[5, 6]]'",
        "vocab_size": "never draw ids from this one up (default: the model's)",
        "order": "the stages, in the order in which they run",
    },
    "ending": {
        "eos_tokens": "the end tokens' ids; '[]' ignores them (default: the model's)",
        "stop_tokens": "more ids that end the text, as in '[13]'",
        "min_tokens": "ban the end tokens until the output has this many tokens",
        "min_tokens_holds_stops": "whether --min-tokens holds back stop strings and loops too",
        "loop_repeats": "end the text once a block of tokens comes N times in a row; 0 is off",
        "loop_min_length": "the fewest tokens in such a block",
        "loop_max_length": "the most tokens in such a block",
    },
    "reasoning budget": {
        "reasoning_budget": "close the model's thinking after this many tokens (default: off)",
        "reasoning_start": "the tag that opens the thinking",
        "reasoning_end": "the tag that closes it",
        "reasoning_message": "text to put before the end tag when the budget is spent",
    },
}
# Where the default does not show the type.
_TYPES: dict[str, type] = {
    **dict.fromkeys(("penalty_window", "dry_window", "vocab_size", "reasoning_budget"), int),
    **dict.fromkeys(("adaptive_target", "top_h"), float),
}
_NAME_LISTS = ("order", "prompt_counts_for")
_READERS: dict[type, tuple[Callable[[str], Any], str]] = {
    int: (int, "N"),
    float: (float, "X"),
    str: (options.text, "TEXT"),
    bool: (options.json_value, "true|false"),
}


def _add_field(group: argparse._ArgumentGroup, name: str, meaning: str) -> None:
    default = FIELDS[name]
    kind, shape = _READERS.get(_TYPES.get(name, type(default)), (options.json_value, "JSON"))
    if name in _NAME_LISTS:
        kind, shape = options.names, "NAME,..."
        meaning += f" (default: {', '.join(default)})"
    elif default is not None:
        is_empty = not default and not isinstance(default, int | float)
        meaning += f" (default: {'none' if is_empty else json.dumps(default)})"
    # The flag's own default stays None, so that one that is not given leaves the preset's value.
    group.add_argument(options.flag(name), type=kind, metavar=shape, help=meaning)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "sampling",
        "The groups below are the fields of tokendraw.Settings. Their defaults sample the model's "
        "own distribution. A preset changes the defaults, and flags come last.",
    )
    group.add_argument(
        "--seed",
        type=options.seed,
        metavar="N",
        help="the same seed gives the same text (default: a random one)",
    )
    presets.add_arguments(group)
    for family, meanings in _FAMILIES.items():
        group = parser.add_argument_group(family)
        for name, meaning in meanings.items():
            _add_field(group, name, meaning)


def read(arguments: argparse.Namespace) -> Callable[[Tokenizer | None], Settings]:
    """Checks all that needs no model, and returns what makes the settings for a tokenizer.

    A preset's seed, stop strings and the like fill in the flags that were not given.
    """
    fields = {name: value for name in FIELDS if (value := getattr(arguments, name)) is not None}
    make = partial(presets.make_settings, arguments.preset, presets.read(arguments), fields)
    make(presets.AnyTokenizer())
    return make

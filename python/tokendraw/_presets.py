"""Other systems' sampling parameters, translated into the fields of `Settings`."""

import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, cast

from . import _native
from ._tokenizer import Tokenizer

Fields = dict[str, Any]

# Sampling options of one system or another, with the values at which they do nothing. A preset
# refuses each one that is set and that it has not read. Other unknown keys pass.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        [
            "repeat_penalty",
            "repetition_penalty",
            "encoder_repetition_penalty",
            "typical_p",
            "typ_p",
            "tfs_z",
            "tfs",
            "guidance_scale",
            "num_beams",
            "num_beam_groups",
            "top_h",
        ],
        (1,),
    ),
    **dict.fromkeys(
        [
            "frequency_penalty",
            "presence_penalty",
            "dry_multiplier",
            "xtc_probability",
            "dynatemp_range",
            "mirostat",
            "mirostat_mode",
            "epsilon_cutoff",
            "eta_cutoff",
            "top_a",
            "smoothing_factor",
            "penalty_alpha",
            "min_length",
            "diversity_penalty",
            "no_repeat_ngram_size",
            "encoder_no_repeat_ngram_size",
            "min_tokens",
            "min_new_tokens",
            "use_beam_search",
            "remove_invalid_values",
            "token_healing",
            "watermarking",
        ],
        (0,),
    ),
    **dict.fromkeys(
        [
            "logit_bias",
            "sequence_bias",
            "bad_words",
            "bad_words_ids",
            "suppress_tokens",
            "begin_suppress_tokens",
            "forced_bos_token_id",
            "forced_eos_token_id",
            "forced_decoder_ids",
            "force_words_ids",
            "constraints",
            "exponential_decay_length_penalty",
            "watermarking_config",
            "dola_layers",
            "allowed_token_ids",
            "logits_processor",
            "logits_processors",
            "prefix_allowed_tokens_fn",
            "thinking_token_budget",
            "trace_decode_token_ids",
            "assistant_ensemble_weight",
        ],
        ([], (), {}),
    ),
    "top_n_sigma": (0, -1),
    "adaptive_target": (-1,),
    "reasoning_budget_tokens": (-1,),
}


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


class _Params:
    """A request body whose keys are taken one by one. A null counts as absent."""

    def __init__(self, system: str, params: Any) -> None:
        if hasattr(params, "__struct_fields__"):
            params = {name: getattr(params, name) for name in params.__struct_fields__}
        for export in ("to_dict", "model_dump"):
            params = getattr(params, export)() if hasattr(params, export) else params
        if not isinstance(params, Mapping):
            raise TypeError(f"params must be a dict, got {type(params).__name__}")
        self.system = system
        self._left = {key: value for key, value in params.items() if value is not None}

    def take(self, names: str, default: Any = None) -> Any:
        """The value under the first of several spellings that is present."""
        found = [self._left.pop(name) for name in names.split() if name in self._left]
        return found[0] if found else default

    def number(
        self, names: str, default: float, low: float = -math.inf, high: float = math.inf
    ) -> float:
        value, name = self.take(names, default), names.split()[0]
        if not _is_number(value):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
        if not low <= value <= high:
            raise ValueError(f"{name} must be from {low} to {high} for {self.system}, got {value}")
        return cast(float, value)

    def integer(self, names: str, default: int, low: float = -math.inf) -> int:
        value = self.number(names, default, low)
        if value % 1 != 0:
            raise TypeError(f"{names.split()[0]} must be an integer, got {value}")
        return int(value)

    def flag(self, name: str) -> bool:
        value = self.take(name, False)
        if value not in (True, False):
            raise TypeError(f"{name} must be true or false, got {value!r}")
        return bool(value)

    def cannot(self, option: str, advice: str = "") -> ValueError:
        return ValueError(
            f"the {self.system} preset cannot honour {option}{advice and ': '}{advice}"
        )

    def finish(self, fields: Fields) -> Fields:
        for name, value in self._left.items():
            plain = value.tolist() if hasattr(value, "tolist") else value
            if name in _NEUTRAL and plain not in _NEUTRAL[name]:
                raise self.cannot(f"{name}={value!r}"[:200], _ADVICE.get(name, ""))
        return fields


_ADVICE = {
    "allowed_token_ids": "pass them to the sampler as a mask",
    "min_length": "it counts the prompt, so give min_new_tokens",
}


def _pairs(name: str, value: Any) -> list[tuple[Any, Any]]:
    try:
        if not isinstance(value, str):
            return [
                (key, bias)
                for key, bias in (value.items() if isinstance(value, Mapping) else value)
            ]
    except (TypeError, ValueError):
        pass
    raise TypeError(f"{name} must map tokens to biases, or be a list of such pairs")


def _is_id_text(key: Any) -> bool:
    return isinstance(key, str) and key.strip().removeprefix("-").isdecimal()


def summed_bias(biases: Any) -> dict[int, float]:
    """Biases by id, from a mapping or pairs. JSON's keys are texts; repeated ids add up."""
    summed: dict[int, float] = {}
    for key, bias in _pairs("logit_bias", biases):
        if isinstance(key, str) and not _is_id_text(key):
            raise ValueError(f"logit_bias must have token ids for keys, got {key!r}")
        if not _is_number(bias):
            raise TypeError(f"logit_bias must have numbers for values, got {bias!r}")
        (token,) = _native.checked_ids("logit_bias", [int(key) if isinstance(key, str) else key])
        if abs(bias) > 1e308 and isinstance(bias, Integral):
            raise ValueError("logit_bias holds a number that is too large for a float")
        summed[token] = summed.get(token, 0.0) + float(bias)
    return summed


def _encode(params: _Params, option: str, tokenizer: Tokenizer | None, text: str) -> list[int]:
    if tokenizer is None:
        raise params.cannot(f"the text {text!r} in {option}", "pass tokenizer=, or give token ids")
    return list(tokenizer.encode(text, add_special_tokens=False))


def _clamp(value: float, low: float = 0.0, high: float = 1.0) -> float:
    return min(max(value, low), high)


def _listed(name: str, value: Any) -> list[Any]:
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list, got {type(value).__name__}")
    return list(value)


# For each stage: llama.cpp's letter and names for it, and the fields that turn it off.
_LLAMACPP_STAGES: dict[str, tuple[str, Fields]] = {
    "penalties": (
        "e penalties",
        {"repeat_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0},
    ),
    "dry": ("d dry", {"dry_multiplier": 0.0}),
    "top_n_sigma": ("s topnsigma", {"top_n_sigma": 0.0}),
    "top_k": ("k topk", {"top_k": 0}),
    "typical": ("y typp typ typical typicalp", {"typical_p": 1.0}),
    "top_p": ("p topp nucleus", {"top_p": 1.0}),
    "min_p": ("m minp", {"min_p": 0.0}),
    "xtc": ("x xtc", {"xtc_probability": 0.0}),
    "temperature": ("t temperature temp", {"temperature": 1.0, "dynatemp_range": 0.0}),
    "adaptive": ("a adaptivep", {"adaptive_target": None}),
}
_LLAMACPP_NAMES = {
    name: stage for stage, (names, _) in _LLAMACPP_STAGES.items() for name in names.split()
}


def _llamacpp_order(params: _Params) -> list[str]:
    names = params.take("samplers", "edskypmxt")
    if isinstance(names, str):
        names = names.split(";") if ";" in names or "_" in names else list(names)
    order = []
    for name in _listed("samplers", names):
        stage = _LLAMACPP_NAMES.get(str(name).lower().replace("_", "").replace("-", ""))
        if stage is None or stage in order:
            raise params.cannot(f"{name!r} in samplers", "it comes twice" if stage else "")
        order.append(stage)
    return order


def _llamacpp_bias(params: _Params, tokenizer: Tokenizer | None) -> list[tuple[Any, Any]]:
    given = params.take("logit_bias", ())
    pairs = []
    for key, bias in _pairs("logit_bias", given):
        # Only an object's keys have to spell ids as text. In a pair, "12" is a text.
        is_text = isinstance(key, str) and not (isinstance(given, Mapping) and _is_id_text(key))
        tokens = _encode(params, "logit_bias", tokenizer, key) if is_text else [key]
        pairs += [(token, -math.inf if bias is False else bias) for token in tokens]
    return pairs


def llamacpp(body: Any, tokenizer: Tokenizer | None) -> Fields:
    params = _Params("llama.cpp", body)
    number, integer = params.number, params.integer
    dry_base, target = number("dry_base", 1.75), number("adaptive_target", -1)
    fields = {
        "temperature": number("temperature temp", 0.8),
        "dynatemp_range": max(number("dynatemp_range", 0.0), 0.0),
        "dynatemp_exponent": number("dynatemp_exponent", 1.0),
        "top_n_sigma": max(number("top_n_sigma", 0.0), 0.0),
        "top_k": integer("top_k", 40),
        "top_p": _clamp(number("top_p", 0.95)),
        "min_p": _clamp(number("min_p", 0.05)),
        "typical_p": _clamp(number("typical_p typ_p", 1.0)),
        "xtc_probability": _clamp(number("xtc_probability", 0.0)),
        "xtc_threshold": _clamp(number("xtc_threshold", 0.1)),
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
        "logit_bias": _llamacpp_bias(params, tokenizer),
        "min_tokens": _native.MAX_HISTORY if params.flag("ignore_eos") else 0,
        "mirostat": integer("mirostat mirostat_mode", 0),
        "mirostat_tau": number("mirostat_tau", 5.0),
        "mirostat_eta": number("mirostat_eta", 0.1),
        "adaptive_target": _clamp(target) if target >= 0 else None,
        "adaptive_decay": number("adaptive_decay", 0.9, 0, 0.99),
    }
    order = _llamacpp_order(params)
    if fields["mirostat"]:
        order, fields["dynatemp_range"] = ["temperature"], 0.0
    for stage, (_, off) in _LLAMACPP_STAGES.items():
        fields |= {} if stage in order else off
    return params.finish(fields | {"order": [stage for stage in order if stage != "adaptive"]})


def transformers(config: Any) -> Fields:
    params = _Params("transformers", config)
    number = params.number
    ends = params.take("eos_token_id")
    ends = ends.tolist() if hasattr(ends, "tolist") else ends
    ends = [ends] if isinstance(ends, int) else ends
    words = [
        _listed("each of bad_words_ids", word)
        for word in _listed("bad_words_ids", params.take("bad_words_ids", ()))
    ]
    banned = [word for word in words if not (len(word) == 1 and word[0] in (ends or ()))]
    banned += [[token] for token in _listed("suppress_tokens", params.take("suppress_tokens", ()))]
    biases = []
    for key, bias in _pairs("sequence_bias", params.take("sequence_bias", ())):
        sequence = _listed("each key of sequence_bias", key)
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


def _openai_compatible(params: _Params) -> Fields:
    number = params.number
    if params.integer("best_of", 1) > params.integer("n", 1):
        raise params.cannot("best_of", "draw several texts with Sampler.fork and rank them")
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
        "eos_tokens": () if params.flag("ignore_eos") else None,
        "stop_tokens": _native.checked_ids("stop_token_ids", params.take("stop_token_ids", ())),
        "prompt_counts_for": ("repeat",),
        # vLLM's order, and then the stages that it lacks, in case the caller turns them on.
        "order": [
            "penalties",
            "dry",
            "temperature",
            "min_p",
            "top_k",
            "top_p",
            "top_n_sigma",
            "typical",
            "epsilon",
            "eta",
            "xtc",
        ],
    }


def openai(body: Any) -> Fields:
    params = _Params("OpenAI", body)
    fields = _openai_compatible(params)
    for token, bias in fields["logit_bias"].items():
        if not -100 <= bias <= 100:
            raise ValueError(
                f"logit_bias must be from -100 to 100 for OpenAI, got {bias} for {token}"
            )
    return params.finish(fields)


def vllm(body: Any, tokenizer: Tokenizer | None) -> Fields:
    params = _Params("vLLM", body)
    fields = _openai_compatible(params)
    if fields["top_p"] == 0:
        raise ValueError("top_p must be above 0 for vLLM, got 0")
    if fields["temperature"] > 0:
        fields["temperature"] = max(fields["temperature"], 0.01)
    fields["logit_bias"] = {
        token: _clamp(bias, -100, 100) for token, bias in fields["logit_bias"].items()
    }
    banned = []
    for word in _listed("bad_words", params.take("bad_words", ())):
        bare, spaced = (
            _encode(params, "bad_words", tokenizer, space + str(word).lstrip())
            for space in ("", " ")
        )
        banned += [bare, spaced] if len(bare) == len(spaced) and bare[:1] != spaced[:1] else [bare]
    return params.finish(fields | {"banned_sequences": banned})

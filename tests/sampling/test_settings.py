"""Settings, and the presets' reading of each peer's parameters."""

import dataclasses
import inspect
import json
import pickle
import types

import llama_cpp
import numpy as np
import pydantic
import pytest
from helpers import inf
from tokendraw import Settings
from transformers import GenerationConfig

FLOATS = [field.name for field in dataclasses.fields(Settings) if type(field.default) is float]


def test_settings_are_frozen_values():
    bias, banned = {"3": 1.5}, [[1, 2]]
    settings = Settings(
        logit_bias=bias, banned_sequences=banned, top_k=np.int64(4), eos_tokens=np.array([2])
    )
    bias["4"], banned[0][0] = 1, 9
    assert settings == Settings(
        logit_bias=[(3, 1), (3, 0.5)], banned_sequences=((1, 2),), top_k=4, eos_tokens=[2]
    )
    assert hash(pickle.loads(pickle.dumps(settings))) == hash(settings)
    assert eval(repr(settings)) == settings == settings.replace(top_k=9).replace(top_k=4)
    with pytest.raises(dataclasses.FrozenInstanceError):
        settings.top_k = 1
    with pytest.raises(TypeError):
        settings.logit_bias[3] = 0


@pytest.mark.parametrize(
    "fields",
    [
        *({name: np.nan} for name in [*FLOATS, "adaptive_target"]),
        *(
            {name: value}
            for name in ("top_p", "min_p", "typical_p", "xtc_probability", "eta_cutoff")
            for value in (-0.1, 1.1)
        ),
        {"repeat_penalty": 0},
        {"frequency_penalty": inf},
        {"temperature": 10**400},
        {"penalty_window": -2},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {1: inf}},
        {"logit_bias": {"cat": 1}},
        {"logit_bias": {5: 1}, "vocab_size": 5},
        {"banned_sequences": [[]]},
        {"dry_breakers": [""]},
        {"eos_tokens": [-1]},
        {"vocab_size": 0},
        {"mirostat": 3},
        {"mirostat": 2, "adaptive_target": 0.5},
        {"order": ["top_q"]},
        {"order": ["top_k", "top_k"]},
        {"order": ["top_k"], "top_p": 0.5},
        {"prompt_counts_for": ["all"]},
    ],
    ids=str,
)
def test_what_has_no_meaning_is_refused(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        Settings(**fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": 1.5},
        {"top_p": "0.5"},
        {"order": "top_k"},
        {"dry_breakers": "\n"},
        {"logit_bias": 3},
        {"banned_sequences": [1]},
    ],
    ids=str,
)
def test_a_wrong_type_is_refused(fields):
    with pytest.raises(TypeError, match=next(iter(fields))):
        Settings(**fields)


def test_llamacpp():
    default = Settings.from_llamacpp(
        {
            "prompt": "Hi",
            "n_predict": 5,
            "seed": -1,
            "stop": ["\n"],
            "grammar": "",
            "top_k": None,
            "tfs_z": 1.0,
        }
    )
    assert (
        default.temperature,
        default.top_k,
        default.top_p,
        default.min_p,
        default.penalty_window,
        default.dry_window,
    ) == (0.8, 40, 0.95, 0.05, 64, 64)
    assert default.order == (
        "penalties",
        "dry",
        "top_n_sigma",
        "top_k",
        "typical",
        "top_p",
        "min_p",
        "xtc",
        "temperature",
    )
    for samplers in ("kt", "top_k;temperature", ["Top-K", "temp"]):
        chosen = Settings.from_llamacpp({"samplers": samplers, "repeat_penalty": 2})
        assert (chosen.order, chosen.top_p, chosen.repeat_penalty) == (
            ("top_k", "temperature"),
            1,
            1,
        )
    mirostat = Settings.from_llamacpp(
        {"mirostat_mode": 2, "repeat_penalty": 2, "dynatemp_range": 1}
    )
    assert (
        mirostat.mirostat,
        mirostat.order,
        mirostat.repeat_penalty,
        mirostat.dynatemp_range,
    ) == (2, ("temperature",), 1, 0)
    assert Settings.from_llamacpp({"adaptive_target": 0.5}).adaptive_target is None
    assert (
        Settings.from_llamacpp(
            {"adaptive_target": 0.5, "samplers": ["min_p", "adaptive_p"]}
        ).adaptive_target
        == 0.5
    )
    for bias in ([[1, False], [2, 1], [2, 1]], {"1": False, "2": 2}):
        assert Settings.from_llamacpp({"logit_bias": bias}).logit_bias == {1: -inf, 2: 2}
    assert Settings.from_llamacpp({"top_p": 1.5, "dry_base": 0.5}) == default.replace(top_p=1)
    assert Settings.from_llamacpp({"ignore_eos": True}, eos_tokens=[2]).min_tokens == 2**24


def test_texts_go_through_a_tokenizer(smol):
    def ids(text):
        return tuple(smol.tokenizer.encode(text))

    assert tuple(
        Settings.from_llamacpp(
            {"logit_bias": [["Hello world", -1]]}, tokenizer=smol.tokenizer
        ).logit_bias
    ) == ids("Hello world")
    assert Settings.from_vllm(
        {"bad_words": ["cat"]}, tokenizer=smol.tokenizer
    ).banned_sequences == (ids("cat"), ids(" cat"))


def test_a_bad_word_is_banned_after_a_space_too(smol):
    bare, spaced = (tuple(smol.tokenizer.encode(text)) for text in ("umbrella", " umbrella"))
    settings = Settings.from_vllm({"bad_words": ["umbrella"] * 2}, tokenizer=smol.tokenizer)
    assert len(bare) != len(spaced) and settings.banned_sequences == (bare, spaced)


def test_llamacpps_bias_keys_may_all_be_texts(smol):
    body = {"logit_bias": {"7": 1}, "logit_bias_type": "tokens"}
    settings = Settings.from_llamacpp(body, tokenizer=smol.tokenizer)
    assert list(settings.logit_bias) == smol.tokenizer.encode("7") != [7]


# The keys that SillyTavern sends to every server, at its defaults.
TAVERN = {
    "prompt": "Hi", "max_new_tokens": 300, "max_tokens": 300, "temperature": 0.7, "top_p": 0.5,
    "typical_p": 1, "typical": 1, "min_p": 0, "repetition_penalty": 1.2, "frequency_penalty": 0,
    "presence_penalty": 0, "top_k": 40, "skew": 0, "min_tokens": 0, "add_bos_token": True,
    "smoothing_factor": 0, "smoothing_curve": 1, "dry_allowed_length": 2, "dry_multiplier": 0,
    "dry_base": 1.75, "dry_sequence_breakers": '["\\n", ":"]', "dry_penalty_last_n": 0,
    "max_tokens_second": 0, "stopping_strings": [], "stop": [], "truncation_length": 8192,
    "ban_eos_token": False, "skip_special_tokens": True, "include_reasoning": True, "top_a": 0,
    "tfs": 1, "mirostat_mode": 0, "mirostat_tau": 5, "mirostat_eta": 0.1, "custom_token_bans": "",
    "banned_strings": [], "xtc_threshold": 0.1, "xtc_probability": 0, "nsigma": 0, "top_n_sigma": 0,
    "min_keep": 0, "adaptive_target": -0.01, "adaptive_decay": 0.9, "n": 1, "ignore_eos": False,
}  # fmt: skip
# And those that it adds for all but vLLM and its kin.
TAVERN_ALIASES = {
    "rep_pen": 1.2, "rep_pen_range": 64, "repetition_penalty_range": 64, "guidance_scale": 1,
    "negative_prompt": "", "repeat_penalty": 1.2, "repeat_last_n": 64, "n_predict": 300,
    "num_predict": 300, "num_ctx": 8192, "mirostat": 0, "rep_pen_slope": 1,
}  # fmt: skip


def test_sillytaverns_requests():
    order = "penalties dry top_n_sigma top_k typ_p top_p min_p xtc temperature adaptive_p"
    own = {"samplers": order.split(), "logit_bias": [[5, False]], "dry_sequence_breakers": [":"]}
    for settings in (
        Settings.from_llamacpp(TAVERN | TAVERN_ALIASES | own),
        Settings.from_vllm(TAVERN),
        Settings.from_openai(TAVERN | TAVERN_ALIASES),
    ):
        assert (settings.repeat_penalty, settings.top_k, settings.top_p) == (1.2, 40, 0.5)


def test_controls_that_are_off_pass():
    off = {"repetition_detection": {"max_pattern_size": 0}, "thinking_budget_tokens": -1}
    assert Settings.from_vllm(off) == Settings.from_vllm({})


@pytest.mark.parametrize("key", ["to_dict", "model_dump", "__struct_fields__", "items"])
@pytest.mark.parametrize("value", [1, "text", ["top_k"]])
def test_a_key_may_have_any_name(key, value):
    class Body(pydantic.BaseModel, extra="allow"):
        pass

    class Dotted(dict):
        __getattr__ = dict.get

    for kind in (Body, Dotted, dict):
        assert Settings.from_openai(kind(**{key: value, "top_p": 0.5})).top_p == 0.5


def is_noticed(preset, base, key):
    for value in (0.5, 2, [3], [[3]]):
        try:
            if preset(base | {key: value}) != preset(base):
                return True
        except (ValueError, TypeError):
            return True
    return False


def test_a_preset_knows_every_sampling_key_of_its_installed_peer():
    """A key that a new release adds must be read, refused, or listed here as no sampling option."""
    not_sampling = """
        max_length max_new_tokens early_stopping max_time stop_strings use_mtp use_cache
        cache_implementation cache_config max_cache_len length_penalty renormalize_logits
        num_return_sequences output_attentions output_hidden_states output_scores output_logits
        return_dict_in_generate pad_token_id bos_token_id decoder_start_token_id is_assistant
        num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
        prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind
        target_lookbehind speculation_type compile_config disable_compile continuous_batching_config
        low_memory prefill_chunk_size transformers_version _from_model_config
        self prompt suffix max_tokens logprobs echo stop stream seed model stopping_criteria grammar
    """
    llama_keys = inspect.signature(llama_cpp.Llama.create_completion).parameters
    for preset, base, keys in (
        (Settings.from_transformers, {"do_sample": True}, GenerationConfig().to_dict()),
        (Settings.from_llamacpp, {}, llama_keys),
    ):
        assert {key for key in keys if not is_noticed(preset, base, key)} <= {*not_sampling.split()}


def test_transformers():
    assert Settings.from_transformers(GenerationConfig()).temperature == 0
    assert Settings.from_transformers(
        {"temperature": 0.5, "top_k": 3, "typical_p": 0.2, "eta_cutoff": 0.1}
    ) == Settings.from_transformers({})
    config = GenerationConfig(
        do_sample=True,
        eos_token_id=2,
        bad_words_ids=[[2], [3, 4]],
        suppress_tokens=[5],
        sequence_bias=[[[6], 1.0], [[7, 8], -inf]],
        max_new_tokens=9,
    )
    for form in (
        config,
        config.to_dict(),
        json.loads(config.to_json_string()) | {"sequence_bias": {(6,): 1.0, (7, 8): -inf}},
    ):
        settings = Settings.from_transformers(form)
        assert (
            settings.top_k,
            settings.eos_tokens,
            settings.logit_bias,
            settings.banned_sequences,
        ) == (50, (2,), {6: 1}, ((3, 4), (5,), (7, 8)))


def test_vllm_and_openai():
    body = {
        "model": "m",
        "messages": [],
        "n": 2,
        "stream": True,
        "temperature": None,
        "logit_bias": {"5": -100},
        "top_k": -1,
        "user": "u",
    }
    for preset in (Settings.from_vllm, Settings.from_openai):
        settings = preset(body)
        assert (
            settings.temperature,
            settings.top_k,
            settings.logit_bias,
            settings.prompt_counts_for,
        ) == (1, 0, {5: -100}, ("repeat",))
        assert [stage for stage in settings.order if stage != "dry"][:5] == [
            "penalties",
            "temperature",
            "min_p",
            "top_k",
            "top_p",
        ]
    settings = Settings.from_vllm(
        {
            "temperature": 1e-5,
            "logit_bias": {1: 500},
            "stop_token_ids": [7],
            "ignore_eos": True,
            "min_tokens": 2,
        }
    )
    assert (
        settings.temperature,
        settings.logit_bias,
        settings.stop_tokens,
        settings.eos_tokens,
    ) == (0.01, {1: 100}, (7,), ())


@pytest.mark.parametrize(
    ("system", "params"),
    [
        ("llamacpp", {"samplers": ["infill"]}),
        ("llamacpp", {"samplers": "kk"}),
        ("llamacpp", {"top_h": 0.4}),
        ("llamacpp", {"logit_bias": [["Hello", 1]]}),
        ("llamacpp", {"top_p": np.nan}),
        *(
            ("transformers", {name: 2})
            for name in (
                "num_beams",
                "guidance_scale",
                "min_length",
                "forced_eos_token_id",
                "penalty_alpha",
            )
        ),
        ("transformers", {"forced_bos_token_id": 0}),
        ("transformers", {"top_h": 0, "do_sample": True}),
        ("transformers", {"temperature": 0, "do_sample": True}),
        ("transformers", {"sequence_bias": [[[1, 2], 1.0]]}),
        ("transformers", {"begin_suppress_tokens": [1]}),
        ("vllm", {"allowed_token_ids": [1]}),
        ("vllm", {"bad_words": ["cat"]}),
        ("vllm", {"use_beam_search": True}),
        ("vllm", {"top_p": 0}),
        ("vllm", {"repetition_detection": {"max_pattern_size": 8, "min_count": 1}}),
        ("llamacpp", {"thinking_token_budget": 0}),
        ("llamacpp", {"repetition_detection": {"max_pattern_size": 8, "min_count": 3}}),
        ("openai", {"repeat_penalty": 1.2, "repetition_penalty": 1.1}),
        ("vllm", {"thinking_budget_tokens": 0}),
        ("openai", {"reasoning_budget_tokens": 512}),
        ("llamacpp", {"repetition_penalty": 1.2, "repeat_penalty": 1.1}),
        ("llamacpp", {"repetition_penalty": 1.2}),
        ("openai", {"temperature": 2.5}),
        ("openai", {"presence_penalty": -3}),
        ("openai", {"logit_bias": {"1": 101}}),
        ("openai", {"best_of": 3}),
        ("openai", {"typical_p": 0.5}),
    ],
    ids=str,
)
def test_an_option_that_cannot_be_honoured_is_named(system, params):
    with pytest.raises(ValueError, match=next(iter(params))):
        getattr(Settings, f"from_{system}")(params)


def test_each_peers_reasoning_budget_and_loops():
    body = {
        "thinking_budget_tokens": 0,
        "reasoning_budget_start_tag": "[T]",
        "reasoning_budget_end_tags": ["[/T]"],
        "reasoning_budget_message": "Now.",
    }
    fields = {"reasoning_start": "[T]", "reasoning_end": "[/T]", "reasoning_message": "Now."}
    assert Settings.from_llamacpp(body) == Settings.from_llamacpp({}, reasoning_budget=0, **fields)
    older = Settings.from_llamacpp({"reasoning_budget_tokens": 9, "reasoning_budget_end_tag": "!"})
    assert (older.reasoning_budget, older.reasoning_start, older.reasoning_end) == (
        9,
        "<think>",
        "!",
    )
    assert Settings.from_llamacpp({"reasoning_budget_tokens": -1}).reasoning_budget is None

    loops = {"max_pattern_size": 8, "min_pattern_size": 0, "min_count": 3}
    for preset in (Settings.from_vllm, Settings.from_openai):
        for given in (loops, types.SimpleNamespace(**loops)):
            assert preset({"thinking_token_budget": 7, "repetition_detection": given}) == preset(
                {}, reasoning_budget=7, loop_repeats=3, loop_max_length=8
            )


@pytest.mark.parametrize("system", ["llamacpp", "transformers", "vllm", "openai"])
@pytest.mark.parametrize("name", ["tfs", "tfs_z"])
def test_every_preset_has_the_stages_that_front_ends_send(system, name):
    preset = getattr(Settings, f"from_{system}")
    same = {"top_a": 0.2, "smoothing_factor": 0.3, "smoothing_curve": 2}
    body = {"do_sample": True}
    assert preset(body | same | {name: 0.9}) == preset(body, tail_free=0.9, **same)


def test_top_h_and_the_place_of_tail_free():
    assert Settings.from_transformers(GenerationConfig(do_sample=True, top_h=1.0)).top_h == 1
    assert Settings.from_transformers({"top_h": 0.4}).top_h is None
    settings = Settings.from_llamacpp({"samplers": ["tfs_z", "top_k"], "tfs_z": 0.9})
    assert (settings.order, settings.tail_free) == (("tail_free", "top_k"), 0.9)

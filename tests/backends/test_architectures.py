"""A few of each family from the sweep in architectures.py."""

import sys

import pytest
import tiny_models
import tokendraw as td
import transformers
from architectures import outcome

RIGHT = {
    "tree, packed": ["qwen3_moe", "gemma3_text", "gpt_neox", "opt", "roberta", "moshi"],
    "tree": ["gpt_oss"],
    "chain": ["mpt", "llama4_text", "gpt_neo"],
    "append": ["rwkv", "recurrent_gemma", "xlstm"],
}
RIGHT["chain" if tiny_models.RECORDS_STATES else "append"] += ["bamba", "lfm2", "qwen3_next"]
RIGHT["tree, packed" if transformers.GPTJModel._supports_sdpa else "tree"].append("gptj")
RIGHT["append"] += ["dory"] if "dory" in transformers.CONFIG_MAPPING else []


@pytest.mark.parametrize(("kind", "how"), [(kind, how) for how in RIGHT for kind in RIGHT[how]])
def test_an_architecture_is_right(kind, how):
    assert outcome(kind) == ("right", how)


@pytest.mark.parametrize("kind", ["cpmant", "openai-gpt", "prophetnet", "xlm"])
def test_an_architecture_is_refused_by_name(kind):
    assert outcome(kind)[0] == "refused"


@pytest.mark.parametrize(
    "kind", ["big_bird", "doge", "git", "megatron-bert", "rembert", "roformer"]
)
def test_an_architecture_is_refused_on_a_release_in_which_it_is_wrong(kind, monkeypatch):
    model = tiny_models.shrunk(kind)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.16.1")
    with pytest.raises(ValueError, match=rf"{type(model).__name__} .* transformers 5\.16\.1"):
        td.backends.from_transformers(model)


def test_a_bidirectional_model_is_refused():
    with pytest.raises(ValueError, match="BertLMHeadModel is causal only with is_decoder=True"):
        td.backends.from_transformers(tiny_models.shrunk("bert", is_decoder=False))


def test_a_recurrent_model_that_returns_no_state_is_an_error():
    model = tiny_models.shrunk("rwkv")
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits))
    with pytest.raises(ValueError, match="RwkvForCausalLM returned no cache"):
        td.generate(td.backends.from_transformers(model), [5, 6, 7], max_tokens=4)


def test_a_model_that_ignores_its_cache_is_an_error():
    model = tiny_models.build("llama")
    model.register_forward_pre_hook(
        lambda _, __, inputs: ((), {"input_ids": inputs["input_ids"]}), with_kwargs=True
    )
    with pytest.raises(ValueError, match="LlamaForCausalLM did not fill the KV cache"):
        td.generate(td.backends.from_transformers(model), [5, 6, 7], max_tokens=4)

"""A transformers model whose weights or PEFT adapters change between passes."""

import gc
import weakref

import numpy as np
import peft
import pytest
import tiny_models
import tokendraw as td
import torch
from helpers import GREEDY

IDS = torch.tensor([[5, 6, 7, 8]])


class WritesThroughData(torch.optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad)


def train(model, kind=torch.optim.AdamW, **options):
    model(IDS, labels=IDS).loss.backward()
    kind([each for each in model.parameters() if each.requires_grad], **options).step()


def run(backend):
    backend.truncate(0)
    return np.array(backend.forward(IDS[0].tolist(), range(-1, 3), [3])[0])


def assert_is_seen(backend, change):
    before = backend.weights_version
    run(backend)
    assert backend.weights_version == before
    change()
    after = backend.weights_version
    run(backend)
    assert before != after == backend.weights_version


def other_weights():
    return tiny_models.build("llama").state_dict()


CHANGES = {
    "step": train,
    "fused step": lambda model: train(model, fused=True),
    "step through data": lambda model: train(model, WritesThroughData, defaults={}),
    "in place": lambda model: torch.nn.init.normal_(model.model.norm.weight),
    "load": lambda model: model.load_state_dict(other_weights()),
    "assign": lambda model: model.load_state_dict(other_weights(), assign=True),
    "new data": lambda model: setattr(model.model.norm.weight, "data", torch.rand(32)),
    "new parameter": lambda model: setattr(
        model.lm_head, "bias", torch.nn.Parameter(torch.ones(64))
    ),
    "new module": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.ReLU()),
    "buffer": lambda model: model.lm_head.scale.add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_version_changes_with_the_weights_and_only_then(change):
    model = tiny_models.build("llama")
    if change == "buffer":
        model.lm_head.register_buffer("scale", torch.ones(1))
    backend = td.backends.from_transformers(model)
    for _ in range(2):
        assert_is_seen(backend, lambda: CHANGES[change](model))


def test_gradients_and_another_models_step_change_nothing():
    model = tiny_models.build("llama")
    backend = td.backends.from_transformers(model)
    before = backend.weights_version
    model(IDS, labels=IDS).loss.backward()
    train(tiny_models.build("llama"), fused=True)
    assert backend.weights_version == before


def test_weights_that_were_made_in_inference_mode():
    with torch.inference_mode():
        model = tiny_models.build("llama")
    assert_is_seen(td.backends.from_transformers(model), lambda: CHANGES["new parameter"](model))


def test_watching_keeps_no_model_alive():
    model = weakref.ref(td.backends.from_transformers(tiny_models.build("llama")).model)
    gc.collect()
    assert model() is None


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_loaded_model_runs_on_its_trained_weights(tmp_path, monkeypatch, is_tied):
    monkeypatch.setattr(
        "tokendraw.backends._transformers.backend.load_tokenizer", lambda name: None
    )
    twin = tiny_models.build("llama", attention_bias=True, tie_word_embeddings=is_tied)
    twin.save_pretrained(tmp_path)
    backend = td.load(tmp_path)
    assert_is_seen(backend, lambda: train(backend.model, torch.optim.SGD, lr=0.1))
    train(twin, torch.optim.SGD, lr=0.1)
    np.testing.assert_allclose(run(backend), twin(IDS).logits[0, -1].detach(), atol=1e-4)


@pytest.mark.filterwarnings("ignore:.gradient_checkpointing_enable")
def test_a_model_in_training_mode_runs_with_no_dropout_and_stays_in_that_mode():
    model = tiny_models.build("gpt2")
    backend = td.backends.from_transformers(model)
    expected = run(backend)
    model.train().gradient_checkpointing_enable()
    assert np.array_equal(run(backend), expected)
    assert all(module.training for module in model.modules())


def lora(**options):
    return peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)


def test_each_change_of_adapter_is_seen():
    model = peft.get_peft_model(tiny_models.build("llama"), lora())
    model.add_adapter("other", lora())
    backend, disabled = td.backends.from_transformers(model), model.disable_adapter()
    layer = model.base_model.model.model.layers[1].self_attn.q_proj
    for change in (
        lambda: train(model),
        lambda: model.set_adapter("other"),
        disabled.__enter__,
        lambda: disabled.__exit__(None, None, None),
        lambda: layer.set_scale("other", 3),
        model.merge_adapter,
        model.unmerge_adapter,
        model.merge_and_unload,
    ):
        assert_is_seen(backend, change)
        np.testing.assert_allclose(run(backend), model(IDS).logits[0, -1].detach(), atol=1e-4)


def test_an_adapter_that_is_added_to_the_model_itself_is_seen():
    model = tiny_models.build("llama")
    backend = td.backends.from_transformers(model)
    for change in (
        lambda: model.add_adapter(lora()),
        model.disable_adapters,
        model.enable_adapters,
    ):
        assert_is_seen(backend, change)
    td.testing.check_backend(backend, tiny_models.uncached(model), rounds=4, length=40)


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
        lora(alora_invocation_tokens=[5, 6]),
        peft.LilyConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]),
        peft.ShadowConfig(task_type="CAUSAL_LM"),
    ],
    ids=lambda config: type(config).__name__,
)
def test_an_adapter_that_needs_the_whole_text_is_refused(config):
    model = peft.get_peft_model(tiny_models.build("llama"), config)
    with pytest.raises(
        ValueError, match=rf"'default' \({type(config).__name__}\) is not supported"
    ):
        td.backends.from_transformers(model)


def test_such_an_adapter_is_refused_when_it_comes_later():
    model = peft.get_peft_model(tiny_models.build("llama"), lora())
    backend = td.backends.from_transformers(model)
    model.add_adapter("late", lora(alora_invocation_tokens=[5, 6]))
    with pytest.raises(ValueError, match=r"'late' .* invocation tokens"):
        td.generate(backend, [5, 6, 7], GREEDY)

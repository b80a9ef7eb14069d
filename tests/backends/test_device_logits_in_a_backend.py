"""The transformers backend's path for a GPU, forced on the CPU."""

import pytest
import tokendraw as td
import torch
from tokendraw.testing import check_backend
from transformers import LlamaConfig, LlamaForCausalLM

V = 8000
PROMPTS = [[5, 6, 7, 5, 6, 7, 5], [9, 8]]


def llama(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=V, num_hidden_layers=1, initializer_range=0.9, **sizes)
    return LlamaForCausalLM(config)


@pytest.fixture
def copied(monkeypatch):
    """The shapes of all that leaves the device. Summaries have one dimension, and rows two."""
    shapes, to_host = [], td.DeviceLogits._to_host

    def spy(self, tensor):
        shapes.append(tensor.shape)
        return to_host(self, tensor)

    monkeypatch.setattr(td.DeviceLogits, "_to_host", spy)
    return shapes


@pytest.mark.parametrize("speculate", ["off", "pool", "auto", "model", "ouroboros"])
@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_p": 0.9, "repeat_penalty": 1.1}])
def test_generating_gives_the_same_text_with_no_row_copied(copied, speculate, fields):
    def run(device_logits):
        model, draft = (
            td.backends.from_transformers(llama(0), device_logits=device_logits) for _ in range(2)
        )
        draft = draft if speculate in ("model", "ouroboros") else None
        engine = td.Engine(model, speculate=speculate, draft_model=draft)
        return engine.generate(PROMPTS, td.Settings(**fields), 3, 16, logprobs=2, width=4)

    for ours, theirs in zip(run(True), run(False), strict=True):
        assert ours.tokens == theirs.tokens
        expected = pytest.approx([report.logprob for report in theirs.logprobs], abs=1e-4)
        assert [report.logprob for report in ours.logprobs] == expected
    assert copied and all(len(shape) == 1 for shape in copied)


def test_scoring_takes_one_summary_for_a_pass(copied):
    pairs = [([5, 6], [7, 8, 9]), ([5, 6], [10])]
    ours, theirs = (
        td.score(td.backends.from_transformers(llama(1), device_logits=flag), pairs)
        for flag in (True, False)
    )
    assert ours == pytest.approx(theirs, abs=3e-4)
    assert len(copied) == 1 and copied[0].numel() < 100


def test_it_is_a_sound_backend():
    check_backend(td.backends.from_transformers(llama(2), device_logits=True), rounds=3, length=40)
    with pytest.raises(TypeError, match="device_logits must be True or False"):
        td.backends.from_transformers(llama(2), device_logits="cuda")

"""Every path of the transformers backend, on real and pretended devices and offloaded weights."""

import pytest
import tiny_models
import tokendraw as td
import torch
import transformers
from pretend_devices import PretendDevices, spread
from tokendraw.backends._sequences import CheckedBackend
from tokendraw.hosts.transformers import custom_generate
from tokendraw.testing import check_backend

SAMPLED = td.Settings(top_p=0.9, repeat_penalty=1.1, eos_tokens=[])
PROMPTS = [[5, 6, 7, 8] * 3, [5, 6, 7, 8, 9] * 14, [9, 8]]
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 16,
    "short_factor": [1.0] * 4,
    "long_factor": [3.0] * 4,
}
DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
MODELS = {
    "packed": lambda: tiny_models.build("llama", 2000),
    "sliding": lambda: tiny_models.build("gemma2", tie_word_embeddings=False),
    "eager": lambda: tiny_models.build("llama", attn_implementation="eager"),
    "longrope": lambda: tiny_models.build("llama", rope_parameters=dict(LONG_ROPE)),
    "dynamic": lambda: tiny_models.build(
        "llama", rope_parameters=dict(DYNAMIC_ROPE), max_position_embeddings=72
    ),
    "hybrid": lambda: tiny_models.shrunk("lfm2", tie_word_embeddings=False),
}


@pytest.fixture(autouse=True)
def no_pass_fails(monkeypatch):
    """An engine would hide a failed pass, by trying its sequences again one by one."""
    failures, forward_batch = [], CheckedBackend.forward_batch

    def watched(self, feeds):
        try:
            return forward_batch(self, feeds)
        except Exception as error:
            failures.append(error)
            raise

    monkeypatch.setattr(CheckedBackend, "forward_batch", watched)
    yield
    assert not failures


def uses(model):
    """Prefill, batches, trees, chains, shared prefixes, suppressed tokens, scores and a host."""
    model.generation_config.suppress_tokens = [11]
    backend, draft = (td.backends.from_transformers(model) for _ in range(2))
    tokens, numbers = [], td.score(backend, [(PROMPTS[0], [9, 10]), (PROMPTS[0], [12] * 6)])
    for engine in (td.Engine(backend, 3, "pool"), td.Engine(backend, 2, "model", draft)):
        for result in engine.generate(PROMPTS, SAMPLED, 1, 5, logprobs=1, width=5):
            tokens += result.tokens
            numbers = [*numbers, *(report.logprob for report in result.logprobs)]
    assert backend._passes.packs == backend._architecture.packs
    if backend.can_branch:
        backend = td.backends.from_transformers(model)
        backend.forward([5, 6, 7, 8], [-1, 0, 0, 2], [])
        backend.keep([0, 2, 3])
        tokens.append(int(backend.forward([9], [-1], [0])[0].argmax()))
    ids = torch.tensor(PROMPTS[:1], device="cuda" if next(model.parameters()).is_cuda else "cpu")
    output = model.generate(ids, max_new_tokens=3, custom_generate=custom_generate)
    return tokens + output[0].tolist(), numbers


def assert_same(got, expected):
    assert got[0] == expected[0] and got[1] == pytest.approx(expected[1], abs=1e-3)


@pytest.mark.filterwarnings("ignore:You are calling .generate")
@pytest.mark.parametrize("devices", [["mps:0"], ["cuda:0", "cuda:1"]], ids="+".join)
@pytest.mark.parametrize("name", MODELS)
def test_a_model_on_devices_gives_what_it_does_on_the_cpu(name, devices):
    expected, model = uses(MODELS[name]()), spread(MODELS[name](), devices)
    with PretendDevices():
        assert_same(uses(model), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("ignore:You are calling .generate")
@pytest.mark.parametrize("name", MODELS)
def test_a_model_on_a_gpu_gives_what_it_does_on_the_cpu(name):
    assert_same(uses(MODELS[name]().cuda()), uses(MODELS[name]()))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["packed", "sliding", "hybrid"])
def test_a_model_on_a_gpu_is_a_sound_backend(name, dtype):
    backend = td.backends.from_transformers(MODELS[name]().to("cuda", dtype))
    check_backend(backend, rounds=3, length=40, tolerance=2e-3 if dtype == torch.float32 else 0.1)


def test_the_pretended_devices_keep_torchs_rules():
    with PretendDevices():
        first, second = (torch.arange(3, device=f"cuda:{index}") for index in range(2))
        assert (first[torch.tensor([1])] + second.to(first)).cpu().tolist() == [1, 2, 3]
        for mistake in (
            lambda: first + second,
            lambda: first[second],
            lambda: first.numpy(),
            lambda: torch.ones(1).to("mps", non_blocking=True),
        ):
            with pytest.raises((RuntimeError, TypeError), match=r"cuda:0|mps"):
                mistake()


@pytest.mark.filterwarnings("ignore:You are calling .generate")
@pytest.mark.parametrize("rest", ["cpu", "disk"])
def test_offloaded_weights(tmp_path, rest):
    (model := MODELS["packed"]()).save_pretrained(tmp_path)
    places = dict.fromkeys(("model.layers", "model.rotary_emb", "lm_head"), rest)
    places |= {"model.embed_tokens": "disk", "model.norm": "cpu"}
    offloaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offloaded"
    )
    backend = td.backends.from_transformers(offloaded)
    version = backend.weights_version
    assert offloaded.device.type == "meta"
    assert_same(uses(offloaded), uses(model))
    assert backend.weights_version == version

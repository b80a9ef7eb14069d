"""The MLX backend, and our sampler in mlx-lm's loops."""

import importlib
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import mlx_lm
import numpy as np
import pytest
import tiny_models
import tokendraw as td
from helpers import GREEDY, chat
from mlx_lm.generate import BatchGenerator, generate_step, speculative_generate_step
from mlx_lm.tuner.utils import linear_to_lora_layers
from tokendraw.hosts.mlx import LogitsProcessor

SIZES = tiny_models.SIZES | {"vocab_size": 64, "rms_norm_eps": 1e-5, "max_position_embeddings": 512}
WINDOW = {"sliding_window": 6, "head_dim": 8}
MODELS = {
    "llama": ("llama", {}),
    "sliding": ("llama", WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
    "gemma3": ("gemma3_text", WINDOW | {"sliding_window_pattern": 2}),
    "hybrid": (
        "lfm2",
        {
            "norm_eps": 1e-5,
            "conv_bias": False,
            "conv_L_cache": 3,
            "block_dim": 32,
            "block_ff_dim": 64,
            "block_multiple_of": 16,
            "block_ffn_dim_multiplier": 1.0,
            "block_auto_adjust_ff_dim": False,
            "layer_types": ["conv", "full_attention"],
        },
    ),
}
PROMPT = [5, 6, 7, 8] * 3


def build(name, seed=2):
    kind, fields = MODELS[name]
    module = importlib.import_module(f"mlx_lm.models.{kind}")
    mx.random.seed(seed)
    model = module.Model(module.ModelArgs.from_dict(SIZES | fields | {"model_type": kind}))
    # With these weights a row depends on its whole text, and not just on the last token.
    model.apply(lambda old: 0.5 * mx.random.normal(old.shape) if old.ndim > 1 else old)
    model.model.embed_tokens.weight /= 10
    return model


def own_text(loop, *arguments, **options):
    return [int(step[0]) for step in loop(mx.array(PROMPT), *arguments, max_tokens=30, **options)]


@pytest.mark.parametrize("name", MODELS)
def test_it_passes_the_check_and_gives_the_runtimes_own_text(name):
    model = build(name)
    backend = td.backends.from_mlx(model)
    assert (backend.supports, backend.vocab_size, backend.context_length) == ("chain", 64, 512)
    td.testing.check_backend(backend, lambda text: model(mx.array([text]))[0, -1], tolerance=1e-4)
    expected, other = own_text(generate_step, model), td.backends.from_mlx(build(name, seed=1))
    assert len(set(expected)) > 5
    for mode in ("off", "auto", "pool", "model"):
        assert td.generate(backend, PROMPT, GREEDY, 0, 30, mode, other, width=4).tokens == expected
    itself = td.backends.from_mlx(model)
    assert td.generate(backend, PROMPT, GREEDY, 0, 30, "model", itself, width=4).stats.steps == 6


@pytest.mark.parametrize("name", ["sliding", "hybrid"])
def test_any_thread_may_go_on_with_a_text(name):
    model = build(name)
    engine, tokens = td.Engine(td.backends.from_mlx(model)), []
    stream = engine.stream(PROMPT, GREEDY, max_tokens=30, width=2)
    while stream.finish_reason is None:
        with ThreadPoolExecutor(1) as thread:
            tokens += thread.submit(next, stream).result().tokens
    assert tokens == own_text(generate_step, model)


def test_a_loaded_model_takes_chats_and_grammars(tiny, tmp_path):
    tiny.model.save_pretrained(tmp_path)
    tiny.tokenizer.save_pretrained(tmp_path)
    model, tokenizer = mlx_lm.load(str(tmp_path))
    backend, messages = td.backends.from_mlx(model, tokenizer), [{"role": "user", "content": "Hi"}]
    text = td.generate(backend, messages, GREEDY, max_tokens=6).text
    assert text == mlx_lm.generate(model, tokenizer, chat(tiny, "Hi"), max_tokens=6)
    assert backend.eos_tokens == [2]
    assert td.generate(backend, messages, constraint=td.grammar.regex("x{3}")).text == "xxx"


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_half_precision_rows_are_read_as_they_are(dtype):
    model = build("llama")
    model.set_dtype(dtype)
    expected = own_text(generate_step, model, logits_processors=[LogitsProcessor(GREEDY)])
    assert td.generate(td.backends.from_mlx(model), PROMPT, GREEDY, 0, 30, "off").tokens == expected


@pytest.mark.parametrize("mirostat", [0, 2])
def test_the_processor_gives_our_own_text_in_each_loop(mirostat):
    model = build("llama")
    settings = td.Settings(
        dry_multiplier=2, dry_breakers=[], dry_allowed_length=1, mirostat=mirostat
    )
    expected = td.generate(td.backends.from_mlx(model), PROMPT, settings, 7, 30, "off").tokens
    ours = [LogitsProcessor(settings, 7)]
    for _ in range(2):
        assert own_text(generate_step, model, logits_processors=ours) == expected
    batch = BatchGenerator(model)
    processors = [[LogitsProcessor(settings, seed)] for seed in (7, 8)]
    first, _ = batch.insert([PROMPT, PROMPT[:5]], [30, 30], logits_processors=processors)
    steps = iter(batch.next_generated, [])
    assert [each.token for step in steps for each in step if each.uid == first] == expected
    batch.close()


def test_the_processor_follows_a_draft_model():
    model, settings = build("llama"), td.Settings(frequency_penalty=1)
    sampler, text = td.Sampler(settings, 7, PROMPT), list(PROMPT)
    for _ in range(30):
        text.append(sampler.sample(model(mx.array([text]))[0, -1]))
    for draft_model in (model, build("llama", seed=1)):
        ours = {"logits_processors": [LogitsProcessor(settings, 7)]}
        assert PROMPT + own_text(speculative_generate_step, model, draft_model, **ours) == text


def test_the_processor_can_leave_the_draw_to_mlx_lm():
    settings, row = td.Settings(top_k=3, temperature=0.5), np.cos(np.arange(64, dtype=np.float32))
    processed = LogitsProcessor(settings, draw=False)(mx.array(PROMPT), mx.array(row[None]))
    assert np.array_equal(processed, [td.Sampler(settings).process(row)])
    with pytest.raises(ValueError, match="shape"):
        LogitsProcessor(settings)(mx.array(PROMPT), mx.zeros((2, 64)))


def test_another_model_or_a_missing_extra_is_an_error(monkeypatch):
    with pytest.raises(TypeError, match="model of mlx-lm, got str"):
        td.backends.from_mlx("name")
    monkeypatch.setitem(sys.modules, "mlx.core", None)
    for make in (td.backends.from_mlx, LogitsProcessor):
        with pytest.raises(ImportError, match=r"tokendraw\[mlx\]"):
            make(GREEDY)


def test_the_version_changes_when_weights_are_replaced():
    model = build("llama")
    backend, head = td.backends.from_mlx(model), model.model.norm
    gradients = mlx.nn.value_and_grad(model, lambda: model(mx.array([PROMPT])).sum())
    for change in (
        lambda: mlx.optimizers.SGD(0.01).update(model, gradients()[1]),
        lambda: model.update(build("llama", seed=1).parameters()),
        lambda: setattr(head, "weight", head.weight * 2),
        lambda: linear_to_lora_layers(model, 1, {"rank": 2, "scale": 1.0, "dropout": 0.0}),
    ):
        before = backend.weights_version
        td.generate(backend, PROMPT, GREEDY, 0, 2)
        assert backend.weights_version == before
        change()
        assert backend.weights_version != before

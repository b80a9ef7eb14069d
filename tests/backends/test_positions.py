"""Positions and RoPE: each backend computes what its runtime would."""

import llama_cpp
import numpy as np
import pytest
import tiny_models
import tokendraw as td
import torch
from architectures import check
from tokendraw.backends._protocol import Feed
from tokendraw.testing import check_backend

GREEDY = td.Settings(temperature=0, eos_tokens=[])
DYNAMIC = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}


def long_rope(switch):
    return {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "original_max_position_embeddings": switch,
        "short_factor": [1.0] * 4,
        "long_factor": [2.0, 3.0, 5.0, 8.0],
    }


def their_greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return output[0, len(prompt) :].tolist()


@pytest.mark.parametrize("supports", ["tree", "chain", "append"])
@pytest.mark.parametrize("switch", [6, 16])
def test_longrope_rows_are_those_of_each_texts_own_length(switch, supports):
    model = tiny_models.shrunk(
        "phi3", rope_parameters=long_rope(switch), original_max_position_embeddings=switch
    )
    backend = td.backends.from_transformers(model)
    backend.supports = supports
    check(model, backend, rounds=16, length=40, tolerance=1e-4)


def test_longrope_feeds_a_text_again_only_once():
    model = tiny_models.build("llama", rope_parameters=long_rope(16))
    fed = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel()))
    td.generate(td.backends.from_transformers(model), range(3, 17), GREEDY, 0, 6, "off")
    assert fed == [14, 1, 1, 17, 1, 1]


def dynamic_model():
    """A new one each time, since transformers leaves the longest text's frequencies in it."""
    return tiny_models.build("llama", rope_parameters=DYNAMIC, max_position_embeddings=16)


@pytest.mark.parametrize("mode", ["off", "pool", "model"])
def test_dynamic_rope_goes_past_its_limit_as_transformers_does(mode):
    backend, draft_model = (td.backends.from_transformers(dynamic_model()) for _ in range(2))
    for length in (30, 9, 17, 16):
        prompt = ([5, 6, 7] * 10)[:length]
        expected = their_greedy(dynamic_model(), prompt, 24)
        assert td.generate(backend, prompt, GREEDY, 0, 24, mode, draft_model).tokens == expected


def test_dynamic_rope_is_unmoved_by_chunks_and_by_other_texts():
    backend = td.backends.from_transformers(dynamic_model())
    texts = [list(range(3, 3 + length)) for length in (40, 17, 20, 12)]
    for part, wanted in ((slice(10), []), (slice(10, -1), []), (slice(-1, None), [0])):
        feeds = [
            Feed(key, text[part], range(-1, len(text[part]) - 1), wanted)
            for key, text in enumerate(texts)
        ]
        rows = np.array(backend.forward_batch(feeds))
        for feed in feeds:
            backend.keep_path(feed.sequence, range(len(feed.tokens)))
    expected = [tiny_models.uncached(dynamic_model())(text).detach() for text in texts]
    np.testing.assert_allclose(rows, np.array(expected), atol=1e-4)


@pytest.mark.parametrize("kind", ["yarn", "linear"])
def test_scaled_rope_has_its_scaled_context(kind):
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 100.0}
    model = tiny_models.build("llama", rope_parameters=rope, max_position_embeddings=16)
    backend, prompt = td.backends.from_transformers(model), [5, 6, 7] * 4
    assert backend.context_length == 64
    assert td.generate(backend, prompt, GREEDY, 0, 40).tokens == their_greedy(model, prompt, 40)


def test_roberta_counts_from_past_its_padding_id_to_the_end_of_its_table():
    model = tiny_models.shrunk("roberta", max_position_embeddings=40)
    backend = td.backends.from_transformers(model)
    assert backend.context_length == 36
    check_backend(backend, tiny_models.uncached(model), tolerance=1e-4)
    text = [5, 3, 3, *range(6, 39)]
    row = backend.forward(text, range(-1, 35), [35])[0]
    np.testing.assert_allclose(row, tiny_models.uncached(model)(text).detach(), atol=1e-4)


def test_qwen2_vl_forgets_the_offset_of_an_image_it_has_served():
    import transformers

    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    config = transformers.Qwen2VLConfig(
        text_config=tiny_models.SIZES
        | {"vocab_size": 64, "rope_parameters": rope, "initializer_range": 0.3},
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2},
    )
    torch.manual_seed(0)
    model, prompt = transformers.Qwen2VLForConditionalGeneration(config).eval(), [5, 6, 7] * 3
    expected = their_greedy(model, prompt, 20)
    model.model.rope_deltas = torch.tensor([[-6]])
    backend = td.backends.from_transformers(model)
    assert td.generate(backend, prompt, GREEDY, 0, 20, "off").tokens == expected


@pytest.mark.parametrize(("context", "cache"), [(256, None), (256, 2048), (512, None)])
def test_a_longrope_gguf_picks_its_factors_by_the_context(context, cache, tiny, tmp_path):
    def describe(writer):
        writer.add_string("llama.rope.scaling.type", "longrope")
        writer.add_rope_scaling_orig_ctx_len(256)

    factors = {"rope_factors_short.weight": np.ones(4), "rope_factors_long.weight": np.full(4, 8)}
    path = tmp_path / "longrope.gguf"
    tiny_models.write_llama_gguf(tiny.model, tiny.tokenizer, path, describe, factors)
    text, rows = list(range(100, 140)), {}
    for size in (256, 512):
        llama = llama_cpp.Llama(
            str(path), n_ctx=size, logits_all=True, verbose=False, type_k=0, type_v=0
        )
        llama.eval(text)
        rows[size] = llama.scores[39].copy()
    assert np.abs(rows[256] - rows[512]).max() > 0.5
    backend = td.load(path, context_length=context, cache_tokens=cache, check=False)
    row = backend.forward(text, range(-1, 39), [39])[0]
    np.testing.assert_allclose(row, rows[context], atol=5e-3)

"""Each of llama.cpp's kinds of cache, under an engine that keeps cutting and sharing it."""

import llama_cpp
import numpy as np
import pytest
import tiny_gguf
import tokendraw as td
from tokendraw.backends._llamacpp.context import LlamaContext

ENDLESS = td.Settings(temperature=0.8, eos_tokens=[])


@pytest.fixture
def load(tmp_path):
    def load_(cache, quantised=False, fields=(), **options):
        architecture, usual = tiny_gguf.CACHES[cache]
        if not (path := tmp_path / "model.gguf").exists():
            tiny_gguf.write(path, architecture, usual | dict(fields), quantised)
        return td.load(path, threads=1, check=False, **{"context_length": 512} | options)

    return load_


@pytest.fixture
def ids():
    rng = np.random.default_rng(0)
    return lambda count: rng.integers(3, 259, count).tolist()


def logprobs(result):
    return [report.logprob for report in result.logprobs]


def assert_as_alone(result, prompt, alone, tolerance=1e-3):
    expected = td.generate(
        alone, prompt, ENDLESS, result.seed, len(result.tokens), "off", logprobs=0
    )
    assert result.tokens == expected.tokens
    assert logprobs(result) == pytest.approx(logprobs(expected), abs=tolerance)


@pytest.mark.parametrize("cache", tiny_gguf.CACHES)
def test_a_busy_engine_gives_each_request_its_own_text(load, ids, cache):
    engine, alone, systems = td.Engine(load(cache), 3, "pool"), load(cache), [ids(70), ids(45) * 2]
    # This one needs flash attention, and so has keys of 16 bits.
    tolerance, results = 5e-3 if cache == "block-sparse" else 1e-3, []
    for turn in range(6):
        prompts = [ids(9 + 25 * turn), systems[turn % 2] + ids(60), systems[0][: 20 + 9 * turn] * 2]
        prompts.append(systems[turn % 2] + ids(2))
        results += engine.generate(prompts, ENDLESS, turn, 8, logprobs=0, width=6)
        for result, prompt in zip(results[-4:], prompts, strict=True):
            assert_as_alone(result, prompt, alone, tolerance)
    assert sum(result.stats.cached_tokens for result in results) > 100
    assert sum(result.stats.drafted.total() for result in results) > 20


@pytest.mark.parametrize("cache", tiny_gguf.CACHES)
def test_it_passes_the_check(load, cache):
    td.testing.check_backend(load(cache), rounds=8, length=160)


@pytest.mark.parametrize(("cache", "length"), [("sliding", 100), ("chunked", 8300)])
def test_a_prefix_outlives_its_window(load, ids, cache, length):
    model, system = load(cache, context_length=length + 400), ids(60)
    engine = td.Engine(model, 2, "off")
    for prompt in (ids(20), system + ids(length), ids(160)):
        engine.generate([prompt], ENDLESS, 0, 1)
    (result,) = engine.generate([prompt := system + ids(3)], ENDLESS, 0, 8, logprobs=0)
    assert result.stats.cached_tokens == len(system)
    assert_as_alone(result, prompt, load(cache))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("window", [16, 128])
def test_check_backend_finds_cells_that_were_overwritten(load, monkeypatch, window, seed):
    monkeypatch.setattr(LlamaContext, "_pin", lambda self: None)
    model = load("sliding", fields={"attention.sliding_window": window}, context_length=4096)
    with pytest.raises(AssertionError, match="is off by"):
        td.testing.check_backend(model, seed=seed)


@pytest.mark.parametrize("branch", [0, 1])
def test_a_branch_longer_than_the_window_is_kept_from_a_split_pass(load, ids, branch):
    model, alone, tokens, other = (
        load("sliding", cache_tokens=2048),
        load("sliding"),
        ids(80),
        ids(500),
    )
    model.forward_batch([td.Feed(2, ids(4), range(-1, 3), [])])
    tree = td.Feed(0, tokens, [*range(-1, 39), -1, *range(40, 79)], [39, 79])
    model.forward_batch([tree])
    # A later call finds a gap before the tree, and so comes upon the tree's cells first.
    model.truncate_sequence(2, 0)
    model.forward_batch([td.Feed(1, other, range(-1, 499), [])])
    path = range(40 * branch, 40 * branch + 10)
    model.keep_path(0, path)
    text = [*tokens[path.start : path.stop], 9]
    expected = alone.forward(text, range(-1, 10), [10])[0]
    np.testing.assert_allclose(model.forward([9], [-1], [0])[0], expected, atol=1e-4)


def test_block_sparse_attention_is_as_in_llamacpps_own_loop(load, ids, tmp_path):
    model, text = load("block-sparse"), ids(60)
    llama = llama_cpp.Llama(
        str(tmp_path / "model.gguf"), flash_attn=True, logits_all=True, n_threads=1, verbose=False
    )
    llama.eval(text)
    np.testing.assert_allclose(
        model.forward(text, range(-1, 59), [59])[0], llama.scores[59], atol=1e-2
    )


@pytest.mark.parametrize("cache", ["plain", "sliding"])
@pytest.mark.parametrize(("mode", "width"), [("off", None), ("pool", 6)])
def test_a_quantised_models_logprobs_do_not_depend_on_other_cells(load, ids, cache, mode, width):
    model, prompt = load(cache, quantised=True, context_length=1024), ids(40) * 2

    def run():
        return logprobs(td.generate(model, prompt, ENDLESS, 1, 60, mode, logprobs=0, width=width))

    first, engine = run(), td.Engine(model, 4, "pool")
    td.score(model, [(ids(9), ids(5)), (ids(20), ids(3))])
    assert run() == first
    for lengths in ((33, 101, 17, 60), (11,), (150, 5)):
        engine.generate([ids(length) for length in lengths], ENDLESS, 0, 7, width=5)
        assert run() == first


def test_a_model_with_no_cache_is_refused(tmp_path):
    with pytest.raises(ValueError, match="must hold a causal language model"):
        td.load(tiny_gguf.write(tmp_path / "model.gguf", "dream", {}), check=False)

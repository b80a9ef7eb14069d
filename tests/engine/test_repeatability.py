"""Neither the clock, nor a neighbouring seed, nor a stale cache changes a result."""

import random
import time

import numpy as np
import pytest
import tokendraw as td
from engine.models import Strict, guessable_row, plainly
from helpers import hashed_row, hashing_model

ENDLESS = td.Settings(temperature=0.5, eos_tokens=())
COSTS = {0: 0.01, 1: 0.011, 7: 0.014, 31: 0.03}


class Quantised(Strict):
    """Its logits depend on how many tokens share a pass."""

    def forward_batch(self, feeds):
        error = hashed_row([sum(len(feed.tokens) for feed in feeds)], spread=0.2)
        return [row + error for row in super().forward_batch(feeds)]


def erratic_clock(seed):
    dice, now = random.Random(seed), [0.0]

    def clock():
        now[0] += dice.lognormvariate(-5, 2)
        return now[0]

    return clock


def outcome(result):
    return result.tokens, result.logprobs, result.stats.steps


@pytest.mark.parametrize("mode", ["auto", "model", "ouroboros"])
@pytest.mark.parametrize("source", ["declared", "passed", "none"])
def test_the_same_calls_give_the_same_results_under_any_clock(mode, source, monkeypatch):
    model, draft_model = Quantised(), hashing_model(context=1)
    if source == "declared":
        model.costs = COSTS
    costs = COSTS if source == "passed" else None

    def run(seed):
        monkeypatch.setattr(time, "perf_counter", erratic_clock(seed))
        options = {"logprobs": 2} | ({} if source == "none" else {"clock": erratic_clock(seed)})
        results = [
            td.generate(model, [1], ENDLESS, 0, 80, mode, draft_model, costs=costs, **options)
        ]
        engine = td.Engine(model, 3, mode, draft_model, costs=costs)
        for prompts in ([[1]], [[1], [2], [3], [4]], [[1, 2]]):
            results += engine.generate(prompts, ENDLESS, 0, 80, **options)
        assert all(result.stats.accepted.total() for result in results[:2])
        return [*map(outcome, results)]

    assert run(0) == run(1) == run(2)


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_the_rules_for_sampled_drafts_never_go_by_the_clock(rule):
    model, draft_model = hashing_model(context=2), hashing_model(context=2)

    def run(seed):
        options = {"clock": erratic_clock(seed), "speculate": "model", "draft_model": draft_model}
        td.generate(model, [2], ENDLESS, seed, 40, **options)
        return outcome(td.generate(model, [1], ENDLESS, 0, 80, rule=rule, **options))

    assert run(0) == run(1) == run(2)


@pytest.mark.parametrize("runtime", ["Q8_0", "bfloat16"])
def test_a_real_models_logprobs_repeat_under_any_clock(runtime, gguf_path, tmp_path):
    import llama_cpp
    import tiny_models
    import torch

    if runtime == "Q8_0":
        options, path = llama_cpp.llama_model_quantize_default_params(), tmp_path / "q8.gguf"
        options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
        assert llama_cpp.llama_model_quantize(bytes(gguf_path), bytes(path), options) == 0
        model = td.load(path, check=False)
    else:
        model = td.backends.from_transformers(tiny_models.build("llama").to(torch.bfloat16))
    prompt = [5, 6, 7, 8] * 5
    greedy = ENDLESS.replace(temperature=0, logit_bias=dict.fromkeys(prompt, 50))

    def run(seed):
        options = {"clock": erratic_clock(seed), "logprobs": 2}
        results = td.Engine(model).generate([prompt, prompt[2:]], greedy, 0, 60, **options)
        results.append(td.generate(model, prompt, greedy, 0, 60, **options))
        assert any(result.stats.drafted.total() for result in results)
        return [*map(outcome, results)]

    assert run(0) == run(1) == run(2)


def test_a_lone_call_makes_its_room_before_its_first_pass():
    model = Strict(cache_tokens=400)
    engine = td.Engine(model)
    engine.generate([[token] * 100 for token in (1, 2, 3)], ENDLESS, 0, 1)
    stream = td.stream(model, [4], ENDLESS, 0, 150)
    next(stream)
    idle = [text for text in model.texts if text[:1] in ([1], [2], [3])]
    list(stream)
    assert idle == [[3] * 100] and idle[0] in model.texts


def test_a_table_sizes_the_drafts():
    def widths(costs):
        model = Strict()
        model.row = lambda text: 30.0 * np.eye(24)[1 + len(text) % 20]
        td.generate(model, [1], ENDLESS, 0, 1500, costs=costs)
        return {len(feed.tokens) - 1 for [feed] in model.passes[-10:-1]}

    assert widths([1, 2]) == {0} and min(widths({0: 1, 63: 1.1})) > 20
    assert widths({0: 1, 3: 3, 7: 1.5, 11: 30}) == {7}


def test_a_draft_model_runs_only_if_its_table_is_cheap_enough():
    def drafted(seconds):
        model, draft_model = Strict(), Strict()
        model.row = draft_model.row = hashed_row
        model.costs, draft_model.costs = COSTS, [seconds, seconds]
        return td.generate(model, [1], ENDLESS, 0, 300, "auto", draft_model).stats.drafted["model"]

    assert drafted(0.0005) > 200 and drafted(0.02) < 30


@pytest.mark.parametrize(
    "costs", [[1], {1: 1, 2: 2}, [1, 0], [1, float("nan")], {0: 1, -1: 1}, "clock", 3, [1, "2"]]
)
def test_a_bad_table_is_refused(costs):
    with pytest.raises((TypeError, ValueError), match="costs"):
        td.Engine(Strict(), costs=costs)


def test_the_samples_of_neighbouring_seeds_differ_and_each_names_its_own_seed():
    engine = td.Engine(hashing_model(1000))
    first, second = (engine.generate([[1]] * 8, None, seed, 9) for seed in (0, 1))
    assert (first[0].seed, second[0].seed) == (0, 1)
    assert len({tuple(result.tokens) for result in first + second}) == 16
    assert td.generate(hashing_model(1000), [1], None, first[5].seed, 9).tokens == first[5].tokens


@pytest.mark.parametrize("how", ["weights_version", "clear_cache"])
def test_new_weights_empty_the_cache_of_every_engine_and_keep_the_drafter(how):
    model, draft_model, drafter = Strict(), Strict(), td.Drafter(24)
    if how == "weights_version":
        model.weights_version = 0
    engine, other = td.Engine(model, 4, drafter, draft_model), td.Engine(model)

    def cached():
        results = [each.generate([[5] * 9], ENDLESS, 0, 3, width=2) for each in (engine, other)]
        return [result.stats.cached_tokens for [result] in results]

    assert [cached(), cached()] == [[0, 0], [8, 8]]
    running = engine.stream([1, 2], ENDLESS, 0, 20)
    tokens = next(running).tokens
    model.texts = [[13] * len(text) for text in model.texts]
    if how == "weights_version":
        model.weights_version = 1
    else:
        engine.clear_cache()
        assert not any(model.texts + draft_model.texts) and drafter.token_count == 6
    assert cached() == [0, 0]
    assert (
        tokens + [t for chunk in running for t in chunk.tokens]
        == plainly([1, 2], ENDLESS, 0, 20)[0]
    )


def test_a_replaced_forward_is_not_skipped_in_silence():
    model = td.backends.from_function(guessable_row, 24)
    model.forward = lambda *feed: None
    with pytest.raises(TypeError, match="forward was replaced"):
        td.generate(model, [1])


def test_an_optimiser_step_empties_the_cache():
    import tiny_models
    import torch

    trained = tiny_models.build("llama")
    engine, prompt = td.Engine(td.backends.from_transformers(trained)), list(range(3, 30))

    def first(engine):
        [result] = engine.generate([prompt], ENDLESS, 0, 1, logprobs=0)
        return result.stats.cached_tokens, result.logprobs[0].logprob

    before = first(engine)
    ids, optimiser = torch.tensor([prompt]), torch.optim.SGD(trained.parameters(), 0.5)
    trained(ids, labels=ids).loss.backward()
    optimiser.step()
    assert first(engine) == first(td.Engine(td.backends.from_transformers(trained))) != before

"""Scoring: batching changes no score, and the scores are lm-eval's."""

import numpy as np
import pytest
import tiny_models
import tokendraw as td
from helpers import hashed_row, hashing_model, log_softmax, watch_passes
from hypothesis import given
from hypothesis import strategies as st
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM
from tokendraw.hosts.lm_eval import TokendrawLM

PAIRS = [
    ("The cup did not fit the box because the cup", " was too big."),
    ("The cup did not fit the box because the box", " was too big."),
    ("Question: What is ice?\nAnswer:", " frozen water"),
    ("Question: What is ice?\nAnswer:", " frozen water"),
    ("Question: What is ice?\nAnswer:", " frozen"),
    ("Question: What is ice?\nAnswer: ", "a gas"),
    ("", "Hello there"),
    ("It was some", "thing else entirely"),
    ("The capital of France is", " Paris"),
]
ids = st.lists(st.integers(0, 2), max_size=9)


def requests(arguments):
    return [Instance("loglikelihood", {}, entry, index) for index, entry in enumerate(arguments)]


def watched(model):
    passes = []
    watch_passes(model, lambda feed: passes.append((len(feed.tokens), len(feed.wanted))))
    return passes


@given(
    st.lists(st.tuples(ids, ids), max_size=14),
    st.integers(1, 30),
    st.sampled_from(["tree", "chain", "append"]),
)
def test_any_budget_and_order_give_the_plain_scores(pairs, budget, supports):
    model = hashing_model(3, eos_tokens=[2], context_length=17)
    model.supports, passes = supports, watched(model)
    expected = [
        sum(
            log_softmax(hashed_row((context or [2]) + rest[:at], 3))[token]
            for at, token in enumerate(rest)
        )
        for context, rest in pairs
    ]
    assert td.score(model, pairs, batch_tokens=budget) == pytest.approx(expected, abs=1e-5)
    assert all(fed <= budget for fed, _ in passes)


@pytest.mark.parametrize("supports", ["tree", "chain"])
def test_shared_tokens_are_fed_once_and_only_scored_rows_are_asked_for(supports):
    model = hashing_model()
    model.supports, passes = supports, watched(model)
    td.score(
        model,
        [([1] * 200 + [task], [option, 5]) for task in range(10) for option in range(4)],
        batch_tokens=250,
    )
    assert np.sum(passes, axis=0).tolist() == [200 + 10 + 40, 10 + 40]


def test_bad_pairs_are_named():
    model = hashing_model(context_length=4)
    for error, pair in (
        (ValueError, ([1] * 3, [1] * 3)),
        (ValueError, ([1], [24])),
        (ValueError, ([], [1])),
        (ValueError, ("a", "b")),
        (TypeError, [1, 2, 3]),
    ):
        with pytest.raises(error, match="pair 1"):
            td.score(model, [([1] * 4, [1]), pair])


def test_the_scores_are_lm_evals(smol):
    expected = HFLM(smol.model, tokenizer=smol.tokenizer, batch_size=4).loglikelihood(
        requests(PAIRS)
    )
    logprobs = [logprob for logprob, _ in expected]
    for budget in (5, 384):
        assert td.score(smol, PAIRS[::-1], batch_tokens=budget)[::-1] == pytest.approx(
            logprobs, abs=2e-3
        )
    assert [td.score(smol, [pair])[0] for pair in PAIRS] == pytest.approx(logprobs, abs=2e-3)
    ours = TokendrawLM(smol.model, tokenizer=smol.tokenizer).loglikelihood(requests(PAIRS))
    assert (
        np.array(ours) == pytest.approx(np.array(expected), abs=2e-3)
        and get_model("tokendraw") is TokendrawLM
    )


def test_the_lm_eval_class_cuts_long_texts_as_lm_eval_does(tiny):
    theirs, ours = (
        kind(tiny.model, tokenizer=tiny.tokenizer, max_length=8) for kind in (HFLM, TokendrawLM)
    )
    assert np.array(ours.loglikelihood(requests(PAIRS))) == pytest.approx(
        np.array(theirs.loglikelihood(requests(PAIRS))), abs=2e-3
    )
    text = requests([(" ".join(context for context, _ in PAIRS),)])
    assert ours.loglikelihood_rolling(text) == pytest.approx(
        theirs.loglikelihood_rolling(text), abs=1e-2
    )


def test_every_backend_gives_the_same_scores(tiny, gguf):
    many = PAIRS + [(f"{number} and", f" {number * 7}") for number in range(150)]
    assert td.score(gguf, many) == pytest.approx(td.score(tiny, many), abs=5e-3)
    for kind in ("mistral", "bloom", "mamba"):
        model, pairs = (
            tiny_models.build(kind),
            [([3, 4, 5, 6, 7], [8, 9]), ([3, 4, 5, 6, 7], [8]), ([3, 4], [9, 9, 9])],
        )
        uncached = td.backends.from_function(tiny_models.uncached(model), 64)
        assert td.score(
            td.backends.from_transformers(model), pairs, batch_tokens=4
        ) == pytest.approx(td.score(uncached, pairs), abs=1e-3)


def test_a_continuation_that_merges_wholly_into_the_context_is_still_scored(tiny):
    some, thing, something = map(tiny.tokenizer.encode, ("some", "thing", "something"))
    assert len(something) == len(some)
    assert td.score(tiny, [("some", "thing")]) == td.score(tiny, [(some, thing)]) != [0]


@given(st.lists(st.tuples(ids.filter(len), ids), max_size=8), st.sampled_from([1, 0.3, 2.5, 1e-4]))
def test_each_token_is_scored_at_a_temperature(pairs, temperature):
    model, options = hashing_model(), {"temperature": temperature, "batch_tokens": 5}
    arrays = td.Engine(model).score(pairs, per_token=True, **options)
    for (context, tokens), array, total in zip(
        pairs, arrays, td.score(model, pairs, **options), strict=True
    ):
        rows = [hashed_row(context + tokens[:place]) for place in range(len(tokens))]
        scaled = (log_softmax(row.astype(float) / temperature) for row in rows)
        expected = [row[token] for row, token in zip(scaled, tokens, strict=True)]
        assert array.dtype == np.float64 and array == pytest.approx(expected, abs=1e-5)
        assert total == pytest.approx(array.sum())
        assert td.logprobs(rows, tokens, temperature=temperature).tolist() == array.tolist()


@pytest.mark.parametrize("temperature", [0, -1, np.inf, np.nan])
def test_a_temperature_that_gives_no_distribution_is_refused(temperature):
    with pytest.raises(ValueError, match="temperature must be finite and above 0"):
        td.score(hashing_model(), [([1], [2])], temperature=temperature)

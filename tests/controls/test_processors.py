"""A caller's own stages."""

import numpy as np
import pytest
import tokendraw as td
import torch
from controls.toy import toy_model
from engine.models import guessable_row
from helpers import log_softmax

ENDLESS = td.Settings(temperature=0.3, eos_tokens=())


def test_each_gets_the_text_and_its_own_row_once_and_only_where_the_text_goes():
    calls = []

    def watch(tokens, logits):
        calls.append((tokens.tolist(), logits.copy()))
        assert (tokens.dtype, logits.dtype) == (np.int32, np.float32)
        tokens[:] = 0
        return logits

    def shift(tokens, logits):
        assert tokens[0] == 1
        logits += 1
        return torch.from_numpy(logits).double()[None]

    result = td.generate(
        toy_model(), [1], ENDLESS, 1, 60, width=8, processors=[shift, watch, shift]
    )
    assert result.stats.drafted.total() > result.stats.accepted.total() > 0
    assert [text for text, _ in calls] == [[1, *result.tokens[:n]] for n in range(60)]
    assert all((row == guessable_row(text) + 1).all() for text, row in calls)


def test_raw_logprobs_are_the_models_and_adjusted_ones_follow_the_processors():
    row = guessable_row([1])
    for mode, expected in (("raw", row), ("adjusted", -row)):
        options = {"processors": lambda _, logits: -logits, "logprobs": 1, "logprob_mode": mode}
        (report,) = td.generate(toy_model(), [1], ENDLESS, 1, 1, **options).logprobs
        assert report.logprob == pytest.approx(log_softmax(expected)[report.token], abs=1e-5)
        assert report.top_tokens == [expected.argmax()]


@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda row: row[:-1], ValueError, "processor 1 must return the 24 logits"),
        (lambda row: np.stack([row, row]), ValueError, "processor 1 must be one row"),
        (lambda row: row * np.nan, td.LogitsError, "processor 1 .* NaN"),
        (lambda row: row + np.inf, td.LogitsError, r"processor 1 .* \+inf"),
        (lambda row: row - np.inf, td.LogitsError, "no token is left"),
        (lambda row: None, TypeError, "processor 1 must be an array"),
        (lambda row: row > 0, TypeError, "processor 1.* float32"),
        (lambda row: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_a_bad_one_ends_its_own_request_at_that_token(spoil, error, words):
    def processor(tokens, logits):
        return spoil(logits) if tokens[0] == 1 and len(tokens) == 40 else logits

    engine = td.Engine(toy_model())
    clean = engine.generate([[1], [2]], ENDLESS, 1, 50)
    processors = [lambda _, logits: logits, processor]
    bad, other = engine.generate([[1], [2]], ENDLESS, 1, 50, width=8, processors=processors)
    assert (bad.tokens, bad.finish_reason) == (clean[0].tokens[:39], "error")
    assert (other.tokens, other.error) == (clean[1].tokens, None)
    with pytest.raises(error, match=words):
        raise bad.error


def test_processors_are_checked_at_once():
    with pytest.raises(TypeError, match="processors must be a function"):
        td.stream(toy_model(), [1], processors=[3])
    with pytest.raises(ValueError, match="processors may hold 64"):
        td.stream(toy_model(), [1], processors=[abs] * 65)

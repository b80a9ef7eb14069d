"""`prompt_logprobs`, against one plain row for each token."""

import random

import numpy as np
import pytest
import tokendraw as td
from engine.models import Single, Strict, guessable_row
from helpers import log_softmax


@pytest.mark.parametrize("seed", range(40))
def test_each_token_is_scored_in_its_window(seed):
    dice = random.Random(seed)
    model = dice.choice([Strict(), Strict(checkpoints=3), Single("chain"), Single("append")])
    text = [dice.randrange(24) for _ in range(dice.choice([1, 2, 9, 40]))]
    window = model.context_length = dice.choice([1, 4, 9, 50])
    stride = dice.choice([None, 1, window])
    reports = td.prompt_logprobs(
        model, text, 2, stride=stride, batch_tokens=dice.choice([1, 3, 99])
    )
    assert len(reports) == len(text) and reports[0] is None
    start = 0
    for place, report in enumerate(reports[1:], 1):
        start += (stride or (window + 1) // 2) * (place - start > window)
        row = log_softmax(guessable_row(text[start:place]))
        assert (report.token, report.top_tokens) == (text[place], np.argsort(-row)[:2].tolist())
        assert report.logprob == pytest.approx(row[text[place]], abs=1e-5)


def test_a_text_that_fits_is_fed_once():
    model = Strict()
    td.prompt_logprobs(model, list(range(24)))
    assert (len(model.passes), model.fed) == (1, 23)
    assert td.prompt_logprobs(model, []) == []


def test_the_sum_is_the_score(tiny):
    ids = tiny.tokenizer.encode("The capital of France is Paris")
    reports = td.prompt_logprobs(tiny, "The capital of France is Paris")
    total = sum(report.logprob for report in reports[1:])
    assert [total] == pytest.approx(td.score(tiny, [(ids[:1], ids[1:])]), abs=1e-4)


@pytest.mark.parametrize(
    "options", [{"window": 0}, {"window": 9}, {"stride": 0}, {"stride": 9}, {"top": -1}]
)
def test_bad_arguments_are_named(options):
    model = Strict()
    model.context_length = 8
    with pytest.raises(ValueError, match=next(iter(options))):
        td.prompt_logprobs(model, [1, 2], **options)
    with pytest.raises(ValueError, match="text must hold token ids below 24"):
        td.prompt_logprobs(model, [1, 24])

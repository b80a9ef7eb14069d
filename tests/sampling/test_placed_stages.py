"""top_h, tail_free, top_a and smoothing: against their peers' rules, and where they run."""

import numpy as np
import pytest
import tokendraw as td
import torch
from helpers import log_softmax, sampler
from transformers import TopHLogitsWarper

ROWS = [np.random.default_rng(n).normal(0, 1 + n % 4, 300).astype(np.float32) for n in range(40)]
ALL_ON = {"smoothing_factor": 0.3, "top_h": 0.9, "tail_free": 0.99, "top_a": 0.1}


def kept(logits, **fields):
    return np.isfinite(sampler(**fields).process(logits))


@pytest.mark.parametrize("share", [0.1, 0.4, 0.95])
def test_top_h_is_that_of_transformers(share):
    theirs = TopHLogitsWarper(share)(None, torch.tensor(np.array(ROWS)) / 0.7).isfinite().numpy()
    assert (theirs == [kept(logits, top_h=share, temperature=0.7) for logits in ROWS]).all()


@pytest.mark.parametrize("value", [0.05, 0.5, 0.95])
def test_top_a_and_tail_free(value):
    for logits in ROWS:
        p = np.exp(log_softmax(logits))
        assert (kept(logits, top_a=value) == (p >= value * p.max() ** 2)).all()
        bends = np.abs(np.diff(np.sort(p)[::-1], 2))
        stays = [True, *(np.cumsum(bends / bends.sum()) <= value), False]
        assert kept(logits, tail_free=value)[np.argsort(-logits)].tolist() == stays


@pytest.mark.parametrize(("f", "c"), [(0.2, 1), (0.5, 1.5), (3, 4)])
def test_smoothing_acts_on_tempered_logits(f, c):
    for logits in ROWS:
        best, d = logits.max() / 2.0, (logits.astype(float) - logits.max()) / 2
        ours = sampler(temperature=2, smoothing_factor=f, smoothing_curve=c).process(logits)
        expected = best - f * (3 - c) / 2 * d**2 + f * (c - 1) / 2 * d**3
        assert ours == pytest.approx(expected, rel=1e-5, abs=1e-5)


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        (None, "temperature smoothing top_h top_k tail_free top_a min_p"),
        ("top_k min_p temperature", "top_h top_k tail_free top_a min_p temperature smoothing"),
        (
            "top_a top_k tail_free temperature min_p",
            "top_a top_h top_k tail_free temperature smoothing min_p",
        ),
        (
            "top_k tail_free min_p smoothing temperature",
            "top_h top_k tail_free top_a min_p smoothing temperature",
        ),
    ],
)
def test_a_stage_that_is_not_listed_runs_at_its_own_place(order, expected):
    fields = {"temperature": 2, "top_k": 50, "min_p": 0.01, "order": order and order.split()}
    stages = sampler(**fields, **ALL_ON).explain(ROWS[0]).stages
    assert [stage.name for stage in stages[1:]] == expected.split()


def test_with_no_neighbour_they_run_last():
    stages = sampler(min_p=0.01, order=["min_p"], **ALL_ON).explain(ROWS[0]).stages
    assert [stage.name for stage in stages[1:]] == ["min_p", "smoothing", *list(ALL_ON)[1:]]


@pytest.mark.parametrize(
    "fields", [{"top_h": 1.1}, {"tail_free": -1}, {"top_a": -1}, {"smoothing_factor": -1}], ids=str
)
def test_bad_values_are_named(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        td.Settings(**fields)

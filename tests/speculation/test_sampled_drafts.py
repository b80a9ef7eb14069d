"""The rules `rejection` and `block` on rows wide enough for bounds to stand in for exact sums."""

import itertools
import math
import pickle
from collections import Counter

import numpy as np
import pytest
import tokendraw as td
from helpers import assert_fits, hashed_row, key, mix, noise, sampler, unit

each_rule = pytest.mark.parametrize("rule", ["rejection", "block"])
WIDTH, TRIES = 400, 128
LIVE = np.array([3, 130, 260, 399])


def spread_out(logits):
    """The others are alive, so that the row stays a row, and too unlikely to be drawn."""
    row = np.full(WIDTH, -40, np.float32)
    row[LIVE] = logits
    return row


def target_row(text):
    return spread_out(hashed_row([0, *text], 4, spread=0.8))


def other_row(text):
    return spread_out(hashed_row([1, *text], 4, spread=0.8))


def among(*places):
    return np.isin(np.arange(WIDTH), LIVE[list(places)])


# The target's settings and mask, and the draft's row, settings and mask.
CASES = {
    "another draft": ({}, None, other_row, {}, None),
    "the same draft": ({}, None, target_row, {}, None),
    "no shared token": ({}, among(0, 1), other_row, {}, among(2, 3)),
    "truncation": ({"top_p": 0.8, "temperature": 1.3}, None, other_row, {"top_k": 3}, None),
    "masks": ({"repeat_penalty": 1.5}, ~among(0), other_row, {"min_p": 0.2}, ~among(3)),
}


@each_rule
@pytest.mark.parametrize("case", CASES)
def test_the_joint_distribution_is_the_targets(rule, case):
    fields, mask, draft_row, draft_fields, draft_mask = CASES[case]
    settings, draft_settings = td.Settings(**fields), td.Settings(**draft_fields)
    texts = [text for n in range(5) for text in itertools.product(LIVE.tolist(), repeat=n)]
    rows = {text: target_row(text) for text in texts}
    drafts = {
        text: td.Sampler(draft_settings).distribution(draft_row(text), draft_mask) for text in texts
    }

    def generate(seed):
        subject = td.Sampler(settings, seed)
        while subject.position < 3:
            texts = [tuple(subject.history)]
            for index in range(2):
                u = td.uniform(seed, subject.position, index)
                texts.append((*texts[-1], drafts[texts[-1]].draw(u)))
            logits, drawn_from = [rows[t] for t in texts], [drafts[t] for t in texts[:2]]
            subject.verify(logits, texts[-1][-2:], drawn_from, rule, masks=[mask] * 3)
        return tuple(subject.history[:3])

    def chance(text):
        before = [td.Sampler(settings, 0, text[:n]) for n in range(3)]
        probs = (s.distribution(rows[text[:n]], mask).prob(text[n]) for n, s in enumerate(before))
        return math.prod(probs)

    counts, outcomes = Counter(map(generate, range(8000))), [t for t in texts if len(t) == 3]
    assert sum(counts[text] for text in outcomes) == 8000
    assert_fits([counts[text] for text in outcomes], [chance(text) for text in outcomes])


@each_rule
def test_a_residual_too_small_for_the_tries_is_still_drawn_from(rule):
    p = np.array([0.5, 0.3, 0.2, 0])
    q = td.Distribution(LIVE, p + np.array([-0.001, -0.003, 0.002, 0.002]))
    with np.errstate(divide="ignore"):
        rows = [spread_out(np.log(p))] * 2
    drawn = [sampler(seed=seed).verify(rows, LIVE[3:], [q], rule).tokens[0] for seed in range(4000)]
    assert_fits([drawn.count(token) for token in LIVE], [0.25, 0.75, 0, 0])


def resample(p, q, weight, seed):
    """The manual's recipe, on plain probabilities."""
    for attempt in range(TRIES):
        u = unit(mix(key(seed, 6, attempt), 0))
        if u >= weight:
            return None
        token = min(np.flatnonzero(p > 1e-12), key=lambda t: noise(seed, attempt, int(t)) / p[t])
        if u * p[token] > q[token]:
            return token
    order = np.argsort(-p, kind="stable")
    sums = np.maximum(weight * p - q, 0)[order].cumsum()
    keep, mark = (unit(mix(key(seed, 6, attempt), 0)) for attempt in (TRIES, TRIES + 1))
    if keep < sums[-1] / (sums[-1] + 1 - weight):
        return order[np.searchsorted(sums, mark * sums[-1], "right")]
    return None


def by_the_recipe(rule, ps, qs, draft, seed):
    ratios = [p[token] / q[token] for p, q, token in zip(ps, qs, draft, strict=True)]
    if rule == "rejection":
        for at, ratio in enumerate(ratios):
            if unit(mix(key(seed, 5, at), 0)) >= ratio:
                return [*draft[:at], resample(ps[at], qs[at], 1, mix(key(seed, 6, at), 0))]
        return draft
    weights = list(itertools.accumulate(ratios, lambda w, ratio: min(1, w * ratio), initial=1))
    if unit(mix(key(seed, 7, 0), len(draft) + 1)) < weights[-1]:
        return draft
    for at in reversed(range(len(draft))):
        token = resample(ps[at], qs[at], weights[at], mix(key(seed, 7, 0), at))
        if token is not None:
            return [*draft[:at], token]


@each_rule
@pytest.mark.parametrize("blur", [1, 0.01])
def test_the_tokens_are_those_of_the_manuals_recipe(rule, blur):
    rejected = 0
    for seed in range(150):
        rng = np.random.default_rng(seed)
        rows = [spread_out(rng.normal(size=4)) for _ in range(4)]
        blurred = [np.float32(row + blur * rng.normal(size=WIDTH)) for row in rows[:3]]
        # A draft this near is rejected only by a token that it favours by far.
        draft = [*rng.choice(LIVE, 2).tolist(), 7]
        blurred[2][7] = -30
        ps, qs = ([np.exp(np.float64(row)) for row in each[:3]] for each in (rows, blurred))
        ps, qs = ([weights / weights.sum() for weights in each] for each in (ps, qs))
        drawn_from = [sampler().distribution(row) for row in blurred]
        tokens = sampler(seed=seed).verify(rows, draft, drawn_from, rule, 3).tokens
        assert tokens == by_the_recipe(rule, ps, qs, draft, seed), seed
        rejected += tokens != draft
    assert rejected > 100


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("fields", [{}, {"min_p": 1e-9, "repeat_penalty": 2}, {"top_k": 300}])
def test_a_distribution_outlives_its_row_and_its_mask(fields, dtype):
    original = hashed_row([1], 20_000).astype(dtype)
    subject, allowed = sampler([int(original.argmax())], **fields), np.arange(20_000) % 7 > 0
    expected = pickle.loads(pickle.dumps(subject.distribution(original, allowed)))
    row, mask = original.copy(), allowed.copy()
    kept = subject.distribution(row, mask)
    row[:], mask[:] = row[::-1].copy(), True
    # These take the memory that the first one's work was done in.
    for _ in range(6):
        subject.distribution(row, mask).prob(0)
    assert [kept.draw(u) for u in (0, 0.3, 0.9)] == [expected.draw(u) for u in (0, 0.3, 0.9)]
    assert kept == expected

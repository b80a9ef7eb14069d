"""The three rules of verification."""

import itertools
from collections import Counter

import numpy as np
import pytest
import tokendraw as td
from helpers import assert_fits, hashed_row, inf, row, sampler
from hypothesis import given
from hypothesis import strategies as st

RULES = ["match", "rejection", "block"]
each_rule = pytest.mark.parametrize("rule", RULES)


def sure_of(*tokens, vocab_size=6):
    return 40 * np.eye(vocab_size, dtype=np.float32)[list(tokens)]


def verify_fixed(subject, logits, tokens, rule, **options):
    return subject.verify(
        logits,
        td.Draft(tokens),
        [td.Distribution([token], [1]) for token in tokens],
        rule,
        **options,
    )


@each_rule
def test_a_greedy_tie_goes_to_the_lower_id(rule):
    result = verify_fixed(sampler(temperature=0), [row(1, 5, 5)] * 2, [2], rule)
    assert (result.tokens, result.path) == ([1], [])


@each_rule
@pytest.mark.parametrize("end", [4, 5])
def test_an_end_token_stops_the_draft(rule, end):
    subject = sampler(eos_tokens=[4], stop_tokens=[5])
    result = verify_fixed(subject, sure_of(1, end, 2, 3), [1, end, 2], rule)
    assert (result.tokens, result.path, subject.history) == ([1, end], [0, 1], [1, end])


def test_an_end_token_on_a_losing_branch_stops_nothing():
    result = sampler(eos_tokens=[5]).verify(sure_of(1, 0, 2, 3), td.Draft([5, 1, 2], [-1, -1, 1]))
    assert (result.tokens, result.path) == ([1, 2, 3], [1, 2])


@each_rule
@pytest.mark.parametrize("max_tokens", range(6))
def test_never_a_token_too_many(rule, max_tokens):
    subject = sampler()
    assert (
        verify_fixed(subject, sure_of(1, 2, 3, 4), [1, 2, 3], rule, max_tokens=max_tokens).tokens
        == subject.history
        == [1, 2, 3, 4][:max_tokens]
    )


@each_rule
def test_accepted_tokens_count_for_penalties_and_min_tokens(rule):
    subject = sampler(frequency_penalty=1, min_tokens=3, eos_tokens=[5])
    logits = sure_of(1, 1, 1, 1)
    logits[:, 5] = 80
    assert verify_fixed(subject, logits, [1, 1, 1], rule).tokens == [1, 1, 1, 5]
    assert subject.process(np.zeros(6))[1] == -3


@each_rule
def test_a_token_that_was_cut_is_never_accepted(rule):
    for seed in range(200):
        assert verify_fixed(
            sampler(seed=seed, min_p=0.5), [np.log([0.9, 0.1])] * 2, [1], rule
        ).tokens == [0]


@each_rule
def test_a_greedy_draft_adds_no_bias(rule):
    greedy = sampler(temperature=0).distribution(np.log([0.6, 0.4]))
    first = [
        sampler(seed=seed).verify(np.zeros((2, 2)), [0], [greedy], rule).tokens[0]
        for seed in range(4000)
    ]
    assert_fits(np.bincount(first), [0.5, 0.5])


def test_equal_siblings_share_one_draw():
    for seed in range(100):
        assert sampler(seed=seed).verify(np.zeros((3, 2)), td.Draft([0, 0], [-1, -1])).tokens[
            0
        ] == sampler(seed=seed).sample(np.zeros(2))


@pytest.mark.parametrize("rule", RULES[1:])
@pytest.mark.parametrize(("target_width", "draft_width"), [(4, 2), (2, 4)])
def test_rows_of_different_widths(rule, target_width, draft_width):
    q, first = sampler().distribution(np.zeros(draft_width)), []
    for seed in range(4000):
        first.append(
            sampler(seed=seed)
            .verify(np.zeros((2, target_width)), [q.draw(td.uniform(seed, 0))], [q], rule)
            .tokens[0]
        )
    assert_fits(np.bincount(first), np.full(target_width, 1 / target_width))


def speculate(subject, target, draft, rule, length, width=2):
    """Returns `length` tokens, and how many the first step accepted."""
    accepted = []
    while subject.position < length:
        drafter, tokens, distributions = subject.fork(stream=subject.position), [], []
        for _ in range(width):
            distributions.append(drafter.distribution(draft(drafter.history)))
            tokens.append(drafter.sample(draft(drafter.history)))
        rows = [target(subject.history + tokens[:count]) for count in range(width + 1)]
        accepted.append(len(subject.verify(rows, tokens, distributions, rule).path))
    return tuple(subject.history[:length]), accepted[0]


@pytest.mark.parametrize(("rule", "mean_accepted"), [("rejection", 10 / 9), ("block", 11 / 9)])
def test_the_example_of_sun_et_al(rule, mean_accepted):
    p, q, settings = np.log([1 / 3, 2 / 3]), np.log([2 / 3, 1 / 3]), td.Settings()
    texts, accepted = zip(
        *(
            speculate(td.Sampler(settings, seed), lambda _: p, lambda _: q, rule, 5)
            for seed in range(30_000)
        ),
        strict=True,
    )
    assert np.mean(accepted) == pytest.approx(mean_accepted, abs=0.02)
    counts, outcomes = Counter(texts), list(itertools.product([0, 1], repeat=5))
    assert_fits(
        [counts[text] for text in outcomes], [np.exp(p[list(text)].sum()) for text in outcomes]
    )


@each_rule
def test_the_joint_distribution_over_several_steps(rule):
    settings = td.Settings(
        temperature=1.2,
        top_p=0.93,
        frequency_penalty=0.3,
        dry_multiplier=0.7,
        dry_allowed_length=1,
        dry_breakers=[],
    )
    texts = [text for length in range(7) for text in itertools.product(range(3), repeat=length)]
    target, draft = (
        {text: hashed_row([salt, *text], 3, spread=0.8) for text in texts} for salt in (0, 1)
    )

    def chance(text):
        plain, product = td.Sampler(settings), 1.0
        for token in text:
            product *= plain.distribution(target[tuple(plain.history)]).prob(token)
            plain.accept([token])
        return product

    counts = Counter(
        speculate(
            td.Sampler(settings, seed),
            lambda text: target[tuple(text)],
            lambda text: draft[tuple(text)],
            rule,
            4,
            width=3,
        )[0]
        for seed in range(20_000)
    )
    outcomes = list(itertools.product(range(3), repeat=4))
    assert_fits([counts[text] for text in outcomes], [chance(text) for text in outcomes])


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 4)), max_size=25), st.integers(0, 1000))
def test_match_gives_plain_decodings_tokens_and_reads_only_their_rows(nodes, seed):
    draft = td.Draft(
        [token for token, _ in nodes],
        [max(node - back, -1) for node, (_, back) in enumerate(nodes)],
    )
    paths = [[]]
    for token, parent in zip(draft.tokens, draft.parents, strict=True):
        paths.append([*paths[parent + 1], token])
    subject, asked = (
        sampler([0, 1, 0], seed, repeat_penalty=1.2, dry_multiplier=1, dry_breakers=[], mirostat=2),
        [],
    )
    plain = subject.fork()

    def mask(accepted):
        asked.append(accepted)
        return np.arange(4) != sum(accepted) % 4

    result = subject.verify(
        [hashed_row(path, 4, spread=1) for path in paths], draft, masks=mask, logprobs=2
    )
    assert asked == [result.tokens[:count] for count in range(len(result.tokens))]
    assert result.logprobs == [
        plain.sample_with_logprobs(hashed_row(path, 4, spread=1), 2, mask=mask(path))
        for path in list(asked)
    ]
    assert [draft.tokens[node] for node in result.path] == result.tokens[:-1]


@each_rule
def test_a_failure_part_way_changes_nothing(rule):
    subject, logits = sampler([3], mirostat=2), sure_of(1, 2, 3)
    before = subject.__reduce__()
    with pytest.raises(ZeroDivisionError):
        verify_fixed(
            subject, logits, [1, 2], rule, masks=lambda accepted: 1 / 0 if accepted else None
        )
    logits[2] = inf
    with pytest.raises(td.LogitsError):
        verify_fixed(subject, logits, [1, 2], rule)
    assert subject.__reduce__() == before
    assert verify_fixed(subject, logits, [1, 0], rule).tokens == [1, 2]


def test_what_does_not_fit_is_refused():
    one = [td.Distribution([0], [1])]
    for message, arguments in {
        "2 rows.*got 3": (np.zeros((3, 2)), [0]),
        "need draft_distributions": (np.zeros((2, 2)), [0], None, "block"),
        "chain": (np.zeros((3, 2)), td.Draft([0, 1], [-1, -1]), one * 2),
        "draft_distributions.*2.*1": (np.zeros((3, 2)), [0, 1], one),
        "rule": (np.zeros((2, 2)), [0], one, "best"),
    }.items():
        with pytest.raises(ValueError, match=message):
            sampler().verify(*arguments)

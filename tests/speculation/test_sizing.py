"""Sizing drafts by cost, on a clock that only the models move."""

import numpy as np
import pytest
import tokendraw as td
from helpers import GREEDY, hashed_row, scripted_model, watch_passes

V = 5000


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def timed(model, clock, cost):
    """Makes a pass over n tokens take cost(n). Returns the list that collects each n - 1."""
    widths = []

    def take_time(feed):
        clock.now += cost(len(feed.tokens))
        widths.append(len(feed.tokens) - 1)

    watch_passes(model, take_time)
    return widths


def novel(tokens):
    return len(tokens) % V


def looping(tokens):
    return len(tokens) % 20


def generate(next_token, cost, tokens, draft=None, draft_cost=None, **options):
    clock, model = Clock(), scripted_model(next_token, V)
    widths = timed(model, clock, cost)
    draft_widths = timed(draft, clock, draft_cost) if draft else []
    stats = td.generate(
        model, [0], GREEDY, 0, tokens, draft_model=draft, clock=clock, **options
    ).stats
    return stats, widths, draft_widths


def linear(tokens):
    return 0.5 + 0.5 * tokens


def flat(tokens):
    return 1 + 0.01 * tokens


def test_the_width_falls_to_zero_and_recovers():
    def next_token(tokens):
        return novel(tokens) if 100 < len(tokens) < 400 else looping(tokens)

    clock, model = Clock(), scripted_model(next_token, V)
    widths = timed(model, clock, linear)
    stream, by_position = td.stream(model, [0], GREEDY, 0, 700, clock=clock), {}
    for _ in stream:
        by_position[stream.stats.tokens] = widths[-1]

    def mean_width(low, high):
        return np.mean([width for position, width in by_position.items() if low < position <= high])

    assert mean_width(60, 100) > 3 and mean_width(150, 400) < 0.2 and mean_width(500, 700) > 3


@pytest.mark.parametrize(
    "cost",
    [
        linear,
        flat,
        lambda n: n,
        lambda n: 1 if n == 1 else 2 + n / 16,
        lambda n: 1 if n == 1 else 2.5 + n / 4,
    ],
)
def test_useless_drafts_cost_little_and_good_ones_pay(cost):
    def unpredictable(tokens):
        return int(hashed_row(tokens, 200).argmax())

    assert generate(unpredictable, cost, 96)[0].seconds < 96 * cost(1) / 0.95
    best = min(cost(rows) / rows for rows in range(1, 33))
    assert generate(looping, cost, 300)[0].seconds < 25 * cost(1) + 275 * best * 1.6


def test_a_dip_in_the_cost_curve_is_found():
    _, widths, _ = generate(looping, lambda n: 2 if n in (7, 8) else n * 0.9 + 0.1, 1500)
    assert np.median(widths[-50:]) == 7


def test_what_was_learnt_stays_with_the_backend():
    clock, model = Clock(), scripted_model(looping, V)
    timed(model, clock, flat)
    first, second = (
        td.generate(model, list(range(20)) * 3, GREEDY, 0, 200, clock=clock).stats for _ in range(2)
    )
    assert second.steps < first.steps


def test_a_fixed_width_ignores_the_clock():
    assert generate(looping, linear, 100, width=5)[1] == generate(looping, flat, 100, width=5)[1]


def test_auto_uses_a_draft_model_only_while_it_pays():
    right, _, _ = generate(novel, flat, 300, scripted_model(novel, V), lambda n: 0.05)
    assert right.accepted["model"] > 200 and right.seconds < 100
    assert (
        right.seconds == pytest.approx(right.backend_seconds + right.draft_model_seconds)
        and right.draft_model_seconds > 0
    )
    for draft, cost in ((scripted_model(looping, V), 0.3), (scripted_model(novel, V), 1.5)):
        stats, _, passes = generate(novel, flat, 600, draft, lambda n, cost=cost: cost)
        assert len(passes) < 600 / 5 and stats.seconds < 600 * flat(1) / 0.95


@pytest.mark.parametrize("mode", ["model", "ouroboros"])
def test_a_draft_stops_where_its_own_probability_falls(mode):
    def unsure_every_sixth(tokens):
        logits = np.zeros(V, np.float32)
        logits[novel(tokens) if len(tokens) % 6 else 0] = 30 if len(tokens) % 6 else 1
        return logits

    draft = td.backends.from_function(unsure_every_sixth, V)
    stats, _, _ = generate(novel, flat, 600, draft, lambda n: 0.1, speculate=mode)
    assert stats.tokens_per_step > 5 and stats.drafted["model"] < 1.3 * stats.accepted["model"]


def test_phrases_save_passes_of_the_draft_model():
    def passes(**parts):
        return len(
            generate(
                looping,
                flat,
                300,
                scripted_model(looping, V),
                lambda n: 0.1,
                speculate=td.Ouroboros(**parts),
            )[2]
        )

    assert passes() < passes(phrases=False, jacobi=False, branches=0) / 3


def mostly_novel(tokens):
    return (novel(tokens) + (hashed_row(tokens, 9).argmax() == 0)) % V


def with_guesses(cost, draft_cost, mode):
    draft = scripted_model(mostly_novel, V)
    return generate(novel, cost, 600, draft, lambda n: draft_cost, speculate=mode)[0]


@pytest.mark.parametrize("mode", ["model", "ouroboros"])
def test_a_named_draft_model_keeps_its_drafts_short_where_nodes_are_dear(mode):
    stats = with_guesses(lambda n: 0.4 + 0.6 * n, 0.2, mode)
    assert stats.accepted["model"] > 200 and stats.seconds < 600 * 1.03


@pytest.mark.parametrize("unit", [0.001, 1.0])
@pytest.mark.parametrize("mode", ["model", "ouroboros", "auto"])
def test_a_draft_model_is_used_to_save_time_and_never_to_save_steps(mode, unit):
    dear = with_guesses(lambda n: unit * (0.25 + 0.75 * n), unit * 0.2, mode)
    cheap = with_guesses(lambda n: unit * flat(n), unit * 0.2, mode)
    assert dear.seconds <= 1.05 * 600 * unit and cheap.seconds < 0.5 * 600 * unit


@pytest.mark.parametrize("mode", ["auto", "ouroboros"])
def test_a_draft_model_reads_a_prompt_only_if_the_answer_can_repay_that(mode):
    clock, (model, draft) = Clock(), (scripted_model(novel, V) for _ in range(2))
    timed(model, clock, flat)
    fed = timed(draft, clock, lambda n: 0.1 * n)

    def drafted(prompt_length, tokens):
        fed.clear()
        prompt = [4999] * prompt_length
        td.generate(model, prompt, GREEDY, 0, tokens, mode, draft, clock=clock)
        return bool(fed)

    assert drafted(20, 100)
    assert [drafted(400, 20), drafted(400, 200), drafted(3000, 100)] == [False, True, False]


@pytest.mark.parametrize("stalls", [1, 3])
def test_a_stall_during_the_first_drafts_does_not_end_drafting(stalls):
    delays = [40] * stalls

    def cost(rows):
        return 0.8 + 0.2 * rows + (delays.pop() if rows > 1 and delays else 0)

    stats = generate(looping, cost, 1000)[0]
    assert not delays and stats.seconds < 40 * stalls + 600


def test_a_long_spell_of_noisy_plain_steps_leaves_the_price_of_drafts_alone():
    def next_token(tokens):
        return novel(tokens) if 100 < len(tokens) < 2000 else looping(tokens)

    # As on a real machine, noise only ever adds time.
    noise = iter(np.random.default_rng(0).exponential(0.15, 3000))
    _, widths, _ = generate(next_token, lambda n: (0.8 + 0.2 * n) * (1 + next(noise)), 2300)
    assert sum(widths[-20:]) > 200

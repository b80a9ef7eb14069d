"""The decode loop, on models that are functions."""

import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import tokendraw as td
from engine.models import Bytes
from helpers import GREEDY, assert_fits, hashed_row, hashing_model, log_softmax, scripted_model

MODES = ["off", "pool", "auto", "model", "ouroboros"]
each_mode = pytest.mark.parametrize("mode", MODES)
BUSY = td.Settings(
    temperature=0.6,
    top_p=0.95,
    repeat_penalty=1.05,
    dry_multiplier=0.1,
    dry_base=1.1,
    dry_breakers=[],
    mirostat=2,
    mirostat_tau=1,
)


def reciting(text, **options):
    """A model that says `text` over and over, and the arguments that make it draft all of it."""
    cycle = list(text.encode()) if isinstance(text, str) else text
    return scripted_model(
        lambda tokens: cycle[len(tokens) % len(cycle)], 256, tokenizer=Bytes(), **options
    ), cycle * 2


def run(model, prompt, mode, call=td.generate, **options):
    return call(
        model,
        prompt,
        **{"settings": GREEDY, "speculate": mode, "draft_model": model, "width": 9} | options,
    )


@pytest.mark.parametrize("supports", ["tree", "chain"])
@pytest.mark.parametrize("width", [None, 1, 12])
@pytest.mark.parametrize("settings", [GREEDY, BUSY], ids=["greedy", "sampled"])
def test_a_seed_gives_one_text_with_any_drafter(settings, width, supports):
    # The row depends a little on all that was fed, so a wrong cache shows, and yet drafts can hit.
    model = td.backends.from_function(
        lambda tokens: hashed_row(tokens, context=1) + hashed_row(tokens, spread=0.7), 24
    )
    draft_model = hashing_model(context=1)
    model.supports = draft_model.supports = supports
    plain = td.Sampler(settings, 3, [1, 2])
    expected = [plain.sample(model._fn(plain.history)) for _ in range(120)]
    parts = [
        td.Ouroboros(**{part: 0})
        for part in ("phrases", "jacobi", "branches", "harvest", "refine", "warm_start")
    ]
    runs = [(mode, draft_model) for mode in [*MODES, td.CandidatePool(24), td.Drafter(24), *parts]]
    for speculate, second in [*runs, ("auto", None), (td.CandidatePool(24, 3, 2), None)]:
        result = td.generate(model, [1, 2], settings, 3, 120, speculate, second, width=width)
        assert result.tokens == expected, speculate
        stats = result.stats
        assert (
            stats.steps + stats.accepted.total() == stats.tokens == 120
            and stats.accepted <= stats.drafted
        )
        if width and speculate != "off":
            assert 0 < stats.accepted.total() < stats.drafted.total() <= width * stats.steps, (
                speculate
            )


def test_two_accepted_then_no_draft_then_a_rejection():
    model, pool = hashing_model(1000), td.CandidatePool(1000, phrase_length=2)
    plain = td.generate(model, [5], GREEDY, max_tokens=8, speculate="off").tokens
    pool.insert(5, plain[:2])
    pool.insert(plain[3], [plain[4] ^ 1, 0])
    chunks = list(td.stream(model, [5], GREEDY, max_tokens=8, speculate=pool))
    assert [token for chunk in chunks for token in chunk.tokens] == plain
    assert [(len(chunk.tokens), chunk.drafted) for chunk in chunks] == [(2, True)] + [
        (1, False)
    ] * 6


@each_mode
@pytest.mark.parametrize("end", [3, 4])
def test_an_end_token_in_the_middle_of_a_draft(mode, end):
    model, prompt = reciting([97, 98, end, 99, 100], eos_tokens=[3, 4])
    result = run(model, prompt, mode)
    assert (result.tokens, result.text, result.finish_reason) == ([97, 98, end], "ab", "stop")
    assert run(model, prompt, mode, settings=GREEDY.replace(eos_tokens=[100])).tokens == [
        97,
        98,
        end,
        99,
        100,
    ]
    assert run(model, prompt, mode, settings=GREEDY.replace(stop_tokens=[98])).tokens == [97, 98]
    assert (
        len(run(model, prompt, mode, settings=GREEDY.replace(eos_tokens=[]), max_tokens=12).tokens)
        == 12
    )


@each_mode
@pytest.mark.parametrize("room", [0, 1, 2, 7])
def test_never_a_token_too_many(mode, room):
    for limits, max_tokens in (({}, room), ({"context_length": 16 + room}, 99)):
        model, prompt = reciting("abcdabcd", **limits)
        result = run(model, prompt, mode, max_tokens=max_tokens)
        assert (result.text, len(result.tokens), result.finish_reason) == (
            "abcdabcd"[:room],
            room,
            "length",
        )


@each_mode
def test_no_part_of_a_character_or_a_stop_string_is_shown(mode):
    model, prompt = reciting("a\N{SNOWMAN}<e <end> z")
    chunks = list(run(model, prompt, mode, td.stream, stop=["z", "<end>"]))
    assert "".join(chunk.text for chunk in chunks) == "a\N{SNOWMAN}<e "
    assert (
        bytes(token for chunk in chunks for token in chunk.tokens).decode()
        == "a\N{SNOWMAN}<e <end>"
    )
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert run(model, prompt, mode, max_tokens=3).text == "a"
    assert run(model, prompt, mode, max_tokens=6, stop="<end>").text == "a\N{SNOWMAN}<e"


@pytest.mark.parametrize("mode", MODES[1:])
def test_a_model_that_cannot_roll_back_decodes_plainly(mode):
    model, prompt = reciting("abc")
    model.supports = "append"
    result = run(model, prompt, mode, max_tokens=9)
    assert (
        result.text == "abc" * 3
        and result.stats.steps == 9
        and "cannot roll back" in result.stats.reason
    )


@pytest.mark.parametrize(
    ("mode", "rule"),
    [("model", "match"), ("model", "rejection"), ("model", "block"), ("ouroboros", "match")],
)
@pytest.mark.parametrize("draft_width", [2, 5])
def test_a_draft_model_of_another_padding_keeps_the_distribution(mode, rule, draft_width):
    table = {token: hashed_row([token], 3, spread=0.7) for token in range(3)}
    model = td.backends.from_function(lambda tokens: table[tokens[-1]], 3)
    draft_model = td.backends.from_function(
        lambda tokens: np.arange(draft_width) * (0.5 - tokens[-1]), draft_width
    )
    counts = Counter(
        tuple(td.generate(model, [0], None, seed, 4, mode, draft_model, rule=rule).tokens)
        for seed in range(2500)
    )
    outcomes = list(itertools.product(range(3), repeat=4))
    expected = [
        np.exp(
            sum(log_softmax(table[last])[token] for last, token in itertools.pairwise((0, *text)))
        )
        for text in outcomes
    ]
    assert_fits([counts[text] for text in outcomes], expected)


def test_a_draft_model_with_another_tokenizer_is_refused():
    class Shifted(Bytes):
        def decode(self, tokens):
            return super().decode([token ^ 1 for token in tokens])

    model, prompt = reciting("ab")
    assert td.generate(model, prompt, GREEDY, 0, 4, "model", reciting("ab")[0]).text == "abab"
    with pytest.raises(ValueError, match=r"draft_model.*tokenizer"):
        td.generate(
            model, prompt, speculate="model", draft_model=hashing_model(256, tokenizer=Shifted())
        )


def test_a_draft_model_with_a_short_context_stops_drafting():
    model, prompt = reciting("abc")
    for mode in ("model", "ouroboros"):
        assert (
            run(
                model,
                prompt,
                mode,
                draft_model=reciting("abc", context_length=15)[0],
                max_tokens=30,
            ).text
            == "abc" * 10
        )


@each_mode
def test_a_bad_row_fails_the_text_only_where_it_is_reached(mode):
    def fn(tokens):
        return (
            np.full(4, np.nan)
            if tokens[-1] == 3 and len(tokens) > 8
            else np.eye(4)[len(tokens) % 3]
        )

    model = td.backends.from_function(fn, 4)
    assert run(model, [0, 1, 3] * 3 + [0], mode, max_tokens=5).tokens == [1, 2, 0, 1, 2]
    with pytest.raises(td.LogitsError):
        run(model, [3] * 9, mode)


def test_a_pool_or_drafter_that_is_reused_is_warm():
    model = hashing_model(1000)
    for store in (td.CandidatePool(1000), td.Drafter(1000)):
        cold, warm = (
            td.generate(model, [1], GREEDY, max_tokens=60, speculate=store, width=8).stats.steps
            for _ in range(2)
        )
        assert warm < cold / 3


def test_logprobs_are_those_of_plain_decoding():
    model, reports = (
        hashing_model(context=1),
        {"max_tokens": 40, "logprobs": 2, "logprob_mode": "adjusted", "settings": BUSY, "seed": 1},
    )
    plain = run(model, [1], "off", **reports)
    assert [report.token for report in plain.logprobs] == plain.tokens and plain.logprobs == run(
        model, [1], "pool", **reports
    ).logprobs


@pytest.mark.parametrize("takes_weak_references", [True, False])
def test_streams_on_one_model_do_not_disturb_each_other(takes_weak_references):
    model = hashing_model()
    if not takes_weak_references:
        model = SimpleNamespace(
            **{name: getattr(model, name) for name in dir(model) if name[0] != "_"}
        )
    expected = [td.generate(model, [seed], None, seed, 20).tokens for seed in range(6)]
    streams = [td.stream(model, [seed], None, seed, 20, "off") for seed in range(6)]
    turns = [
        [chunk.tokens[0] for chunk in chunks] + td.score(model, [([1], [2])])
        for chunks in zip(*streams, strict=True)
    ]
    assert np.array(turns).T[:6].tolist() == expected
    with ThreadPoolExecutor(6) as threads:
        assert (
            list(
                threads.map(
                    lambda seed: td.generate(model, [seed], None, seed, 20).tokens, range(6)
                )
            )
            == expected
        )


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (TypeError, "model", {"model": "gpt2"}),
        (TypeError, "settings", {"settings": {"top_k": 1}}),
        (ValueError, "tokenizer", {"prompt": "text"}),
        (ValueError, "at least one", {"prompt": []}),
        (ValueError, "prompt.*24", {"prompt": [24]}),
        (ValueError, "11 tokens.*10", {"prompt": [1] * 11}),
        (ValueError, "max_tokens", {"max_tokens": -1}),
        (ValueError, "speculate", {"speculate": "fast"}),
        (ValueError, "draft_model", {"speculate": "ouroboros"}),
        (ValueError, "vocab_size", {"speculate": td.CandidatePool(23)}),
        (ValueError, "rule", {"rule": "block"}),
        (ValueError, "stop", {"stop": "x"}),
        (ValueError, "mode", {"logprobs": 1, "logprob_mode": "best"}),
    ],
)
def test_bad_arguments_are_refused_before_any_step(error, message, arguments):
    with pytest.raises(error, match=message):
        td.stream(**{"model": hashing_model(context_length=10), "prompt": [1]} | arguments)


def test_ouroboros_refuses_a_pool_of_another_type():
    with pytest.raises(TypeError, match="pool must be a CandidatePool, got Drafter"):
        td.Ouroboros(pool=td.Drafter(10))

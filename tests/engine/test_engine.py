"""`Engine`: whatever else is running, a text is that of plain decoding."""

import random

import numpy as np
import pytest
import tokendraw as td
from engine.models import Single, Strict, guessable_row, plainly, random_request
from helpers import GREEDY, hashing_model

ENDLESS = td.Settings(temperature=0.5, eos_tokens=())
MODES = ["off", "pool", "auto", "model", "ouroboros"]


def random_backend(dice):
    supports = dice.choice(["tree", "tree", "chain", "append"])
    if dice.random() < 0.2:
        return Single(supports)
    return Strict(
        dice.choice([1, 2, 3, 8]), dice.choice([None, 90, 200]), supports, dice.choice([1, 1, 4])
    )


def come_and_go(dice, engines, expect, count, vocab_size=24):
    """Starts, reads and closes streams at random, with calls of `generate` among them."""
    going, texts = [], []

    def new_request():
        arguments, options = random_request(dice, texts, vocab_size)
        tokens, reports = expect(*arguments, **options)
        texts.append(arguments[0] + tokens)
        return arguments, options, tokens, reports

    while len(texts) < count or going:
        event, engine = dice.random(), dice.choice(engines)
        if event < 0.25 and len(texts) < count:
            arguments, options, tokens, reports = new_request()
            stream = engine.stream(*arguments, width=dice.choice([None, None, 5]), **options)
            going.append((stream, tokens, reports))
        elif event < 0.28 and len(texts) < count:
            requests = [random_request(dice, texts, vocab_size)[0] for _ in range(3)] * 2
            results = engine.generate(*zip(*requests, strict=True))
            assert [result.tokens for result in results] == [expect(*one)[0] for one in requests]
            assert not any(result.error for result in results)
        elif going and event < 0.3:
            going.pop(dice.randrange(len(going)))[0].close()
        elif going:
            stream, tokens, reports = entry = dice.choice(going)
            if chunk := next(stream, None):
                assert chunk.tokens == tokens[: len(chunk.tokens)] and chunk.tokens
                assert chunk.logprobs == reports[: len(chunk.tokens)]
                del tokens[: len(chunk.tokens)], reports[: len(chunk.tokens)]
            else:
                assert not tokens and stream.finish_reason in ("stop", "length")
                going.remove(entry)


@pytest.mark.parametrize("seed", range(150))
def test_random_requests_get_the_text_of_plain_decoding(seed):
    dice = random.Random(seed)
    model = random_backend(dice)

    def engine():
        draft_model = dice.choice([model, random_backend(dice), hashing_model(20, context=1)])
        return td.Engine(
            model, dice.choice([1, 2, 5, 16]), dice.choice(MODES), draft_model, dice.random() < 0.8
        )

    come_and_go(dice, [engine() for _ in range(dice.choice([1, 1, 2]))], plainly, 12)


@pytest.mark.parametrize("name", ["tiny", "gguf"])
@pytest.mark.parametrize("mode", MODES)
def test_so_do_they_on_real_backends(name, mode, request, tiny):
    model, dice = request.getfixturevalue(name), random.Random(mode)
    draft_model = td.backends.from_transformers(tiny.model, tiny.tokenizer)

    def alone(*arguments, logprobs=None, **options):
        return td.generate(model, *arguments, "off", **options).tokens, []

    class WithoutReports(td.Engine):
        def stream(self, *arguments, logprobs, **options):
            return super().stream(*arguments, **options)

    come_and_go(dice, [WithoutReports(model, 4, mode, draft_model)], alone, 12, 300)


@pytest.mark.parametrize("options", [{}, {"checkpoints": 4}, {"cache_tokens": 100}])
def test_check_backend_passes_what_the_engine_runs(options):
    td.testing.check_backend(Strict(**options), guessable_row, tolerance=0)


def test_requests_share_each_pass_and_the_rest_wait_their_turn():
    model = Strict()
    results = td.Engine(model, 3, "off").generate(
        [[1], [2], [3], [4]], ENDLESS, range(7, 11), [2, 5, 5, 4]
    )
    assert [len(feeds) for feeds in model.passes] == [3, 3, 3, 3, 3, 1]
    assert [(result.seed, result.stats.steps) for result in results] == [
        (7, 2),
        (8, 5),
        (9, 5),
        (10, 4),
    ]


def test_a_long_prompt_goes_in_by_chunks_beside_the_others_decoding():
    model, prompt = Strict(), [1, 2, 3] * 400
    engine = td.Engine(model, speculate="off")
    short = engine.stream([9], ENDLESS, 0, 99)
    next(short)
    [result] = engine.generate([prompt], ENDLESS, 0, 2)
    assert result.tokens == plainly(prompt, ENDLESS, 0, 2)[0]
    assert [
        [(len(feed.tokens), len(feed.wanted)) for feed in feeds] for feeds in model.passes[1:]
    ] == [[(1, 1), chunk] for chunk in [(512, 0), (512, 0), (176, 1), (1, 1)]]


def test_chats_that_take_turns_feed_each_token_once():
    model, chats = Strict(), [[1, 2, 3], [1, 2, 4]]
    engine = td.Engine(model, 2, "off")
    for turn in range(8):
        [result] = engine.generate([chats[turn % 2]], ENDLESS, turn, 5)
        assert result.stats.cached_tokens == (
            [0, 2][turn] if turn < 2 else result.stats.prompt_tokens - 3
        )
        chats[turn % 2] += [*result.tokens, 5, 6]
    assert model.fed == sum(len(chat) - 3 for chat in chats) - 2


def test_prompts_of_one_call_feed_what_they_share_once():
    model, start = Strict(), list(range(1, 21)) * 40
    results = td.Engine(model, speculate="off").generate([start] * 8, ENDLESS, 0, 2)
    assert [result.stats.cached_tokens for result in results] == [0] + [800] * 7
    # Samples whose first tokens are the same share that row too.
    assert model.fed == 800 + len({result.tokens[0] for result in results}) > 801
    model = Strict()
    td.Engine(model, speculate="off").generate(
        [[*start, end, 1] for end in range(8)], ENDLESS, 0, 1
    )
    assert model.fed == 800 + 8 * 2


def test_the_least_recently_used_text_makes_way():
    engine = td.Engine(Strict(), 2, "off")

    def cached(token):
        return engine.generate([[token] * 9], ENDLESS, 0, 1)[0].stats.cached_tokens

    assert [cached(token) for token in (1, 2, 2, 3, 2, 1)] == [0, 0, 8, 0, 8, 0]


def test_a_prefix_is_reused_within_one_engine_only():
    model, prompt = Strict(), [3] * 9
    first, second, forgetful = (
        td.Engine(model),
        td.Engine(model),
        td.Engine(model, reuse_prefix=False),
    )
    results = [
        engine.generate([prompt], ENDLESS, 0, 2)[0]
        for engine in (first, second, forgetful, forgetful, first)
    ]
    results += [td.generate(model, prompt, ENDLESS, 0, 2) for _ in range(2)]
    assert [result.stats.cached_tokens for result in results] == [0, 0, 0, 0, 8, 0, 0]
    del first, second
    td.generate(model, [1], max_tokens=1)
    assert [text for text in model.texts if text] == [[1]]


def test_plain_streams_side_by_side_are_fed_once_and_never_share_a_pass():
    model = Strict()
    streams = [td.stream(model, [token] * 9, ENDLESS, 0, 6, "off") for token in (1, 2, 3)]
    assert len(list(zip(*streams, strict=True))) == 6
    assert model.fed == 3 * (9 + 5) and {len(feeds) for feeds in model.passes} == {1}


def test_with_one_sequence_prompts_take_turns_whole_and_streams_in_turn():
    model = Single()
    engine = td.Engine(model, speculate="off")
    results = engine.generate([[1, 2, 3, 4], [1, 2, 3, 5]], ENDLESS, 0, 6)
    assert model.inner.fed == 4 + 1 + 2 * 5 and results[1].stats.cached_tokens == 3
    streams = [engine.stream([token], ENDLESS, 0, 10**6) for token in (1, 2)]
    turns = [[next(stream).tokens[0] for stream in streams] for _ in range(5)]
    assert np.transpose(turns).tolist() == [plainly([token], ENDLESS, 0, 5)[0] for token in (1, 2)]


def test_a_full_cache_makes_requests_wait_and_one_that_never_fits_is_refused():
    model = Strict(cache_tokens=700)
    engine = td.Engine(model)
    with pytest.raises(ValueError, match=r"701 tokens.*700"):
        engine.generate([[1], [1] * 701])
    assert not model.passes
    results = engine.generate([[token] * 30 for token in range(1, 5)], ENDLESS, range(4), 10**6)
    assert [result.tokens for result in results] == [
        plainly([token] * 30, ENDLESS, token - 1, 670)[0] for token in range(1, 5)
    ]
    assert max(map(len, model.passes)) == 2


def test_an_engines_drafter_learns_from_its_requests():
    engine = td.Engine(hashing_model(1000))
    cold, warm = (engine.generate([[1]], GREEDY, 0, 60, width=8)[0].stats.steps for _ in range(2))
    assert warm < cold / 3


@pytest.mark.parametrize("mode", ["model", "ouroboros"])
def test_a_draft_models_passes_are_batched(mode):
    draft_model = Strict()
    results = td.Engine(Strict(), 4, mode, draft_model).generate(
        [[1], [2], [3], [4]], ENDLESS, range(4), 20, width=3
    )
    assert {len(feeds) for feeds in draft_model.passes[:8]} == {4}
    assert all(result.stats.steps <= 7 for result in results)


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_sampled_drafts_give_the_same_text_in_a_batch_as_alone(rule):
    model, draft_model, options = Strict(), hashing_model(context=1), {"rule": rule, "width": 3}
    results = td.Engine(model, 4, "model", draft_model).generate(
        [[1], [2], [3]], ENDLESS, range(3), 30, **options
    )
    assert [result.tokens for result in results] == [
        td.generate(model, [seed + 1], ENDLESS, seed, 30, "model", draft_model, **options).tokens
        for seed in range(3)
    ]


def test_drafts_narrow_as_the_batch_fills():
    def drafted(count):
        model = Strict(32)
        model.row = lambda text: guessable_row(text[-1:]) + guessable_row(text) / 3

        def clock():
            return 8 * len(model.passes) + model.fed

        engine = td.Engine(model, 32)
        results = engine.generate(
            [[1 + seed % 23, seed // 23] for seed in range(count)],
            ENDLESS.replace(temperature=1.5),
            0,
            100,
            clock=clock,
        )
        return sum(result.stats.drafted.total() for result in results) / sum(
            result.stats.steps for result in results
        )

    assert drafted(1) > 1 > 3 * drafted(32)


def test_scores_between_the_passes_of_requests():
    model, pairs = Strict(2, 40), [([1, 2] * 9, [token, 3]) for token in range(9)]
    engine, expected = td.Engine(model), td.score(Strict(), pairs)
    stream, tokens = engine.stream([5] * 20, ENDLESS, 0, 15), []
    scores = engine.score(
        pairs,
        batch_tokens=4,
        progress=lambda *_: tokens.extend(getattr(next(stream, None), "tokens", [])),
    )
    assert scores == pytest.approx(expected)
    assert (
        tokens + [token for chunk in stream for token in chunk.tokens]
        == plainly([5] * 20, ENDLESS, 0, 15)[0]
    )


def test_a_wrapper_around_a_backend_sees_every_pass():
    class Negated:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def forward(self, *feed):
            return [-row for row in self.inner.forward(*feed)]

    expected = td.generate(
        td.backends.from_function(lambda text: -guessable_row(text), 24), [1], ENDLESS, 0, 9
    )
    results = td.Engine(Negated(Strict())).generate([[1], [1]], ENDLESS, [0, 0], 9)
    assert [result.tokens for result in results] == [expected.tokens] * 2


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (TypeError, "list of prompts", {"prompts": "text"}),
        (TypeError, "one chat", {"prompts": [{"role": "user", "content": "Hi"}]}),
        (TypeError, "seeds", {"seed": 1}),
        (TypeError, "prompt", {"prompts": [1, 2]}),
        (ValueError, r"prompts\[1\]", {"prompts": [[1], [24]]}),
        (ValueError, "seeds.*2 prompts", {"seeds": [1]}),
        (ValueError, "seed", {"seeds": -1}),
        (ValueError, "max_tokens", {"max_tokens": [1, -1]}),
        (TypeError, "settings", {"settings": {"top_k": 1}}),
        (TypeError, "'temperature'", {"temperature": 0}),
        (ValueError, "width", {"width": 1025}),
    ],
)
def test_a_bad_argument_raises_before_any_work(error, message, arguments):
    model = Strict()
    engine = td.Engine(model)
    with pytest.raises(error, match=message):
        engine.generate(**{"prompts": [[1], [2]]} | arguments)
    engine.generate([[3]], max_tokens=1)
    assert model.fed == 1 and engine.generate([]) == []

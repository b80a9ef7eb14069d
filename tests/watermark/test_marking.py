"""A watermark leaves the distribution alone, and every way to run a request gives one text."""

import copy
import itertools
import math
import pickle
from collections import Counter

import numpy as np
import pytest
import tokendraw as td
from controls.toy import PIECES, Toy
from engine.test_batch import Host
from helpers import assert_fits, hashed_row, hashing_model

KEY = b"a key for the tests, and no secret"
MARK = td.Watermark(KEY)


def numbered(number, context=1):
    return td.Watermark(b"%016d" % number, context)


def chance_of(text, settings, row_after):
    plain, product = td.Sampler(settings), 1.0
    for token in text:
        product *= plain.distribution(row_after(plain.history)).prob(token)
        plain.accept([token])
    return product


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"top_p": 0.85, "temperature": 1.4},
        {"top_k": 2},
        {"frequency_penalty": 0.4, "dry_multiplier": 0.7, "dry_allowed_length": 1},
    ],
)
def test_over_keys_the_distribution_is_unchanged(fields):
    """With a context of one token, most texts repeat a context."""
    settings = td.Settings(**fields, dry_breakers=[])
    texts = [text for length in range(6) for text in itertools.product(range(3), repeat=length)]
    rows = {text: hashed_row(text, 3, spread=0.6) for text in texts}

    def generate(number):
        sampler = td.Sampler(settings, number, watermark=numbered(number))
        return tuple(sampler.sample(rows[tuple(sampler.history)]) for _ in range(5))

    marked = Counter(map(generate, range(20_000)))
    outcomes = [text for text in texts if len(text) == 5]
    chances = [chance_of(text, settings, lambda text: rows[tuple(text)]) for text in outcomes]
    assert_fits([marked[text] for text in outcomes], chances)


def test_over_keys_the_distribution_under_a_grammar_is_unchanged():
    tokenizer, row = Toy([b"<end>", b"a", b"b", b"c"]), np.log([0.1, 0.5, 0.1, 0.3])
    batch, grammar = td.Batch(4, tokenizer, [0]), td.grammar.regex("[ab]{4}")
    texts = {
        batch.add([3], None, number, 4, constraint=grammar, watermark=numbered(number)): ""
        for number in range(6000)
    }
    while len(batch):
        step = batch.propose()
        for output in batch.verify(step, np.broadcast_to(row, (step.rows, 4))):
            texts[output.request] += output.text
    counts, outcomes = (
        Counter(texts.values()),
        list(map("".join, itertools.product("ab", repeat=4))),
    )
    chances = [(5 / 6) ** text.count("a") * (1 / 6) ** text.count("b") for text in outcomes]
    assert_fits([counts[text] for text in outcomes], chances)


def row_of(tokens):
    return hashed_row(tokens, 24, context=1, spread=1.5)


def marked_alone(seed, length=80, settings=None):
    sampler = td.Sampler(settings or td.Settings(), seed, [1, 2], watermark=MARK)
    return [sampler.sample(row_of(sampler.history)) for _ in range(length)]


@pytest.mark.parametrize("speculate", ["off", "auto", "pool", "model", "ouroboros"])
def test_drafts_change_no_marked_text(speculate):
    model, draft = (td.backends.from_function(row_of, 24) for _ in range(2))
    engine = td.Engine(model, 4, speculate, draft if speculate in ("model", "ouroboros") else None)
    results = engine.generate([[1, 2]] * 6, None, range(6), 80, watermark=MARK, width=4)
    assert [result.tokens for result in results] == list(map(marked_alone, range(6)))
    assert all(each.watermarked and MARK.detect(each.tokens).p_value < 1e-6 for each in results)
    accepted = sum(result.stats.accepted.total() for result in results)
    assert accepted > {"off": -1, "model": 300}.get(speculate, 10)


def test_a_request_that_moves_at_every_step_gives_the_same_text():
    host = Host(td.Batch(24), row_of)
    request, tokens = host.batch.add([1, 2], None, 5, 80, watermark=MARK), []
    while len(host.batch):
        state = host.batch.export(request)
        assert KEY not in state
        host = Host(td.Batch(24), row_of)
        request = host.batch.restore(state, watermark=td.Watermark(KEY))
        step = host.batch.propose(4, True)
        host.verify(step, host.forward(step))
        tokens += host.joined(request, "tokens")
    assert tokens == marked_alone(5) and request.watermarked


@pytest.mark.parametrize(
    ("had", "given", "message"),
    [
        (MARK, None, "must be given again"),
        (None, MARK, "had no watermark"),
        (MARK, numbered(1, 4), "another key"),
        (MARK, td.Watermark(KEY, 3), "or context"),
    ],
)
def test_a_request_is_restored_only_with_its_own_watermark(had, given, message):
    batch = td.Batch(24)
    state = batch.export(batch.add([1], watermark=had))
    with pytest.raises(ValueError, match=message):
        batch.restore(state, watermark=given)
    assert len(batch) == 1


def test_rewinds_forks_and_copies_keep_the_contexts():
    mark, rng = td.Watermark(KEY, 2), np.random.default_rng(0)
    sampler, row = td.Sampler(td.Settings(), 3, [1, 2], watermark=mark), np.zeros(3)
    for _ in range(300):
        fresh = td.Sampler(td.Settings(), 3, [1, 2], watermark=mark)
        fresh.accept(sampler.history[2:])
        assert sampler.sample(row) == fresh.sample(row)
        sampler.accept(rng.integers(3, size=rng.integers(2)))
        sampler.rewind(min(rng.integers(4), sampler.position - 2))
        sampler = [copy.copy, copy.deepcopy, td.Sampler.fork][rng.integers(3)](sampler)


def test_banned_strings_and_a_healed_prompt_keep_the_mark():
    model = td.backends.from_function(
        lambda tokens: hashed_row(tokens, len(PIECES), spread=1), len(PIECES), tokenizer=Toy(PIECES)
    )
    options = {"banned_strings": ["ab"], "heal_prompt": True, "watermark": MARK}
    result = td.generate(model, "ca", td.Settings(eos_tokens=[]), 1, 120, **options)
    assert "ab" not in result.text and MARK.detect(result.tokens).p_value < 1e-9


def test_a_context_that_comes_again_has_the_seeds_noise():
    for seed in range(50):
        plain, marked = (td.Sampler(td.Settings(), seed, watermark=mark) for mark in (None, MARK))
        for sampler in (plain, marked):
            sampler.accept([1, 2, 3, 4, 9, 1, 2, 3, 4])
        assert marked.sample(np.zeros(1000)) == plain.sample(np.zeros(1000))


def test_seeds_still_differ_after_a_fixed_opening():
    def rest(seed):
        sampler = td.Sampler(td.Settings(), seed, watermark=MARK)
        sampler.accept([1, 2, 3, 4])
        return tuple(sampler.sample(np.zeros(50)) for _ in range(100))

    texts = list(map(rest, range(400)))
    assert len(set(texts)) > 390
    [(_, shared)] = Counter(text[0] for text in texts).most_common(1)
    assert abs(shared / 400 - 7 / 8) < 4 * math.sqrt(7 / 64 / 400)


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_a_greedy_request_is_answered_and_says_that_it_is_unmarked(fields):
    model, settings = hashing_model(), td.Settings(**fields)
    result = td.generate(model, [1], settings, 1, 20, watermark=MARK)
    assert result.tokens == td.generate(model, [1], settings, 1, 20).tokens
    assert not result.watermarked and not td.Sampler(settings, watermark=MARK).watermarked
    assert not td.Batch(24).add([1], settings, watermark=MARK).watermarked
    assert not td.generate(model, [1], None, 1, 2).watermarked


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_the_rules_for_sampled_drafts_are_refused_by_name(rule):
    sampler, q = td.Sampler(td.Settings(), watermark=MARK), td.Distribution([0], [1])
    model, rows = hashing_model(), np.zeros((2, 4))
    for call in (
        lambda: sampler.verify(rows, [0], [q], rule),
        lambda: td.verify_batch([sampler], rows, [[0]], [[q]], rule, on_error="skip"),
        lambda: td.generate(
            model, [1], None, 1, 9, "model", hashing_model(), rule=rule, watermark=MARK
        ),
    ):
        with pytest.raises(ValueError, match=f'"{rule}" would weaken the watermark'):
            call()
    assert sampler.position == 0


@pytest.mark.parametrize("fields", [{}, {"top_p": 0.9}, {"top_k": 40}])
def test_rows_on_a_device_give_the_same_text(fields):
    import torch

    rows = torch.tensor(np.random.default_rng(0).exponential(1.2, (4, 5000)))
    # All four have one seed and one position, and differ only in their keys.
    here = [td.Sampler(td.Settings(**fields), 1, watermark=numbered(key)) for key in range(4)]
    there = [sampler.fork() for sampler in here]
    for _ in range(30):
        tokens = td.sample_batch(there, td.DeviceLogits(rows))
        assert list(tokens) == list(td.sample_batch(here, rows))


def test_the_key_shows_nowhere():
    sampler = td.Sampler(td.Settings(), watermark=MARK)
    result = td.generate(hashing_model(), [1], None, 1, 9, watermark=MARK)
    shown = repr(MARK) + repr(sampler) + repr(result) + repr(pickle.dumps(result))
    for call, error in [
        (lambda: pickle.dumps(MARK), TypeError),
        (lambda: pickle.dumps(sampler), TypeError),
        (lambda: td.Sampler(td.Settings(), watermark=KEY), TypeError),
        (lambda: td.Watermark(KEY * 100), ValueError),
        (lambda: td.Watermark(KEY, 33), ValueError),
        (lambda: td.Watermark(KEY.decode() + "\ud800"), ValueError),
        (lambda: td.Watermark(4, KEY), TypeError),
    ]:
        with pytest.raises(error) as caught:
            call()
        shown += repr(caught.value)
    assert "secret" not in shown


@pytest.mark.parametrize("dialect", ["openai", "vllm", "llamacpp", "tokendraw"])
def test_no_body_sets_a_watermark(dialect):
    parsed = td.parse_request({"prompt": [1], "watermark": KEY.decode()}, dialect)
    assert "watermark" in parsed.unread and "watermark" not in parsed.arguments

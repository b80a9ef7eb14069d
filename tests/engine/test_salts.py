"""`cache_salt`: nothing that one salt's requests get depends on another salt's text."""

import random

import numpy as np
import pytest
import tokendraw as td
from engine.models import Strict, guessable_row, plainly, random_request
from engine.test_batch import Host
from helpers import GREEDY, hashed_row, hashing_model

ENDLESS = td.Settings(temperature=0.5, eos_tokens=())
SALTS = [None, "", "a", b"b", "\N{SNOWMAN}"]
MODES = ["off", "pool", "auto", "model", "ouroboros"]


def work(result):
    stats = result.stats
    return result.tokens, stats.cached_tokens, stats.steps, stats.drafted, stats.accepted


@pytest.mark.parametrize("seed", range(60))
def test_a_salts_requests_do_the_same_work_whatever_other_salts_sent(seed):
    dice, texts, calls = random.Random(seed), [], []
    mode, has_draft_model = MODES[seed % 5], seed % 5 > 2 or seed % 2
    for _ in range(16):
        arguments = random_request(dice, texts)[0]
        texts.append(arguments[0] + plainly(*arguments)[0])
        calls.append((dice.choice(SALTS), arguments, dice.choice([None, None, 4])))

    def run(calls):
        draft_model = hashing_model(context=1) if has_draft_model else None
        engine = td.Engine(Strict(64), 64, mode, draft_model)
        return [
            (salt, work(result))
            for salt, (prompt, *rest), width in calls
            for result in engine.generate([prompt] * 2, *rest, width=width, cache_salt=salt)
        ]

    together = run(calls)
    for salt in SALTS:
        alone = run([call for call in calls if call[0] == salt])
        assert [each for each in together if each[0] == salt] == alone


def mirrored_row(tokens):
    """Ids from 24 on behave as the first 24 do, so a text can change its ids and nothing else."""
    half = tokens[0] // 24
    row = np.full((2, 24), -np.inf, np.float32)
    row[half] = guessable_row([token % 24 for token in tokens])
    return row.ravel()


@pytest.mark.parametrize("seed", range(30))
def test_in_shared_passes_it_does_not_matter_whether_another_salt_has_the_same_text(seed):
    def run(shift):
        dice, model, draft_model = random.Random(seed), Strict(6), Strict(6)
        for each in (model, draft_model):
            each.vocab_size, each.row = 48, mirrored_row
        engine = td.Engine(model, 4, MODES[seed % 5], draft_model if seed % 5 > 2 else None)
        streams, texts = [], []
        for _ in range(12):
            prompt = random_request(dice, texts)[0][0]
            texts.append(prompt)
            settings = GREEDY.replace(eos_tokens=())
            streams.append(engine.stream(prompt, settings, 0, 20, cache_salt="own"))
            theirs = [token + shift for token in prompt]
            streams.append(engine.stream(theirs, settings, 0, 20, cache_salt="other", width=0))
            next(dice.choice(streams[::2]), None)
        return [work(stream._result()) for stream in streams[::2]]

    assert run(0) == run(24)


def test_a_salts_drafts_do_not_depend_on_how_guessable_its_neighbours_text_is():
    def run(other):
        model = Strict()
        model.row = lambda text: guessable_row(text) if text[0] < 9 else 30.0 * np.eye(24)[text[-2]]
        engine = td.Engine(model)
        neighbour = engine.stream(other, ENDLESS, 0, 10**6, cache_salt="b")
        [result] = engine.generate([[1, 2]], ENDLESS, 0, 60, cache_salt="a")
        next(neighbour)
        return work(result), neighbour.stats.tokens

    (beside_prose, few), (beside_a_loop, many) = run([3, 4]), run([9, 10])
    assert beside_prose == beside_a_loop and beside_prose[4].total() > 0 and many > 3 * few


@pytest.mark.parametrize("mode", ["auto", "pool"])
def test_one_salt_shares_its_prefix_and_its_drafts_and_a_file_keeps_salts_apart(mode, tmp_path):
    def run(engine, salt):
        stats = engine.generate([[1] * 9], GREEDY, 0, 60, width=8, cache_salt=salt)[0].stats
        return stats.cached_tokens, stats.steps

    old, new = (td.Engine(hashing_model(1000), speculate=mode) for _ in range(2))
    cold = run(old, "sk-secret")
    old.save(tmp_path / "engine")
    cached, steps = run(old, b"sk-secret")
    assert cached == 8 and steps < cold[1] / 3
    new.load(tmp_path / "engine")
    assert run(new, None) == run(new, "other") == cold and run(new, "sk-secret") == (0, steps)
    assert b"sk-secret" not in (tmp_path / "engine").read_bytes()


def test_equal_prompts_of_one_call_share_only_within_a_salt():
    model = Strict()
    results = td.Engine(model, speculate="off").generate(
        [[1] * 9] * 4, ENDLESS, 0, 1, cache_salt=["a", "b", "a", None]
    )
    assert [result.stats.cached_tokens for result in results] == [0, 0, 9, 0] and model.fed == 27


@pytest.mark.parametrize("sizing", [{}, {"costs": [1 + nodes / 50 for nodes in range(17)]}])
@pytest.mark.parametrize("seconds", [None, 1.0])
def test_a_batch_drafts_within_each_salt(sizing, seconds):
    def run(salts):
        host = Host(td.Batch(500, drafter=td.Drafter(500)), lambda text: hashed_row(text, 500))
        steps = []
        for salt in salts:
            for each in (salt, f"beside {len(steps)}"):
                request = host.batch.add([1], GREEDY, 0, 50, cache_salt=each)
                steps += [request] * (each == salt)
            while len(host.batch):
                host.verify(host.batch.propose(16, True, **sizing), seconds=seconds)
        return [len(host.outputs[request]) for request in steps]

    first, other, again = run(["a", "b", "a"])
    assert first == other and again < first * 0.7


def test_one_bound_covers_all_salts_and_the_least_recently_used_goes():
    drafter, dice = td.Drafter(1000, 2**21), random.Random(0)

    def remember(salt, count):
        request = drafter.start([1, 2], cache_salt=salt)
        request.accept([3, 4, 5, 6, *(dice.randrange(7, 1000) for _ in range(count))])
        request.finish()
        assert drafter.nbytes <= drafter.max_bytes

    def knows(salt):
        return drafter.start([3, 4], cache_salt=salt).propose(2).tokens == [5, 6]

    empty = drafter.nbytes
    remember("first", 20)
    assert knows("first") and not knows(None) and drafter.nbytes - empty < 100_000
    remember(None, 30_000)
    for salt in range(300):
        remember(str(salt), 20)
        assert knows("first")
    assert knows("299") and not knows("0")


@pytest.mark.parametrize(
    ("salt", "error"), [(7, TypeError), ("\ud800", ValueError), (b"x" * (2**16 + 1), ValueError)]
)
def test_a_bad_salt_is_refused(salt, error):
    with pytest.raises(error, match=r"cache_salt|surrogate"):
        td.Engine(Strict()).stream([1], cache_salt=salt)
    assert td.generate(Strict(), [1], ENDLESS, 0, 2, cache_salt=b"x" * 2**16).stats.tokens == 2

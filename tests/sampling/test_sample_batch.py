"""Batches, threads and processes."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokendraw as td
from helpers import bitmask, hashed_row, row, run_python, sampler

LOGITS = np.stack([hashed_row([index], 500) for index in range(12)])


def samplers(count=12):
    kinds = [
        {"temperature": 0},
        {"top_p": 0.8, "repeat_penalty": 1.5},
        {"mirostat": 2},
        {"dry_multiplier": 1, "dry_breakers": []},
    ]
    return [sampler([1, 2], seed, **kinds[seed % 4]) for seed in range(count)]


@pytest.mark.parametrize("threads", [1, 2, 64])
def test_a_batch_is_its_rows_one_by_one(threads):
    allowed = np.random.default_rng(0).random(LOGITS.shape) < 0.5
    together, apart = samplers(), samplers()
    for masks in (
        None,
        allowed,
        np.stack([bitmask(mask) for mask in allowed]),
        [None, allowed[0]] * 6,
    ):
        tokens, reports = td.sample_batch(
            together, LOGITS, masks, threads=threads, logprobs=[2, None] * 6, mode="adjusted"
        )
        expected = [
            one.sample_with_logprobs(
                LOGITS[at], 2, "adjusted", None if masks is None else masks[at]
            )
            for at, one in enumerate(apart)
        ]
        assert tokens.tolist() == [report.token for report in expected]
        assert reports[::2] == expected[::2] and reports[1::2] == [None] * 6
    ids = np.argsort(LOGITS)[:, -20:]
    top = np.take_along_axis(LOGITS, ids, 1)
    assert td.sample_batch(together, top, ids=ids, threads=threads).tolist() == [
        one.sample(top[at], ids=ids[at]) for at, one in enumerate(apart)
    ]


@pytest.mark.parametrize("threads", [1, 2])
def test_bad_rows_fail_the_whole_call_or_are_skipped(threads):
    bad, batch = LOGITS.copy(), samplers()
    bad[3, 7], bad[8] = np.nan, -np.inf
    for call in (
        td.sample_batch,
        lambda *arguments, **options: td.verify_batch(*arguments, [[]] * 12, **options),
    ):
        with pytest.raises(td.LogitsError, match="NaN for token 7") as caught:
            call(batch, bad, threads=threads)
        assert caught.value.rows == [3, 8]
    assert [one.__reduce__() for one in batch] == [one.__reduce__() for one in samplers()]
    expected = td.sample_batch(samplers(), LOGITS)
    expected[[3, 8]] = -1
    assert (
        td.sample_batch(batch, bad, threads=threads, on_error="skip").tolist() == expected.tolist()
    )
    assert [one.position for one in batch] == [2 + (token >= 0) for token in expected]
    results = td.verify_batch(samplers(), bad, [[]] * 12, on_error="skip")
    assert [result.tokens[0] if result else -1 for result in results] == expected.tolist()


@pytest.mark.parametrize("threads", [1, 2])
def test_verify_batch_is_its_drafts_one_by_one(threads):
    best = LOGITS.argmax(1).tolist()
    drafts = [
        td.Draft(best[:3]),
        td.Draft([]),
        td.Draft([0, best[5], best[7]], [-1, -1, 1]),
        td.Draft([1, 2]),
    ]
    starts, limits = [0, 4, 5, 9, 12], [None, 1, 2, 0]
    distributions = [None, None, None, [td.Distribution([1], [1]), td.Distribution([2], [1])]]
    for masks in ([None] * 4, [None, lambda accepted: np.arange(500) == 9, None, None]):
        results = td.verify_batch(
            samplers(4),
            LOGITS,
            drafts,
            distributions,
            None,
            limits,
            masks,
            threads=threads,
            logprobs=1,
        )
        for at, one in enumerate(samplers(4)):
            assert results[at] == one.verify(
                LOGITS[starts[at] : starts[at + 1]],
                drafts[at],
                distributions[at],
                None,
                limits[at],
                masks[at],
                logprobs=1,
            )
    assert len(results[0].tokens) == 4 and results[1].tokens == [9]


def test_a_bad_batch_is_refused():
    one, other = samplers(2)
    with pytest.raises(ValueError, match="samplers must all differ"):
        td.sample_batch([one, other, one], LOGITS[:3])
    with pytest.raises(ValueError, match=r"2 rows.*got 3"):
        td.sample_batch([one, other], LOGITS[:3])
    with pytest.raises(ValueError, match="on_error"):
        td.sample_batch([one], LOGITS[:1], on_error="ignore")
    with pytest.raises(ValueError, match="threads"):
        td.sample_batch([one], LOGITS[:1], threads=0)
    with pytest.raises(ZeroDivisionError):
        td.verify_batch(
            [one, other], LOGITS[:2], [[], []], masks=[None, lambda _: 1 / 0], on_error="skip"
        )
    assert one.history == other.history == [1, 2]
    assert td.sample_batch([], LOGITS[:0]).tolist() == td.verify_batch([], [], []) == []


def test_a_second_caller_gets_an_error():
    subject, inside, leave = sampler(), threading.Event(), threading.Event()

    def wait(_):
        inside.set()
        leave.wait(30)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(subject.verify, LOGITS[:1], [], masks=wait)
        inside.wait(30)
        for call in (
            lambda: subject.sample(row(1)),
            lambda: td.sample_batch([subject], LOGITS[:1]),
            lambda: subject.accept([1]),
        ):
            with pytest.raises(RuntimeError, match="in use"):
                call()
        leave.set()
    assert subject.history == first.result().tokens


def test_threads_share_settings_and_a_vocabulary():
    vocabulary, settings = (
        td.Vocabulary([bytes([token % 256]) for token in range(500)]),
        td.Settings(dry_multiplier=1),
    )

    def text(seed):
        batch = [td.Sampler(settings, seed + at, (), vocabulary) for at in range(12)]
        return [td.sample_batch(batch, LOGITS, threads=2).tolist() for _ in range(50)]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(text, range(16))) == [text(seed) for seed in range(16)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
def test_threads_work_after_a_fork():
    code = """
import os, signal, tokendraw as td
from sampling.test_sample_batch import LOGITS, samplers
def draw():
    return td.sample_batch(samplers(), LOGITS, threads=2).tolist()
before = draw()
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(draw() != before)
print(os.waitpid(child, 0)[1], draw() == before)
"""
    assert run_python(code) == "0 True"


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ({}, {"masks": [None, np.ones(499, bool)]}),
        ({}, {"ids": [None, [1, 2]]}),
        ({}, {"ids": [None, range(500)], "logprobs": 1}),
        ({"vocab_size": 501}, {}),
    ],
)
def test_a_wrong_shape_is_never_skipped(fields, arguments):
    samplers = [sampler(), sampler(**fields)]
    for call in (td.sample_batch, lambda *given, **more: td.verify_batch(*given, [[], []], **more)):
        with pytest.raises(ValueError, match=r"bad rows \[1\]"):
            call(samplers, LOGITS[:2], on_error="skip", **arguments)
        assert [each.position for each in samplers] == [0, 0]


def test_too_few_draft_distributions_are_never_skipped():
    drawn_from = [sampler().distribution(LOGITS[0])]
    with pytest.raises(ValueError, match="one entry for each of the 2 draft tokens, got 1"):
        td.verify_batch([sampler()], LOGITS[:3], [[1, 2]], [drawn_from], on_error="skip")

"""Threads share each object that the manual lets them share. With no GIL they really overlap."""

import asyncio
import gc
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokendraw as td
from controls.toy import PIECES, Toy
from engine.hosting import Host
from helpers import hashed_row, run_python

THREADS, V = 6, len(PIECES)
MARK = td.Watermark(b"a key for the tests")
SETTINGS = td.Settings(top_p=0.9, dry_multiplier=0.5, dry_breakers=["a"], eos_tokens=[])


def together(work):
    """Each thread's result. One more collects garbage, which stops all the others."""
    start, is_done = threading.Barrier(THREADS), threading.Event()

    def run(thread):
        start.wait()
        return work(thread)

    def collect():
        while not is_done.wait(0.02):
            gc.collect(0)

    with ThreadPoolExecutor(THREADS + 1) as threads:
        threads.submit(collect)
        try:
            return list(threads.map(run, range(THREADS), timeout=120))
        finally:
            is_done.set()


def row_of(tokens):
    return hashed_row(tokens, V, context=2, spread=2)


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="this Python has a GIL")
def test_the_gil_stays_off():
    assert run_python("import sys, tokendraw; print(sys._is_gil_enabled())") == "False"


def test_batches_share_a_drafter_a_grammar_a_tokenizer_and_a_watermark():
    tokenizer, drafter, grammar = Toy(PIECES), td.Drafter(V, 2**16), td.grammar.regex("[abc]+")

    def texts(thread):
        host = Host(row_of, V, tokenizer, [0], drafter)
        options = {"constraint": grammar, "watermark": MARK}
        requests = [
            host.batch.add("ab", SETTINGS, seed, 40, cache_salt=str((seed + thread) % 5), **options)
            for seed in range(20)
        ]
        host.finish(30, True)
        return ["".join(output.text for output in host.outputs[request]) for request in requests]

    assert together(texts) == [texts(0)] * THREADS


@pytest.mark.parametrize("speculate", ["auto", "pool", "ouroboros"])
def test_an_engine_serves_threads_and_tasks_while_it_is_saved_and_loaded(speculate, tmp_path):
    model, draft = (td.backends.from_function(row_of, V, tokenizer=Toy(PIECES)) for _ in range(2))
    engine = td.Engine(model, 4, speculate, draft if speculate == "ouroboros" else None)
    expected = [td.generate(model, "ab", SETTINGS, seed, 30, "off").tokens for seed in range(10)]

    async def awaited(stream):
        return [token async for chunk in stream for token in chunk.tokens]

    def texts(thread):
        for seed in range(10):
            engine.save(tmp_path / str(thread))
            engine.load(tmp_path / str(thread))
            with engine.stream("ab", SETTINGS, seed, 30, cache_salt=str(seed)) as abandoned:
                next(abandoned)
            stream = engine.stream("ab", SETTINGS, seed, 30)
            read = asyncio.run(awaited(stream)) if thread % 2 else stream._result().tokens
            assert read == expected[seed] and stream.stats.tokens == 30
        return True

    assert all(together(texts))


@pytest.mark.parametrize("speculate", ["auto", "ouroboros"])
def test_engines_on_their_own_models_share_what_they_learn(speculate, tmp_path):
    shared = td.Drafter(V) if speculate == "auto" else td.Ouroboros(pool=td.CandidatePool(V))
    plain = td.Settings(eos_tokens=[])

    def texts(thread):
        model, draft = (td.backends.from_function(row_of, V) for _ in range(2))
        engine, found = td.Engine(model, 4, shared, draft, costs="measure"), []
        for seed in range(10):
            salts = [str(seed), str(thread), "all"]
            found += engine.generate([[1]] * 3, plain, seed, 20, cache_salt=salts)
            engine.save(tmp_path / str(thread))
            engine.load(tmp_path / str(thread))
        return [result.tokens for result in found]

    assert together(texts) == [texts(0)] * THREADS


def test_a_drafter_a_pool_and_a_distribution_are_shared_directly():
    drafter, pool, row = td.Drafter(50), td.CandidatePool(50), hashed_row([1], 20_000)
    distribution = td.Sampler(td.Settings()).distribution(row)
    expected = td.Sampler(td.Settings()).distribution(row).tokens[:5].tolist()

    def work(thread):
        for turn in range(100):
            text = [(thread + turn + step) % 50 for step in range(10)]
            request = drafter.start(text[:3], pool=pool)
            draft = request.propose(6, True)
            request.observe(draft, np.eye(50)[: len(draft.tokens) + 1])
            request.accept(text[3:])
            request.finish()
            pool.observe(text)
        return distribution.tokens[:5].tolist()

    assert together(work) == [expected] * THREADS
    assert drafter.token_count == THREADS * 100 * 7 and pool.phrase_count == 50


def test_one_threads_objects_raise_their_error_and_lose_nothing():
    sampler, batch = td.Sampler(td.Settings(), 1), td.Batch(100)
    row = hashed_row([1], 50_000)

    def work(_):
        done = [0, 0]
        for _ in range(300):
            for kind, call in enumerate([lambda: sampler.sample(row), lambda: batch.add([1])]):
                try:
                    call()
                    done[kind] += 1
                except RuntimeError as error:
                    assert "one thread at a time" in str(error)
        return done

    drawn, added = np.sum(together(work), 0)
    alone = td.Sampler(td.Settings(), 1)
    assert sampler.history == [alone.sample(row) for _ in range(drawn)] and len(batch) == added


def test_a_drafter_is_free_while_rows_come_from_a_device():
    """In its own process, since the fault is a deadlock."""
    code = """
import faulthandler, threading, torch, tokendraw as td
faulthandler.dump_traceback_later(60, exit=True)
drafter, seen = td.Drafter(5000), []
class Watched(td.DeviceLogits):
    def _to_host(self, tensor):
        other = threading.Thread(target=lambda: seen.append(drafter.vocab_size))
        other.start()
        other.join()
        return super()._to_host(tensor)
drafter.start([1]).observe([], Watched(torch.randn(1, 5000)))
print(seen)
"""
    assert run_python(code) == "[5000]"

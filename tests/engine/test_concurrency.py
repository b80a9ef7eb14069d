"""An engine under threads, tasks, failures and interrupts."""

import asyncio
import gc
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokendraw as td
from engine.models import NoRepeats, Single, Strict, guessable_row, plainly
from engine.test_batch import Failing
from helpers import run_python

ENDLESS = td.Settings(temperature=0.5, eos_tokens=())


def expected(token, count=20):
    return plainly([token], ENDLESS, 0, count)[0]


def tokens_of(chunks):
    return [token for chunk in chunks for token in chunk.tokens]


@pytest.mark.parametrize("model", [Strict(), Single()], ids=["several", "one"])
def test_threads_share_engines_and_a_backend(model):
    engines = [td.Engine(model, 4), td.Engine(model, 2, "model", model)]

    def work(token):
        engine = engines[token % 2]
        if token % 5 == 0:
            td.score(model, [([1], [2, 3])], batch_tokens=1)
            return td.generate(model, [token], ENDLESS, 0, 20).tokens
        if token % 3 == 0:
            return engine.generate([[token]], ENDLESS, 0, 20)[0].tokens
        return tokens_of(engine.stream([token], ENDLESS, 0, 20))

    with ThreadPoolExecutor(12) as threads:
        assert list(threads.map(work, [*range(24)] * 3)) == [*map(expected, range(24))] * 3


def test_engines_that_take_each_others_room_both_finish():
    model, prompts = Strict(cache_tokens=2000), [[token] * 1900 for token in (1, 2)]
    model.row = lambda text: (time.sleep(0.001), guessable_row(text[-9:]))[-1]
    with ThreadPoolExecutor(2) as threads:
        results = threads.map(
            lambda prompt: td.Engine(model, speculate="off").generate([prompt], ENDLESS, 0, 30),
            prompts,
        )
        assert [len(result.tokens) for [result] in results] == [30, 30]
    assert model.fed < 10 * 1900


def test_a_request_from_another_thread_joins_the_next_pass():
    model, (in_pass, joined) = Strict(), (threading.Event(), threading.Event())
    model.row = lambda text: (in_pass.set(), joined.wait(), guessable_row(text))[-1]
    engine = td.Engine(model, speculate="off")
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(engine.generate, [[1]], ENDLESS, 0, 20)
        in_pass.wait()
        second = engine.stream([2], ENDLESS, 0, 19)
        joined.set()
        assert (tokens_of(second), first.result()[0].tokens) == (expected(2, 19), expected(1))
    assert [len(feeds) for feeds in model.passes] == [1] + [2] * 19


def test_tasks_share_passes_off_the_event_loop_and_a_hang_up_ends_one_request():
    model, threads = Strict(), set()
    model.row = lambda text: (threads.add(threading.current_thread()), guessable_row(text))[-1]
    engine = td.Engine(model, 4, "off")

    async def read(token, count=20):
        async with engine.stream([token], ENDLESS, 0, count) as stream:
            return tokens_of([chunk async for chunk in stream])

    async def main():
        endless = asyncio.create_task(read(23, 10**6))
        assert await asyncio.gather(*map(read, range(6))) == [*map(expected, range(6))]
        endless.cancel()
        with pytest.raises(asyncio.CancelledError):
            await endless
        assert await read(1) == expected(1)
        return tokens_of([chunk async for chunk in td.stream(model, [2], ENDLESS, 0, 20, "off")])

    assert asyncio.run(main()) == expected(2)
    assert max(map(len, model.passes)) == 4 and len(model.passes[-25]) == 1
    assert threading.current_thread() not in threads


def test_a_stream_never_seems_complete_when_it_is_not():
    model, released = Strict(), threading.Event()
    model.row = lambda text: released.wait() and guessable_row(text)

    async def main():
        stream = td.Engine(model).stream([1])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)
        released.set()
        with pytest.raises(RuntimeError, match="cancelled"):
            await anext(stream)

    asyncio.run(main())
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(td.stream(td.backends.from_function(lambda _: next(iter(())), 24), [1]))


def test_a_backend_that_loses_what_it_was_told_to_keep_is_an_error():
    model = Strict()
    model.keep_path = lambda sequence, path: model.truncate_sequence(sequence, 0)
    [result] = td.Engine(model).generate([[1] * 600])
    assert "keep every node" in str(result.error)


@pytest.mark.parametrize("how", ["close", "with", "drop"])
def test_a_stream_that_is_given_up_frees_its_place_and_its_memory(how):
    class Watched(NoRepeats):
        def start(self, *arguments):
            state = super().start(*arguments)
            self.state = weakref.ref(state)
            return state

    engine, constraint = td.Engine(Strict(), 1), Watched()
    gc.disable()
    try:
        stream = engine.stream([1], ENDLESS, 0, 10**6, constraint=constraint)
        next(stream)
        if how == "drop":
            del stream
        else:
            stream.close() if how == "close" else stream.__enter__().__exit__(None, None, None)
            assert list(stream) == []
        assert constraint.state() is None
    finally:
        gc.enable()
    assert engine.generate([[2]], ENDLESS, 0, 20)[0].tokens == expected(2)


def test_a_model_is_freed_with_its_last_user():
    model = Strict()
    stream, alive = td.Engine(model).stream([1], ENDLESS), weakref.ref(model)
    next(stream)
    td.generate(model, [1])
    del model, stream
    assert alive() is None


@pytest.mark.parametrize("fault", ["row", "forward"])
def test_one_requests_fault_ends_that_request_only(fault):
    def row(text):
        if text[0] != 9 or len(text) <= 3:
            return guessable_row(text)
        if fault == "row":
            return np.full(24, np.nan)
        raise MemoryError("too long")

    model = Strict()
    model.row = row
    engine = td.Engine(model, speculate="off")
    one, bad, two = engine.generate([[1], [9], [2]], ENDLESS, [0] * 3, 20, width=2)
    assert [one.tokens, two.tokens, bad.tokens] == [expected(1), expected(2), expected(9, 3)]
    assert (one.error, bad.finish_reason) == (None, "error")
    assert isinstance(bad.error, td.LogitsError if fault == "row" else MemoryError)
    stream = engine.stream([9], ENDLESS, 0, width=2)
    with pytest.raises(type(bad.error)):
        list(stream)
    assert stream.finish_reason == "error" and list(stream) == []


@pytest.mark.parametrize("method", ["mask", "forced", "accept"])
def test_so_does_its_failing_callback(method):
    engine = td.Engine(Strict())
    good = engine.stream([1], ENDLESS, 0, 20)
    with pytest.raises(RuntimeError, match="failed"):
        list(engine.stream([1], ENDLESS, 0, 20, constraint=Failing(method)))
    assert tokens_of(good) == expected(1)


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize(
    "method", ["forward_batch", "keep_path", "truncate_sequence", "copy_prefix"]
)
@pytest.mark.parametrize("call", range(3))
def test_the_engine_goes_on_after_a_call_fails_half_done(error, method, call):
    model, calls = Strict(), []
    engine, working = td.Engine(model, speculate="pool"), getattr(model, method)
    other = engine.stream([1, 2], ENDLESS, 0, 20)
    chunks = [next(other)]

    def failing(*arguments):
        calls.append(working(*arguments))
        if len(calls) == call + 1:
            # It leaves the sequences that it touched in a state that no text has.
            touched = (
                [feed.sequence for feed in arguments[0]]
                if method == "forward_batch"
                else [arguments[method == "copy_prefix"]]
            )
            for sequence in touched:
                model.texts[sequence] = [13] * 30
            raise error
        return calls[-1]

    setattr(model, method, failing)
    prompts = [[1, 2, token] for token in (3, 4, 5, 6)]
    if error is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            engine.generate(prompts, ENDLESS, 0, 9)
    results = engine.generate(prompts, ENDLESS, [0] * 4, 9)
    assert len(calls) > call
    assert [result.tokens for result in results] == [
        plainly(one, ENDLESS, 0, 9)[0] for one in prompts
    ]
    assert tokens_of([*chunks, *other]) == plainly([1, 2], ENDLESS, 0, 20)[0]


def test_a_callback_that_uses_the_model_in_its_pass_gets_an_error():
    model = Strict()
    model.row = lambda text: td.score(model, [([1], [2])])
    with pytest.raises(RuntimeError, match="middle of a pass"):
        td.generate(model, [1])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_generates_after_a_fork_in_the_middle_of_a_pass():
    code = """
import os, signal, threading, numpy as np, tokendraw as td
parent, in_pass, forked = os.getpid(), threading.Event(), threading.Event()
def row(text):
    if os.getpid() == parent:
        in_pass.set()
        forked.wait()
    return np.eye(5)[len(text) % 5]
model, greedy = td.backends.from_function(row, 5), td.Settings(temperature=0)
threading.Thread(target=td.generate, args=(model, [0], greedy)).start()
in_pass.wait()
if os.fork() == 0:
    signal.alarm(20)
    print(td.generate(model, [0, 0], greedy, max_tokens=3).tokens, flush=True)
    os._exit(0)
forked.set()
os.wait()
"""
    assert run_python(code) == "[2, 3, 4]"

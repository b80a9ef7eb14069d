"""One request's failure, and the caller's interrupt, reach no other request."""

import asyncio
import functools
import gc
import itertools
import random
import re
import signal
import sys
import weakref

import numpy as np
import pytest
import tokendraw as td
from engine.models import Bytes, NoRepeats, NoRepeatsState, Strict, guessable_row, plainly
from engine.test_batch import Host
from helpers import hashed_row, run_python

ENDLESS = td.Settings(temperature=0.5, eos_tokens=())


def expected(token, count=20, constraint=None):
    return plainly([token], ENDLESS, 0, count, constraint)[0]


def tokens_of(chunks):
    return [token for chunk in chunks for token in chunk.tokens]


@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit, GeneratorExit])
def test_whatever_a_processor_raises_ends_its_own_request(error):
    def processor(tokens, logits):
        raise error

    engine = td.Engine(Strict())
    bad, awaited = (engine.stream([1], processors=[processor]) for _ in range(2))
    assert engine.generate([[2]], ENDLESS, 0, 20)[0].tokens == expected(2)
    with pytest.raises(error):
        next(bad)
    assert isinstance(engine.generate([[1]], processors=[processor])[0].error, error)

    async def read():
        with pytest.raises(RuntimeError if error is not GeneratorExit else error):
            await anext(awaited)

    asyncio.run(read())


class Alarm(Exception):
    pass


def raise_alarm(number, frame):
    del number, frame
    raise Alarm


def raise_once(*_):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise Alarm


HANDLERS = [
    (signal.default_int_handler, KeyboardInterrupt),
    (raise_alarm, Alarm),
    (raise_once, Alarm),
    (functools.partial(lambda code, number, frame: sys.exit(code), 3), SystemExit),
]


@pytest.fixture(params=HANDLERS, ids=["ctrl-c", "handler", "removed", "partial"])
def interrupt(request):
    """A function that sends a real signal, and what the signal's handler raises."""
    handler, error = request.param
    before = signal.getsignal(signal.SIGINT)

    def send():
        signal.signal(signal.SIGINT, handler)
        signal.raise_signal(signal.SIGINT)

    yield send, error
    signal.signal(signal.SIGINT, before)


class Callbacks(Bytes, NoRepeats):
    """A tokenizer, a constraint and a processor, which run `hook` half way through each call."""

    def __init__(self):
        self.hook = lambda: None

    def decode(self, tokens):
        self.hook()
        return "".join(chr(ord("a") + token) for token in tokens)

    def __call__(self, tokens, logits):
        self.hook()
        return logits

    def start(self, model, eos_tokens):
        outer = self

        class State(NoRepeatsState):
            def mask(self, ahead):
                self.text.append(7)
                outer.hook()
                self.text.pop()
                return super().mask(ahead)

            def forced(self):
                outer.hook()
                return super().forced()

            def accept(self, tokens):
                super().accept(tokens[:1])
                outer.hook()
                super().accept(tokens[1:])

        return State(24)

    def interrupt_calls(self, send, numbers):
        calls = itertools.count()
        self.hook = lambda: next(calls) in numbers and send()


@pytest.mark.parametrize("seed", range(6))
def test_an_interrupt_in_any_callback_of_a_batch_changes_nothing(interrupt, seed):
    (send, error), dice = interrupt, random.Random(seed)
    numbers = set(dice.sample(range(200), 25))

    def run(numbers):
        own, sent, caught = Callbacks(), [], 0
        host = Host(td.Batch(24, own))
        options = [{}, {"constraint": own, "banned_strings": ["kb", "t"]}, {"processors": [own]}]
        options.append({"constraint": own, "stop": ["hh"], "logprobs": 1})
        requests = [host.batch.add([1], ENDLESS, seed, 30, **each) for each in options]
        own.interrupt_calls(lambda: (sent.append(0), send()), numbers)
        step = None
        while len(host.batch):
            try:
                step = step or host.batch.propose(8, True)
                host.verify(step)
                step = None
            except error:
                caught, step = caught + 1, dice.choice([step, None])
        assert caught == len(sent) >= len(numbers) / 2
        return [[host.joined(each, part) for part in ("tokens", "text")] for each in requests]

    assert run(numbers) == run(())


@pytest.mark.parametrize("call", range(12))
def test_an_interrupt_in_a_bystanders_callback_goes_to_the_caller(interrupt, call):
    (send, error), own, model = interrupt, Callbacks(), Strict()
    model.tokenizer = own
    engine = td.Engine(model)
    bystander = engine.stream([1], ENDLESS, 0, 20, constraint=own, processors=[own])
    caller = engine.stream([2], ENDLESS, 0, 20)
    own.interrupt_calls(send, [call])
    with pytest.raises(error):
        list(caller)
    assert tokens_of(bystander) == expected(1, constraint=own)


def test_outputs_are_not_lost_to_a_signal_that_is_handled_as_verify_returns():
    batch, row = td.Batch(24), np.eye(24)[[3]] * 99
    batch.add([1], max_tokens=1)
    step = batch.propose()

    def raise_after_verify(frame, event, function):
        if event == "c_return" and function.__name__ == "verify":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(raise_after_verify)
        batch.verify(step, row)
    sys.setprofile(None)
    with pytest.raises(ValueError, match="verify it again"):
        batch.propose()
    assert len(batch) == 1 and batch.verify(step, row)[0].tokens == [3] and len(batch) == 0


def test_a_lone_request_survives_one_failed_pass_and_not_two():
    def run(failing):
        calls, model = itertools.count(), Strict()
        model.row = lambda text: 1 / (next(calls) not in failing) * guessable_row(text)
        return td.Engine(model, speculate="off").generate([[1]], ENDLESS, 0, 20)[0]

    assert run({3, 9}).tokens == expected(1)
    result = run({3, 4})
    assert isinstance(result.error, ZeroDivisionError) and result.tokens == expected(1, 3)


@pytest.mark.parametrize("mode", ["auto", "model", "ouroboros"])
@pytest.mark.parametrize("method", ["forward_batch", "keep_path", "truncate_sequence"])
def test_decoding_goes_on_without_a_draft_model_that_fails(mode, method):
    def broken(*_):
        raise MemoryError("no room")

    draft_model = Strict()
    engine = td.Engine(Strict(), 4, mode, draft_model)
    setattr(draft_model, method, broken)
    results = engine.generate([[1], [2]], ENDLESS, [0, 0], 20)
    assert [result.tokens for result in results] == [expected(1), expected(2)]
    assert all(re.search("draft model failed.*no room", each.stats.reason) for each in results)
    delattr(draft_model, method)
    [later] = engine.generate([[1]], ENDLESS, 0, 20, width=3)
    assert later.stats.reason is None and later.stats.accepted["model"]


@pytest.mark.parametrize("link", ["processors", "constraint", "tokenizer", "error"])
@pytest.mark.parametrize("owner", ["stream", "batch"])
def test_a_cycle_through_a_requests_callbacks_is_collected(link, owner):
    engine = td.Engine(Strict(), 1)

    class Handler(Callbacks):
        def __call__(self, tokens, logits):
            return 1 / (link != "error") * logits

    handler = Handler()
    options = {"constraint": handler} if link == "constraint" else {"processors": [handler]}
    options = {} if link == "tokenizer" else options
    if owner == "batch":
        handler.held = td.Batch(24, handler if link == "tokenizer" else None)
        handler.held.add([1], **options)
        Host(handler.held).verify(handler.held.propose())
    elif link == "tokenizer":
        model = td.backends.from_function(hashed_row, 24, tokenizer=handler)
        handler.held = td.stream(model, [1])
        del model
    else:
        handler.held = engine.stream([1], ENDLESS, 0, 10**6, **options)
        engine._runner.native.step(handler.held._handle, False, lambda: 0.0)
    alive = weakref.ref(handler)
    del handler, options
    gc.collect()
    assert alive() is None and engine.generate([[2]], ENDLESS, 0, 20)[0].tokens == expected(2)


@pytest.mark.parametrize(
    "work",
    [
        "td.generate(td.backends.from_function(slow, 8), [1], max_tokens=10**6)",
        "td.generate(quick, [1], max_tokens=10**6, processors=[slow])",
        "td.generate(quick, [1], max_tokens=10**6, clock=lambda: slow()[0])",
        "[td.Sampler(td.Settings()).verify(Lazy(), []) for _ in range(10**6)]",
        "[td.Sampler(td.Settings()).verify([np.zeros(8)], [], masks=no_mask) for _ in range(9999)]",
    ],
)
def test_python_exits_cleanly_while_a_daemon_thread_is_in_a_callback(work):
    code = f"""
import threading, time, numpy as np, tokendraw as td
began = threading.Event()
def slow(*_):
    began.set()
    time.sleep(0.002)
    return np.zeros(8)
def no_mask(_):
    slow()
class Lazy:
    __len__, __getitem__ = lambda self: 1, slow
class SlowExit:
    __del__ = lambda self, sleep=time.sleep: sleep(0.05)
quick, time.held = td.backends.from_function(lambda _: np.zeros(8), 8), SlowExit()
threading.Thread(target=lambda: {work}, daemon=True).start()
print(began.wait())
"""
    assert run_python(code) == "True"


@pytest.mark.parametrize(
    ("row", "options", "is_own"),
    [
        (np.zeros(2), {"settings": td.Settings(logit_bias={0: -np.inf, 1: -np.inf})}, True),
        (np.zeros(2), {"banned_strings": ["\0", "\1"]}, True),
        (np.full(2, -np.inf), {}, False),
        (np.full(2, np.nan), {"banned_strings": ["\0"]}, False),
    ],
)
def test_a_dead_end_is_told_from_a_bad_row_by_its_type(row, options, is_own):
    model = td.backends.from_function(lambda _: row, 2, tokenizer=Bytes())
    with pytest.raises(td.LogitsError) as caught:
        td.generate(model, [1], **options)
    assert isinstance(caught.value, td.DeadEndError) == is_own

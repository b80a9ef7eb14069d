"""Clients of one example server: shared passes, the queue, hang-ups, failures, and its flags."""

import importlib.util
import json
import runpy
import shutil
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import openai
import pytest
import tokendraw as td
import uvicorn
from test_server import HELLO, SERVER, serving
from test_server_fields import ask, complete, refused

ENDLESS = {"max_tokens": 2000, "ignore_eos": True}


class Gate:
    """Holds up a model's passes while it is shut, and counts the texts in each."""

    def __init__(self, tiny):
        self.model = td.backends.from_transformers(tiny.model, tiny.tokenizer)
        self.open, self.passes, self.fails_on = threading.Event(), [], None
        self.forward, self.model.forward_batch = self.model.forward_batch, self
        self.open.set()

    def __call__(self, feeds):
        self.passes.append(len(feeds))
        assert self.open.wait(60)
        if any(self.fails_on in feed.tokens for feed in feeds):
            raise ValueError("out of memory")
        return self.forward(feeds)

    @contextmanager
    def shut(self):
        self.open.clear()
        try:
            yield
        finally:
            self.open.set()


@pytest.fixture
def gate(tiny):
    return Gate(tiny)


def texts_held(client):
    return client.get(str(client.base_url.join("/health")), cast_to=object)["texts"]


def wait_until(is_so):
    deadline = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def send(client, **fields):
    """A connection that has sent a request, and reads nothing."""
    connection, body = socket.socket(), json.dumps({"prompt": "Hi"} | fields)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect((client.base_url.host, client.base_url.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


def test_concurrent_requests_share_passes(gate, tiny):
    with serving(gate.model, speculate="off") as client:
        with gate.shut():
            streams = [complete(client, f"{seed} is", True, seed=seed) for seed in range(8)]
        texts = ["".join(event.choices[0].text for event in stream) for stream in streams]
    assert texts == [td.generate(tiny, f"{seed} is", None, seed, 16).text for seed in range(8)]
    assert max(gate.passes) == 8 and len(gate.passes) < 2 * 16


def test_the_queue_counts_texts_and_always_lets_them_go(gate):
    with serving(gate.model, max_texts=4) as client:
        assert "may be 4, got 6" in refused(complete, client, ["a", "b"], n=3)
        with gate.shut():
            three = complete(client, stream=True, n=3)
            with pytest.raises(openai.RateLimitError, match="4 texts at once"):
                complete(client, n=2)
            one = complete(client, stream=True)
            with pytest.raises(openai.RateLimitError):
                complete(client)
            assert texts_held(client) == 4
        assert list(three) and list(one)
        assert "context" in refused(complete, client, ["fits", "word " * 3000], **ENDLESS)
        assert texts_held(client) == 0
        gate.passes.clear()
        assert len(complete(client, ["a", "b"], n=2).choices) == 4 and max(gate.passes) <= 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_frees_running_and_waiting_texts(gate, stream):
    with serving(gate.model, max_sequences=1, speculate="off") as client:
        with gate.shut():
            with send(client, n=2, stream=stream, **ENDLESS):
                wait_until(lambda: gate.passes)
                with send(client, n=3, stream=stream, **ENDLESS):
                    wait_until(lambda: texts_held(client) == 5)
                wait_until(lambda: texts_held(client) == 2)
            wait_until(lambda: texts_held(client) == 0)
        assert complete(client, max_tokens=1).choices
    assert len(gate.passes) == 2


def test_a_client_that_does_not_read_holds_up_no_other(gate):
    # Every event repeats the model's name, so these fill the socket's buffers.
    with serving(gate.model, "long" * 2**14, max_sequences=1) as client:
        with send(client, stream=True, max_tokens=400, ignore_eos=True):
            wait_until(lambda: gate.passes)
            assert complete(client, max_tokens=1).choices
            assert texts_held(client) == 1
        wait_until(lambda: texts_held(client) == 0)


@pytest.mark.parametrize("slow", [(td, "parse_request"), (td.Engine, "streams")], ids=["a", "b"])
def test_others_are_served_while_a_request_is_read(gate, monkeypatch, slow):
    began, may_end, work = threading.Event(), threading.Event(), getattr(*slow)

    def held_once(*arguments, **options):
        if not began.is_set():
            began.set()
            assert may_end.wait(60)
        return work(*arguments, **options)

    monkeypatch.setattr(*slow, held_once)
    with serving(gate.model) as client, ThreadPoolExecutor(1) as thread:
        first = thread.submit(complete, client, guided_regex="a")
        assert began.wait(60) and complete(client).choices and not first.done()
        may_end.set()
        assert first.result().choices[0].text == "a"


def test_what_a_request_carries_has_limits(gate):
    with serving(gate.model) as client:
        many = {"messages": [{}] * 250_000}
        assert refused(client.post, "/chat/completions", body=many, cast_to=object) == (
            "messages must be 1 to 8192 messages"
        )
        assert "may be 128, got 129" in refused(complete, client, ["a"] * 129)
        assert "up to 128 of either" in refused(complete, client, [[1]] * 129)
        assert "up to 1024 texts" in refused(complete, client, bad_words=["a"] * 1025)
        assert "options may be up to" in refused(complete, client, n=128, stop="a" * 2**15)
    assert not gate.passes


def test_a_models_failure_is_a_500_for_that_request_alone(gate, tiny):
    gate.fails_on = 777
    with serving(gate.model) as client:
        with gate.shut():
            good, bad = (complete(client, [5, last], True, seed=1) for last in (6, 777))
        with pytest.raises(openai.APIError, match="out of memory") as caught:
            list(bad)
        assert caught.value.type == "server_error"
        text = "".join(event.choices[0].text for event in good)
        assert text == td.generate(tiny, [5, 6], None, 1, 16).text
        with pytest.raises(openai.InternalServerError, match="out of memory"):
            complete(client, [[777], [5]], **ENDLESS)
        assert texts_held(client) == 0


def test_a_bad_row_is_the_models_fault_and_a_dead_end_the_requests(tiny):
    row = np.zeros(tiny.vocab_size, np.float32)
    model = td.backends.from_function(
        lambda _: row, tiny.vocab_size, tokenizer=tiny.tokenizer, eos_tokens=tiny.eos_tokens
    )
    with serving(model) as client:
        assert "no token is left" in refused(complete, client, guided_regex="a", banned_strings="a")
        for row[:] in (np.nan, -np.inf):
            with pytest.raises(openai.InternalServerError):
                complete(client)

        # A forced token that the model rules out has a logprob of -inf.
        row[7] = 0
        forced = {"reasoning_budget": 0, "reasoning_start": [5], "reasoning_end": [6]}
        found = complete(client, [5], max_tokens=2, logprobs=2, **forced).choices[0].logprobs
        assert found.token_logprobs == [-9999, 0] and min(found.top_logprobs[0].values()) == -9999


def test_the_file_works_when_copied_and_imported(gate, tmp_path):
    spec = importlib.util.spec_from_file_location("copied", shutil.copy(SERVER, tmp_path))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert "/health" in [route.path for route in module.make_app(gate.model, "tiny").routes]


@pytest.fixture
def start(monkeypatch, tiny):
    """Runs the file as a program, and gives what it passes to `load`, `Engine` and uvicorn."""
    calls, engine = [], td.Engine

    def load(name, **options):
        calls.append((name, options))
        return td.backends.from_transformers(tiny.model, tiny.tokenizer)

    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["server.py", *map(str, flags)])
        runpy.run_path(str(SERVER), run_name="__main__")
        return calls

    monkeypatch.setattr(td, "load", load)
    monkeypatch.setattr(td, "Engine", lambda m, **given: calls.append(given) or engine(m, **given))
    monkeypatch.setattr(uvicorn, "run", lambda _, **address: calls.append(address))
    return run


def test_flags(start, tiny, tmp_path):
    td.Drafter(tiny.vocab_size, 2**20).save(tmp_path / "drafter.bin")
    *loads, engine, address = start(
        *("--model", "big", "--draft-model", "small", "--dtype", "bfloat16", "--device", "cpu"),
        *("--drafter", tmp_path / "drafter.bin", "--max-sequences", 3, "--port", 1234),
    )
    assert dict(loads) == {key: {"dtype": "bfloat16", "device": "cpu"} for key in ("big", "small")}
    assert (engine["speculate"].max_bytes, engine["max_sequences"]) == (2**20, 3)
    assert engine["draft_model"] and address == {"host": "127.0.0.1", "port": 1234}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--drafter", "missing.bin"], "missing.bin"),
        (["--speculate", "off", "--draft-model", "small"], "no use with --speculate off"),
        (["--max-texts", 0], "1 or more"),
    ],
)
def test_a_bad_flag_is_named(start, capsys, flags, words):
    with pytest.raises(SystemExit) as caught:
        start(*flags)
    assert caught.value.code and words in capsys.readouterr().err


def test_a_draft_model_leaves_the_text_as_it_is(gate, tiny):
    with serving(gate.model, draft_model=Gate(tiny).model) as client:
        text = ask(client, seed=1).choices[0].message.content
    assert text == td.generate(tiny, HELLO, None, 1, 6).text


def test_clients_share_a_cached_prefix_only_within_a_key_and_a_salt(tiny):
    with serving(tiny) as client:

        def cached(key, **fields):
            reply = complete(client.with_options(api_key=key), "a b c d e", max_tokens=1, **fields)
            return reply.usage.prompt_tokens_details.cached_tokens

        assert [cached("one"), cached("two"), cached("one")] == [0, 0, 4]
        assert [cached(key, cache_salt="x") for key in ("one", "two", "one")] == [0, 0, 4]
        assert [cached("onex"), cached("one", cache_salt="")] == [0, 0]


def test_many_choices_do_not_hold_up_a_short_request(gate):
    serve = serving(gate.model, max_sequences=2, speculate="off")
    with serve as client, send(client, n=100, **ENDLESS):
        wait_until(lambda: gate.passes)
        assert complete(client, max_tokens=2).usage.completion_tokens == 2
        assert len(gate.passes) < ENDLESS["max_tokens"]


def test_slow_work_for_clients_that_left_is_counted_and_holds_up_no_one(tiny):
    entered, release = threading.Semaphore(0), threading.Event()

    class Slow:
        decode = staticmethod(tiny.tokenizer.decode)

        def __len__(self):
            return 300

        def encode(self, text, add_special_tokens=True):
            if text == "slow":
                entered.release()
                assert release.wait(60)
            return [5]

    model = td.backends.from_function(lambda _: np.zeros(300), 300, tokenizer=Slow())
    with serving(model) as client:
        for _ in range(40):
            with send(client, prompt="slow"):
                assert entered.acquire(timeout=60)
        assert complete(client, max_tokens=2).usage.completion_tokens == 2
        wait_until(lambda: texts_held(client) == 40)
        release.set()
        wait_until(lambda: texts_held(client) == 0)


def test_banned_strings_that_leave_no_way_on_are_the_clients_fault(tiny):
    with serving(tiny) as client:
        fields = {"guided_regex": "[a-p]{30}q", "banned_strings": ["q"], "max_tokens": 99}
        assert "no way on" in refused(complete, client, **fields)

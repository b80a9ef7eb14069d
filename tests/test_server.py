"""The example server, on loopback, with the real openai client."""

import json
import runpy
import socket
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jsonschema
import openai
import pytest
import tokendraw as td
import uvicorn
from engine.test_real_model import SCHEMA
from helpers import ROOT, chat

SERVER = ROOT / "examples" / "server.py"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def served(tiny):
    return td.backends.from_transformers(tiny.model, tiny.tokenizer)


@contextmanager
def serving(model, name="tiny", **options):
    app = runpy.run_path(str(SERVER))["make_app"](model, name, **options)
    server, listener = (
        uvicorn.Server(uvicorn.Config(app, log_level="warning")),
        socket.create_server(("127.0.0.1", 0)),
    )
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    try:
        with openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=60) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def client(served):
    with serving(served) as client:
        yield client


def test_completions(client, tiny):
    expected = td.generate(tiny, "Hello", td.Settings(temperature=0.7), 3, 16, logprobs=2)
    options = {"model": "tiny", "prompt": "Hello", "temperature": 0.7, "seed": 3}
    reply = client.completions.create(**options, logprobs=2)
    assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.total_tokens) == (
        expected.text,
        "length",
        17,
    )
    assert reply.choices[0].logprobs.token_logprobs == pytest.approx(
        [report.logprob for report in expected.logprobs], abs=1e-3
    )
    stop = expected.text[20:26]
    events = [
        event.choices[0] for event in client.completions.create(**options, stop=stop, stream=True)
    ]
    assert (
        "".join(event.text for event in events) == expected.text.split(stop)[0]
        and events[-1].finish_reason == "stop"
    )
    assert [model.id for model in client.models.list()] == ["tiny"]


def test_a_prediction_changes_no_text_and_is_counted(client):
    options = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "seed": 3}
    plain = client.chat.completions.create(**options, max_tokens=24).choices[0].message.content
    prediction = {"type": "content", "content": plain}
    reply = client.chat.completions.create(**options, max_tokens=24, prediction=prediction)
    assert reply.choices[0].message.content == plain
    assert reply.usage.completion_tokens_details.accepted_prediction_tokens > 5
    reply = client.chat.completions.create(**options, max_tokens=1, prediction=prediction)
    assert reply.usage.completion_tokens_details.rejected_prediction_tokens == 0


def test_banned_strings_a_reasoning_budget_and_loops(client, tiny):
    first, second = tiny.tokenizer.encode(" one two")
    options = {"model": "tiny", "prompt": "<think>", "logit_bias": {first: 100, second: 50}}
    controls = {"banned_strings": ["one"], "thinking_token_budget": 1}
    controls["repetition_detection"] = {"max_pattern_size": 1, "min_count": 2}
    (choice,) = client.completions.create(**options, extra_body=controls).choices
    assert (choice.text, choice.finish_reason) == (" two</think> two two", "repetition")


def test_chat(client, tiny):
    expected = td.generate(tiny, chat(tiny, "Hello"), None, 2**64 - 5, 10)
    options = {"model": "tiny", "messages": HELLO, "seed": -5, "max_completion_tokens": 10}
    choice = client.chat.completions.create(**options, logprobs=True, top_logprobs=3).choices[0]
    assert (
        choice.message.content == expected.text
        and [len(entry.top_logprobs) for entry in choice.logprobs.content] == [3] * 10
    )
    *events, last = client.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    assert (
        "".join(event.choices[0].delta.content for event in events) == expected.text
        and last.usage.completion_tokens == 10
    )


def test_a_json_schema(client):
    shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}
    reply = client.chat.completions.create(
        model="tiny", messages=HELLO, seed=1, response_format=shape
    )
    jsonschema.validate(json.loads(reply.choices[0].message.content), SCHEMA)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": 3},
        {"top_p": "high"},
        {"logit_bias": {"99999": 1}},
        {"n": 0},
        {"stop": [""]},
        {"max_tokens": -1},
        {"messages": []},
        {"messages": [{"role": "user"}]},
        {"messages": [{"role": "user", "content": "word " * 3000}]},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"schema": {"type": "unicorn"}},
            }
        },
    ],
    ids=lambda bad: str(bad)[:30],
)
def test_a_bad_request_gets_a_400(client, bad, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="tiny", messages=HELLO, stream=stream, extra_body=bad)
    assert caught.value.type == "invalid_request_error" and caught.value.body["message"]
    assert (
        client.completions.create(model="tiny", prompt="Hi", max_tokens=1).usage.completion_tokens
        == 1
    )


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b"\xff", 400),
        (b"{}", 400),
        (b"[" * 9999, 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b" " * 2**20 + b"{}", 413),
    ],
    ids=range(7),
)
def test_a_bad_body(client, body, status):
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.urlopen(f"{client.base_url}completions", body)
    assert caught.value.status == status and json.load(caught.value)["error"]["message"]


def test_concurrent_requests_get_their_own_seeds_text(client, tiny):
    with ThreadPoolExecutor(6) as threads:
        replies = list(
            threads.map(
                lambda seed: client.completions.create(model="tiny", prompt="Hi", seed=seed),
                range(6),
            )
        )
    assert [reply.choices[0].text for reply in replies] == [
        td.generate(tiny, "Hi", None, seed, 16).text for seed in range(6)
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_the_model(client, served, monkeypatch, stream):
    forward, passes, started = served.forward_batch, [], threading.Event()

    def slow_forward(*arguments):
        passes.append(started.set())
        time.sleep(0.02)
        return forward(*arguments)

    monkeypatch.setattr(served, "forward_batch", slow_forward)
    body = json.dumps({"prompt": "Hi", "max_tokens": 2000, "ignore_eos": True, "stream": stream})
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        connection.sendall(
            (
                "POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: "
                f"{len(body)}\r\n\r\n{body}"
            ).encode()
        )
        assert started.wait(30)
    assert client.completions.create(model="tiny", prompt="Hi", max_tokens=1).choices
    assert len(passes) < 500

"""The example server's tokens a second, for several clients at once beside one.

python benches/server.py [--clients 8] [--tokens 48] [--speculate auto off]

The server is another process on loopback, and each client is a thread with the openai package that
streams a chat. Each has its own prompt and seed. A run at once and a run in which the same clients
take turns each get a new server, so neither drafts from or caches the other's texts. The time
includes the prompts. Every text must be the one that `tokendraw.generate` gives alone.
"""

import argparse
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import openai
import tokendraw as td
from corpus import MODEL

SERVER = Path(__file__).parent.parent / "examples" / "server.py"
SAMPLING = {"temperature": 0.8, "top_p": 0.95}
PROMPTS = [
    "Write a story about a lighthouse keeper who finds an old map.",
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "Give me a recipe for lentil soup.",
    "What were the causes of the French Revolution?",
    "Draft an email that asks a landlord to mend a window.",
    "Plan a weekend in Lisbon.",
    "Compare trains and planes for a trip of 500 km.",
]


def messages(place: int) -> list[dict[str, str]]:
    return [{"role": "user", "content": PROMPTS[place]}]


@contextmanager
def server(model: str, speculate: str) -> Iterator[openai.OpenAI]:
    """A client of a new server that has answered one other prompt."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, SERVER, "--model", model, "--port", str(port)]
    process = subprocess.Popen(
        [*command, "--speculate", speculate],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        log = ""
        while "Uvicorn running" not in log:
            if not (line := process.stderr.readline()):
                raise SystemExit(f"the server did not start:\n{log}")
            log += line
        url = f"http://127.0.0.1:{port}/v1"
        with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
            warm_up = [{"role": "user", "content": "Count to twenty."}]
            list(
                client.chat.completions.create(
                    model="", messages=warm_up, max_tokens=16, stream=True
                )
            )
            yield client
    finally:
        process.terminate()
        process.communicate()


def tokens_a_second(client: openai.OpenAI, at_once: int, tokens: int, texts: list[str]) -> float:
    def ask(place: int) -> int:
        *events, last = client.chat.completions.create(
            model="",
            messages=messages(place),
            seed=place,
            max_tokens=tokens,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"min_tokens": tokens},
            **SAMPLING,
        )
        if (text := "".join(event.choices[0].delta.content for event in events)) != texts[place]:
            raise SystemExit(f"client {place} got {text!r}, and its seed gives {texts[place]!r}")
        return last.usage.completion_tokens

    start = time.perf_counter()
    with ThreadPoolExecutor(at_once) as threads:
        return sum(threads.map(ask, range(len(texts)))) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--clients", type=int, default=8, choices=range(1, len(PROMPTS) + 1))
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--speculate", nargs="+", default=["auto", "off"], choices=["auto", "off"])
    arguments = parser.parse_args()
    clients, tokens = arguments.clients, arguments.tokens

    model = td.load(arguments.model)
    settings = td.Settings.from_openai(SAMPLING | {"min_tokens": tokens})
    texts = [
        td.generate(model, messages(place), settings, place, tokens, "off").text
        for place in range(clients)
    ]
    for speculate in arguments.speculate:
        rates = []
        for at_once in (1, clients):
            with server(arguments.model, speculate) as client:
                rates.append(tokens_a_second(client, at_once, tokens, texts))
        one, many = rates
        print(
            f"speculate {speculate}: one client {one:.1f} tokens/s, {clients} at once {many:.1f}, "
            f"{many / one:.2f}x; each got its own seed's text",
            flush=True,
        )


if __name__ == "__main__":
    main()

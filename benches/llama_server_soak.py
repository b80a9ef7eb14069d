"""Sends our llama-server mixed requests, hang-ups and bad bodies, and prints its memory as it goes.

python benches/llama_server_soak.py --minutes 60
"""

import argparse
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from helpers import LLAMA_CPP_SOURCE
from llama_binary.servers import TAGS, serving, write_fast_model
from llama_server import ITEM, REQUESTS

CLIENTS = 6
TOOLS = [{"type": "function", "function": {"name": "order", "description": "", "parameters": ITEM}}]
ODD_VALUES = [-1, 0, 1e30, 1e-30, "", "x", [], [[]], {}, None, True, 2**40]
KEYS = [
    "temperature", "top_k", "top_p", "min_p", "typical_p", "min_keep", "mirostat", "mirostat_tau",
    "dry_multiplier", "dry_base", "dry_allowed_length", "dry_sequence_breakers", "repeat_penalty",
    "repeat_last_n", "xtc_probability", "dynatemp_range", "logit_bias", "grammar", "json_schema",
    "samplers", "seed", "top_n_sigma", "frequency_penalty",
]  # fmt: skip


def random_body(dice):
    body = {"n_predict": dice.choice([1, 8, 40]), "stream": dice.random() < 0.5}
    body |= dice.choice(list(REQUESTS.values()))
    prompt = " ".join(
        dice.choices(["the", "cat", "sat", "on", "a", "mat."], k=dice.randrange(1, 200))
    )
    kind = dice.randrange(6)
    if kind == 0:
        body |= {
            "messages": [{"role": "user", "content": prompt}],
            "tools": TOOLS,
            "json_schema": None,
        }
        body |= {"tool_choice": dice.choice(["auto", "required"]), "reasoning_budget_tokens": 4}
        return "/v1/chat/completions", {
            key: value for key, value in body.items() if value is not None
        }
    if kind == 1:
        # Each is new, so the caches of grammars and of breakers fill up.
        body = {
            "n_predict": 8,
            "grammar": f'root ::= "{dice.random()}" [a-z ]+',
            "dry_multiplier": 1,
        }
        body["dry_sequence_breakers"] = [str(dice.randrange(10**6)), "\n"]
    if kind == 2:
        body[dice.choice(KEYS)] = dice.choice(ODD_VALUES)
    return "/completion", body | {"prompt": prompt}


def send(server, dice):
    route, body = random_body(dice)
    text = json.dumps(body)
    text = text[: dice.randrange(len(text))] if dice.random() < 0.05 else text
    with server.client.stream("POST", route, content=text) as reply:
        if body.get("stream") and dice.random() < 0.4:
            next(reply.iter_lines(), None)
            return "hung up"
        reply.read()
        return reply.status_code


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=60)
    minutes, outcomes = parser.parse_args().minutes, Counter()
    start, template = time.monotonic(), LLAMA_CPP_SOURCE / "models/templates/Qwen3.5-4B.jinja"
    # The server's own cache of prompts would grow to 8 GB.
    flags = "--parallel", 4, "--ctx-size", 8192, "--cache-ram", 16, "--chat-template-file", template
    flags += (
        "--spec-type",
        "ngram-simple",
        "--spec-ngram-simple-size-n",
        2,
        "--spec-ngram-simple-size-m",
        4,
    )
    with tempfile.TemporaryDirectory() as folder:
        model = write_fast_model(Path(folder) / "fast.gguf", "qwen35", tags=TAGS)
        with serving("ours", model, *flags) as server, ThreadPoolExecutor(CLIENTS) as threads:

            def client(seed):
                dice = random.Random(seed)
                while time.monotonic() - start < 60 * minutes:
                    outcomes.update([send(server, dice)])

            clients = [threads.submit(client, seed) for seed in range(CLIENTS)]
            while wait(clients, 5 * minutes).not_done and server.process.poll() is None:
                status = Path(f"/proc/{server.process.pid}/status").read_text()
                megabytes = int(re.search(r"RssAnon:\s*(\d+)", status)[1]) / 1000
                passed = (time.monotonic() - start) / 60
                print(f"{passed:4.0f} min {megabytes:6.1f} MB {dict(outcomes)}", flush=True)
            assert server.is_ready(), server.log()[-3000:]
            for each in clients:
                each.result()
            on_stock = len(server.fallbacks())
            print(f"Still up after {outcomes.total()} requests, {on_stock} on the stock sampler")


if __name__ == "__main__":
    main()

"""Tokens a second from `hosts.llamacpp.Llama` and from `llama_cpp.Llama`, which take turns.

It sends the requests of llama_server.py that the stock class can take, on the same fast model.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import llama_cpp
from tokendraw.hosts.llamacpp import Llama

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from llama_binary.servers import write_fast_model
from llama_server import ITEM

SCHEMA = json.dumps({"type": "array", "items": ITEM, "minItems": 40})
REQUESTS = {
    "greedy": {"temperature": 0},
    "the default chain": {},
    "top_p 0.95 alone": {"top_k": 0, "top_p": 0.95, "min_p": 0},
    "a repeat penalty": {"repeat_penalty": 1.1},
    "logprobs 5": {"logprobs": 5},
    "a JSON schema": {"grammar": llama_cpp.LlamaGrammar.from_json_schema(SCHEMA, verbose=False)},
}


def tokens_a_second(llama, seed, options):
    start = time.perf_counter()
    reply = llama("Here is a list of parts:", max_tokens=48, seed=seed, **options)
    return reply["usage"]["completion_tokens"] / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a GGUF file")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = str(flags.model or write_fast_model(Path(folder) / "fast.gguf"))
        print(f"{'Tokens a second':20}{'ours':>9}{'stock':>9}{'ratio':>9}")
        for name, options in REQUESTS.items():
            loading = {"verbose": False, "n_threads": 1, "n_threads_batch": 1}
            # Only the stock class must store every row to report logprobs.
            stock = llama_cpp.Llama(model, logits_all="logprobs" in options, **loading)
            pair = Llama(model, **loading), stock
            turns = [
                [tokens_a_second(llama, seed, options) for llama in pair]
                for seed in range(flags.rounds + 1)
            ]
            ours, theirs = map(statistics.median, zip(*turns[1:], strict=True))
            print(f"{name:20}{ours:9.1f}{theirs:9.1f}{ours / theirs:9.2f}", flush=True)


if __name__ == "__main__":
    main()

"""Tokens a second from our llama-server and the stock one, which take turns in one run.

    scripts/build-llama-server
    python benches/llama_server.py
    python benches/llama_server.py --model 360M-q8_0.gguf --threads 2 --slots 16

The default model is one random layer with Qwen2's 151,936 tokens, whose pass is short like a GPU's.
"""

import argparse
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from llama_binary.servers import BINARIES, serving, write_fast_model

ITEM = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "kind": {"enum": ["tool", "part", "spare"]},
        "count": {"type": "integer"},
    },
    "required": ["name", "kind", "count"],
    "additionalProperties": False,
}
REQUESTS = {
    "greedy": {"temperature": 0},
    "the default chain": {},
    "top_p 0.95 alone": {"top_k": 0, "top_p": 0.95, "min_p": 0},
    "DRY and a repeat penalty": {"dry_multiplier": 0.8, "repeat_penalty": 1.1},
    "n_probs 5": {"n_probs": 5},
    # It cannot end within the limit, since a grammar may not have `ignore_eos`.
    "a JSON schema": {
        "json_schema": {"type": "array", "items": ITEM, "minItems": 40},
        "ignore_eos": False,
    },
}


def tokens_a_second(server, prompts, body):
    """Every slot gets one request, and the time is from the first's start to the last's end."""

    def complete(slot):
        own = {"prompt": prompts[slot], "seed": slot, "id_slot": slot, "cache_prompt": True}
        return server.complete(**{"ignore_eos": True} | body | own)["tokens_predicted"]

    with ThreadPoolExecutor(len(prompts)) as clients:
        start = time.perf_counter()
        tokens = sum(clients.map(complete, range(len(prompts))))
        return tokens / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a GGUF file")
    parser.add_argument("--slots", type=int, default=32)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument(
        "--prompt-tokens", type=int, default=16, help="cached before the clock starts"
    )
    parser.add_argument("--tokens", type=int, default=64, help="for each request")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of a request's name")
    flags = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = flags.model or write_fast_model(folder / "fast.gguf")
        context = flags.slots * (flags.prompt_tokens + flags.tokens + 8)
        options = "--parallel", flags.slots, "--ctx-size", context, "--threads", flags.threads
        # Idle threads that spin would take the other server's cores.
        options += "--poll", 0, "--cache-ram", 0
        servers = {name: stack.enter_context(serving(name, model, *options)) for name in BINARIES}
        text = servers["ours"].post("/tokenize", content="".join(topics.values())).json()["tokens"]
        prompts = [text[500 * slot :][: flags.prompt_tokens] for slot in range(flags.slots)]
        for server in servers.values():
            tokens_a_second(server, prompts, {"n_predict": 1})
            tokens_a_second(server, prompts[:1], REQUESTS["a JSON schema"] | {"n_predict": 1})
        print(f"{'Tokens a second':26}{'ours':>9}{'stock':>9}   median ratio (least to most)")
        for name, body in REQUESTS.items():
            if flags.only not in name:
                continue
            speeds = {which: [] for which in servers}
            for turn in range(flags.rounds):
                for which in list(servers)[:: 1 if turn % 2 else -1]:
                    own = body | {"n_predict": flags.tokens}
                    speeds[which].append(tokens_a_second(servers[which], prompts, own))
            ratios = sorted(ours / stock for ours, stock in zip(*speeds.values(), strict=True))
            medians = "".join(f"{statistics.median(each):9.1f}" for each in speeds.values())
            spread = f"({ratios[0]:.2f} to {ratios[-1]:.2f})"
            print(f"{name:26}{medians}{statistics.median(ratios):9.2f} {spread}", flush=True)
        assert not servers["ours"].fallbacks()


if __name__ == "__main__":
    main()

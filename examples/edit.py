"""A small model edits some code twice, timed: by plain decoding, and with speculation."""

import os
import sys
import time

import tokendraw as td

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CODE = """\
```python
def weighted_mean(values, weights):
    total = 0.0
    weight_sum = 0.0
    for value, weight in zip(values, weights):
        total += value * weight
        weight_sum += weight
    if weight_sum == 0:
        raise ValueError("the weights add up to zero")
    return total / weight_sum
```"""
REQUEST = f"{CODE}\nRename `values` to `prices`, and `value` to `price`."
# A model this small needs to be shown one edit before it makes one.
DOUBLE = "```python\ndef double({0}):\n    return {0} + {0}\n```"
CHAT = [
    {"role": "user", "content": DOUBLE.format("x") + "\nRename `x` to `number`."},
    {"role": "assistant", "content": DOUBLE.format("number")},
    {"role": "user", "content": REQUEST},
]


def edit(model: td.Backend, speculate: str, colours: bool) -> tuple[str, float]:
    """Prints the answer as it comes. The time includes the prefill."""
    text, start = "", time.perf_counter()
    stream = td.stream(model, CHAT, td.Settings(temperature=0), max_tokens=128, speculate=speculate)
    for chunk in stream:
        text += chunk.text
        shown = f"\033[32m{chunk.text}\033[0m" if colours and chunk.drafted else chunk.text
        print(shown, end="", flush=True)
    seconds, stats = time.perf_counter() - start, stream.stats
    print(f"\n{stats.tokens} tokens in {stats.steps} forward passes: {seconds:.2f} s")
    return text, seconds


def main(model: td.Backend) -> None:
    colours = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    # The first pass of a process is slow, and that would count against plain decoding.
    td.generate(model, CHAT, max_tokens=2, speculate="off")
    print(f"\nThe request:\n{REQUEST}\n\nPlain decoding:")
    plain, plain_seconds = edit(model, "off", colours)
    print(f"\nWith speculation{', drafted tokens in green' * colours}:")
    drafted, seconds = edit(model, "auto", colours)
    print(
        f"\n{'The same' if drafted == plain else 'A different'} text, "
        f"{plain_seconds / seconds:.1f} times as fast. An edit is speculation's best case.\n"
        f"For mixed prompts: scripts/run bench --model {MODEL}"
    )


if __name__ == "__main__":
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    print(f"Loading {MODEL}, which is downloaded the first time", file=sys.stderr)
    main(td.load(MODEL))

"""Speculation on ONNX Runtime beside plain decoding, greedy, prefill included.

python benches/onnx_runtime.py FOLDER

Each run has a new engine, with nothing learnt. The two modes take turns to go first.
"""

import argparse
import statistics

import onnxruntime_genai
import tokendraw as td
from prompts import CODE_EDIT, chat

STORY = "Write a story about a lighthouse keeper who finds a message in a bottle."


def race(model, text, tokens, turn):
    """The stats of "off" and of "auto"."""
    prompt, greedy = chat(model, text), td.Settings(temperature=0)
    results = {
        mode: td.Engine(model, 1, mode).generate([prompt], greedy, 0, tokens)[0]
        for mode in (("off", "auto"), ("auto", "off"))[turn % 2]
    }
    assert results["off"].tokens == results["auto"].tokens
    return results["off"].stats, results["auto"].stats


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    onnxruntime_genai.disable_telemetry_events()
    model = td.load(arguments.folder)
    race(model, "Load the weights before the clock starts.", 2, 0)
    for label, text in (("code edit", CODE_EDIT), ("story", STORY)):
        runs = [race(model, text, arguments.tokens, turn) for turn in range(arguments.runs)]
        ratios = [off.seconds / auto.seconds for off, auto in runs]
        plain = statistics.median(off.tokens_per_second for off, _ in runs)
        print(
            f"{label}: {runs[0][0].tokens} tokens, plain {plain:.1f} a second; auto "
            f"{statistics.median(ratios):.2f} times that ({min(ratios):.2f} to {max(ratios):.2f}), "
            f"{statistics.median(auto.tokens_per_step for _, auto in runs):.2f} tokens a step"
        )


if __name__ == "__main__":
    main()

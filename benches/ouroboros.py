"""Ouroboros with each of its parts turned off, in time and in passes, beside plain decoding.

Each variant has backends of its own, and learns its own costs. They take turns step by step, so the
machine's noise hits all alike. The target's prefill, which is the same for all, is left out.
"""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

import tokendraw as td
from prompts import chat, mixed

PARTS = ("phrases", "jacobi", "branches", "harvest", "refine", "warm_start", "runners_up")
VARIANTS = {
    "off": "off",
    "model": "model",
    "all parts": td.Ouroboros(),
    **{f"no {part}": td.Ouroboros(**{part: 0}) for part in PARTS},
    "auto": "auto",
}


class Variant:
    def __init__(self, speculate, arguments):
        self.speculate, self.draft_passes = speculate, 0
        self.model, self.draft = (
            td.load(path, context_length=512, check=False)
            for path in (arguments.model, arguments.draft_model)
        )
        forward = self.draft.forward_batch

        def counted(*feed):
            self.draft_passes += 1
            return forward(*feed)

        self.draft.forward_batch = counted

    def stream(self, text, tokens):
        settings = td.Settings(temperature=0, min_tokens=tokens)
        prompt = chat(self.model, text)
        return td.stream(self.model, prompt, settings, 0, tokens, self.speculate, self.draft)


def race(variants, text, tokens):
    """For each variant: its tokens, seconds, steps and draft passes, all after its first step."""

    def totals(name):
        stats = streams[name].stats
        # The draft model's prefill always counts, in whichever step it falls.
        seconds = stats.seconds - (stats.draft_model_seconds if stats.steps == 1 else 0)
        return stats.tokens, seconds, stats.steps, variants[name].draft_passes

    streams = {name: variant.stream(text, tokens) for name, variant in variants.items()}
    first = {name: next(stream) and totals(name) for name, stream in streams.items()}
    while going := [stream for stream in streams.values() if not stream.finish_reason]:
        next(min(going, key=lambda stream: stream.stats.tokens))
    return {
        name: [now - then for now, then in zip(totals(name), first[name], strict=True)]
        for name in streams
    }


def report(races):
    speeds = defaultdict(list)
    for results in races:
        for name, (tokens, seconds, *_) in results.items():
            speeds[name].append(tokens / seconds / (results["off"][0] / results["off"][1]))
    print(f"{len(races)} prompts: speed over plain decoding (worst), tokens a step, draft passes")
    for name, ratios in speeds.items():
        tokens, _, steps, passes = map(sum, zip(*(results[name] for results in races), strict=True))
        print(
            f"{name:16}{statistics.geometric_mean(ratios):6.2f} ({min(ratios):.2f})"
            f"{tokens / steps:8.2f}{passes / tokens:8.2f} a token"
        )


def read_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a .gguf file")
    parser.add_argument("draft_model", help="a smaller one with the same tokenizer")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=VARIANTS, help="beside plain decoding")
    parser.add_argument("--tokens", type=int, default=48)
    return parser.parse_args()


if __name__ == "__main__":
    arguments = read_arguments()
    variants = {
        name: Variant(speculate, arguments)
        for name, speculate in VARIANTS.items()
        if name in ("off", *arguments.only)
    }
    report([race(variants, text, arguments.tokens) for text in mixed(arguments.data).values()])

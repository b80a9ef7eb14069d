"""Showing an answer as it comes."""

import os
import sys

from .. import Chunk, Stats


def show(chunk: Chunk) -> None:
    is_green = chunk.drafted and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    print(f"\033[32m{chunk.text}\033[0m" if is_green else chunk.text, end="", flush=True)


def speed(stats: Stats) -> str:
    return (
        f"{stats.tokens_per_second:.1f} tokens a second, {stats.tokens_per_step:.2f} tokens a step"
    )


def remark(message: str) -> None:
    print(message, file=sys.stderr, flush=True)

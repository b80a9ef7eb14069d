"""Showing an answer as it comes."""

import json
import os
import sys
from collections.abc import Iterable

from .. import Chunk, Stats


def show(chunks: Iterable[Chunk], content: list[str]) -> None:
    """Adds each piece of the answer to `content` too. Thinking goes to standard error, so that a
    pipe gets the answer alone. Each tool call is a line of JSON, left open if it is cut off."""
    is_thinking = is_in_line = False
    for chunk in chunks:
        content.append(chunk.content)
        if chunk.reasoning:
            print(chunk.reasoning, end="", file=sys.stderr, flush=True)
        is_thinking |= bool(chunk.reasoning)
        if is_thinking and (chunk.content or chunk.tool_calls or chunk.finish_reason):
            is_thinking = False
            remark("")
        text, is_in_line = chunk.content, is_in_line or bool(chunk.content)
        for call in chunk.tool_calls:
            if call.name:
                text += "\n" * is_in_line + f'{{"name": {json.dumps(call.name)}, "arguments": '
            text, is_in_line = text + call.arguments + "}" * call.complete, True
        is_green = chunk.drafted and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        print(f"\033[32m{text}\033[0m" if is_green else text, end="", flush=True)


def speed(stats: Stats) -> str:
    return (
        f"{stats.tokens_per_second:.1f} tokens a second, {stats.tokens_per_step:.2f} tokens a step"
    )


def remark(message: str) -> None:
    print(message, file=sys.stderr, flush=True)

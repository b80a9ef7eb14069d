"""What `generate` and `stream` give back."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal

from .._native import Logprobs

FinishReason = Literal["stop", "tool_calls", "length", "repetition", "error"]


@dataclass(kw_only=True)
class Stats:
    """The work behind one text.

    `steps` counts the target's forward passes. `drafted` and `accepted` count tokens by source:
    "request", "memory", "recycled", "pool", "model", "grammar", "host" or "prediction". `reason`
    says why the speculation that was asked for is off, or went on without its draft model.
    `cached_tokens` of the `prompt_tokens` were not fed, since the cache had them. A shared pass
    counts in full for each. `reasoning_tokens` of the `tokens` were inside the thinking block.
    """

    steps: int = 0
    tokens: int = 0
    drafted: Counter[str] = field(default_factory=Counter)
    accepted: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0
    backend_seconds: float = 0.0
    draft_model_seconds: float = 0.0
    reason: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def own_seconds(self) -> float:
        """The time in tokendraw itself: sampling, drafting, grammar masks and text."""
        return max(self.seconds - self.backend_seconds - self.draft_model_seconds, 0.0)

    @property
    def tokens_per_step(self) -> float:
        """1 for plain decoding, and more when drafts are accepted."""
        return self.tokens / self.steps if self.steps else 0.0

    @property
    def tokens_per_second(self) -> float:
        """Over all steps, the prompt's included, but not the time that a stream's reader takes."""
        return self.tokens / self.seconds if self.seconds else 0.0


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool, or in a stream what is new of one. `arguments` is JSON text.

    The `id` and the `name` come whole in a call's first piece, and are empty in the others. A call
    that was cut off is not `complete`, and its arguments stop where the output did.
    """

    index: int
    id: str
    name: str
    arguments: str
    complete: bool


def whole_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    calls = [list(alike) for _, alike in groupby(pieces, lambda piece: piece.index)]
    joined = ["".join(piece.arguments for piece in call) for call in calls]
    return [
        replace(call[0], arguments=arguments, complete=call[-1].complete)
        for call, arguments in zip(calls, joined, strict=True)
    ]


class _Sections:
    def __setstate__(self, state: dict[str, Any]) -> None:
        """In a pickle of 0.1.0, all the text is content."""
        vars(self).update({"content": state["text"], "tool_calls": []} | state)


@dataclass(frozen=True, kw_only=True)
class Chunk(_Sections):
    """Some new tokens, all from a draft or none, and the text that can now be shown.

    The text may lag behind the tokens. Only a stream's last chunk has a `finish_reason`.
    `reasoning`, `content` and `tool_calls` are what is new of each, and hold no part of a tag.
    """

    tokens: list[int]
    text: str
    drafted: bool
    logprobs: list[Logprobs]
    finish_reason: FinishReason | None
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Generation(_Sections):
    """The new tokens and their text, which leaves out an end token or a stop string.

    `finish_reason` is "stop" for those two, "tool_calls" if it ends with whole calls, "length" for
    `max_tokens` or a full context, and "repetition" for a loop. In an engine it may be "error",
    with the exception in `error` and the text up to there. With `reasoning=True` or tools, the text
    is split into `reasoning`, `content` and `tool_calls`. Otherwise `content` is all of it.
    `watermarked` is false without a watermark, and under greedy settings.
    """

    tokens: list[int]
    text: str
    finish_reason: FinishReason
    stats: Stats
    seed: int
    logprobs: list[Logprobs]
    error: BaseException | None = None
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    watermarked: bool = False

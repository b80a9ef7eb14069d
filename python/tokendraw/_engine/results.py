"""What `generate` and `stream` give back."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from .._native import Logprobs

FinishReason = Literal["stop", "length", "repetition", "error"]


@dataclass(kw_only=True)
class Stats:
    """The work behind one text.

    `steps` counts the target's forward passes. `drafted` and `accepted` count tokens by source:
    "request", "memory", "recycled", "pool", "model" or "grammar". `reason` says why the speculation
    that was asked for is off, or went on without its draft model. `cached_tokens` of the
    `prompt_tokens` were not fed, since the cache had them. A shared pass counts in full for each.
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


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """Some new tokens, all from a draft or none, and the text that can now be shown.

    The text may lag behind the tokens. Only a stream's last chunk has a `finish_reason`.
    """

    tokens: list[int]
    text: str
    drafted: bool
    logprobs: list[Logprobs]
    finish_reason: FinishReason | None


@dataclass(frozen=True, kw_only=True)
class Generation:
    """The new tokens and their text, which leaves out an end token or a stop string.

    `finish_reason` is "stop" for those two, "length" for `max_tokens` or a full context, and
    "repetition" for a loop. In an engine it may be "error", with the exception in `error` and the
    text up to there.
    """

    tokens: list[int]
    text: str
    finish_reason: FinishReason
    stats: Stats
    seed: int
    logprobs: list[Logprobs]
    error: BaseException | None = None

"""Hosts hand us whole histories, with no word of where a request starts.

The tokens cannot tell: a prompt that is the last request's whole text looks like its next step.
But each request is one call of the host's loop, and that call is on the stack while we run.
"""

import inspect
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from .._native import Drafter, Sampler, Watermark
from .._sampling.settings import Settings, end_tokens
from .._text.vocabulary import Vocabulary

Ids = NDArray[np.integer]
Variables = dict[str, Any]


def running_call(*functions: str) -> Variables | None:
    """The variables of this thread's outermost call of one of the functions, named in full."""
    frame, found = inspect.currentframe(), None
    while frame := frame and frame.f_back:
        if f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}" in functions:
            found = frame
    return None if found is None else found.f_locals


class SamplerFollower:
    """Keeps a sampler at the end of one request's text. The first text is the prompt."""

    # Older pickles lack the next four attributes.
    _watermark: Watermark | None = None
    # The sampler as it was after a draw that the host then passed over, to look further along a
    # draft. The host comes back to it.
    _passed_over: Sampler | None = None
    # Within a call of a host's loop, a text may also switch beams or go back along a draft.
    _is_in_call = False
    # The start of the prompt, where the host leaves it out of each text.
    unshown: Ids | None = None

    def __init__(
        self,
        settings: Settings,
        seed: int | None,
        vocabulary: Vocabulary | None,
        stream: int | None = None,
        watermark: Watermark | None = None,
    ) -> None:
        # Errors in the arguments are raised here, and not inside the host's loop.
        Sampler(settings, seed, (), vocabulary, watermark=watermark)
        if settings.loop_repeats and not end_tokens(settings):
            raise ValueError(
                "a logits processor can end a loop only with an end token: "
                "with loop_repeats, give eos_tokens too"
            )
        self._arguments, self._watermark = (settings, seed, vocabulary, stream), watermark
        self._sampler: Sampler | None = None
        self._prompt_length = 0
        self._seen: Ids = np.zeros(0, np.int64)
        self._drawn: int | None = None

    @property
    def settings(self) -> Settings:
        return self._arguments[0]

    def fresh(self, stream: int | None = None) -> "SamplerFollower":
        settings, seed, vocabulary, own = self._arguments
        return SamplerFollower(settings, seed, vocabulary, stream or own, self._watermark)

    def within(self, call: Variables | None) -> "SamplerFollower":
        """The follower of the request that `call` serves. It is kept among the call's variables,
        so it ends with the call, and requests that overlap have one each."""
        if call is None:
            return self
        followers: WeakKeyDictionary[SamplerFollower, SamplerFollower] = call.setdefault(
            "tokendraw followers", WeakKeyDictionary()
        )
        if self not in followers:
            followers[self] = self.fresh()
            followers[self]._is_in_call = True
        return followers[self]

    def is_next(self, tokens: Ids) -> bool:
        """Whether `tokens` are the last text and one more token."""
        return len(tokens) > 0 and np.array_equal(tokens[:-1], self._seen)

    def follow(self, tokens: Ids) -> Sampler:
        common = min(len(tokens), len(self._seen))
        differences = np.flatnonzero(tokens[:common] != self._seen[:common])
        shared = int(differences[0]) if len(differences) else common
        # In a loop that we do not know, the prompt alone is a start, whether new or gone back to.
        starts_again = not self._is_in_call and shared == len(tokens) == self._prompt_length
        if self._sampler is None or starts_again:
            settings, seed, vocabulary, stream = self._arguments
            first = Sampler(settings, seed, tokens, vocabulary, watermark=self._watermark)
            self._sampler = first.fork(stream)
            self._prompt_length, self._passed_over = len(tokens), None
        elif not (shared >= self._prompt_length if self._is_in_call else self.is_next(tokens)):
            raise ValueError(
                "these tokens do not continue the text that this logits processor follows: "
                "call its reset() before a new prompt, and give each sequence its own processor"
            )
        elif not (shared == len(self._seen) == len(tokens) - 1 and tokens[-1] == self._drawn):
            self._sampler = self._moved(self._sampler, tokens, shared)
        self._seen, self._drawn = tokens.copy(), None
        return self._sampler

    def _moved(self, sampler: Sampler, tokens: Ids, shared: int) -> Sampler:
        """Only a draw moves mirostat's state, so one that the host returns to must not be lost."""
        earlier = self._passed_over
        if earlier is not None and len(tokens) <= earlier.position:
            self._passed_over = None
            if np.array_equal(tokens, earlier.history):
                return earlier
        if (
            self._passed_over is None
            and self._drawn is not None
            and shared == len(self._seen) < len(tokens)
        ):
            self._passed_over = sampler.fork()
        sampler.rewind(sampler.position - shared)
        sampler.accept(tokens[shared:])
        return sampler

    def row(self, sampler: Sampler, logits: object, draw: bool) -> NDArray[np.float32]:
        """The processed row. If we draw, as under a watermark or mirostat, one token is left.
        So it is after a loop, which only an end token can make the host leave."""
        settings = sampler.settings
        if sampler.looping:
            token = end_tokens(settings)[0]
        elif draw or self._watermark or settings.mirostat or settings.adaptive_target is not None:
            token = self._drawn = sampler.sample(logits)
        else:
            return sampler.process(logits)
        row = np.full(len(logits), -np.inf, np.float32)  # type: ignore[arg-type]
        row[token] = 0.0
        return row

    def process(self, tokens: Ids, logits: object, draw: bool) -> NDArray[np.float32]:
        return self.row(self.follow(tokens), logits, draw)


class DraftFollower:
    """One request of a drafter, with the text that it has seen."""

    def __init__(self, drafter: Drafter, tokens: Ids, prompt_length: int) -> None:
        self.request = drafter.start(tokens[:prompt_length])
        self.seen: Ids = tokens[:prompt_length].copy()

    def leads_to(self, tokens: Ids) -> bool:
        return np.array_equal(tokens[: len(self.seen)], self.seen)

    def propose(self, tokens: Ids, max_tokens: int, min_probability: float) -> list[int]:
        """Catches up with `tokens`, and returns the chain's tokens that are that likely."""
        self.request.accept(tokens[len(self.seen) :])
        self.seen = tokens.copy()
        draft = self.request.propose(max_tokens)
        return draft.tokens[: sum(prob >= min_probability for prob in draft.probs or ())]

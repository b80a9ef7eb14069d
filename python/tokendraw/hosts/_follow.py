"""Hosts hand us whole histories, with no word of where a request starts. These work it out."""

import numpy as np
from numpy.typing import NDArray

from .._native import Drafter, Sampler
from .._sampling.settings import Settings, end_tokens
from .._text.vocabulary import Vocabulary

Ids = NDArray[np.integer]


class SamplerFollower:
    """Keeps a sampler at the end of one row's text."""

    # The sampler as it was after a draw that the host then passed over, to look further along a
    # draft. The host comes back to it. Older pickles lack this attribute.
    _passed_over: Sampler | None = None

    def __init__(
        self,
        settings: Settings,
        seed: int | None,
        vocabulary: Vocabulary | None,
        stream: int | None = None,
    ) -> None:
        # Errors in the arguments are raised here, and not inside the host's loop.
        Sampler(settings, seed, (), vocabulary)
        if settings.loop_repeats and not end_tokens(settings):
            raise ValueError(
                "a logits processor can end a loop only with an end token: "
                "with loop_repeats, give eos_tokens too"
            )
        self._arguments = settings, seed, vocabulary, stream
        self._sampler: Sampler | None = None
        self._prompt_length = 0
        self._seen: Ids = np.zeros(0, np.int64)
        self._drawn: int | None = None

    def reset(self) -> None:
        self._sampler = None

    def follow(self, tokens: Ids) -> Sampler:
        common = min(len(tokens), len(self._seen))
        differences = np.flatnonzero(tokens[:common] != self._seen[:common])
        shared = int(differences[0]) if len(differences) else common
        # Within a request a text grows by one token a call, perhaps as another beam's. Or it goes
        # back along a draft, and takes at most one new token there. All else is a new prompt.
        goes_on = (
            self._prompt_length <= shared
            and self._prompt_length < len(tokens)
            and (len(tokens) == len(self._seen) + 1 or len(tokens) <= shared + 1)
        )
        if self._sampler is None or not goes_on:
            settings, seed, vocabulary, stream = self._arguments
            self._sampler = Sampler(settings, seed, tokens, vocabulary).fork(stream)
            self._prompt_length, self._passed_over = len(tokens), None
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
        """The processed row. If we draw, as a final draw with state must, one token is left.
        So it is after a loop, which only an end token can make the host leave."""
        settings = sampler.settings
        if sampler.looping:
            token = end_tokens(settings)[0]
        elif draw or settings.mirostat or settings.adaptive_target is not None:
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

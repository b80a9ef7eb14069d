"""Hosts hand us whole histories, with no word of where a request starts. These work it out."""

import numpy as np
from numpy.typing import NDArray

from .._native import Drafter, Sampler
from .._sampling.settings import Settings
from .._text.vocabulary import Vocabulary

Ids = NDArray[np.integer]


class SamplerFollower:
    """Keeps a sampler at the end of one row's text."""

    def __init__(
        self,
        settings: Settings,
        seed: int | None,
        vocabulary: Vocabulary | None,
        stream: int | None = None,
    ) -> None:
        # Errors in the arguments are raised here, and not inside the host's loop.
        Sampler(settings, seed, (), vocabulary)
        self._arguments = settings, seed, vocabulary, stream
        self._sampler: Sampler | None = None
        self._prompt_length = 0
        self._seen: Ids = np.zeros(0, np.int64)
        self._drawn: int | None = None

    def _follow(self, tokens: Ids) -> Sampler:
        common = min(len(tokens), len(self._seen))
        differences = np.flatnonzero(tokens[:common] != self._seen[:common])
        shared = int(differences[0]) if len(differences) else common
        # Within a request the text grows by one token a call, or changes after the prompt.
        goes_on = (
            self._prompt_length <= shared
            and self._prompt_length < len(tokens) <= len(self._seen) + 1
        )
        if self._sampler is None or not goes_on:
            settings, seed, vocabulary, stream = self._arguments
            self._sampler = Sampler(settings, seed, tokens, vocabulary).fork(stream)
            self._prompt_length = len(tokens)
        elif not (shared == len(self._seen) == len(tokens) - 1 and tokens[-1] == self._drawn):
            self._sampler.rewind(self._sampler.position - shared)
            self._sampler.accept(tokens[shared:])
        self._seen, self._drawn = tokens.copy(), None
        return self._sampler

    def process(self, tokens: Ids, logits: object, draw: bool) -> NDArray[np.float32]:
        """The processed row. If we draw, as a final draw with state must, one token is left."""
        sampler = self._follow(tokens)
        if not (draw or sampler.settings.mirostat or sampler.settings.adaptive_target is not None):
            return sampler.process(logits)
        self._drawn = sampler.sample(logits)
        row = np.full(len(logits), -np.inf, np.float32)  # type: ignore[arg-type]
        row[self._drawn] = 0.0
        return row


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

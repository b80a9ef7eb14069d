"""For the loops of mlx-lm: a logits processor."""

from typing import Any

import numpy as np

from .._extras import require
from .._sampling.settings import Settings
from .._text.vocabulary import Vocabulary
from ._follow import SamplerFollower

__all__ = ["LogitsProcessor"]


class LogitsProcessor:
    """Runs our whole chain and draws, so that mlx-lm's `sampler` has one token to choose from.

    With `draw=False` it leaves the draw to that sampler, which is greedy unless you give one.
    A processor follows one text at a time, so each text of a batch needs its own.
    """

    def __init__(
        self,
        settings: Settings,
        seed: int | None = None,
        vocabulary: Vocabulary | None = None,
        *,
        draw: bool = True,
    ) -> None:
        require("mlx.core", "mlx")
        self._follower, self._draw = SamplerFollower(settings, seed, vocabulary), draw

    def reset(self) -> None:
        """Takes the next text for a new prompt, even if it looks like the last one going on."""
        self._follower.reset()

    def __call__(self, tokens: Any, logits: Any) -> Any:
        if logits.ndim != 2 or logits.shape[0] != 1:
            raise ValueError(f"logits must have the shape (1, vocabulary), got {logits.shape}")
        row = self._follower.process(np.array(tokens), logits[0], self._draw)
        return type(logits)(row[None])

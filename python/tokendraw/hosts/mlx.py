"""For the loops of mlx-lm: a logits processor."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _native
from .._extras import require
from .._sampling.settings import Settings
from .._text.vocabulary import Vocabulary
from ._follow import Ids, SamplerFollower, Variables, running_call

__all__ = ["LogitsProcessor"]

_LOOPS = "mlx_lm.generate.generate_step", "mlx_lm.generate.speculative_generate_step"


def _reads_prompt(settings: Settings) -> bool:
    penalties = {
        "repeat": settings.repeat_penalty != 1,
        "frequency": settings.frequency_penalty,
        "presence": settings.presence_penalty,
        "dry": settings.dry_multiplier,
    }
    return (
        any(penalties[name] for name in settings.prompt_counts_for)
        or any(len(sequence) > 1 for sequence in settings.banned_sequences)
        or settings.no_repeat_ngram > 0
        or settings.reasoning_budget is not None
    )


def _cached_length(call: Variables | None) -> int | None:
    """How many tokens a caller's prompt cache holds by now, or None if it does not count them."""
    stream = running_call("mlx_lm.generate.stream_generate")
    if batch := running_call("mlx_lm.generate.GenerationBatch._step"):
        cache, row = batch["self"].prompt_cache, batch["e"]
    else:
        cache, row = (stream["kwargs"] if stream else call or {}).get("prompt_cache"), 0
    if cache is None:
        return 0
    layers = [part for layer in cache for part in getattr(layer, "caches", [layer])]
    counts = [int(np.ravel(each.offset)[row]) for each in layers if hasattr(each, "offset")]
    return max(counts, default=None)


class LogitsProcessor:
    """Runs our whole chain and draws, so that mlx-lm's `sampler` has one token to choose from.

    With `draw=False` it leaves the draw to that sampler, which is greedy unless you give one.
    Beside a filled prompt cache, `prompt` is the ids of the whole prompt, the cached ones too.
    Each text of a batch needs its own processor.
    """

    # Older pickles lack this attribute.
    _prompt: list[int] | None = None

    def __init__(
        self,
        settings: Settings,
        seed: int | None = None,
        vocabulary: Vocabulary | None = None,
        *,
        draw: bool = True,
        prompt: Sequence[int] | None = None,
        watermark: _native.Watermark | None = None,
    ) -> None:
        require("mlx.core", "mlx")
        self._follower = SamplerFollower(settings, seed, vocabulary, watermark=watermark)
        self._draw = draw
        self._prompt = None if prompt is None else _native.checked_ids("prompt", prompt)

    def reset(self) -> None:
        """Takes the next text for a new prompt. Only a batch or a loop of your own needs this."""
        self._follower = self._follower.fresh()

    def __call__(self, tokens: Any, logits: Any) -> Any:
        if logits.ndim != 2 or logits.shape[0] != 1:
            raise ValueError(f"logits must have the shape (1, vocabulary), got {logits.shape}")
        call, shown = running_call(*_LOOPS), np.array(tokens)
        follower = self._follower.within(call)
        if follower.unshown is None:
            follower.unshown = self._unshown(shown.tolist(), call)
        row = follower.process(np.concatenate([follower.unshown, shown]), logits[0], self._draw)
        return type(logits)(row[None])

    def _unshown(self, shown: list[int], call: Variables | None) -> Ids:
        """The tokens of the prompt that come before those of mlx-lm's first call."""
        # The loop with a draft model shows only the last token of its prompt.
        known = max(shown, call["prompt"].tolist() if call else [], key=len)
        prompt, cached = known if self._prompt is None else self._prompt, _cached_length(call)
        if prompt[-len(known) :] != known:
            raise ValueError("prompt must end with the tokens that mlx-lm was given")
        lacks_tokens = self._prompt is None if cached is None else cached > len(prompt)
        if lacks_tokens and _reads_prompt(self._follower.settings):
            raise ValueError(
                "these settings read the prompt, and mlx-lm does not show what its prompt_cache "
                "holds: give LogitsProcessor the ids of the whole prompt, cached or not, as prompt="
            )
        return np.array(prompt[: len(prompt) - len(shown)], np.int64)

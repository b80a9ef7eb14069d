"""For `llama_cpp.Llama`: a logits processor and a draft model."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._extras import require
from .._native import Drafter
from .._sampling.settings import Settings
from .._text.vocabulary import Vocabulary
from ._follow import DraftFollower, SamplerFollower

__all__ = ["DraftModel", "LogitsProcessor", "vocabulary"]

if TYPE_CHECKING:
    _LlamaDraftModel = object
else:
    _LlamaDraftModel = require("llama_cpp.llama_speculative", "llamacpp").LlamaDraftModel


def vocabulary(llama: Any) -> Vocabulary:
    """The vocabulary of a `Llama`, for DRY's text breakers. Make it once."""
    pieces = [llama.detokenize([token], special=True) for token in range(llama.n_vocab())]
    return Vocabulary(pieces, lambda text: llama.tokenize(text.encode(), add_bos=False))


class LogitsProcessor:
    """Runs our whole chain and draws, so that `Llama`'s own sampler has one token to choose from.

    With `draw=False` it leaves the draw to `Llama`, whose own settings then apply after ours.
    """

    def __init__(
        self,
        settings: Settings,
        seed: int | None = None,
        vocabulary: Vocabulary | None = None,
        *,
        draw: bool = True,
    ) -> None:
        self._follower, self._draw = SamplerFollower(settings, seed, vocabulary), draw

    def __call__(
        self, input_ids: NDArray[np.intc], scores: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        return self._follower.process(input_ids, scores, self._draw)


class DraftModel(_LlamaDraftModel):
    """Drafts chains from a `Drafter`, of tokens whose chance is at least `min_probability`.

    Without a `drafter` it makes its own. A text is remembered when the next one starts.
    """

    def __init__(
        self, drafter: Drafter | None = None, *, max_tokens: int = 8, min_probability: float = 0.5
    ) -> None:
        self.drafter = Drafter(_native.MAX_VOCABULARY) if drafter is None else drafter
        self._limits = _native.checked_count("max_tokens", max_tokens), min_probability
        self._follower: DraftFollower | None = None

    def __call__(self, input_ids: NDArray[np.intc], /, **kwargs: Any) -> NDArray[np.intc]:
        follower = self._follower
        # One step adds no more than a draft and one token. More than that is a new prompt.
        if follower is None or not (
            follower.leads_to(input_ids)
            and len(input_ids) - len(follower.seen) <= self._limits[0] + 1
        ):
            if follower is not None:
                follower.request.finish()
            follower = self._follower = DraftFollower(
                self.drafter, input_ids, max(len(input_ids) - 1, 0)
            )
        return np.array(follower.propose(input_ids, *self._limits), dtype=np.intc)

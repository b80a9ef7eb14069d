"""For llama-cpp-python: a `Llama` on our sampler, a logits processor and a draft model."""

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._extras import require
from .._native import Drafter, Watermark
from .._sampling.settings import Settings
from .._text.vocabulary import Vocabulary
from ._follow import DraftFollower, Ids, SamplerFollower, running_call
from ._llama import Llama

__all__ = ["DraftModel", "Llama", "LogitsProcessor", "vocabulary"]

_api = require("llama_cpp", "llamacpp")
_internals = require("llama_cpp._internals", "llamacpp")
if TYPE_CHECKING:
    _LlamaDraftModel = object
else:
    _LlamaDraftModel = require("llama_cpp.llama_speculative", "llamacpp").LlamaDraftModel


# Tokens this far below the others have no weight at any sane temperature, and float32 still tells
# their logits apart.
_TIER = 1e4


class _Tokenizer:
    """A `Llama`'s tokenizer. Its own `detokenize` loses every token of more than 32 bytes."""

    def __init__(self, llama: Any) -> None:
        self._llama = llama

    def encode(self, text: str, *, add_special_tokens: bool) -> Any:
        return self._llama.tokenize(text.encode(), add_bos=add_special_tokens)

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self._piece, tokens)).decode(errors="replace")

    def token_bytes(self) -> list[bytes]:
        return [self._piece(token) for token in range(self._llama.n_vocab())]

    def _piece(self, token: int) -> bytes:
        vocab = _api.llama_model_get_vocab(self._llama.model)
        # Given no room, it says how much it needs.
        buffer = ctypes.create_string_buffer(
            -_api.llama_token_to_piece(vocab, token, None, 0, 0, True)
        )
        _api.llama_token_to_piece(vocab, token, buffer, len(buffer), 0, True)
        return buffer.raw


def vocabulary(llama: Any) -> Vocabulary:
    """The vocabulary of a `Llama`, for DRY's text breakers and reasoning tags. Make it once."""
    return Vocabulary.from_tokenizer(_Tokenizer(llama))


def _in_tiers(best: NDArray[np.float32], *others: NDArray[np.float32]) -> NDArray[np.float32]:
    """`best`, with the tokens that it lacks taken from each of the others in turn, far below."""
    row = best
    for other in others:
        with np.errstate(over="ignore"):
            # A tiny temperature makes logits so large that only a gap in proportion would last.
            floor = 2 * min(row[row > -np.inf].min(), 0) - _TIER
            row = np.where(row > -np.inf, row, other - other.max() + floor)
    return row


def _under_grammar(llama: Any, scores: NDArray[np.float32]) -> NDArray[np.float32]:
    """`scores`, less the tokens that the grammar in `Llama`'s chain of samplers rejects."""
    chain, row = llama._sampler.sampler, _internals.LlamaTokenDataArray(n_vocab=len(scores))
    row.copy_logits(scores)
    # The first is the one that calls us, and it has no name to ask for.
    for place in range(1, _api.llama_sampler_chain_n(chain)):
        stage = _api.llama_sampler_chain_get(chain, place)
        if _api.llama_sampler_name(stage) == b"grammar":
            _api.llama_sampler_apply(stage, ctypes.byref(row.candidates))
    return np.array(row.candidates_data.logit)


class LogitsProcessor:
    """Runs our whole chain and draws, so that `Llama`'s own sampler has one token to choose from.

    With `draw=False` it leaves the draw to `Llama`, whose own settings then apply after ours.
    Its grammar applies before our settings. An error here is printed, and ends the text.
    """

    def __init__(
        self,
        settings: Settings,
        seed: int | None = None,
        vocabulary: Vocabulary | None = None,
        *,
        draw: bool = True,
        watermark: Watermark | None = None,
    ) -> None:
        self._follower = SamplerFollower(settings, seed, vocabulary, watermark=watermark)
        self._draw = draw

    def reset(self) -> None:
        """Takes the next text for a new prompt. Only a loop of your own needs this."""
        self._follower = self._follower.fresh()

    def __call__(
        self, input_ids: NDArray[np.intc], scores: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        step = running_call("llama_cpp.llama.Llama.sample")
        call = running_call("llama_cpp.llama.Llama.generate")
        if step and step["idx"] is not None:
            # With a draft model, `input_ids` run on past the token whose scores these are.
            input_ids = input_ids[: step["idx"] + 1]
        if call is None and not self._follower.is_next(input_ids):
            # `Llama` has no beams, and never goes back along a draft, so this is another text.
            self.reset()
        try:
            row = _under_grammar(step["self"], scores) if step and step["grammar"] else scores
            return self._process(self._follower.within(call), input_ids, row)
        except BaseException:
            if step:
                # ctypes prints the error, and `Llama` samples from `scores` as we leave them.
                scores[:] = np.nan_to_num(scores).clip(-_TIER, _TIER)
                scores[step["self"].token_eos()] = 2 * _TIER
            raise

    def _process(
        self, follower: SamplerFollower, text: Ids, scores: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        # Tokens that we remove are only lowered, in case a later processor allows no other.
        sampler, scores = follower.follow(text), np.ascontiguousarray(scores)
        survivors, adjusted = sampler.process(scores), sampler.adjusted_ids()
        rest = scores.copy()
        rest[adjusted[adjusted < len(rest)]] -= _TIER
        return _in_tiers(follower.row(sampler, scores, self._draw), survivors, rest)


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

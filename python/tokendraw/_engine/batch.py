"""All the work between two forward passes, for a host that runs its own model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from .. import _native
from .._native import Draft, Drafter, Output, Request, Step, Watermark
from .._sampling.settings import Settings
from .._text.prompts import Prompt
from .._text.tokenizer import Tokenizer
from .constraint import Constraint
from .model import Model
from .request import Processor, RequestMaker, RequestOptions, check_option_names


@dataclass(frozen=True)
class HostModel:
    """What `Constraint.start` gets in place of a backend."""

    vocab_size: int
    tokenizer: Tokenizer | None
    eos_tokens: Sequence[int]


class Batch:
    """Many requests, stepped together: `propose`, run your model, `verify`.

    Without a `tokenizer`, prompts must be ids and texts are empty. `eos_tokens` are by default the
    tokenizer's. Drafts come from each request's own text, and with a `drafter` from earlier
    responses of its `cache_salt` too. A request ends when it fills `context_length`. It serves one
    thread at a time.
    """

    def __init__(
        self,
        vocab_size: int,
        tokenizer: Tokenizer | None = None,
        eos_tokens: Sequence[int] | None = None,
        drafter: Drafter | None = None,
        *,
        context_length: int | None = None,
    ) -> None:
        if not isinstance(drafter, Drafter | None):
            raise TypeError(f"drafter must be a Drafter, got {type(drafter).__name__}")
        if tokenizer is not None and not hasattr(tokenizer, "decode"):
            raise TypeError(f"tokenizer must have decode, got {type(tokenizer).__name__}")
        size = _native.checked_count("vocab_size", vocab_size)
        if eos_tokens is None:
            own = getattr(tokenizer, "eos_tokens", None) or [
                getattr(tokenizer, "eos_token_id", None)
            ]
            eos_tokens = [token for token in own if token is not None and token < size]
        # The settings check these two as they will be used.
        checked = Settings(vocab_size=size, eos_tokens=eos_tokens)
        self._model = Model(HostModel(size, tokenizer, checked.eos_tokens or ()))
        if context_length is not None and not _native.checked_count(
            "context_length", context_length
        ):
            raise ValueError("context_length must be 1 or more, got 0")
        self._context_length = context_length and min(context_length, _native.MAX_HISTORY)
        self._native = _native.Batch(size, drafter)

    def __len__(self) -> int:
        return len(self._native)

    def add(
        self,
        prompt: Prompt,
        settings: Settings | None = None,
        seed: int | None = None,
        max_tokens: int = 256,
        **options: Unpack[RequestOptions],
    ) -> Request:
        """Adds a request, whose prompt is text, ids or chat messages. It joins the next step.

        The options are those of `tokendraw.stream`, but for `rule`, `width` and `clock`.
        """
        check_option_names(options, RequestOptions)
        maker = RequestMaker(self._model, self._context_length, **options)
        return self._native.add(maker.make(prompt, settings, seed, max_tokens))

    def cancel(self, request: Request) -> None:
        """Takes a request out, unless it has finished. It gets no more outputs."""
        self._native.cancel(request)

    def export(self, request: Request) -> bytes:
        """The whole request, for `restore`. It stays in this batch until you cancel it.

        The bytes hold its text in the clear.
        """
        return self._native.export(request)

    def restore(
        self,
        state: bytes,
        *,
        constraint: Constraint | Sequence[Constraint] | None = None,
        processors: Sequence[Processor] | None = None,
        watermark: Watermark | None = None,
    ) -> Request:
        """Adds an exported request, which goes on as it would have. Its first step feeds it all.

        Your own constraints and processors are not stored, nor is a watermark, so pass them again.
        """
        length = self._context_length
        maker = RequestMaker(
            self._model, length, constraint=constraint, processors=processors, watermark=watermark
        )
        return self._native.add(maker.restore(state))

    def propose(
        self,
        max_nodes: int = 0,
        tree: bool = False,
        requests: Iterable[Request] | None = None,
        *,
        costs: Sequence[float] | None = None,
        drafts: Mapping[Request, Draft | Sequence[int]] | None = None,
    ) -> Step:
        """What to feed next, for `requests` or for all. It changes no text.

        Up to `max_nodes` draft nodes go to the likeliest guesses of all of them, as chains unless
        `tree`. With `costs`, the time of this step for each number of nodes from 0 to `max_nodes`,
        it takes only as many as pay. So it does once `verify` has been told `seconds`. `drafts` has
        your own head's guesses at what follows `request.tokens`, which compete for the same nodes.
        """
        return self._native.propose(max_nodes, tree, requests, costs, drafts)

    def verify(
        self, step: Step, logits: Any, threads: int = 1, *, seconds: float | None = None
    ) -> list[Output]:
        """Draws the step's tokens, and returns an output for each of its requests, in order.

        `logits` has, for each request in turn, the row of its last fed token and one for each node.
        A finished request leaves the batch. A bad row or a callback's error ends its own request,
        and is on its output. A wrong shape raises, and changes nothing. `seconds` is how long the
        forward pass took.
        """
        try:
            return self._native.verify(step, logits, threads, seconds)
        except BaseException:
            self._native.hold_outputs(step)
            raise

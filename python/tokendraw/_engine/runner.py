"""The core's engine on one backend: what `Engine`, `generate` and `stream` all run on."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from .. import _native
from .._native import CandidatePool, Drafter
from .._speculation.ouroboros import Ouroboros
from ..backends._protocol import Backend
from .model import Model
from .request import RequestMaker, RequestOptions, check_option_names
from .worker import Worker

Speculate = (
    Literal["off", "auto", "pool", "model", "ouroboros"] | CandidatePool | Drafter | Ouroboros
)
Clock = Callable[[], float]
# The seconds of a pass by its draft nodes, or leave to time the passes.
Costs = Mapping[int, float] | Sequence[float] | Literal["measure"]
MAX_WAITING = 2**16


class Options(RequestOptions, total=False):
    """The keyword arguments of every call that runs a model."""

    rule: str
    width: int | None
    clock: Clock


def _check_same_tokens(model: Model, draft_model: Model) -> None:
    first, second = model.backend.tokenizer, draft_model.backend.tokenizer
    if first is None or second is None or first is second:
        return
    ours, theirs = model.tables.vocabulary(first), draft_model.tables.vocabulary(second)
    if (token := ours._first_difference(theirs)) is not None:
        raise ValueError(
            f"draft_model must have the model's tokenizer, but its token {token} is "
            f"{theirs.token_bytes(token)!r} where the model's is {ours.token_bytes(token)!r}"
        )


class Runner:
    """One that is `for_call` serves a single call with those options. It leaves nothing behind but
    timings, and what only changes speed. Any other learns for itself, from all its requests."""

    def __init__(
        self,
        model: Backend,
        speculate: Speculate,
        draft_model: Backend | None,
        costs: Costs | None,
        *,
        for_call: Mapping[str, Any] | None = None,
        max_sequences: int = 1,
        max_waiting: int = MAX_WAITING,
        reuse_prefix: bool = False,
    ) -> None:
        self.model = Model(model)
        self._draft = None if draft_model is None else Model(draft_model, "draft_model")
        self.native = _native.Engine(
            self.model.native,
            self._draft.native if self._draft else None,
            speculate,
            costs,
            None if for_call is None else ("clock" in for_call, for_call.get("rule", "match")),
            max_sequences,
            max_waiting,
            reuse_prefix,
        )
        if self._draft and speculate not in ("off", "pool"):
            _check_same_tokens(self.model, self._draft)
        self._workers: dict[int, Worker] = {}

    def read_options(self, options: Mapping[str, Any], has_text: bool = True) -> RequestMaker:
        options = dict(options)
        check_option_names(options, Options)
        if not callable(clock := options.pop("clock", time.perf_counter)):
            raise TypeError(f"clock must be a function, got {type(clock).__name__}")
        longest = self.model.native.context_length
        return RequestMaker(self.model, longest, has_text=has_text, **options)

    def submit(
        self, requests: list[_native.NewRequest], options: Mapping[str, Any], is_stream: bool
    ) -> list[_native.RequestHandle]:
        return self.native.submit(requests, is_stream, "clock" in options)

    @property
    def worker(self) -> Worker:
        """There is one for each process, since a forked child lacks its parent's threads."""
        process = os.getpid()
        return self._workers.get(process) or self._workers.setdefault(process, Worker(self.native))

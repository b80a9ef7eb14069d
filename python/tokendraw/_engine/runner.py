"""The core's engine on one backend: what `Engine`, `generate` and `stream` all run on."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .. import _native
from .._speculation.modes import Learnt, Speculate, make_speculator, mode_of
from ..backends._protocol import Backend
from .registry import Driven, tables_of
from .request import RequestMaker, RequestOptions, check_option_names

Clock = Callable[[], float]


class Options(RequestOptions, total=False):
    """The keyword arguments of every call that runs a model."""

    rule: str
    width: int | None
    clock: Clock


def _check_same_tokens(model: Backend, draft_model: Backend) -> None:
    first, second = model.tokenizer, draft_model.tokenizer
    if first is None or second is None or first is second:
        return
    ours, theirs = tables_of(model).vocabulary(first), tables_of(draft_model).vocabulary(second)
    if (token := ours._first_difference(theirs)) is not None:
        raise ValueError(
            f"draft_model must have the model's tokenizer, but its token {token} is "
            f"{theirs.token_bytes(token)!r} where the model's is {ours.token_bytes(token)!r}"
        )


class Runner:
    """One that `is_default` uses what has been learnt about its backends, and its requests leave
    nothing else behind. Any other learns for itself, from all its requests."""

    def __init__(
        self,
        model: Backend,
        speculate: Speculate,
        draft_model: Backend | None,
        *,
        is_default: bool,
        max_sequences: int = 1,
        reuse_prefix: bool = False,
    ) -> None:
        self.model = Driven("model", model)
        self._mode = mode = mode_of(speculate, draft_model is not None)
        self._draft: Driven | None = None
        if draft_model is not None and mode not in ("off", "pool"):
            self._draft = Driven("draft_model", draft_model)
            _check_same_tokens(model, draft_model)

        # Why the speculation that was asked for is off, if it is.
        self.reason: str | None = None
        if mode != "off" and not self.model.native.can_roll_back:
            mode, self._draft = "off", None
            self.reason = "the model cannot roll back, so it decodes plainly"
            if why := getattr(model, "_why_plain", None):
                self.reason += f": {why}"
        elif self._draft and not self._draft.native.can_roll_back:
            self._draft = None
            if mode != "auto":
                self.reason = "the draft model cannot roll back, so the model decodes plainly"

        def learnt(driven: Driven) -> Learnt:
            return driven.shared.learnt if is_default else Learnt()

        draft = self._draft
        speculator = make_speculator(
            mode, speculate, model.vocab_size, learnt(draft) if draft else None, not is_default
        )
        self.native = _native.Engine(
            self.model.native,
            draft.native if draft else None,
            speculator,
            learnt(self.model).times,
            max_sequences,
            reuse_prefix,
        )
        self._thread: ThreadPoolExecutor | None = None
        self._running: Future[None] | None = None
        self._process = os.getpid()

    def read_options(
        self, options: dict[str, Any], has_text: bool = True
    ) -> tuple[RequestMaker, Clock]:
        check_option_names(options, Options)
        clock, rule = options.pop("clock", time.perf_counter), options.get("rule", "match")
        if not callable(clock):
            raise TypeError(f"clock must be a function, got {type(clock).__name__}")
        if rule not in ("match", "rejection", "block"):
            raise ValueError(f'rule must be "match", "rejection" or "block", got {rule!r}')
        if rule != "match" and self._mode != "model":
            raise ValueError(f'the rule {rule!r} needs speculate="model", got {self._mode!r}')
        longest = min(self.model.native.longest_text, _native.MAX_HISTORY)
        return RequestMaker(self.model.backend, longest, has_text=has_text, **options), clock

    def step_in_thread(self, ticket: _native.Ticket, clock: Clock) -> Future[None]:
        """The step under way for any task, or else a new one. One thread serves them all."""
        if self._process != os.getpid():
            # A forked child lacks the thread.
            self._thread, self._running, self._process = None, None, os.getpid()
        if self._running is None or self._running.done():
            self._thread = self._thread or ThreadPoolExecutor(1, "tokendraw-engine")
            self._running = self._thread.submit(self.native.step, ticket, False, clock)
        return self._running

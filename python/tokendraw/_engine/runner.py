"""The core's engine on one backend: what `Engine`, `generate` and `stream` all run on."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from .. import _native
from .._speculation.modes import Learnt, Speculate, make_speculator, mode_of
from ..backends._protocol import Backend
from .registry import Driven, tables_of
from .request import RequestMaker, RequestOptions, check_option_names
from .worker import Worker

Clock = Callable[[], float]
# The seconds of a pass by its draft nodes, or leave to time the passes.
Costs = Mapping[int, float] | Sequence[float] | Literal["measure"]
MAX_WAITING = 2**16


class Options(RequestOptions, total=False):
    """The keyword arguments of every call that runs a model."""

    rule: str
    width: int | None
    clock: Clock


def _is_measure(costs: Costs | None) -> bool:
    return isinstance(costs, str) and costs == "measure"


def _table(costs: Costs | None) -> _native.CostTable | None:
    return None if costs is None or _is_measure(costs) else _native.CostTable(costs)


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

        declared = getattr(model, "costs", None)
        self._costs = declared if costs is None else costs
        table = _table(self._costs) or _native.CostTable(None)
        # Where a pass's shape changes the logits, no call may draft from what an earlier one left.
        shares = for_call is not None and self._is_timed(for_call)
        shares &= (for_call or {}).get("rule", "match") == "match"

        def learnt(driven: Driven) -> Learnt:
            return driven.shared.learnt if shares else Learnt()

        draft, drafting = self._draft, None
        if draft:
            draft_costs = _table(getattr(draft_model, "costs", None))
            drafting = learnt(draft), table.for_draft_model(_table(declared), draft_costs)
        self.native = _native.Engine(
            self.model.native,
            draft.native if draft else None,
            make_speculator(mode, speculate, model.vocab_size, drafting, for_call is None),
            table,
            learnt(self.model).times,
            max_sequences,
            max_waiting,
            reuse_prefix,
        )
        self._workers: dict[int, Worker] = {}

    def _is_timed(self, options: Mapping[str, Any]) -> bool:
        """Whether the clock may size drafts. With no word on costs, only the caller's own may."""
        return "clock" in options if self._costs is None else _is_measure(self._costs)

    def read_options(self, options: Mapping[str, Any], has_text: bool = True) -> RequestMaker:
        options = dict(options)
        check_option_names(options, Options)
        clock, rule = options.pop("clock", time.perf_counter), options.get("rule", "match")
        if not callable(clock):
            raise TypeError(f"clock must be a function, got {type(clock).__name__}")
        if rule not in ("match", "rejection", "block"):
            raise ValueError(f'rule must be "match", "rejection" or "block", got {rule!r}')
        if rule != "match" and self._mode != "model":
            raise ValueError(f'the rule {rule!r} needs speculate="model", got {self._mode!r}')
        longest = min(self.model.native.longest_text, _native.MAX_HISTORY)
        return RequestMaker(self.model.backend, longest, has_text=has_text, **options)

    def submit(
        self, requests: list[_native.NewRequest], options: Mapping[str, Any], is_stream: bool
    ) -> list[_native.RequestHandle]:
        return self.native.submit(requests, is_stream, self._is_timed(options))

    @property
    def worker(self) -> Worker:
        """There is one for each process, since a forked child lacks its parent's threads."""
        process = os.getpid()
        return self._workers.get(process) or self._workers.setdefault(process, Worker(self.native))

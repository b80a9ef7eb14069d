"""Drafts from a smaller model: on their own, or in turn with the drafter's."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from .._cursor import Cursor
from .._known import known_about
from .._native import CostModel, Distribution, Draft, LogitsError, Logprobs, Sampler, Verified
from .._sampling.settings import end_tokens
from ..backends._protocol import Backend, Rows
from .speculators import FromDrafter, Proposal, Speculator

# A draft model that was asked for by name drafts, whatever it costs, while it is right this often.
NAMED_BAR = 0.75
# While little time is lost, its draft goes on while a token's chance reaches this share of that.
_EXTENDING = 0.6


class _FittedRows:
    """A draft model's rows, widened with -inf to the target's vocabulary."""

    def __init__(self, rows: Rows, known: int, width: int) -> None:
        self._rows, self._known, self._width = rows, known, width

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        row = self._rows[index]
        fitted = np.full(self._width, -np.inf, dtype=np.float32)
        values = np.ravel(row.detach().float() if hasattr(row, "detach") else row)
        fitted[: self._known] = values[: self._known]
        return fitted


class Pairing(NamedTuple):
    """A draft model's cursor, and the request that it drafts for."""

    cursor: Cursor
    target: Backend
    sampler: Sampler
    width: int | None


class FromModel(Speculator):
    """Draws a chain from the draft model until one more token would not pay."""

    def __init__(self, pairing: Pairing, bar: float, rule: str = "match") -> None:
        cursor, target, sampler, width = pairing
        self._cursor, self._sampler, self._rule, self._width = cursor, sampler, rule, width
        self._vocab_size, self._costs = target.vocab_size, known_about(target).costs
        self._ends = set(end_tokens(sampler.settings))
        self.payoff: _native.Payoff = cursor.known.derived.setdefault("payoff", _native.Payoff())
        self.payoff.start_request()
        self._bar = bar
        # The proposal under way, and the draft model's report on each token of its chain.
        self._proposal: Proposal | None = None
        self._reports: list[Logprobs] = []
        self._top = 0

    @property
    def model_seconds(self) -> float:
        return self._cursor.seconds

    @property
    def _own_probs(self) -> list[float]:
        return [math.exp(report.logprob) for report in self._reports]

    def should_run(self, rival_rate: float = 0.0) -> bool:
        return self._width is not None or self.payoff.should_run(self._costs, rival_rate, self._bar)

    def _should_extend(self) -> bool:
        return self._width is not None or self.payoff.should_extend(
            self._costs, self._own_probs, self._bar * _EXTENDING
        )

    def propose(self, text: list[int], room: int, tree: bool) -> Proposal:
        return self.draft(text, room, tree) if room and self.should_run() else Proposal()

    def draft(self, text: list[int], room: int, tree: bool) -> Proposal:
        chain, distributions = self._draw_chain(
            text, min(room, CostModel.WIDEST if self._width is None else self._width)
        )
        self._proposal = Proposal(Draft(chain), ["model"] * len(chain), self._rule, distributions)
        return self._proposal

    def _draw_chain(
        self, text: list[int], room: int
    ) -> tuple[list[int], list[Distribution] | None]:
        backend = self._cursor.backend
        if backend.context_length is not None:
            room = min(room, backend.context_length - len(text))
        # Under "match" the draft shares the target's noise. Other rules need it fresh each step.
        shared = self._rule == "match"
        sampler = self._sampler if shared else self._sampler.fork(stream=len(text))
        distributions: list[Distribution] | None = None if shared else []
        chain: list[int] = []
        self._reports = []
        # A row of the draft model's with no token left only ends the draft.
        with suppress(LogitsError):
            while len(chain) < room and not self._ends.intersection(chain[-1:]):
                if chain and not self._should_extend():
                    break
                verified = self._pass(sampler, text + chain, room - len(chain), distributions)
                chain += verified.tokens
                self._reports += verified.logprobs
        sampler.rewind(len(chain))
        return chain, distributions

    def _pass(
        self, sampler: Sampler, text: list[int], room: int, distributions: list[Distribution] | None
    ) -> Verified:
        cursor, known = self._cursor, self._cursor.backend.vocab_size
        guess, before = self._guess(text, room - 1), cursor.seconds
        fed = guess
        if known < self._vocab_size:
            # Ids that only the target has are beyond the draft model, and any other will do.
            text, tokens = (
                [min(token, known - 1) for token in ids] for ids in (text, guess.tokens)
            )
            fed = Draft(tokens, guess.parents)
        with cursor.known.lock:
            rows = cursor.forward(text, fed)
            rows = _FittedRows(rows, known, self._vocab_size) if known < self._vocab_size else rows
            if distributions is not None:
                distributions.append(sampler.distribution(rows[0]))
            verified = sampler.verify(
                rows, guess, max_tokens=room, logprobs=self._top, mode="adjusted"
            )
            self._read(rows, verified)
            cursor.keep(verified.path)
        cursor.record_cost(guess, cursor.seconds - before)
        if cursor.caught_up <= 8:
            self.payoff.record_pass(cursor.seconds - before, len(verified.tokens))
        return verified

    def _guess(self, text: list[int], room: int) -> Draft:
        """Nodes for the draft model to verify in its own pass."""
        return Draft(())

    def _read(self, rows: Rows, verified: Verified) -> None:
        """Sees the outcome of that pass."""

    def learn(self, text: list[int], proposal: Proposal, rows: Rows, verified: Verified) -> None:
        if proposal is self._proposal:
            self.payoff.record_draft(self._own_probs, self._accepted(verified))

    @staticmethod
    def _accepted(verified: Verified) -> int:
        """How far the path follows the draft's first nodes, which are the chain."""
        return sum(node == depth for depth, node in enumerate(verified.path))


class Fastest(Speculator):
    """At each step, the drafter or the draft model, whichever promises more tokens a second."""

    def __init__(self, drafter: FromDrafter, model: FromModel) -> None:
        self._drafter, self._model = drafter, model

    @property
    def model_seconds(self) -> float:
        return self._model.model_seconds

    def propose(self, text: list[int], room: int, tree: bool) -> Proposal:
        proposal = self._drafter.propose(text, room, tree)
        if room and self._model.should_run(self._drafter.rate):
            return self._model.draft(text, room, tree)
        return proposal

    def learn(self, text: list[int], proposal: Proposal, rows: Rows, verified: Verified) -> None:
        self._drafter.learn(text, proposal, rows, verified)
        self._model.learn(text, proposal, rows, verified)

    def finish(self) -> None:
        self._drafter.finish()

"""Recorded answers, and a backend that replays them on a clock of its own."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokendraw as td
from tokendraw.backends._function import FunctionBackend

TRACES = Path(__file__).with_name("traces.npz")
V, TOP = 49_152, 6
UNKNOWN_ROW = np.full(V, np.nan, np.float32)


class Trace(NamedTuple):
    seed: int
    prompt: list[int]
    answer: list[int]
    # By the answer's token, the model (target, draft) and the rank.
    ids: np.ndarray
    logits: np.ndarray


def settings_of(number):
    return td.Settings(temperature=0.8 if number % 2 else 0)


def whole_row(ids, logits):
    row = np.full(V, -np.inf, np.float32)
    row[ids] = logits
    return row


def load_traces():
    with np.load(TRACES) as file:
        for number in range(len(file) // 3):
            text, ids, logits = (file[f"{name}{number}"] for name in ("text", "ids", "logits"))
            yield Trace(number, text[: -len(ids)].tolist(), text[-len(ids) :].tolist(), ids, logits)


class Clock:
    """Its passes vary by a tenth, one in fifty stalls, and the machine's speed drifts."""

    def __init__(self, seed):
        self.now, self.undisturbed, self._drift = 0.0, 0.0, 0.0
        self._dice = np.random.default_rng(seed)

    def __call__(self):
        return self.now

    def spend(self, seconds):
        self._drift = 0.995 * self._drift + self._dice.normal(0, 0.03)
        stall = 2 * (self._dice.random() < 0.02)
        self.now += seconds * np.exp(self._drift) * (1 + self._dice.exponential(0.1) + stall)
        self.undisturbed += seconds


class Replayed(FunctionBackend):
    """Off a trace, the target's rows are unknown. The draft model's stay those of the position."""

    def __init__(self, traces, clock, curve, table, is_draft=False):
        super().__init__(None, V, (), None, None)
        self.costs, self._clock, self._is_draft = table, clock, is_draft
        self._traces, self._rows = traces, [nodes + 1 for nodes in curve]
        self._seconds = list(curve.values())

    def seconds(self, rows):
        beyond = max(rows - self._rows[-1], 0) * self._seconds[-1] / self._rows[-1]
        return np.interp(rows, self._rows, self._seconds) + beyond

    def _run(self, feeds):
        rows, found = sum(len(feed.tokens) for feed in feeds), []
        # The target's prefill costs the same whatever is drafted, so it is left out.
        if not self._is_draft:
            rows -= sum(feed.wanted[0] if feed.wanted else len(feed.tokens) for feed in feeds)
        self._clock.spend(self.seconds(rows) if rows else 0)
        for feed in feeds:
            text = self._texts[feed.sequence]
            for node in feed.wanted:
                tokens = text.tokens + [text.nodes[above] for above in text.path_to(node)]
                found.append(self._row_after(tokens))
        return found

    def _row_after(self, tokens):
        trace = next(own for own in self._traces if tokens[: len(own.prompt)] == own.prompt)
        output, model = tokens[len(trace.prompt) :], int(self._is_draft)
        if not self._is_draft and output != trace.answer[: len(output)]:
            return UNKNOWN_ROW
        place = min(len(output), len(trace.answer) - 1)
        return whole_row(trace.ids[place, model], trace.logits[place, model])

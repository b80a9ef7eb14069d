"""The host's own time for a step of 64 rows through `DeviceLogits`, and what it copies.

The device's operations are replayed from a recording, so that they take no time.
"""

import corpus
import pytest
import tokendraw as td
import torch
from test_beside_the_headline import DEFAULT
from test_sampling import V

ROWS = 64
STEPS = 40
HISTORY = 2000
DRY = {"dry_multiplier": 0.8, "dry_breakers": []}
CHAINS = {
    "greedy": {"temperature": 0.0},
    "T 1": {},
    "default": DEFAULT,
    "T 0.7, top_p 0.9": {"temperature": 0.7, "top_p": 0.9},
    "top_p 0.95": {"top_p": 0.95},
    "min_p 0.05": {"min_p": 0.05},
    "top_k 20, penalties, DRY": {"top_k": 20, "repeat_penalty": 1.1, "presence_penalty": 0.5} | DRY,
}


class Replayed(td.DeviceLogits):
    """Gives the answers of its first use again."""

    def __init__(self, tensor):
        super().__init__(tensor)
        self.answers, self.replay = [], iter(())

    def _answer(self, fetch, question):
        if (answer := next(self.replay, None)) is None:
            self.answers.append(answer := fetch(question))
        return answer

    def _summarize(self, asked):
        return self._answer(super()._summarize, asked)

    def _rows(self, rows):
        return self._answer(super()._rows, rows)


def samplers_of(data, chain, step):
    text = corpus.shuffled_ids(V)[corpus.long_text(data, HISTORY)]
    return [td.Sampler(td.Settings(**CHAINS[chain]), step * ROWS + i, text) for i in range(ROWS)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("chain", CHAINS)
def test_device_step(benchmark, measure, note, data, chain, dtype):
    rows = torch.from_numpy(corpus.resized_rows(data, V)[:ROWS]).to(getattr(torch, dtype))
    steps = [Replayed(rows) for _ in range(STEPS if benchmark.enabled else 1)]
    for step, logits in enumerate(steps):
        tokens = td.sample_batch(samplers_of(data, chain, step), logits)
        assert list(tokens) == list(td.sample_batch(samplers_of(data, chain, step), rows))
    share = sum(logits.bytes_copied for logits in steps) / len(steps) / rows.nbytes
    transfers = sum(logits.transfers for logits in steps) / len(steps)
    case = f"device, {dtype}: {chain}"
    note(f"{case}: {share:.2%} of the bytes in {transfers:.2f} transfers")

    def prepare(step):
        logits = steps[step % len(steps)]
        logits.replay = iter(logits.answers)
        return samplers_of(data, chain, step % len(steps)), logits

    measure(case, "tokendraw", td.sample_batch, prepare, 2 * STEPS)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("chain", CHAINS)
def test_device_whole_rows(measure, data, chain, dtype):
    rows = torch.from_numpy(corpus.resized_rows(data, V)[:ROWS]).to(getattr(torch, dtype))
    # Four batches in turn are far more than the cache holds.
    batches = [rows.clone() for _ in range(4)]

    def prepare(step):
        return samplers_of(data, chain, step), batches[step % 4]

    measure(f"whole rows, {dtype}: {chain}", "tokendraw", td.sample_batch, prepare, 2 * STEPS)

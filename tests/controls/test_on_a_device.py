"""The controls on rows that are wide enough for a device to send only summaries."""

import numpy as np
import pytest
import tokendraw as td
import torch
from controls.toy import PIECES, Toy, favour_recent
from engine.test_batch import Host
from helpers import hashed_row

V = 4000
WIDE = Toy([*PIECES, *(b"%d." % token for token in range(len(PIECES), V))])
BUDGET = {"reasoning_budget": 3, "reasoning_start": "<t>", "reasoning_end": "</t>"}


def wide_row(tokens):
    logits = hashed_row(tokens, V, context=1, spread=1)
    logits[1:20] += 6
    return logits


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        (BUDGET | {"loop_repeats": 3, "reasoning_message": "77."}, {"logprobs": 2}),
        (BUDGET, {"banned_strings": ["ab", "c"], "heal_prompt": True, "survivors": True}),
        ({"smoothing_factor": 0.3, "top_h": 0.8}, {"processors": [favour_recent], "logprobs": 1}),
        ({"tail_free": 0.9, "top_a": 0.2}, {"survivors": True}),
    ],
)
def test_a_batch_gives_the_text_of_the_whole_rows(fields, options):
    results = []
    for wrap in (np.asarray, td.DeviceLogits):
        host = Host(td.Batch(V, WIDE), wide_row)
        settings = td.Settings(top_k=12, **fields)
        requests = [host.batch.add("<t>a", settings, seed, 25, **options) for seed in range(3)]
        while len(host.batch):
            step = host.batch.propose(9, True)
            host.verify(step, wrap(torch.tensor(np.array(host.forward(step)))))
        reports = [report for request in requests for report in host.joined(request, "logprobs")]
        results.append([(report.token, report.top_tokens, report.survivors) for report in reports])
    assert results[0] == results[1] and len(results[0]) > 30


def test_prompt_logprobs():
    model, text = td.backends.from_function(wide_row, V), [1, 3000, 2, 77, 5]
    expected, forward = td.prompt_logprobs(model, text, 2), model.forward_batch
    model.forward_batch = lambda feeds: td.DeviceLogits(torch.tensor(np.array(forward(feeds))))
    for ours, theirs in zip(td.prompt_logprobs(model, text, 2)[1:], expected[1:], strict=True):
        assert ours.top_tokens == theirs.top_tokens
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)

"""`survivors=True`, wherever logprobs are reported."""

import pickle

import pytest
import tokendraw as td
from helpers import hashed_row, hashing_model, sampler

ROW, FIELDS = hashed_row([1]), {"top_k": 6, "min_p": 0.05, "logit_bias": {3: 1}}


@pytest.mark.parametrize("mode", ["raw", "adjusted", "final"])
def test_every_call_lists_them_and_changes_nothing_else(mode):
    def fresh():
        return sampler([1], **FIELDS)

    options, settings = {"mode": mode, "survivors": True}, td.Settings(**FIELDS)
    plain = fresh().sample_with_logprobs(ROW, 0, mode)
    reports = [
        fresh().sample_with_logprobs(ROW, 0, **options),
        fresh().verify([ROW], [], **options).logprobs[0],
        td.sample_batch([fresh()], [ROW], **options)[1][0],
        td.verify_batch([fresh()], [ROW], [[]], logprobs=0, **options)[0].logprobs[0],
        *td.generate(
            hashing_model(), [1], settings, 1, 1, logprob_mode=mode, survivors=True
        ).logprobs,
    ]
    expected = sorted(fresh().distribution(ROW).tokens.tolist())
    assert 1 < len(expected) < 24 and plain.survivors is None
    for report in [*reports, pickle.loads(pickle.dumps(reports[0]))]:
        assert (report.token, report.survivors) == (plain.token, expected)
        assert report.logprob == pytest.approx(plain.logprob)

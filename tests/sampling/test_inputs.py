"""Logits, masks and ids as hosts hold them, and what is refused."""

import array
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import tokendraw as td
import torch
from helpers import bitmask, hashed_row, inf, log_softmax, row, sampler
from hypothesis import given
from hypothesis import strategies as st

# Every format holds these exactly.
VALUES = (np.random.default_rng(0).integers(-40, 40, 333) / 8).astype(np.float32)


class DlpackOnly:
    def __init__(self, source):
        self.__dlpack__ = source.__dlpack__


class OldDlpack:
    def __init__(self, source):
        self.__dlpack__ = lambda: source.__dlpack__()


def unaligned(values):
    return np.frombuffer(bytearray(1) + values.tobytes(), values.dtype, offset=1)


def layouts():
    for dtype in (np.float32, np.float16, np.float64, ml_dtypes.bfloat16, ">f4"):
        values = VALUES.astype(dtype)
        yield from (
            values,
            values[None],
            np.repeat(values, 3)[::3],
            values[::-1].copy()[::-1],
            unaligned(values),
        )
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
        tensor = torch.tensor(VALUES).to(dtype)
        strided = torch.stack([tensor, tensor], 1)[:, 1]
        yield from (
            tensor,
            tensor[None],
            strided,
            tensor.clone().requires_grad_(),
            DlpackOnly(tensor),
            DlpackOnly(strided),
            OldDlpack(tensor),
        )
    yield from (
        array.array("f", VALUES),
        memoryview(VALUES).toreadonly(),
        VALUES.tolist(),
        DlpackOnly(unaligned(VALUES)),
    )


def test_every_layout_gives_the_same_distribution():
    expected = sampler(top_p=0.9).distribution(VALUES)
    for logits in layouts():
        assert sampler(top_p=0.9).distribution(logits) == expected
        assert (
            sampler().sample(logits)
            == td.sample_batch([sampler()], [logits])[0]
            == sampler().sample(VALUES)
        )


def test_tables_of_every_layout():
    table = np.stack([VALUES, VALUES[::-1]])
    expected = td.logprobs(table, [3, 4])
    assert expected == pytest.approx([log_softmax(table[0])[3], log_softmax(table[1])[4]], abs=1e-6)
    tensor = torch.tensor(table).bfloat16()
    for logits in (
        np.asfortranarray(table),
        table[None],
        list(table),
        tensor,
        DlpackOnly(tensor),
        memoryview(table),
        table.tolist(),
    ):
        assert td.logprobs(logits, torch.tensor([3, 4])).tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_row_is_neither_copied_nor_changed(dtype):
    logits, subject = (
        np.resize(VALUES, 100_000).astype(dtype),
        sampler([5], repeat_penalty=2, logit_bias={1: 3}),
    )
    before = logits.tobytes()
    tracemalloc.start()
    subject.sample(logits)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000 and logits.tobytes() == before


def test_float64_beyond_float32_stays_finite():
    assert sampler(temperature=0).sample(np.array([-1e300, 1e300, 0])) == 1


@given(st.lists(st.booleans(), min_size=1, max_size=333).filter(any), st.integers(0, 2**64 - 1))
def test_a_mask_or_ids_is_as_minus_infinity_elsewhere(allowed, seed):
    allowed = np.pad(allowed, (0, 333 - len(allowed)))
    subject, ids = sampler(seed=seed, top_p=0.9), np.flatnonzero(allowed)[::-1]
    expected = subject.fork().sample(np.where(allowed, VALUES, -inf))
    words, too_wide = bitmask(allowed), bitmask([*allowed, *[True] * 99])
    masks = [
        allowed,
        np.repeat(allowed, 2)[::2],
        torch.tensor(allowed),
        words,
        words.view(np.uint32)[None],
        unaligned(words),
        too_wide,
    ]
    for mask in [*masks, np.trim_zeros(words, "b"), torch.tensor(words)]:
        assert (
            subject.fork().sample(VALUES, mask)
            == subject.fork().sample(VALUES, mask, range(333))
            == expected
        )
    for given_ids in (ids, ids.tolist(), ids.astype(np.uint16), torch.tensor(ids.copy())):
        assert subject.fork().sample(VALUES[ids], ids=given_ids) == expected


def test_logprobs_in_each_mode():
    logits, allowed = hashed_row([0], 200), np.arange(200) % 7 != 0
    settings = {
        "temperature": 0.5,
        "top_k": 3,
        "logit_bias": {1: 4},
        "presence_penalty": 2,
        "prompt_counts_for": ["presence"],
    }
    subject = sampler([int(logits.argmax())], **settings)
    adjusted = np.where(allowed, logits, -inf)
    adjusted[1] += 4
    adjusted[logits.argmax()] -= 2
    final = np.where(adjusted >= np.sort(adjusted)[-3], adjusted * 2, -inf)
    for mode, expected in {"raw": logits, "adjusted": adjusted, "final": final}.items():
        report, expected = (
            subject.fork().sample_with_logprobs(logits, 5, mode, allowed),
            log_softmax(expected),
        )
        assert report.token == subject.fork().sample(logits, allowed)
        assert report.top_tokens == [
            token for token in np.argsort(-expected)[:5] if expected[token] > -inf
        ]
        assert [report.logprob, *report.top_logprobs] == pytest.approx(
            expected[[report.token, *report.top_tokens]], abs=1e-5
        )


def test_greedy_reports_the_models_own_probabilities():
    logits = hashed_row([0], 200)
    report = sampler(temperature=0, logit_bias={int(logits.argmax()): -inf}).sample_with_logprobs(
        logits, top=1000
    )
    assert report.token == np.argsort(-logits)[1] and len(report.top_tokens) == 200
    assert report.logprob == pytest.approx(log_softmax(logits)[report.token], abs=1e-6)
    assert sampler(temperature=0).sample_with_logprobs(logits, top=0, mode="final").logprob == 0


def test_raw_logprobs_over_ids_need_the_logsumexp():
    logits, subject = hashed_row([0], 200), sampler(top_k=10)
    ids = np.argsort(-logits)[:10]
    with pytest.raises(ValueError, match="logsumexp"):
        subject.sample_with_logprobs(logits[ids], ids=ids)
    whole = subject.fork().sample_with_logprobs(logits)
    part = subject.sample_with_logprobs(logits[ids], ids=ids, logsumexp=np.logaddexp.reduce(logits))
    assert (part.token, part.top_tokens) == (
        whole.token,
        whole.top_tokens,
    ) and part.logprob == pytest.approx(whole.logprob, abs=1e-5)


ROW = row(1, 2, 3)
REFUSED = [
    (TypeError, "logits", lambda s: s.sample("text")),
    (TypeError, "logits", lambda s: s.sample(None)),
    (TypeError, "logits.*int64", lambda s: s.sample(np.arange(3))),
    (TypeError, "logits.*complex", lambda s: s.sample(ROW.astype(complex))),
    (TypeError, "logits.*CPU", lambda s: s.sample(torch.zeros(3, device="meta"))),
    (ValueError, "logits", lambda s: s.sample(np.zeros(0))),
    (ValueError, r"logits.*\[2, 3\]", lambda s: s.sample(np.zeros((2, 3)))),
    (ValueError, "logits.*dimensions", lambda s: s.sample(np.zeros((2, 2, 2)))),
    (TypeError, "mask.*float", lambda s: s.sample(ROW, ROW)),
    (TypeError, "mask.*int64", lambda s: s.sample(ROW, np.array([7]))),
    (ValueError, "mask.*3.*2", lambda s: s.sample(ROW, np.ones(2, bool))),
    (ValueError, "ids.*3.*2", lambda s: s.sample(ROW, ids=[1, 2])),
    (ValueError, "ids.*twice", lambda s: s.sample(ROW, ids=[1, 2, 1])),
    (ValueError, "ids.*-1", lambda s: s.sample(ROW, ids=np.array([1, 2, -1]))),
    (TypeError, "ids", lambda s: s.sample(ROW, ids=ROW)),
    (ValueError, "mode", lambda s: s.sample_with_logprobs(ROW, mode="best")),
    (ValueError, "top", lambda s: s.sample_with_logprobs(ROW, top=-1)),
    (ValueError, "logsumexp", lambda s: s.sample_with_logprobs(ROW, logsumexp=np.nan)),
    (ValueError, "tokens.*-1", lambda s: s.accept([1, -1])),
    (ValueError, "tokens", lambda s: s.accept([1, 2**70])),
    (TypeError, "tokens", lambda s: s.accept([1, 2.0])),
    (TypeError, "tokens", lambda s: s.accept("12")),
    (ValueError, "rewind 2.*1", lambda s: s.rewind(2)),
    (ValueError, "n must", lambda s: s.rewind(-1)),
    (ValueError, "stream", lambda s: s.fork(-1)),
    (ValueError, "seed", lambda s: td.Sampler(s.settings, 2**64)),
    (TypeError, "seed", lambda s: td.Sampler(s.settings, 1.5)),
    (TypeError, "settings", lambda s: td.Sampler({"top_k": 1})),
    (TypeError, "vocabulary", lambda s: td.Sampler(s.settings, vocabulary=[b"a"])),
    (ValueError, "prompt.*3", lambda s: sampler([3], vocab_size=3)),
    (ValueError, "vocab_size 4", lambda s: sampler(vocab_size=4).sample(ROW)),
    (
        ValueError,
        "mirostat 1.*vocab_size",
        lambda s: sampler(mirostat=1).sample(ROW, ids=[0, 1, 2]),
    ),
    (ValueError, "tokens.*3", lambda s: td.logprobs(ROW[None], [3])),
    (td.LogitsError, r"rows \[1\]", lambda s: td.logprobs([ROW, ROW * np.nan], [0, 0])),
    (ValueError, "probs.*add up", lambda s: td.Distribution([0, 1], [0.5, 0.2])),
    (ValueError, "probs.*NaN", lambda s: td.Distribution([0], [np.nan])),
    (ValueError, "tokens.*twice", lambda s: td.Distribution([0, 0], [0.5, 0.5])),
    (ValueError, "u must", lambda s: td.Distribution([0], [1]).draw(1.5)),
    (ValueError, r"parents\[1\]", lambda s: td.Draft([1, 2], [-1, 1])),
    (ValueError, "parents.*2.*1", lambda s: td.Draft([1, 2], [-1])),
]


@pytest.mark.parametrize(("error", "message", "call"), REFUSED)
def test_bad_input_is_named_and_changes_nothing(error, message, call):
    subject = sampler([1])
    subject.accept([2])
    with pytest.raises(error, match=message):
        call(subject)
    assert subject.history == [1, 2]


def test_a_distribution_sorts_and_draws():
    distribution = td.Distribution([7, 3, 5, 1], [0.25, 0.25, 0.5, 0])
    assert distribution.tokens.tolist() == [5, 3, 7, 1]
    assert [distribution.draw(u) for u in (0, 0.499, 0.5, 0.75, 1)] == [5, 5, 3, 7, 7]

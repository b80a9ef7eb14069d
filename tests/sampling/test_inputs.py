"""Logits, masks and ids as hosts hold them, and what is refused."""

import array
import ctypes
import sys

import ml_dtypes
import numpy as np
import pytest
import tokendraw as td
import torch
from helpers import bitmask, hashed_row, inf, log_softmax, row, run_python, sampler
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
def test_a_row_is_not_changed(dtype):
    logits = np.resize(VALUES, 100_000).astype(dtype)
    before = logits.tobytes()
    sampler([5], repeat_penalty=2, logit_bias={1: 3}).sample(logits)
    assert logits.tobytes() == before


PEAKS = """
import pathlib, ml_dtypes, numpy as np, tokendraw as td, torch

def peak():
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])

width, kinds = 2**24, (np.float32, np.float16, ml_dtypes.bfloat16)
rows = [np.full(width, -9, kind) for kind in kinds]
rows += [torch.from_numpy(rows[0]), torch.from_numpy(rows[2].view(np.int16)).view(torch.bfloat16)]
for logits in (*rows, rows[0][::-1]):
    logits[7] = 40
    before = peak()
    assert td.Sampler(td.Settings()).sample(logits) in (7, width - 8)
    print((peak() - before) / width)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_a_contiguous_row_is_not_copied():
    """Only the process's own peak shows a copy made in Rust. A strided row proves that it does."""
    *contiguous, strided = map(float, run_python(PEAKS).split())
    assert len(contiguous) == 5 and max(contiguous) < 0.5 and strided > 3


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


class Staged:
    """Lazy rows that all come in one buffer, as from a GPU."""

    def __init__(self, rows, step=1):
        self.rows, self.buffer = rows, np.repeat(rows[0], abs(step))[::step]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.buffer[:] = self.rows[index]
        return self.buffer


@pytest.mark.parametrize("step", [1, -2])
def test_lazy_rows_may_reuse_one_buffer(step):
    table = np.stack([hashed_row([index]) for index in range(4)])
    masks = np.arange(24) % 4 != np.arange(4)[:, None]
    drawn_from = [sampler().distribution(logits) for logits in table[:3]]
    draft = table[:3].argmax(1)

    def results(held):
        return (
            td.logprobs(held(table), [0, 1, 2, 3]).tolist(),
            td.sample_batch([sampler() for _ in table], held(table), held(masks), logprobs=2)[1],
            sampler().verify(held(table), draft, drawn_from, "block", logprobs=2),
            td.verify_batch([sampler(temperature=0)], held(table), [draft], logprobs=2),
        )

    assert results(lambda rows: Staged(rows, step)) == results(lambda rows: rows)


def test_a_tensors_storage_can_still_grow():
    for dtype in (torch.float32, torch.bfloat16):
        logits, mask, ids = torch.zeros(4, dtype=dtype), torch.ones(4).bool(), torch.arange(4)
        sampler().sample(logits, mask, ids)
        assert [len(tensor.resize_(4000)) for tensor in (logits, mask, ids)] == [4000] * 3


def test_tensors_that_are_more_than_their_memory():
    negated = torch.tensor([1j, -5j, 2j]).conj().imag
    assert negated.is_neg() and sampler(temperature=0).sample(negated) == 1
    freed = torch.zeros(9)
    part = freed[3:]
    freed.untyped_storage().resize_(0)
    for tensor in (freed, part, torch.ones(3).to_sparse(), torch._efficientzerotensor(3)):
        with pytest.raises(TypeError, match="logits must"):
            sampler().sample(tensor)


def test_a_masked_array_is_refused_if_it_hides_anything():
    subject, hiding = sampler(temperature=0), np.ma.array([1.0, 9.0], mask=[False, True])
    assert subject.sample(np.ma.array([1.0, 9.0], mask=False)) == 1
    for call in (
        lambda: subject.sample(hiding),
        lambda: subject.sample(row(1, 9), hiding.astype(bool)),
        lambda: subject.accept(hiding.astype(int)),
        lambda: td.logprobs([hiding], [0]),
        lambda: td.sample_batch([subject], hiding[None], on_error="skip"),
    ):
        with pytest.raises(ValueError, match="masked array"):
            call()


def test_a_logsumexp_is_never_below_the_best_logit():
    def logprob(logsumexp):
        return sampler().sample_with_logprobs(row(60, 0), ids=[4, 5], logsumexp=logsumexp).logprob

    assert (logprob(61), logprob(59.9)) == (-1, 0)
    with pytest.raises(ValueError, match="logsumexp must be at least the best logit 60, got 8"):
        logprob(8)


class OnMetal:
    """As an `mx.array` on Apple silicon, whose export is on the Metal device by default."""

    def __init__(self, values):
        self.values = np.asarray(values)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        capsule = self.values.__dlpack__()
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        # The device's type follows the pointer to the data.
        ctypes.c_int32.from_address(tensor + 8).value = dl_device[0] if dl_device else 8
        return capsule


def test_an_array_on_metal_is_asked_for_its_view_on_the_cpu():
    logits, mask = OnMetal(row(1, 3, 2)), OnMetal([True, False, True])
    assert sampler(OnMetal([1]), temperature=0).sample(logits, mask) == 2
    assert sampler(temperature=0).sample(logits, ids=OnMetal([7, 8, 9])) == 8
    rows, masks = OnMetal(logits.values[None]), OnMetal(mask.values[None])
    assert td.sample_batch([sampler(temperature=0)], rows, masks)[0] == 2
    with pytest.raises(TypeError, match="on the CPU, got DLPack device type 8"):
        sampler().sample(OldDlpack(logits))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_a_mask_of_zeros_and_ones_is_not_read_as_bits(dtype):
    flags = (np.arange(len(VALUES)) % 3 == 0).astype(dtype)

    class Flags:
        start, forced = (lambda self, *_: self), list

        def mask(self, ahead):
            return flags

    model = td.backends.from_function(lambda _: VALUES, len(VALUES))
    for call in (
        lambda: sampler().sample(VALUES, flags),
        lambda: sampler().sample(VALUES, flags[:-9]),
        lambda: sampler().sample(VALUES[:2], flags[:2]),
        lambda: sampler(vocab_size=99).process(VALUES, flags[:99]),
        lambda: sampler().sample(td.DeviceLogits(torch.tensor(VALUES)), torch.tensor(flags)),
        lambda: sampler().sample(VALUES[:2], flags, ids=[0, 3]),
        lambda: sampler().sample(VALUES[:4], flags[:4], ids=[0, 1, 2, 3]),
        lambda: sampler(vocab_size=3).sample(VALUES[:1], flags[:3], ids=[0]),
        lambda: sampler().verify([VALUES], [], masks=[flags]),
        lambda: td.sample_batch([sampler()], [VALUES], [flags], on_error="skip"),
        lambda: td.generate(model, [1], constraint=Flags()),
        lambda: td.generate(model, [1], constraint=[Flags(), Flags()]),
    ):
        with pytest.raises(ValueError, match="all 0 or 1"):
            call()
    for other in (np.int8, np.uint8, np.int16, np.int64):
        with pytest.raises(TypeError, match="int32 bitmask or a bool array"):
            sampler().sample(VALUES, flags.astype(other))


def test_a_true_bitmask_may_hold_only_zeros_and_ones():
    words = bitmask(np.isin(np.arange(2**12), [32, 64]))
    assert set(sampler().distribution(VALUES, words).tokens) == {32, 64}
    assert set(sampler().distribution(VALUES[:3], words, [1, 32, 64]).tokens) == {32, 64}

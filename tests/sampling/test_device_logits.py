"""`DeviceLogits` gives what the whole rows give, for a few of their bytes."""

import numpy as np
import pytest
import tokendraw as td
import torch
from tokendraw._sampling import summaries

TOLERANCE = 1e-4
V = 3000
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def on_device(rows):
    return td.DeviceLogits(rows.to(DEVICE))


@pytest.fixture(params=[0.99, -0.99], ids=["sums too high", "sums too low"])
def skewed(request, monkeypatch):
    """The device's own rounding takes the last hundredth of the tolerance."""
    mass = summaries._mass
    monkeypatch.setattr(summaries, "_mass", lambda w: mass(w) * (1 + request.param * TOLERANCE))


def random_rows(rng, count, width=V):
    spread = rng.choice([0.0, 0.7, 1.2, 1.2, 2.5], size=(count, 1))
    dtype = [torch.float32, torch.bfloat16, torch.float16, torch.float64][rng.integers(4)]
    return torch.tensor(rng.exponential(size=(count, width)) * spread + 9).to(dtype)


def random_settings(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    return td.Settings(
        temperature=pick(1.0, 1.0, 0.7, 1.3, 0.0),
        top_k=pick(0, 0, 0, 1, 20),
        top_p=pick(1.0, 0.5, 0.9, 0.99),
        min_p=pick(0.0, 0.0, 0.002, 0.05),
        typical_p=pick(1.0, 1.0, 1.0, 1.0, 0.9),
        xtc_probability=pick(0.0, 0.0, 0.0, 0.5),
        mirostat=pick(0, 0, 0, 0, 0, 2),
        min_keep=pick(1, 1, 4),
        repeat_penalty=pick(1.0, 1.3, 0.8),
        dry_multiplier=pick(0.0, 0.8),
        dry_breakers=[],
        logit_bias=pick({}, {}, {5: 6.0, 9: -np.inf}),
    )


def pairs(rng, rows):
    """For each row, two equal samplers whose history holds some of its likeliest tokens."""
    prompts = [row.float().topk(40).indices[rng.integers(40, size=30)] for row in rows]
    here = [td.Sampler(random_settings(rng), int(rng.integers(2**60)), p) for p in prompts]
    return here, [sampler.fork() for sampler in here]


def random_mask(rng):
    allowed = rng.random(V) < rng.choice([0.02, 0.9])
    bits = np.packbits(np.resize(allowed, 3008), bitorder="little").view(np.int32)
    return [None, None, allowed, bits][rng.integers(4)]


def assert_near(ours, theirs):
    assert (ours.token, ours.top_tokens) == (theirs.token, theirs.top_tokens)
    expected = pytest.approx([theirs.logprob, *theirs.top_logprobs], abs=1.02 * TOLERANCE)
    assert [ours.logprob, *ours.top_logprobs] == expected


def test_a_batch_draws_the_whole_rows_tokens(skewed):
    copied = whole = 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        rows = random_rows(rng, 16)
        (here, there), masks = pairs(rng, rows), [random_mask(rng) for _ in rows]
        options = {"logprobs": [None, 0, 3, None] * 4, "threads": 1 + seed % 2}
        options["mode"] = ["raw", "adjusted", "final"][seed % 3]
        before, logits = rows.clone(), on_device(rows)
        tokens, reports = td.sample_batch(there, logits, masks, **options)
        expected, expected_reports = td.sample_batch(here, rows, masks, **options)
        assert list(tokens) == list(expected), seed
        for ours, theirs in zip(reports, expected_reports, strict=True):
            assert (ours is None) == (theirs is None)
            if ours:
                assert_near(ours, theirs)
        assert torch.equal(rows, before)
        copied, whole = copied + logits.bytes_copied, whole + rows.nbytes
    # These rows are short, flat and tied, and still many need not be copied.
    assert copied < whole


@pytest.mark.parametrize("rule", ["match", "rejection", "block"])
def test_drafts_are_verified_as_on_the_whole_rows(skewed, rule):
    accepted = 0
    for seed in range(15):
        rng = np.random.default_rng(seed)
        rows = random_rows(rng, 4 * 4)
        here, there = pairs(rng, rows[::4])
        drafts, drawn_from = [], []
        for sampler, own_rows in zip(here, rows.split(4), strict=True):
            guesser = sampler.fork(stream=seed % 2 or None)
            steps = [(guesser.distribution(row), guesser.sample(row)) for row in own_rows[:3]]
            drawn_from.append([distribution for distribution, _ in steps])
            drafts.append([token for _, token in steps])
        arguments = drafts, None if rule == "match" else drawn_from, rule
        alone = there[0].fork().verify(on_device(rows[:4]), drafts[0], drawn_from[0], rule)
        expected = td.verify_batch(here, rows, *arguments)
        assert td.verify_batch(there, on_device(rows), *arguments) == expected, seed
        assert alone == expected[0]
        accepted += sum(len(verified.path) for verified in expected)
    assert accepted > 60


def zipf_rows(count, width, dtype):
    rng = np.random.default_rng(0)
    slopes = rng.uniform(1.2, 2.5, size=(count, 1))
    ranked = -slopes * np.log(np.arange(2, width + 2))
    return torch.tensor(rng.permuted(ranked, axis=1) + 20).to(dtype)


CHAINS = {
    "greedy": ({"temperature": 0}, 1),
    "T 1": ({}, 2),
    "default": ({"top_k": 40, "top_p": 0.95, "min_p": 0.05, "temperature": 0.8}, 1),
    "top_p": ({"top_p": 0.95}, 2),
    "top_p and a penalty": ({"top_p": 0.95, "repeat_penalty": 1.2}, 2),
    "min_p": ({"min_p": 0.05}, 1),
    "top_k": ({"top_k": 20, "repeat_penalty": 1.2, "dry_multiplier": 0.8, "dry_breakers": []}, 1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("chain", CHAINS)
def test_common_chains_copy_little_in_few_transfers(chain, dtype):
    rows, (fields, transfers) = zipf_rows(32, 50_000, dtype), CHAINS[chain]
    prompts = rows.float().topk(400).indices[:, ::4]
    here = [td.Sampler(td.Settings(**fields), seed, p) for seed, p in enumerate(prompts)]
    there, logits = [sampler.fork() for sampler in here], on_device(rows)
    assert list(td.sample_batch(there, logits)) == list(td.sample_batch(here, rows))
    assert logits.transfers == transfers
    assert 0 < logits.bytes_copied < 0.03 * rows.nbytes


def hard_rows(rng, width):
    """Ties, a flat row, the best tokens at either end, and a row mostly at -inf."""
    rows = zipf_rows(6, width, torch.float32)
    rows[0] = rows[0].round()
    rows[1] = 3
    rows[2], rows[3] = rows[2].sort().values, rows[3].sort(descending=True).values
    rows[4, rng.random(width) < 0.99] = -np.inf
    rows[4, -1] = 9
    return rows


def hard_masks(rng, rows):
    yield None
    for share in (0.002, 0.1, 0.9):
        yield (rng.random(rows.shape) < share) | (np.arange(rows.shape[1]) == rows.shape[1] - 1)
    yield (rows.float() < rows.float().topk(150).values[:, -1:].clamp(min=10)).numpy()


@pytest.mark.parametrize("width", [127, 1280, 4097, 6399])
@pytest.mark.parametrize("chain", CHAINS)
def test_hard_rows_give_the_whole_rows_tokens(skewed, chain, width):
    rng = np.random.default_rng(width)
    rows = hard_rows(rng, max(width, 150))[:, -width:].to([torch.half, torch.bfloat16][width % 2])
    # The padding holds the highest logits, and a NaN.
    padded = torch.cat([rows, torch.tensor([[50, np.nan, 60]] * 6, dtype=rows.dtype)], 1)
    settings = td.Settings(**CHAINS[chain][0], vocab_size=width)
    for masks in hard_masks(rng, rows) if width > 150 else [None]:
        here = [td.Sampler(settings, int(rng.integers(2**60))) for _ in rows]
        there = [sampler.fork() for sampler in here]
        for tensor in (rows, padded, rows.T.contiguous().T):
            expected = td.sample_batch(here, rows, masks)
            assert list(td.sample_batch(there, on_device(tensor), masks)) == list(expected)


@pytest.mark.parametrize("share", [0.002, 0.1, 0.9])
@pytest.mark.parametrize("chain", ["default", "T 1", "top_p"])
def test_a_mask_of_any_density_copies_little(chain, share):
    rows = zipf_rows(16, 50_000, torch.float32)
    masks = np.random.default_rng(0).random(rows.shape) < share
    here = [td.Sampler(td.Settings(**CHAINS[chain][0]), seed) for seed in range(16)]
    there, logits = [sampler.fork() for sampler in here], on_device(rows)
    assert list(td.sample_batch(there, logits, masks)) == list(td.sample_batch(here, rows, masks))
    assert logits.bytes_copied < 0.03 * rows.nbytes


def test_a_few_rows_of_many_are_picked_out():
    rows = zipf_rows(12, 5000, torch.float32)
    # The penalty empties the first head of this row alone, so only it is asked for again.
    here = [td.Sampler(td.Settings(top_k=20, presence_penalty=30), seed) for seed in range(12)]
    here[0].accept(rows[0].topk(300).indices)
    there, logits = [sampler.fork() for sampler in here], on_device(rows)
    assert list(td.sample_batch(there, logits)) == list(td.sample_batch(here, rows))
    assert logits.transfers == 2 and logits.bytes_copied < rows[0].nbytes * 1.2


@pytest.mark.parametrize("token", [0, 1500, V - 1])
@pytest.mark.parametrize("share", [None, 0.002, 0.1, 0.9])
def test_nan_is_an_error_wherever_it_lies(token, share):
    rows = zipf_rows(1, V, torch.bfloat16)
    rows[0, token] = np.nan
    mask = share and (np.random.default_rng(0).random(V) < share) & (np.arange(V) != token)
    with pytest.raises(td.LogitsError, match=f"NaN for token {token}"):
        td.Sampler(td.Settings(top_k=5)).sample(on_device(rows), mask)


def test_a_drafts_rows_and_their_logprobs_come_in_one_transfer():
    rows = zipf_rows(5, 50_000, torch.float32)
    draft, logits = rows.argmax(1)[:4].tolist(), on_device(rows)
    verified = td.Sampler(td.Settings(temperature=0)).verify(logits, draft, logprobs=5)
    assert (verified.path, logits.transfers) == ([0, 1, 2, 3], 1)
    assert logits.bytes_copied < 0.01 * rows.nbytes


def test_logprobs_and_recycling_read_summaries(skewed):
    rows = zipf_rows(3, 20_000, torch.bfloat16)
    logits = on_device(rows)
    expected = pytest.approx(td.logprobs(rows, [5, 6, 7]), abs=1.02 * TOLERANCE)
    assert td.logprobs(logits, [5, 6, 7]) == expected
    drafts = []
    for source in (rows, logits):
        request = td.Drafter(20_000).start([1, 2, 3])
        request.observe([4, 5], source)
        request.accept([4])
        drafts.append(request.propose(8).tokens)
    assert drafts[0] == drafts[1] != []
    assert logits.transfers == 2 and logits.bytes_copied < 0.02 * rows.nbytes


def test_a_host_batch_with_drafts_gives_the_same_texts(skewed):
    table = zipf_rows(50, 5000, torch.float32)
    settings = [td.Settings(temperature=0), td.Settings(top_p=0.9), td.Settings(repeat_penalty=1.1)]

    def run(wrap):
        batch, texts, accepted = td.Batch(5000, drafter=td.Drafter(5000)), {}, 0
        for seed, each in enumerate(settings * 2):
            texts[batch.add([seed], each, seed, max_tokens=40)] = []
        while len(batch):
            step = batch.propose(max_nodes=20, tree=True)
            last = [[f[-1], *d.tokens] for f, d in zip(step.feed, step.drafts, strict=True)]
            for output in batch.verify(step, wrap(table[np.concatenate(last) % 50])):
                assert output.error is None
                texts[output.request] += output.tokens
                accepted += len(output.path)
        return list(texts.values()), accepted

    texts, accepted = run(on_device)
    assert (texts, accepted) == run(lambda rows: rows)
    assert accepted > 20


def test_requests_that_share_a_row_and_a_seed_at_two_temperatures():
    row = torch.tensor(np.random.default_rng(72).normal(size=(1, 32_000))).float()
    model = td.backends.from_function(print, 32_000)
    model.forward_batch = lambda feeds: on_device(row)
    settings = [td.Settings(temperature=temperature, top_p=0.8) for temperature in (1, 1.5)]
    results = td.Engine(model, speculate="off").generate([[1, 2, 3]] * 2, settings, [72, 72], 1)
    expected = [[td.Sampler(each, 72, [1, 2, 3]).sample(row)] for each in settings]
    assert [result.tokens for result in results] == expected == [[5601], [5601]]


class Elsewhere(torch.Tensor):
    """Stands for a tensor on a GPU."""

    is_cpu = False

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_a_tensor_off_the_cpu_is_wrapped_unasked():
    rows = zipf_rows(2, V, torch.float32)
    away = rows.as_subclass(Elsewhere)

    def samplers():
        return [td.Sampler(td.Settings(top_p=0.9), seed) for seed in (1, 2)]

    expected = list(td.sample_batch(samplers(), rows))
    assert list(td.sample_batch(samplers(), away)) == expected
    assert list(td.sample_batch(samplers(), [away[0], on_device(rows[1])])) == expected
    assert samplers()[0].sample(away[0]) == samplers()[0].sample(away[None, :1]) == expected[0]
    assert np.array_equal(samplers()[0].process(away[0]), samplers()[0].process(rows[0]))
    ids = np.arange(V)[::-1]
    assert samplers()[0].sample(away[0], ids=ids) == samplers()[0].sample(rows[0], ids=ids)


def test_each_call_reads_the_tensor_anew_at_any_stride():
    rows = torch.zeros(V, 2, requires_grad=True)
    logits, sampler = td.DeviceLogits(rows.T[:1]), td.Sampler(td.Settings(temperature=0))
    for best in (7, 2000):
        rows.data[best, 0] = best
        assert sampler.sample(logits) == best
    assert f"{logits.transfers} transfers" in repr(logits)
    assert len(logits) == 1 and torch.equal(logits[0], rows[:, 0])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_value_is_an_error_even_where_it_is_masked(value):
    rows, mask = zipf_rows(3, V, torch.float32), np.arange(V) != 77
    rows[1, 77] = value
    samplers = [td.Sampler(td.Settings(top_k=5), seed) for seed in range(3)]
    with pytest.raises(td.LogitsError, match="token 77") as caught:
        td.sample_batch(samplers, on_device(rows), [mask] * 3)
    assert caught.value.rows == [1] and [sampler.position for sampler in samplers] == [0] * 3
    tokens = td.sample_batch(samplers, on_device(rows), on_error="skip")
    assert list(tokens < 0) == [False, True, False]
    padded = td.Sampler(td.Settings(temperature=0, vocab_size=77))
    assert padded.sample(on_device(rows[1])) == rows[1, :77].argmax()


def test_a_device_that_fails_changes_no_sampler(monkeypatch):
    rows = zipf_rows(8, V, torch.float32)
    samplers = [td.Sampler(td.Settings(temperature=t), 1) for t in (0, 2.0) * 4]
    logits, first = on_device(rows), td.DeviceLogits._to_host

    def second_fails(self, tensor):
        if self.transfers:
            raise MemoryError("the device is full")
        return first(self, tensor)

    monkeypatch.setattr(td.DeviceLogits, "_to_host", second_fails)
    with pytest.raises(MemoryError, match="the device is full"):
        td.sample_batch(samplers, logits, on_error="skip")
    assert [sampler.position for sampler in samplers] == [0] * 8


@pytest.mark.parametrize(
    ("tensor", "error", "message"),
    [
        (np.zeros(4), TypeError, "torch tensor, got ndarray"),
        (torch.zeros(4, dtype=torch.int64), TypeError, "float32.*got torch.int64"),
        (torch.zeros(4, device="meta"), TypeError, "on meta"),
        (torch.zeros(4).to_sparse(), TypeError, "dense"),
        (torch.zeros(2, 2, 4), ValueError, r"shape \[2, 2, 4\]"),
        (torch.zeros(2, 4), ValueError, "one row"),
        (torch.zeros(0), ValueError, "from 1 to"),
    ],
)
def test_a_wrong_tensor_is_refused(tensor, error, message):
    with pytest.raises(error, match=message):
        td.Sampler(td.Settings()).sample(td.DeviceLogits(tensor))

"""The chains, reports and rules that are one step off the headline, each beside NumPy's `max`."""

import corpus
import numpy as np
import pytest
import tokendraw as td
import torch
from test_sampling import V, bitmask, in_turns
from transformers.generation.utils import _speculative_sampling

DEFAULT = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
HOT = {"temperature": 1.5, "top_p": 0.95}
LONG = 100_000


def draw(sampler, row):
    return sampler.sample(row)


def report(mode, mask=None):
    return lambda sampler, row: sampler.sample_with_logprobs(row, 5, mode, mask)


CASES = {
    "T 1.5, top_p 0.95": (HOT, draw),
    "dynamic temperature": ({"dynatemp_range": 0.5}, draw),
    "top_n_sigma 2": ({"top_n_sigma": 2.0}, draw),
    "eta 0.0003": ({"eta_cutoff": 3e-4}, draw),
    "epsilon 0.0003": ({"epsilon_cutoff": 3e-4}, draw),
    "top_p 0.95, XTC always": ({"top_p": 0.95, "xtc_probability": 1.0}, draw),
    "top_p 0.95, min_keep 5": ({"top_p": 0.95, "min_keep": 5}, draw),
    "top_p 0.95, min_p 0.05, min_keep 5": ({"top_p": 0.95, "min_p": 0.05, "min_keep": 5}, draw),
    "raw logprobs, mask": (DEFAULT, report("raw", bitmask(0.9))),
    "adjusted logprobs, mask": (DEFAULT, report("adjusted", bitmask(0.9))),
    "final logprobs, T 1.5, top_p 0.95": (HOT, report("final")),
    "adaptive target": ({"adaptive_target": 0.3}, draw),
}


def numpy_max(measure, case, rows):
    buffer = np.zeros(V, np.float32)

    def prepare(step):
        buffer[:] = rows[step % len(rows)]
        return (buffer,)

    measure(case, "numpy max", np.ndarray.max, prepare, 650)


@in_turns("tokendraw", "numpy max")
@pytest.mark.parametrize("case", CASES)
def test_case(measure, data, case, who):
    rows, buffer = corpus.resized_rows(data, V), np.zeros(V, np.float32)
    if who == "numpy max":
        return numpy_max(measure, case, rows)
    fields, run = CASES[case]
    sampler = td.Sampler(td.Settings(**fields), seed=1)

    def prepare(step):
        buffer[:] = rows[step % len(rows)]
        return sampler, buffer

    measure(case, who, run, prepare, 650)


@in_turns("plain", "marked")
@pytest.mark.parametrize("chain", ["T 1", "default"])
def test_watermark(measure, data, chain, who):
    rows, buffer = corpus.resized_rows(data, V), np.zeros(V, np.float32)
    watermark = td.Watermark(bytes(32)) if who == "marked" else None
    settings = td.Settings(**DEFAULT if chain == "default" else {})
    sampler = td.Sampler(settings, 1, watermark=watermark)

    def prepare(step):
        buffer[:] = rows[step % len(rows)]
        # A context that has occurred costs less, so each one is made new.
        sampler.accept([step])
        return sampler, buffer

    measure(f"{chain}, {who}", "tokendraw", draw, prepare, 1300)


def by_transformers(row, draft_row, _):
    """What its assisted generation does for one node, with the draft's own draw."""
    rows, draft_row = torch.from_numpy(np.stack([row, row]))[None], torch.from_numpy(draft_row)
    token = torch.multinomial(draft_row.softmax(0), 1)
    return _speculative_sampling(token[None], draft_row[None, None], 1, rows)


def by_numpy(row, draft_row, u):
    p, q = (np.exp(each - each.max()) for each in (row, draft_row))
    p, q = p / p.sum(), q / q.sum()
    token = min(np.searchsorted(q.cumsum(), u), V - 1)
    if (u * 1e3) % 1 < p[token] / q[token]:
        return token
    sums = np.maximum(p - q, 0).cumsum()
    return np.searchsorted(sums, (u * 1e6) % 1 * sums[-1])


@in_turns("tokendraw", "numpy max", "transformers", "plain NumPy")
@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_sampled_draft(measure, data, rule, who):
    """One node: the draft's distribution and draw, and the verdict on it."""
    rows, case = corpus.resized_rows(data, V), f"{rule}, one node"
    if who == "numpy max":
        return numpy_max(measure, case, rows)
    target, drafter = (td.Sampler(td.Settings(), seed) for seed in (1, 2))
    # The draft's logits are the target's with noise, which rejects about a third of the nodes.
    noise = np.random.default_rng(3).standard_normal((7, V), np.float32)

    def run(row, draft_row, u):
        distribution = drafter.distribution(draft_row)
        return target.verify([row, row], [distribution.draw(u)], [distribution], rule, 1)

    def prepare(step):
        row = rows[step % len(rows)].copy()
        return row, row + noise[step % 7], td.uniform(3, step)

    peers = {"transformers": by_transformers, "plain NumPy": by_numpy}
    if who == "tokendraw" or rule == "rejection":
        measure(case, who, peers.get(who, run), prepare, 130)


@in_turns("tokendraw", "numpy max")
@pytest.mark.parametrize("text", ["a loop of 1", "a loop of 50", "allowed length 0"])
def test_dry(measure, data, text, who):
    """A draw, and then the text's own next token in its place."""
    rows, case = corpus.resized_rows(data, V), f"DRY over {LONG:,}: {text}"
    if who == "numpy max":
        return numpy_max(measure, case, rows)
    tokens = corpus.shuffled_ids(V)[corpus.long_text(data, LONG + 1000)]
    is_loop = text.startswith("a loop")
    tokens = np.resize(tokens[: int(text.split()[-1])], len(tokens)) if is_loop else tokens
    dry = {"dry_multiplier": 0.8, "dry_allowed_length": 2 * is_loop, "dry_window": None}
    sampler = td.Sampler(td.Settings(**DEFAULT, **dry, dry_breakers=[]), 1, tokens[:LONG])
    buffer = np.zeros(V, np.float32)

    def run(row, token):
        sampler.sample(row)
        sampler.rewind(1)
        sampler.accept([token])

    def prepare(step):
        buffer[:] = rows[step % len(rows)]
        return buffer, int(tokens[LONG + step])

    measure(case, who, run, prepare, 130)

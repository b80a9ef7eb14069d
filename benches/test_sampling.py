"""One token from one row, beside llama.cpp, transformers and NumPy's `max`."""

import corpus
import ml_dtypes
import numpy as np
import pytest
import tokendraw as td
import torch
from peers import LlamaCpp, Transformers

V = 151_936
HISTORY = 32_768
PLAIN = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
DEFAULT = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
DRY = {"dry_multiplier": 0.8, "dry_penalty_last_n": HISTORY, "dry_sequence_breakers": []}
CHAINS = {
    "greedy": DEFAULT | {"temperature": 0.0},
    "default": DEFAULT,
    "min_p 0.05": PLAIN | {"min_p": 0.05},
    "T 1": PLAIN,
    "top_p 0.95": PLAIN | {"top_p": 0.95},
    "typical 0.9": PLAIN | {"typical_p": 0.9},
    "mirostat 2": PLAIN | {"mirostat": 2},
    "repeat, DRY, default": DEFAULT | DRY | {"repeat_penalty": 1.1},
}


class Tokendraw:
    def __init__(self, params, vocab_size, history, dtype=np.float32):
        self.sampler = td.Sampler(td.Settings.from_llamacpp(params), seed=1, prompt=history)
        self.run, self.buffer = self.sampler.sample, np.zeros(vocab_size, dtype)
        self.position = len(history)

    def accept(self, token):
        """Puts the text's own next token in place of the one that was drawn."""
        self.sampler.rewind(self.sampler.position - self.position)
        self.sampler.accept([token])
        self.position += 1

    def prepare(self, row):
        self.buffer[:] = row
        return (self.buffer,)


class NumpyMax(Tokendraw):
    def __init__(self, params, vocab_size, history):
        super().__init__({}, vocab_size, ())
        self.run = np.ndarray.max


WHO = {
    "tokendraw": Tokendraw,
    "llama.cpp": LlamaCpp,
    "transformers": Transformers,
    "numpy max": NumpyMax,
}


@pytest.fixture(scope="module", autouse=True)
def one_thread(data):
    corpus.real_rows(data)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def in_turns(*names):
    """A machine's speed drifts, so each subject of a case is timed in several short turns."""
    return pytest.mark.parametrize("who", names * 5)


def compare(measure, data, case, who, params, rows, *, extra=(), method=None, **options):
    has_history = "repeat_penalty" in params
    text = corpus.shuffled_ids(rows.shape[1])[corpus.long_text(data, HISTORY + 3000)]
    subject = WHO[who](params, rows.shape[1], text[:HISTORY] if has_history else (), **options)

    def prepare(step):
        if has_history:
            subject.accept(text[HISTORY + step])
        return (*subject.prepare(rows[step % len(rows)]), *extra)

    rounds = {"llama.cpp": 130, "transformers": 65}.get(who, 1300)
    measure(case, who, getattr(subject.sampler, method) if method else subject.run, prepare, rounds)


@in_turns(*WHO)
@pytest.mark.parametrize("chain", CHAINS)
def test_chain(measure, data, chain, who):
    compare(measure, data, chain, who, CHAINS[chain], corpus.resized_rows(data, V))


@in_turns("tokendraw", "llama.cpp")
@pytest.mark.parametrize("chain", list(CHAINS)[:-1])
@pytest.mark.parametrize("shape", ["flat", "ascending", "unresized"])
def test_other_rows(measure, data, shape, chain, who):
    rows = {
        "flat": np.zeros((1, V)),
        "ascending": np.linspace(-10, 10, V)[None],
        "unresized": corpus.real_rows(data),
    }[shape]
    compare(measure, data, f"{shape}: {chain}", who, CHAINS[chain], rows.astype(np.float32))


@in_turns("tokendraw", "numpy max")
@pytest.mark.parametrize("chain", ["default", "top_p 0.95", "typical 0.9"])
@pytest.mark.parametrize("vocab_size", [32_000, 262_144])
def test_vocabulary(measure, data, vocab_size, chain, who):
    compare(
        measure,
        data,
        f"vocabulary {vocab_size}: {chain}",
        who,
        CHAINS[chain],
        corpus.resized_rows(data, vocab_size),
    )


def allowed(share):
    return np.random.default_rng(2).random(V) < share


def bitmask(share):
    return np.packbits(allowed(share), bitorder="little").view(np.int32)


FURTHER = {
    "sparse bitmask": {"extra": [bitmask(0.001)]},
    "dense bitmask": {"extra": [bitmask(0.9)]},
    "dense bool mask": {"extra": [allowed(0.9)]},
    "top-5 logprobs": {"method": "sample_with_logprobs"},
    "bfloat16": {"dtype": ml_dtypes.bfloat16},
    "float16": {"dtype": np.float16},
}
PENALTIES = {
    "repeat_penalty": 1.1,
    "frequency_penalty": 0.01,
    "presence_penalty": 0.1,
    "repeat_last_n": -1,
}
PENALISED = {name: CHAINS[name] | PENALTIES for name in ("default", "T 1", "top_p 0.95")} | {
    "T 1, raising logits": PLAIN | PENALTIES | {"presence_penalty": -0.1}
}


@in_turns("tokendraw", "numpy max")
@pytest.mark.parametrize("case", FURTHER)
def test_further(measure, data, case, who):
    options = FURTHER[case] if who == "tokendraw" else {}
    compare(measure, data, case, who, DEFAULT, corpus.resized_rows(data, V), **options)


@in_turns("tokendraw", "numpy max")
@pytest.mark.parametrize("chain", PENALISED)
def test_whole_history(measure, data, chain, who):
    case = f"penalties over 32,768: {chain}"
    compare(measure, data, case, who, PENALISED[chain], corpus.resized_rows(data, V))


@in_turns("tokendraw", "numpy max")
@pytest.mark.parametrize("threads", [1, 2])
def test_batch(measure, data, threads, who):
    # Four batches in turn are far more than the cache holds.
    batches = [corpus.resized_rows(data, V)[:64].copy() for _ in range(4)]
    samplers = [td.Sampler(td.Settings.from_llamacpp(DEFAULT), seed) for seed in range(64)]
    case = f"batch of 64, threads={threads}"
    if who == "numpy max":
        return measure(case, who, np.ndarray.max, lambda step: (batches[step % 4],), 60)
    arguments = None, None, threads
    measure(case, who, td.sample_batch, lambda step: (samplers, batches[step % 4], *arguments), 60)

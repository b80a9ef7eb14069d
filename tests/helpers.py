"""Small things that many tests use."""

import math
import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import tokendraw as td
from scipy import stats

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parent.parent
LLAMA_CPP_SOURCE = ROOT / "target" / "llama.cpp" / "source"
GREEDY = td.Settings(temperature=0)
inf = float("inf")


def row(*values, dtype=np.float32):
    return np.array(values, dtype)


def sampler(prompt=(), seed=1, **settings):
    return td.Sampler(td.Settings(**settings), seed, prompt)


def probs(distribution):
    return dict(zip(distribution.tokens.tolist(), distribution.probs.tolist(), strict=True))


def bitmask(allowed):
    padded = np.pad(np.asarray(allowed, bool), (0, -len(allowed) % 32))
    return np.packbits(padded, bitorder="little").view(np.int32)


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits)


def mix(key, counter):
    """The manual's noise function, down to `noise`."""
    z = (key + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def key(seed, purpose, position):
    return mix(mix(mix(0, seed), purpose), position)


def unit(bits):
    return ((bits >> 12) + 0.5) / 2**52


def noise(seed, position, token):
    bits = mix(key(seed, 0, position), token // 128)
    own = 0 if bits % 128 == token % 128 else unit(mix(key(seed, 1, position), token))
    return -math.log(1 - unit(bits)) / 128 - math.log(1 - own)


def hashed_row(tokens, vocab_size=24, context=None, spread=3.0):
    """A row that depends on the last `context` tokens, or on every one."""
    seen = tokens[-context:] if context else tokens
    rng = np.random.default_rng(zlib.crc32(np.array(seen, np.int64).tobytes()))
    return rng.normal(0, spread, vocab_size).astype(np.float32)


def hashing_model(vocab_size=24, context=None, **options):
    return td.backends.from_function(
        lambda tokens: hashed_row(tokens, vocab_size, context), vocab_size, **options
    )


def scripted_model(next_token, vocab_size, **options):
    """A model that is all but sure of `next_token(tokens)`."""

    def fn(tokens):
        logits = np.zeros(vocab_size, np.float32)
        logits[next_token(tokens)] = 30
        return logits

    return td.backends.from_function(fn, vocab_size, **options)


def watch_passes(model, watch):
    """Gives the model one sequence, and calls `watch(feed)` before each of its passes."""
    forward, model.max_sequences = model.forward_batch, 1
    model.forward_batch = lambda feeds: (watch(*feeds), forward(feeds))[1]


def assert_fits(counts, expected):
    """A chi-square test. Cells that expect under five are pooled."""
    counts, expected = np.asarray(counts, float), np.asarray(expected) * np.sum(counts)
    assert not counts[expected == 0].any()
    rare = expected < 5
    if expected[rare].sum() > 0:
        counts, expected = (
            np.append(cells[~rare], cells[rare].sum()) for cells in (counts, expected)
        )
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-4


def run_python(code, *, data=None, **environment):
    """Runs code in a new process that can import the tests' modules, and returns what it prints."""
    paths = filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment
    done = subprocess.run(
        [sys.executable, "-c", code], input=data, capture_output=True, env=environment, timeout=300
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


def chat(model, text):
    messages = [{"role": "user", "content": text}]
    return model.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def output_seeds(seed, count):
    """Those that the outputs of one call derive from its seed."""
    model = td.backends.from_function(lambda _: [0.0], 1)
    return [result.seed for result in td.Engine(model).generate([[0]] * count, None, seed, 0)]

"""Our own time between two passes: a batch's step, and a stream's on a backend that takes none."""

import itertools
import json
import random
import re

import corpus
import numpy as np
import pytest
import tokendraw as td
from transformers import AutoTokenizer

V, REQUESTS = 151_936, 64
DEFAULT = td.Settings.from_llamacpp({}, eos_tokens=())
STOPS = ["\n\nUser:", "<|endofturn|>", "### Instruction", "</answer>"]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(corpus.MODEL)


@pytest.mark.parametrize("who", ["tokendraw", "numpy max"] * 5)
@pytest.mark.parametrize("nodes", [0, 256])
def test_batch_step(measure, data, tokenizer, nodes, who):
    # The rows of several steps in turn are far more than the cache holds.
    rows, text = corpus.resized_rows(data, V), corpus.long_text(data, 200 * REQUESTS)
    tables = [np.resize(np.roll(rows, turn, 0), (REQUESTS + nodes, V)) for turn in range(4)]
    batch = td.Batch(V, tokenizer, drafter=td.Drafter(V) if nodes else None)
    for seed, prompt in enumerate(text[: 200 * REQUESTS].reshape(REQUESTS, -1)):
        batch.add(prompt, DEFAULT, seed, 10**6, stop=STOPS)

    def step(logits):
        step = batch.propose(nodes, tree=True)
        return [output.text for output in batch.verify(step, logits[: step.rows])]

    run = step if who == "tokendraw" else np.ndarray.max
    measure(f"a step of 64 requests, {nodes} nodes", who, run, lambda turn: (tables[turn % 4],), 40)


@pytest.mark.parametrize("form", ["dict", "JSON"])
def test_parse_and_add(measure, data, tokenizer, form):
    body = {"model": "any", "prompt": corpus.long_text(data, 100)[:100].tolist(), "stream": True}
    body |= {"temperature": 0.7, "top_p": 0.9, "max_tokens": 256, "seed": 1, "stop": STOPS[:1]}
    body, batch = body if form == "dict" else json.dumps(body), td.Batch(V, tokenizer)

    def add():
        batch.cancel(batch.add(**td.parse_request(body, "openai").arguments))

    measure(f"parsing and adding a request, from {form}", "tokendraw", add, lambda turn: (), 2000)


@pytest.mark.parametrize("length", [8000, 32_000])
@pytest.mark.parametrize("case", ["a prompt", "an output", "an output under DRY and a penalty"])
def test_export_and_restore(measure, data, tokenizer, case, length):
    text, batch = corpus.long_text(data, length)[:length].tolist(), td.Batch(V, tokenizer, ())
    fields = {"dry_multiplier": 0.8, "repeat_penalty": 1.1} if "DRY" in case else {}
    start, settings = length if case == "a prompt" else 1, td.Settings(temperature=0, **fields)
    request = batch.add(text[:start], settings, 1, 10**6, stop=[f"{s}\0" for s in STOPS])
    row = np.full((1, V), -np.inf, np.float32)
    for token in text[start:]:
        row[0, token] = 0
        batch.verify(batch.propose(), row)
        row[0, token] = -np.inf

    def move():
        batch.cancel(batch.restore(batch.export(request)))

    measure(f"moving {length} tokens of {case}", "tokendraw", move, lambda turn: (), 60)


class Instant:
    """Gives its one row for every node, whatever it is fed."""

    context_length, eos_tokens, supports = None, (), "tree"

    def __init__(self, rows, tokenizer, vocab_size=None):
        self.row, self.tokenizer = rows[0].copy(), tokenizer
        self.vocab_size = vocab_size or len(self.row)

    def forward(self, tokens, parents, wanted):
        return [self.row] * len(wanted)

    def keep(self, path):
        pass

    def truncate(self, length):
        pass


MODES = {
    "off": {"speculate": "off"},
    "auto": {"speculate": "auto"},
    "pool": {"speculate": "pool"},
    "model": {"speculate": "model", "width": 2},
    "model, block": {"speculate": "model", "width": 2, "rule": "block"},
    "ouroboros": {"speculate": "ouroboros", "width": 4},
}


@pytest.mark.parametrize("length", [2000, 100_000] * 3)
@pytest.mark.parametrize("mode", MODES)
def test_stream(measure, data, tokenizer, mode, length):
    rows = corpus.real_rows(data)
    # The draft model has less padding, which is the dearer case.
    model, draft = Instant(rows, tokenizer), Instant(rows, tokenizer, rows.shape[1] - 8)
    prompt = np.resize(corpus.long_text(data, 30_000), length)
    stream = td.stream(
        model,
        prompt,
        DEFAULT,
        0,
        10**6,
        draft_model=None if mode == "auto" else draft,
        stop=STOPS,
        **MODES[mode],
    )
    next(stream)

    def step():
        steps = stream.stats.steps
        while stream.stats.steps == steps:
            next(stream)

    def prepare(turn):
        model.row[:] = draft.row[:] = rows[turn % len(rows)]
        return ()

    measure(f"a stream's step at {length:,} tokens: {mode}", "tokendraw", step, prepare, 400)


@pytest.mark.parametrize("has_controls", [False, True] * 3)
@pytest.mark.parametrize("length", [2000, 100_000])
def test_controls(measure, benchmark, data, tokenizer, length, has_controls):
    """The stream itself writes `length` tokens first, all within one reasoning block."""
    rows, text = corpus.real_rows(data), tokenizer.decode(corpus.long_text(data, 30_000))
    settings, banned, model = DEFAULT, [], Instant(rows, tokenizer)
    if has_controls:
        settings = DEFAULT.replace(reasoning_budget=10**6, loop_repeats=20)
        # They begin as the text's own words do, so most tokens are held back, and never complete.
        words = sorted(set(re.findall(r"[A-Za-z]{3,}", text)) | {f"word {n}" for n in range(1000)})
        banned = [f"{word} \N{SNOWMAN}" for word in random.Random(0).sample(words, 1000)]
    stream = td.stream(
        model, "<think>", settings, 0, 10**6, "off", stop=STOPS, banned_strings=banned
    )
    turns = itertools.count()

    def forward(tokens, parents, wanted):
        return [rows[next(turns) % len(rows)]]

    def read(count):
        end = stream.stats.tokens + count
        while stream.stats.tokens < end:
            next(stream)

    model.forward = forward
    read(100 if benchmark.disabled else length)
    case = f"100 tokens after {length:,}: {'controls' if has_controls else 'none'}"
    measure(case, "tokendraw", read, lambda _: (100,), 40)


@pytest.mark.parametrize("turn", range(3))
def test_bare_sample(measure, data, turn):
    rows, sampler = corpus.real_rows(data), td.Sampler(DEFAULT, 0)
    row = rows[0].copy()

    def prepare(turn):
        row[:] = rows[turn % len(rows)]
        return (row,)

    measure("a bare sample of the same rows", "tokendraw", sampler.sample, prepare, 400)

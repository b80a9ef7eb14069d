"""Real text and real logits for the benchmarks."""

import functools
import json
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import tokendraw as td

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def model():
    return td.load(MODEL)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def article(data):
    """Spec-Bench's first summarization prompt, or else prose from Python's own manual."""
    if data is None:
        return topics["objects"]
    prompts = read_jsonl(data / "prompts" / "spec_bench.jsonl")
    return next(prompt["turns"][0] for prompt in prompts if prompt["category"] == "summarization")


@functools.cache
def long_text(data, count):
    """That many tokens of chats, or else of Python's manual and library."""
    if data is None:
        library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        texts = [*topics.values(), *(path.read_text(encoding="utf-8") for path in library)]
    else:
        logs = sorted((data / "replay").glob("*.jsonl"))
        texts = [entry["prompt"] + entry["response"] for log in logs for entry in read_jsonl(log)]
    tokens = []
    for text in texts:
        tokens += model().tokenizer.encode(text, verbose=False)
        if len(tokens) >= count:
            return np.array(tokens[:count])
    raise ValueError(f"there are only {len(tokens)} tokens of text")


@functools.cache
def real_rows(data):
    """The model's rows at every fourth position from 64 to 320."""
    tokens = model().tokenizer.encode(article(data))[:321]
    model().truncate(0)
    return np.array(model().forward(tokens, range(-1, len(tokens) - 1), range(64, 321, 4)))


@functools.cache
def shuffled_ids(vocab_size):
    """Where each of the model's ids lands in a resized row."""
    return np.resize(np.random.default_rng(0).permutation(vocab_size), max(vocab_size, 49_152))


@functools.cache
def resized_rows(data, vocab_size):
    """A row keeps its top 1,024 logits. The rest are resampled from its tail, at the same mass."""
    rng, rows = np.random.default_rng(1), []
    for row in real_rows(data):
        order = np.argsort(-row)
        top, tail = order[:1024], row[order[1024:]].astype(np.float64)
        filler = rng.choice(tail, vocab_size) + rng.normal(0, 0.01, vocab_size)
        places = shuffled_ids(vocab_size)[top]
        filler += np.logaddexp.reduce(tail) - np.logaddexp.reduce(np.delete(filler, places))
        filler[places[::-1]] = row[top[::-1]]
        rows.append(filler.astype(np.float32))
    return np.array(rows)

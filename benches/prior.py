"""Learns the weights with which a new drafter starts, and writes them into the core's source.

    python benches/prior.py 360M-q8_0.gguf

It learns from a model's answers to the prompts below, with their rows, and from Python's own manual
and code. No benchmark uses these. Empty the file and rebuild first, to start from nothing.
"""

import ast
import itertools
import random
import re
import struct
import sys
import sysconfig
import tempfile
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import tokendraw as td
from prompts import chat

PRIOR = Path(__file__).parent.parent / "rust/core/src/speculation/drafter/prior.bin"
# The weights, without the last ones, which go by a token's id and so hold for one tokenizer.
WEIGHTS, BY_ID = 4093, 1021
TASKS = [
    "Explain {} to a child.",
    "Write a short story that involves {}.",
    "List five facts about {}.",
    "What are the pros and cons of {}?",
    "Write an email to a colleague about {}.",
    "Make up a sum about {}, and solve it step by step.",
    "Write a Python class that models {}.",
    "Who should care about {}, and why?",
]
SUBJECTS = """volcanoes, chess, inflation, bees, railways, vaccines, jazz, solar power, libraries,
the Roman empire, marathons, coffee"""


def manual():
    pages = (re.sub(r"(?<=\S)\n *(?=\S)", " ", page) for page in topics.values())
    return [(page[:300], page[300:2500]) for page in pages if len(page) > 900]


def functions():
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
        for node in ast.parse("".join(lines)).body:
            if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) and node.body[2:]:
                middle = node.body[0].end_lineno
                yield "".join(lines[node.lineno - 1 : middle]), "".join(lines[middle : node.end_lineno])


def prompts(dice):
    subjects = re.split(r",\s", SUBJECTS)
    texts = [task.format(subject) for task in TASKS for subject in subjects]
    texts += [f"Summarise this.\n\n{page[:500]}" for _, page in dice.sample(manual(), 12)]
    code = [head + body for head, body in functions() if len(head + body) < 450]
    asks = itertools.cycle(["Add comments to this code.", "What does this code do?"])
    return texts + [f"{next(asks)}\n\n{text}" for text in dice.sample(code, 12)]


def record(model, texts, tokens=96):
    """For each text, its prompt and its steps: the draft, the top of each row, and the tokens."""
    batch, traces = td.Batch(model.vocab_size, eos_tokens=model.eos_tokens), {}
    for seed, text in enumerate(texts):
        settings = td.Settings(temperature=0.8 * (seed % 2), top_p=0.95)
        prompt = chat(model, text)
        traces[batch.add(prompt, settings, seed, tokens)] = seed, prompt, []
    while len(batch):
        step, feeds = batch.propose(2 * len(batch), tree=True), []
        for request, keep, feed, draft in zip(
            step.requests, step.keep, step.feed, step.drafts, strict=True
        ):
            sequence, lead = traces[request][0], len(feed)
            model.truncate_sequence(sequence, keep)
            parents = [*range(-1, lead - 1), *(lead + parent for parent in draft.parents)]
            wanted = range(lead - 1, len(parents))
            feeds.append(td.Feed(sequence, [*feed, *draft.tokens], parents, wanted))
        rows = np.array(model.forward_batch(feeds))
        top = np.argpartition(-rows, 16, axis=1)[:, :16]
        heads = iter(zip(top, np.take_along_axis(rows, top, 1), strict=True))
        for output, feed, draft in zip(batch.verify(step, rows), feeds, step.drafts, strict=True):
            lead = len(feed.tokens) - len(draft)
            model.keep_path(feed.sequence, [*range(lead), *(lead + node for node in output.path)])
            own = list(itertools.islice(heads, len(draft) + 1))
            traces[output.request][2].append((draft, own, output.tokens))
    return [trace[1:] for trace in traces.values()]


def teach(drafter, prompt, steps):
    request = drafter.start(prompt)
    for draft, heads, tokens in steps:
        if heads:
            rows = np.full((len(heads), drafter.vocab_size), -np.inf, np.float32)
            for row, (ids, logits) in zip(rows, heads, strict=True):
                row[ids] = logits
            request.observe(draft, rows)
        request.accept(tokens)
    request.finish()


def learn(vocab_size, logs, dice, path):
    """Most drafters serve one request, and some many. Each takes over the last one's weights."""
    td.Drafter(vocab_size).save(path)
    empty, size = path.read_bytes(), 8 * WEIGHTS
    assert empty[-12 - size : -4 - size] == struct.pack("<Q", 2 * WEIGHTS)
    for _ in range(400):
        drafter, log = td.Drafter.load(path), dice.choice(logs)
        for prompt, steps in dice.sample(log, dice.choice([1] * 14 + [4, 4, 8, 24])):
            teach(drafter, prompt, steps)
        drafter.save(path)
        weights = np.frombuffer(path.read_bytes()[-4 - size : -4], "<f4").reshape(-1, 2).copy()
        weights[-BY_ID:] = 0
        data = empty[: -4 - size] + weights.tobytes()
        path.write_bytes(data + struct.pack("<I", zlib.crc32(data)))
    return weights[:-BY_ID, 0]


def answers(model, dice):
    texts = prompts(dice)
    return [each for at in range(0, len(texts), 8) for each in record(model, texts[at : at + 8])]


def main(name):
    model, dice = td.load(name), random.Random(0)
    encode = model.tokenizer.encode
    logs = [answers(model, dice)] * 4 + [
        [(encode(prompt), [(None, None, encode(response)[:300])]) for prompt, response in pairs]
        for pairs in (manual(), functions())
    ]
    with tempfile.TemporaryDirectory() as folder:
        weights = learn(model.vocab_size, logs, dice, Path(folder) / "drafter")
    PRIOR.write_bytes(np.clip(np.round(32 * weights), -127, 127).astype(np.int8).tobytes())


if __name__ == "__main__":
    main(sys.argv[1])

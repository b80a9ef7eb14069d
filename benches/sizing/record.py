"""Records the traces that `simulate.py` replays: answers, with two models' likeliest tokens.

    python benches/sizing/record.py 360M-q8_0.gguf 135M-q8_0.gguf

The prompts are no benchmark's. Passages come from this project's own files.
"""

import sys
from pathlib import Path

import numpy as np
import tokendraw as td
from traces import TOP, TRACES, settings_of, whole_row

ROOT, TOKENS = Path(__file__).parent.parent.parent, 96
QUESTIONS = [
    "Write a short story about a lighthouse keeper who finds a map.",
    "Write a poem about the first frost.",
    "You are a ship's cook. Tell a new sailor how you run your galley.",
    "Draft a polite email that asks a landlord to mend a dripping tap.",
    "Why is the sky red at sunset?",
    "What were the main causes of the fall of Constantinople?",
    "Compare renting a flat with buying one.",
    "Give me five ideas for a rainy afternoon with two children.",
    "Who painted the ceiling of the Sistine Chapel, and when?",
    "A crate holds 24 jars. A shop sells 7 crates and 5 loose jars. How many jars is that?",
    "Solve 3x + 7 = 2x + 19, step by step.",
    "A train leaves at 9:40 and arrives at 13:15. How long is the trip? Explain.",
    "Write a Python function that merges two sorted lists.",
    "Write a SQL query for the three customers with the most orders.",
    "Write a C function that reverses a string in place.",
    "Make a JSON list of four planets, each with its name, its moons and its order from the sun.",
    "Translate into French: The market opens early, and the bread is gone by nine.",
    "Translate into English: Morgen fahren wir mit dem Zug ans Meer, wenn es nicht regnet.",
    "List the months of the year, with the number of days in each.",
    "How does a vaccine train the immune system?",
]
TASKS = [
    ("Summarise this:", "docs/randomness.md"),
    ("Summarise this in three points:", "docs/scoring.md"),
    ("Rewrite this more simply:", "docs/overview.md"),
    ("What does this page say that a user must do?", "docs/sampler.md"),
    ("Mend any spelling mistakes, and give the whole text back:", "docs/runtimes.md"),
    ("Make a table from this:", "docs/integrations.md"),
    ("Add comments to this code:", "python/tokendraw/_speculation/replay.py"),
    ("Explain this code:", "python/tokendraw/_sizes.py"),
    ("Rename the first function to load, and give the code back:", "python/tokendraw/_extras.py"),
    ("Write a test for this code:", "python/tokendraw/_signals.py"),
    ("Translate this into Python:", "rust/core/src/salt.rs"),
    ("What licence is this, and what does it allow?", "LICENSE"),
]


def likeliest(model, tokens):
    """Feeds the tokens, and returns the ids and the logits at the top of the next row."""
    row = np.array(model.forward(tokens, range(-1, len(tokens) - 1), [len(tokens) - 1])[0])
    model.keep(range(len(tokens)))
    ids = np.argsort(-row)[:TOP]
    return ids.astype(np.uint16), (row[ids] - row.max()).astype(np.float16)


def record(models, number, question):
    prompt = td.chat_tokens(models[0].tokenizer, [{"role": "user", "content": question}])
    sampler, feed, rows = td.Sampler(settings_of(number), number, prompt), prompt, []
    for model in models:
        model.truncate(0)
    text = list(prompt)
    while len(rows) < TOKENS and (not rows or feed[0] not in models[0].eos_tokens):
        rows.append([likeliest(model, feed) for model in models])
        text += (feed := [sampler.sample(whole_row(*rows[-1][0]))])
    ids, logits = ([[pair[part] for pair in row] for row in rows] for part in (0, 1))
    arrays = {"text": np.array(text, np.uint16), "ids": ids, "logits": logits}
    return {f"{name}{number}": np.array(array) for name, array in arrays.items()}


if __name__ == "__main__":
    models, arrays = [td.load(name, threads=1) for name in sys.argv[1:3]], {}
    passages = [f"{task}\n\n{(ROOT / path).read_text()[:700]}" for task, path in TASKS]
    for number, question in enumerate(QUESTIONS + passages):
        arrays |= record(models, number, question)
    np.savez_compressed(TRACES, **arrays)

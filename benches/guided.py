"""Tokens a step with a host's own draft head, and with a predicted output. No model runs.

    python benches/guided.py data/replay/*.jsonl

The head is made up: it guesses 3 tokens, each of which is right by chance. A wrong guess is a
random token or, for a "plausible" head, one that has followed the last token elsewhere in the log.
"""

import argparse
import inspect
import random
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import tokendraw as td
from corpus import MODEL
from tokendraw._cli.readers.logs import read_log
from transformers import AutoTokenizer

V, NODES, HEAD_TOKENS = 49_152, 8, 3
EDITED_MODULES = argparse, inspect, random


class KnownRows:
    """The rows of a model that is sure of `text`, made as they are read."""

    def __init__(self, text, position, draft):
        self.text, self.places = text, [position]
        for parent in draft.parents:
            self.places.append(self.places[parent + 1] + 1)

    def __len__(self):
        return len(self.places)

    def __getitem__(self, index):
        row = np.full(V, -np.inf, np.float32)
        row[self.text[self.places[index]]] = 0
        return row


def steps_for(batch, prompt, response, head=None, tree=True, **options):
    text = prompt + response
    request = batch.add(prompt, td.Settings(temperature=0), 0, len(response), **options)
    while len(batch):
        position = len(prompt) + request.stats.tokens
        drafts = {request: head(text, position)} if head else None
        step = batch.propose(NODES, tree, drafts=drafts)
        batch.verify(step, KnownRows(text, position, step.drafts[0]))
    assert request.tokens == text
    return request.stats.steps


def made_up_head(accuracy, successors=None):
    def head(text, position):
        # One position has one guess, whoever asks.
        dice, guesses = random.Random(f"{len(text)} {position}"), []
        for before, token in pairwise(text[position - 1 : position + HEAD_TOKENS]):
            others = [each for each in successors[before] if each != token] if successors else []
            wrong = dice.choice(others or range(V))
            guesses.append(token if dice.random() < accuracy else wrong)
        return guesses

    return head


def head_alone(prompt, response, head):
    text, position, steps = prompt + response, len(prompt), 0
    while position < len(text):
        is_right = [a == b for a, b in zip(head(text, position), text[position:], strict=False)]
        position, steps = position + 1 + [*is_right, False].index(False), steps + 1
    return steps


def with_heads(requests):
    tokens = sum(len(response) for _, response in requests)

    def rate(head):
        batch = td.Batch(V, drafter=td.Drafter(V))
        return tokens / sum(steps_for(batch, *request, head) for request in requests)

    successors = defaultdict(list)
    for _, response in requests:
        for before, token in pairwise(response):
            successors[before] += [token] * (len(successors[before]) < 50)
    print(f"  ours alone {(ours := rate(None)):.2f}")
    for accuracy, kind in ((0, None), (0.4, None), (0.65, None), (0.85, None), (0.65, successors)):
        head = made_up_head(accuracy, kind)
        alone = tokens / sum(head_alone(*request, head) for request in requests)
        both, label = rate(head), f"{accuracy:.0%}" + ", plausible" * bool(kind)
        print(f"  {label:16}head {alone:.2f}, both {both:.2f}: {both / max(alone, ours):.3f} times")


def edited(tokens, other, dice):
    """Every 60 tokens, 1 to 5 are inserted, deleted or replaced. New ones come from `other`."""
    result = []
    for start in range(0, len(tokens), 60):
        kind, count, place = dice.randrange(3), dice.randint(1, 5), dice.randrange(len(other) - 5)
        result += other[place : place + count] * (kind != 0)
        result += tokens[start + count * (kind != 1) : start + 60]
    return result


def with_predictions(tokenizer):
    files = [encode(tokenizer, inspect.getsource(module))[:6000] for module in EDITED_MODULES]
    pairs = [
        (file, edited(file, other, random.Random(0)))
        for file, other in zip(files, files[1:] + files[:1], strict=True)
    ]
    tokens = sum(len(answer) for _, answer in pairs)
    for tree in (True, False):
        in_prompt = sum(steps_for(td.Batch(V), *pair, tree=tree) for pair in pairs)
        predicted = sum(
            steps_for(td.Batch(V), [0], answer, tree=tree, prediction=file)
            for file, answer in pairs
        )
        both = sum(steps_for(td.Batch(V), *pair, tree=tree, prediction=pair[0]) for pair in pairs)
        print(
            f"An edit every 60 tokens, {'trees' if tree else 'chains'}: "
            f"in the prompt {tokens / in_prompt:.2f}, predicted {tokens / predicted:.2f}, "
            f"both {tokens / both:.2f}"
        )


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("logs", nargs="*", type=Path)
    parser.add_argument("--answers", type=int, default=40, help="from the start of each log")
    flags, tokenizer = parser.parse_args(), AutoTokenizer.from_pretrained(MODEL)
    with_predictions(tokenizer)
    for log in flags.logs:
        print(log.stem)
        records = list(read_log(log))[: flags.answers]
        with_heads([[encode(tokenizer, text) for text in texts] for texts in records])


if __name__ == "__main__":
    main()

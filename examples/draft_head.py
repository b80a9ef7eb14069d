"""A `Batch` that takes guesses from the host's own draft head, here a second and smaller model.

    python examples/draft_head.py [MODEL HEAD]

An MTP or EAGLE head goes in the same way: guess what follows `request.tokens`, and pass that on.
"""

import math
import sys

import tokendraw as td

MODELS = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Write a Python function that counts the vowels in a string.",
    "Why do leaves change colour in autumn?",
    "Write a short note that invites a neighbour to tea.",
    "List the first ten prime numbers, and say why 1 is not one.",
]
NODES, HEAD_TOKENS = 8, 3


class Head:
    def __init__(self, model: td.Backend) -> None:
        self.model = model
        self.cached: list[int] = []

    def next_row(self, tokens: list[int]) -> object:
        pairs = enumerate(zip(self.cached, tokens[:-1], strict=False))
        shared = min(len(self.cached), len(tokens) - 1)
        keep = next((place for place, (old, new) in pairs if old != new), shared)
        self.model.truncate(keep)
        count = len(tokens) - keep
        row = self.model.forward(tokens[keep:], range(-1, count - 1), [count - 1])[0]
        self.model.keep(range(count))
        self.cached = tokens
        return row

    def guess(self, request: td.Request) -> td.Draft:
        # The request's own noise makes the head draw what the model will, wherever the two agree.
        sampler, text, tokens, probs = request.sampler(), request.tokens, [], [1.0]
        for _ in range(HEAD_TOKENS):
            report = sampler.sample_with_logprobs(self.next_row(text + tokens), 0)
            tokens.append(report.token)
            probs.append(probs[-1] * math.exp(report.logprob))
        return td.Draft(tokens, None, probs[1:])


def answer(
    batch: td.Batch, model: td.Backend, head: Head | None, question: str, max_tokens: int
) -> td.Request:
    settings = td.Settings(temperature=0.7, top_p=0.9)
    request = batch.add([{"role": "user", "content": question}], settings, 1, max_tokens)
    while len(batch):
        drafts = {request: head.guess(request)} if head else None
        step = batch.propose(NODES, tree=True, drafts=drafts)
        (keep,), (feed,), (draft,) = step.keep, step.feed, step.drafts
        last = len(feed) - 1
        parents = [*range(-1, last), *(len(feed) + parent for parent in draft.parents)]
        model.truncate(keep)
        rows = model.forward(feed + draft.tokens, parents, range(last, len(parents)))
        (output,) = batch.verify(step, rows)
        model.keep([*range(len(feed)), *(len(feed) + node for node in output.path)])
    return request


def main(model: td.Backend, small: td.Backend, max_tokens: int = 96) -> None:
    texts = []
    for label, head in (("Our drafts alone", None), ("With the head", Head(small))):
        batch = td.Batch(model.vocab_size, model.tokenizer)
        requests = [answer(batch, model, head, question, max_tokens) for question in QUESTIONS]
        stats = [request.stats for request in requests]
        tokens, steps = sum(each.tokens for each in stats), sum(each.steps for each in stats)
        from_head = sum(each.accepted["host"] for each in stats)
        print(f"{label}: {tokens / steps:.2f} tokens a step, {from_head} of {tokens} from the head")
        texts.append([request.tokens for request in requests])
    print("The same texts." if texts[0] == texts[1] else "The texts differ, as rounding allows.")


if __name__ == "__main__":
    main(*map(td.load, sys.argv[1:] or MODELS))

"""The drafter beside Arctic's suffix decoding, on logs of prompts and responses.

    pip install --no-deps arctic-inference     optional
    python benches/replay.py LOG [LOG ...]

Only the calls that propose and update are timed.
"""

import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import tokendraw as td
from corpus import MODEL
from tokendraw._cli.readers.logs import read_log
from transformers import AutoTokenizer


class Ours:
    def __init__(self, vocab_size):
        self.drafter = td.Drafter(vocab_size)

    def start(self, prompt):
        self.request = self.drafter.start(prompt)

    def propose(self, context, nodes, tree):
        draft = self.request.propose(nodes, tree)
        return draft.tokens, draft.parents

    def accept(self, tokens):
        self.request.accept(tokens)

    def finish(self):
        self.request.finish()


class Arctic:
    """With its limits on a draft's size and probability lifted."""

    def __init__(self, vocab_size):
        from arctic_inference.suffix_decoding import SuffixDecodingCache

        self.cache, self.request = SuffixDecodingCache(max_tree_depth=64), 0

    def start(self, prompt):
        self.request += 1
        self.cache.start_request(self.request, np.array(prompt, np.int32))

    def propose(self, context, nodes, tree):
        draft = self.cache.speculate(
            self.request,
            context,
            max_spec_tokens=nodes,
            max_spec_factor=0,
            max_spec_offset=nodes,
            min_token_prob=0,
            use_tree_spec=tree,
        )
        return draft.token_ids, draft.parents

    def accept(self, tokens):
        self.cache.add_active_response(self.request, tokens)

    def finish(self):
        self.cache.stop_request(self.request)


def replay(drafter, requests, nodes, tree):
    steps, seconds = 0, 0.0
    for prompt, response in requests:
        drafter.start(prompt)
        text, done = prompt + response, len(prompt)
        while done < len(text):
            context = np.array(text[max(done - 64, 0) : done], np.int32)
            start = time.perf_counter()
            tokens, parents = drafter.propose(context, nodes, tree)
            seconds += time.perf_counter() - start
            children = {
                (parent, token): node
                for node, (token, parent) in enumerate(zip(tokens, parents, strict=True))
            }
            end, node = done + 1, -1
            while end < len(text) and (node := children.get((node, text[end - 1]))) is not None:
                end += 1
            start = time.perf_counter()
            drafter.accept(text[done:end])
            if end == len(text):
                drafter.finish()
            seconds += time.perf_counter() - start
            done, steps = end, steps + 1
    total = sum(len(response) for _, response in requests)
    return f"{total / steps:.3f} tokens a step, {seconds / steps * 1e6:.1f} us"


tokenizer = AutoTokenizer.from_pretrained(MODEL)
drafters = {"tokendraw": Ours} | ({"Arctic": Arctic} if find_spec("arctic_inference") else {})
for log in map(Path, sys.argv[1:]):
    requests = [
        [tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
        for texts in read_log(log)
    ]
    for shape, nodes in (("chain", 10), ("tree", 16)):
        results = (
            f"{name} {replay(kind(len(tokenizer)), requests, nodes, shape == 'tree')}"
            for name, kind in drafters.items()
        )
        print(f"{log.stem}, {shape} of {nodes}: {'; '.join(results)}", flush=True)

"""A decoding loop on td.Batch, with continuous batching and speculation. It needs only NumPy.

The stand-in model looks up its logits by the last token, so it has no KV cache.
docs/batch.md has the same loop on a real model.
"""

import numpy as np
import tokendraw as td

VOCAB_SIZE, MAX_RUNNING = 500, 4
TABLE = np.random.default_rng(0).normal(0, 6, (VOCAB_SIZE, VOCAB_SIZE)).astype(np.float32)

batch = td.Batch(VOCAB_SIZE, eos_tokens=[0], drafter=td.Drafter(VOCAB_SIZE))
waiting = [([7, seed], td.Settings(temperature=seed / 10), seed) for seed in range(1, 9)]
texts: dict[td.Request, list[int]] = {}
steps = 0

while waiting or len(batch):
    while waiting and len(batch) < MAX_RUNNING:
        prompt, settings, seed = waiting.pop()
        texts[batch.add(prompt, settings, seed, max_tokens=200, logprobs=1)] = []

    step = batch.propose(max_nodes=32, tree=True)
    steps += 1

    # A real model truncates request i's KV cache to step.keep[i], and runs step.feed[i] and then
    # step.drafts[i]. The batch needs the logits at the last token of feed and at each draft token.
    wanted = []
    for feed, draft in zip(step.feed, step.drafts, strict=True):
        wanted += [feed[-1], *draft.tokens]

    for output in batch.verify(step, TABLE[wanted], threads=2):
        # A real model now drops the draft tokens that are not in output.path from its KV cache.
        texts[output.request] += output.tokens

print(f"{sum(map(len, texts.values()))} tokens for {len(texts)} requests in {steps} steps")

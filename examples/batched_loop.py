"""A host's own batched loop, with speculation. A stand-in model goes by the last token alone."""

import numpy as np
import tokendraw as td

TABLE = np.random.default_rng(0).normal(0, 6, (500, 500)).astype(np.float32)
batch, texts, steps = td.Batch(500, eos_tokens=[0], drafter=td.Drafter(500)), {}, 0
waiting = [([7, seed], td.Settings(temperature=seed / 10), seed) for seed in range(1, 9)]
while waiting or len(batch):
    while waiting and len(batch) < 4:  # Requests join as others leave.
        texts[batch.add(*waiting.pop(), max_tokens=200, logprobs=1)] = []
    step, steps = batch.propose(max_nodes=32, tree=True), steps + 1
    # A real model cuts each cache to step.keep[i], and feeds step.feed[i] and then step.drafts[i].
    ends = [[feed[-1], *draft.tokens] for feed, draft in zip(step.feed, step.drafts, strict=True)]
    for output in batch.verify(step, TABLE[np.concatenate(ends)], threads=2):
        texts[output.request] += output.tokens  # It then keeps the nodes of output.path.
print(f"{sum(map(len, texts.values()))} tokens of {len(texts)} texts in {steps} steps")

"""A host's own batched loop: `sample_batch` after the prompts, then a drafter and `verify_batch`.

The model is a stand-in that needs NumPy alone. Its row depends on the last token only.
"""

import numpy as np
import tokendraw as td
from numpy.typing import NDArray

VOCAB_SIZE, NEW_TOKENS = 500, 200
TABLE = np.random.default_rng(0).normal(0, 6, (VOCAB_SIZE, VOCAB_SIZE)).astype(np.float32)


def forward(tokens: list[int]) -> NDArray[np.float32]:
    return TABLE[tokens]


prompts = [[1, 2, 3], [40, 41], [7]]
bodies = [{"temperature": 0}, {"temperature": 0.7, "top_p": 0.9}, {"temperature": 0.5}]
samplers = [
    td.Sampler(td.Settings.from_openai(body), seed, prompt)
    for seed, (body, prompt) in enumerate(zip(bodies, prompts, strict=True))
]
drafter = td.Drafter(VOCAB_SIZE)
requests = [drafter.start(prompt) for prompt in prompts]

first = td.sample_batch(samplers, forward([prompt[-1] for prompt in prompts]))
outputs = [[int(token)] for token in first]
for request, output in zip(requests, outputs, strict=True):
    request.accept(output)

steps = 0
while active := [row for row, output in enumerate(outputs) if len(output) < NEW_TOKENS]:
    drafts = [requests[row].propose(8, tree=True) for row in active]
    # Each request has a row for its last token, and then one for each node of its draft.
    fed = [[outputs[row][-1], *draft.tokens] for row, draft in zip(active, drafts, strict=True)]
    logits = forward([token for tokens in fed for token in tokens])
    room = [NEW_TOKENS - len(outputs[row]) for row in active]
    results = td.verify_batch(
        [samplers[row] for row in active], logits, drafts, max_tokens=room, threads=2
    )
    own_rows = np.split(logits, np.cumsum([len(tokens) for tokens in fed]))
    for row, draft, rows, result in zip(active, drafts, own_rows, results, strict=False):
        # A real model would now keep the nodes of `result.path` in its cache, and drop the rest.
        requests[row].observe(draft, rows)
        requests[row].accept(result.tokens)
        outputs[row] += result.tokens
        if len(outputs[row]) == NEW_TOKENS:
            requests[row].finish()
    steps += 1

print(f"{len(prompts)} texts of {NEW_TOKENS} tokens in {steps} steps")

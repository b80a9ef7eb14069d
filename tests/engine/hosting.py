"""A host's loop around a `Batch`, for a model that is a function of its tokens."""

from collections import defaultdict

import tokendraw as td


class Host:
    """It goes by `keep`, `feed` and `path` alone, as a KV cache must."""

    def __init__(self, row, *arguments, **options):
        self.row, self.batch = row, td.Batch(*arguments, **options)
        self.caches, self.outputs = defaultdict(list), defaultdict(list)

    def step(self, *arguments, **options):
        step, rows, texts = self.batch.propose(*arguments, **options), [], {}
        parts = zip(step.requests, step.keep, step.feed, step.drafts, strict=True)
        for request, keep, feed, draft in parts:
            assert keep <= len(self.caches[request])
            own = texts[request] = [self.caches[request][:keep] + feed]
            assert own[0] == request.tokens
            for token, parent in zip(draft.tokens, draft.parents, strict=True):
                own.append([*own[parent + 1], token])
            rows += map(self.row, own)
        outputs = self.batch.verify(step, rows)
        for output in outputs:
            last = output.path[-1] + 1 if output.path else 0
            self.caches[output.request] = texts[output.request][last]
            self.outputs[output.request].append(output)
        return outputs

    def finish(self, *arguments, **options):
        while len(self.batch):
            self.step(*arguments, **options)

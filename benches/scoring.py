"""Scoring beside lm-eval at batch 32, on the same model and pairs, in one run.

python benches/scoring.py FILE [FILE:N ...]     with :N, only the first N tasks
"""

import sys
import time
from pathlib import Path

import numpy as np
import tokendraw as td
from corpus import model
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from tokendraw._cli.readers.tasks import read_tasks


def timed(score, tasks):
    start = time.perf_counter()
    scores = np.array(score([pair for task in tasks for pair in task.pairs]))
    seconds = time.perf_counter() - start
    groups = np.split(scores, np.cumsum([len(task.pairs) for task in tasks])[:-1])
    return (
        seconds,
        scores,
        np.mean([group.argmax() == task.answer for group, task in zip(groups, tasks, strict=True)]),
    )


def lm_eval(pairs):
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    return [logprob for logprob, _ in peer.loglikelihood(requests, disable_tqdm=True)]


peer = HFLM(model().model, tokenizer=model().tokenizer, batch_size=32)
td.score(model(), [("Load the weights", " before the clock starts.")])
for argument in sys.argv[1:]:
    name, _, limit = argument.partition(":")
    tasks = read_tasks(Path(name), print)[: int(limit) if limit else None]
    theirs, ours = timed(lm_eval, tasks), timed(lambda pairs: td.score(model(), pairs), tasks)
    tenth = timed(lambda pairs: td.score(model(), pairs), tasks[: len(tasks) // 10 or 1])
    print(
        f"{Path(name).name}, {len(tasks)} tasks: {theirs[0] / ours[0]:.2f} times as fast",
        f"lm-eval {theirs[0]:.1f} s, accuracy {theirs[2]:.4f}",
        f"tokendraw {ours[0]:.1f} s, accuracy {ours[2]:.4f}; a tenth takes {tenth[0]:.1f} s",
        f"scores differ by {np.abs(theirs[1] - ours[1]).max():.1e} at most",
        sep="\n  ",
        flush=True,
    )

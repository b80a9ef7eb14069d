"""Score a model on WinoGrande, HellaSwag, MMLU or other multiple-choice tasks."""

import argparse
import json
import math
import os
import random
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from .. import Backend
from .._engine.score import IdPair, score_ids, tokenise_pair
from . import cluster, models, options
from .readers.tasks import Task, read_tasks

USAGE = "FILE [flags]"
# Enough tasks to fill several passes, and few enough to see the results arrive.
_TASKS_AT_ONCE = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("tasks")
    group.add_argument(
        "file", type=Path, metavar="FILE", help="the tasks; their layout is found from the contents"
    )
    subset = group.add_mutually_exclusive_group()
    subset.add_argument(
        "--limit", type=options.positive, metavar="N", help="take the first N tasks (default: all)"
    )
    subset.add_argument(
        "--sample", type=options.positive, metavar="N", help="take N tasks at random (default: all)"
    )
    group.add_argument(
        "--seed", type=options.count, default=0, metavar="N", help="the seed of --sample"
    )
    group.add_argument(
        "--output", type=Path, metavar="FILE", help="write each task's scores as JSONL"
    )
    models.add_batch_tokens(models.add_arguments(parser))
    cluster.add_arguments(parser)


def _choose(tasks: list[Task], arguments: argparse.Namespace) -> list[Task]:
    if arguments.sample is None:
        return tasks[: arguments.limit]
    # Only `random()` is promised to give the same numbers in every Python.
    dice = random.Random(arguments.seed)
    chosen = sorted(tasks, key=lambda _: dice.random())[: arguments.sample]
    return sorted(chosen, key=lambda task: task.index)


def _tokenise(model: Backend, task: Task, path: Path) -> list[IdPair]:
    pairs = []
    for texts in task.pairs:
        pairs.append(tokenise_pair(model, "a pair", texts))
        length = sum(map(len, pairs[-1]))
        if model.context_length is not None and length > model.context_length + 1:
            raise ValueError(
                f"{path}, line {task.line}: the task has {length} tokens, "
                f"and the model's context holds {model.context_length}"
            )
    return pairs


def _tokenise_group(model: Backend, tasks: list[Task], path: Path) -> list[list[IdPair]]:
    return [_tokenise(model, task, path) for task in tasks]


def _score_group(
    model: Backend,
    group: list[list[IdPair]],
    batch_tokens: int,
    show: Callable[[float], None] | None,
) -> list[list[float]]:
    """`show` is told how many of the group's tasks are done."""

    def progress(fed: int, total: int) -> None:
        if show:
            show(len(group) * fed / total)

    all_pairs = [pair for pairs in group for pair in pairs]
    scores = iter(score_ids(model, all_pairs, batch_tokens, progress))
    return [[next(scores)[0] for _ in pairs] for pairs in group]


def _best(scores: list[float]) -> int:
    return scores.index(max(scores))


def _summary(name: str, hits: Counter[bool]) -> str:
    share = hits[True] / hits.total()
    error = math.sqrt(share * (1 - share) / max(hits.total() - 1, 1))
    return f"{name}: {share:.4f} +/- {error:.4f} ({hits[True]} of {hits.total()})"


def run(arguments: argparse.Namespace) -> None:
    tasks = _choose(read_tasks(arguments.file, options.note), arguments)
    options.check_output(arguments.output, arguments.file, arguments.model)
    # The groups are the same on any number of actors, and so are the scores.
    groups = [tasks[at : at + _TASKS_AT_ONCE] for at in range(0, len(tasks), _TASKS_AT_ONCE)]
    with cluster.mapper(arguments) as each:
        tokenised = list(each(partial(_tokenise_group, path=arguments.file), groups))
        summary = _score(arguments, tasks, tokenised, each)
    print(summary)


def _score(
    arguments: argparse.Namespace, tasks: list[Task], groups: list[Any], each: cluster.Map
) -> str:
    """Writes each task's record as it arrives, and returns the summary."""
    written = 0
    hits = {name: Counter[bool]() for name in ("accuracy", "length-normalised accuracy")}
    with (
        open(arguments.output or os.devnull, "w", encoding="utf-8") as output,
        options.progress_bar(len(tasks), "task") as bar,
    ):

        def show(done: float) -> None:
            bar.update(max(written + int(done) - bar.n, 0))

        work = partial(
            _score_group,
            batch_tokens=arguments.batch_tokens,
            show=None if arguments.actors else show,
        )
        for task, logprobs in zip(tasks, chain.from_iterable(each(work, groups)), strict=True):
            record = {
                "index": task.index,
                "line": task.line,
                "logprobs": logprobs,
                "answer": task.answer,
                "prediction": _best(logprobs),
            }
            if task.lengths:
                record["normalised_prediction"] = _best(
                    [score / length for score, length in zip(logprobs, task.lengths, strict=True)]
                )
            for name, key in zip(hits, ("prediction", "normalised_prediction"), strict=True):
                if task.answer is not None and key in record:
                    hits[name][record[key] == task.answer] += 1
            print(json.dumps(record), file=output, flush=True)
            if plain := hits["accuracy"]:
                bar.set_postfix_str(f"accuracy {plain[True] / plain.total():.4f}", refresh=False)
            written += 1
            show(0)
    return (
        "\n".join(_summary(name, found) for name, found in hits.items() if found)
        or f"scored {len(tasks)} tasks, which have no answers"
    )

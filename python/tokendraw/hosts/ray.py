"""For Ray Data's `map_batches`: callable classes that keep one engine in each actor."""

import hashlib
import os
from collections.abc import Callable, Mapping
from typing import Any, Unpack

import numpy as np

from .. import _native
from .._engine import model as owners
from .._engine.engine import Engine
from .._engine.request import checked_prompt
from .._engine.results import Generation, Stats
from .._engine.runner import Options, Speculate
from .._engine.score import BATCH_TOKENS, score_ids, tokenise_pair
from .._sampling.settings import Settings
from ..backends._load import load
from ..backends._protocol import Backend, check_backend_type
from ._ray_cluster import local_cluster

__all__ = ["Generate", "Score", "local_cluster"]

Model = str | os.PathLike[str] | Callable[[], Backend]
Columns = Mapping[str, Any]
_GENERATED = ("generated_text", "generated_tokens", "generated_seed", "finish_reason", "error")


def _open(model: Model) -> Backend:
    if not (callable(model) or isinstance(model, str | os.PathLike)):
        raise TypeError(
            "model must be a name, a path or a function that opens a backend, "
            f"got {type(model).__name__}"
        )
    backend = model() if callable(model) else load(model)
    check_backend_type("what model() returns", backend)
    return backend


def _plain(value: Any) -> Any:
    """A value as its row had it. Ray makes arrays of lists. One null makes floats of all of a
    column's integers, and a key of one row's mapping becomes a null in those of the others."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        return [item if type(item) is int else _plain(item) for item in value]
    if isinstance(value, dict):
        present = ((key, item) for key, item in value.items() if item is not None)
        return {key: item if type(item) is float else _plain(item) for key, item in present}
    # A larger integer has lost its last digits.
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return None if isinstance(value, float) and np.isnan(value) else value


def _cells(batch: Columns, name: str) -> list[Any]:
    if name not in batch:
        raise ValueError(f"the rows have no column {name!r}: they have {list(batch)}")
    if isinstance(batch[name], str):
        raise TypeError(f"the column {name!r} must hold a value for each row: use map_batches")
    return [_plain(cell) for cell in batch[name]]


def _check_free(batch: Columns, *names: str) -> None:
    if taken := [name for name in names if name in batch]:
        raise ValueError(f"the results would replace the column {taken[0]!r}: rename it")


class Generate:
    """Continues each row's prompt, and adds the columns `generated_text`, `generated_tokens`,
    `generated_seed`, `finish_reason` and `error`.

    `model` is a name or a path for `tokendraw.load`, or a function that opens a backend. A row's
    seed comes from `seed` and the number in its `seed_column`, or else from `seed` and its prompt.
    The other arguments are those of `Engine` and its `generate`.
    """

    def __init__(
        self,
        model: Model,
        settings: Settings | None = None,
        seed: int = 0,
        max_tokens: int = 256,
        *,
        prompt_column: str = "prompt",
        seed_column: str | None = None,
        max_sequences: int = 16,
        speculate: Speculate = "auto",
        draft_model: Model | None = None,
        **options: Unpack[Options],
    ) -> None:
        if seed is None:
            raise TypeError("seed must be an integer, so that a retry gives the same text")
        # Under the other rules a text depends on its drafts, and so on the rows beside it.
        if options.get("rule", "match") != "match":
            raise ValueError(f'rule must be "match" on Ray, got {options["rule"]!r}')
        if reports := options.keys() & {"logprobs", "logprob_mode", "survivors"}:
            raise TypeError(f"Generate has no column for {min(reports)}: see Score for logprobs")
        self._seed = _native.Sampler(Settings(), seed).seed
        self._columns, self._settings = (prompt_column, seed_column), settings
        self._max_tokens, self._options = max_tokens, options
        self._model = _open(model)
        draft = None if draft_model is None else _open(draft_model)
        self._engine = Engine(self._model, max_sequences, speculate, draft)
        # A bad argument fails the actor's start, and not each row.
        self._engine.stream([0, 0], settings, 0, max_tokens, **options).close()

    def __call__(self, batch: Columns) -> dict[str, Any]:
        _check_free(batch, *_GENERATED)
        prompt_column, seed_column = self._columns
        cells = _cells(batch, prompt_column)
        numbers = None if seed_column is None else _cells(batch, seed_column)
        longest = self._engine._runner.model.native.context_length
        prompts, seeds, results = {}, [], {}
        for row, cell in enumerate(cells):
            try:
                number = None if numbers is None else numbers[row]
                if numbers is not None and type(number) is not int:
                    raise TypeError(
                        f"{seed_column} must be an integer, and below 2**53 if the column has "
                        f"nulls, got {number!r:.60}"
                    )
                ids = checked_prompt(self._model, cell, longest)
                if max(ids) >= self._model.vocab_size:
                    raise ValueError(f"prompt holds the id {max(ids)}, which the model lacks")
                if self._options.get("heal_prompt"):
                    # A prompt that cannot be healed would stop the whole batch.
                    self._engine.stream(ids, self._settings, 0, 0, **self._options).close()
                prompts[row] = ids
                seeds.append(self._seed_of(ids, number))
            except (TypeError, ValueError) as error:
                results[row] = _failed(error)
        generated = self._engine.generate(
            prompts.values(), self._settings, seeds, self._max_tokens, **self._options
        )
        results.update(zip(prompts, generated, strict=True))
        rows = [results[row] for row in range(len(cells))]
        added = (
            [row.text for row in rows],
            [row.tokens for row in rows],
            np.array([row.seed for row in rows], np.uint64),
            [row.finish_reason for row in rows],
            [f"{type(row.error).__name__}: {row.error}" if row.error else "" for row in rows],
        )
        return {**batch, **dict(zip(_GENERATED, added, strict=True))}

    def _seed_of(self, ids: list[int], number: int | None) -> int:
        if number is not None:
            # Neighbouring seeds must share no rows, and the default leaves the numbers as they are.
            return ((self._seed and _native.output_seed(self._seed, 1)) + number) % 2**64
        data = self._seed.to_bytes(8, "little") + np.array(ids, "<u4").tobytes()
        # 63 bits pass through any table's integers unchanged.
        return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little") >> 1


def _failed(error: Exception) -> Generation:
    return Generation(
        tokens=[], text="", finish_reason="error", stats=Stats(), seed=0, logprobs=[], error=error
    )


class Score:
    """Scores each row's continuation after its context, and adds the columns `logprob` and
    `score_error`.

    `model` is as in `Generate`. With `options_column` a row holds a list of continuations instead,
    and gets a list of `logprobs`. Rows are scored apart, so that a score depends on its row alone.
    `share_passes` is faster, but then the rows of a batch move each other's last digits.
    """

    def __init__(
        self,
        model: Model,
        *,
        context_column: str = "context",
        continuation_column: str | None = None,
        options_column: str | None = None,
        batch_tokens: int = BATCH_TOKENS,
        share_passes: bool = False,
    ) -> None:
        if continuation_column is not None and options_column is not None:
            raise ValueError("give continuation_column or options_column, not both")
        self._columns = context_column, options_column or continuation_column or "continuation"
        self._has_options = options_column is not None
        self._batch_tokens, self._share_passes = batch_tokens, share_passes
        self._model = _open(model)
        score_ids(self._model, [], batch_tokens)

    def __call__(self, batch: Columns) -> dict[str, Any]:
        name = "logprobs" if self._has_options else "logprob"
        _check_free(batch, name, "score_error")
        rows, errors = [], []
        for context, cell in zip(*(_cells(batch, each) for each in self._columns), strict=True):
            try:
                rows.append(self._pairs(context, cell))
                errors.append("")
            except (TypeError, ValueError) as error:
                rows.append([])
                errors.append(f"{type(error).__name__}: {error}")
        groups = [[pair for pairs in rows for pair in pairs]] if self._share_passes else rows
        scores = (
            logprob
            for pairs in groups
            for logprob, _ in score_ids(self._model, pairs, self._batch_tokens)
        )
        found = [[next(scores) for _ in pairs] for pairs in rows]
        column = found if self._has_options else [each[0] if each else np.nan for each in found]
        return {**batch, name: column, "score_error": errors}

    def _pairs(self, context: Any, cell: Any) -> list[Any]:
        if self._has_options and not isinstance(cell, list | tuple):
            raise TypeError(f"{self._columns[1]} must be a list, got {type(cell).__name__}")
        endings = cell if self._has_options else [cell]
        pairs = [tokenise_pair(self._model, "the pair", (context, each)) for each in endings]
        # Planning the passes checks the ids and the lengths, and runs nothing.
        _native.Scoring(owners.Model(self._model).native, pairs, self._batch_tokens, 1.0)
        return pairs

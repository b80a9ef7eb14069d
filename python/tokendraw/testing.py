"""A check for anyone's backend."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import _native
from ._engine.registry import taken_over
from ._sampling.settings import Settings
from .backends._protocol import Backend, check_backend_type

__all__ = ["check_backend"]


def check_backend(
    backend: Backend,
    reference: Callable[[list[int]], Any] | None = None,
    *,
    tolerance: float = 2e-3,
    rounds: int = 12,
    seed: int = 0,
) -> None:
    """Raises an AssertionError that names the call if `backend` differs from uncached forwards.

    It runs seeded rounds of `forward` (on trees, if it supports them), `keep` and `truncate`.
    `reference(tokens)` gives the right row after a text; by default that is the backend's own, fed
    the whole text afresh. `tolerance` bounds a logit's error, as a share of the row's range. Raise
    it for 16-bit and quantised models.
    """
    check_backend_type("backend", backend)
    if backend.supports not in ("tree", "chain", "append"):
        raise AssertionError(
            f'supports must be "tree", "chain" or "append", got {backend.supports!r}'
        )
    with taken_over(backend):
        try:
            seen = _exercise(backend, rounds, random.Random(seed))
        except Exception as failure:
            raise AssertionError(f"the backend failed on valid calls: {failure}") from failure
        for calls, text, row in seen:
            expected = _copy(backend, reference(text) if reference else _uncached(backend, text))
            finite = np.isfinite(expected)
            error = np.abs(row[finite] - expected[finite]).max()
            if (np.isfinite(row) != finite).any() or error > tolerance * np.ptp(expected[finite]):
                raise AssertionError(
                    f"the row after {text} is off by {error:.3g}. It came from: {calls}"
                )
        backend.truncate(0)


def _copy(backend: Backend, row: Any) -> Any:
    """A float32 copy, by the way that the sampler reads rows."""
    try:
        sampler = _native.Sampler(Settings(vocab_size=backend.vocab_size), 0)
        return sampler.process(row)[: backend.vocab_size]
    except (TypeError, ValueError) as error:
        raise AssertionError(f"the sampler cannot read a row: {error}") from error


def _uncached(backend: Backend, text: Sequence[int]) -> Any:
    backend.truncate(0)
    return backend.forward(text, list(range(-1, len(text) - 1)), [len(text) - 1])[0]


def _exercise(
    backend: Backend, rounds: int, dice: random.Random
) -> list[tuple[str, list[int], Any]]:
    """Each row that the backend gave, with the latest calls and the text that it should follow."""
    seen, calls = [], ["truncate(0)"]
    text: list[int] = []
    backend.truncate(0)
    for turn in range(rounds):
        room = (backend.context_length or 1 << 20) - len(text)
        if room < 9 or turn % 4 == 3:
            length = (
                dice.randrange(len(text) + 1) if backend.supports != "append" and room >= 9 else 0
            )
            backend.truncate(length)
            calls.append(f"truncate({length})")
            room += len(text) - length
            del text[length:]
        count = min(dice.randint(5, 9) if turn % 3 != 2 else 1, room)
        tokens = [dice.randrange(backend.vocab_size) for _ in range(count)]
        branching = backend.supports == "tree" and turn > 0
        parents = [
            dice.randint(max(node - 3, -1), node - 1) if branching else node - 1
            for node in range(count)
        ]
        wanted = sorted(dice.sample(range(count), dice.choice([count, (count + 1) // 2])))
        paths: list[list[int]] = []
        for node, parent in enumerate(parents):
            paths.append([*(paths[parent] if parent >= 0 else []), node])
        rows = backend.forward(tokens, parents, wanted)
        calls.append(f"forward({tokens}, {parents}, {wanted})")
        if len(rows) != len(wanted):
            raise AssertionError(f"{calls[-1]} gave {len(rows)} rows, not one for each wanted node")
        for place, node in enumerate(wanted):
            seen.append(
                (
                    ", ".join(calls[-4:]),
                    text + [tokens[above] for above in paths[node]],
                    _copy(backend, rows[place]),
                )
            )
        path = paths[-1] if backend.supports == "append" or turn % 2 else dice.choice([[], *paths])
        backend.keep(path)
        calls.append(f"keep({path})")
        text += [tokens[node] for node in path]
    return seen

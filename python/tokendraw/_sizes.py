"""A limit on a list that is checked before the list is copied."""

from collections.abc import Iterable, Sized
from itertools import islice
from typing import Any


def at_most(name: str, items: Iterable[Any], most: int) -> list[Any]:
    if isinstance(items, Sized) and len(items) > most:
        raise ValueError(f"{name} may hold {most} items, got {len(items)}")
    taken = list(islice(items, most + 1))
    if len(taken) > most:
        raise ValueError(f"{name} may hold {most} items, got more")
    return taken

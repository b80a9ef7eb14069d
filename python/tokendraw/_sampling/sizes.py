"""Limits on the lists that a request may hold. Each is checked before its list is copied."""

from collections.abc import Iterable, Mapping, Sized
from itertools import islice
from typing import Any

# The size of the largest vocabulary in use, so that a request can name every token.
MOST_IDS = 2**18
MOST_NESTED_IDS = 2**20
# Bytes or ids. The time to read a prompt grows with it, and llama.cpp keeps only 40 characters.
MOST_IN_BREAKER = 64
MOST_NAMES = 64
# For the texts of one request that a preset has to tokenise.
MOST_TEXTS = 2**16
MOST_CHARACTERS = 2**20


def is_listed(value: Any) -> bool:
    if type(value) in (list, tuple):
        return True
    is_iterable = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return is_iterable and getattr(value, "ndim", 1) > 0


def at_most(name: str, items: Iterable[Any], most: int) -> list[Any]:
    if isinstance(items, Sized) and len(items) > most:
        raise ValueError(f"{name} may hold {most} items, got {len(items)}")
    taken = list(islice(items, most + 1))
    if len(taken) > most:
        raise ValueError(f"{name} may hold {most} items, got more")
    return taken


def nested_at_most(name: str, items: Iterable[Any], most: int) -> list[Any]:
    """The same for a list of lists, which may hold `MOST_NESTED_IDS` in all."""
    taken, total = at_most(name, items, most), 0
    for place, item in enumerate(taken):
        if type(item) is not int and is_listed(item):
            taken[place] = at_most(f"each of {name}", item, most)
            total += len(taken[place])
            if total > MOST_NESTED_IDS:
                raise ValueError(f"{name} may hold {MOST_NESTED_IDS} ids in all, got more")
    return taken


def check_breakers(breakers: Iterable[Any]) -> None:
    for breaker in breakers:
        size = len(breaker.encode() if isinstance(breaker, str) else breaker)
        if size > MOST_IN_BREAKER:
            raise ValueError(
                f"each of dry_breakers may hold {MOST_IN_BREAKER} bytes or ids, got {size}"
            )

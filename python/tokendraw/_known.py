"""What we have learnt about a backend, kept for as long as it lives."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ._native import CostModel
from ._text.vocabulary import Vocabulary
from .backends._protocol import Backend


@dataclass
class Known:
    costs: CostModel = field(default_factory=CostModel)
    # Held from a forward pass until its rows have been read and its nodes kept.
    lock: Any = field(default_factory=threading.RLock)
    # Stands for whoever last filled the backend's cache.
    user: object = None
    vocabulary: Vocabulary | None = None
    # What other modules derive from the backend. Nothing here may refer back to it.
    derived: dict[Any, Any] = field(default_factory=dict)


_BY_IDENTITY: dict[int, Known] = {}
_IN_USE: weakref.WeakValueDictionary[int, Known] = weakref.WeakValueDictionary()


def known_about(backend: object) -> Known:
    """Goes by identity, since a backend need not be hashable or take new attributes."""
    if known := _BY_IDENTITY.get(id(backend)):
        return known
    try:
        weakref.finalize(backend, _BY_IDENTITY.pop, id(backend), None)
    except TypeError:
        # With no weak reference to go by, it lasts only while some request is using it.
        return _IN_USE.setdefault(id(backend), Known())
    return _BY_IDENTITY.setdefault(id(backend), Known())


@contextmanager
def taken_over(backend: Backend) -> Iterator[None]:
    """For work that fills the backend's cache itself. A stream then feeds its text afresh."""
    known = known_about(backend)
    with known.lock:
        known.user = None
        yield


def vocabulary_of(backend: Backend) -> Vocabulary | None:
    known = known_about(backend)
    if known.vocabulary is None and backend.tokenizer is not None:
        known.vocabulary = Vocabulary.from_tokenizer(backend.tokenizer)
    return known.vocabulary

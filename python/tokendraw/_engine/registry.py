"""The one table of the package: from a model to what all its users must share."""

import atexit
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from .. import _native
from .._speculation.modes import Learnt
from .._text.tables import TokenTables
from ..backends._protocol import Backend, Feed, check_backend_type, is_batched


@dataclass
class Shared:
    """Nothing here may refer back to the model, or it would never be freed."""

    # Its lock, and the record of what its KV cache holds.
    cache: _native.KvCache = field(default_factory=_native.KvCache)
    # That of the default engine, on which `generate` and `stream` run.
    learnt: Learnt = field(default_factory=Learnt)
    tables: TokenTables = field(default_factory=TokenTables)
    tokenizer_id: int | None = None


_BY_IDENTITY: dict[int, Shared] = {}
_IN_USE: weakref.WeakValueDictionary[int, Shared] = weakref.WeakValueDictionary()


def shared_by(model: object) -> Shared:
    """Goes by identity, since a backend need not be hashable or take new attributes."""
    if shared := _BY_IDENTITY.get(id(model)):
        return shared
    try:
        weakref.finalize(model, _BY_IDENTITY.pop, id(model), None).atexit = False
    except TypeError:
        # With no weak reference to go by, it lasts only while some caller holds it.
        return _IN_USE.setdefault(id(model), Shared())
    return _BY_IDENTITY.setdefault(id(model), Shared())


@atexit.register
def _quiesce() -> None:
    for shared in [*_BY_IDENTITY.values(), *_IN_USE.values()]:
        shared.cache.quiesce()


def tables_of(model: object) -> TokenTables:
    shared, tokenizer_id = shared_by(model), id(getattr(model, "tokenizer", None))
    if shared.tokenizer_id != tokenizer_id:
        shared.tables, shared.tokenizer_id = TokenTables(), tokenizer_id
    return shared.tables


@contextmanager
def taken_over(backend: Backend) -> Iterator[None]:
    """For work that fills the backend's cache itself."""
    shared = shared_by(backend)
    shared.cache.seize()
    try:
        yield
    finally:
        shared.cache.release()


class Driven:
    """A backend as the core drives it. While this lives, so does the backend's lock."""

    def __init__(self, name: str, backend: Backend) -> None:
        check_backend_type(name, backend)
        self.backend, self.shared = backend, shared_by(backend)
        self.native = _native.Model(
            backend, self.shared.cache, Feed if is_batched(backend) else None
        )

"""The one owner of all that the users of a backend share: its lock, timings and token tables."""

import atexit
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .. import _native
from .._text.adapters import adapted
from .._text.pieces import fast_tokenizer
from .._text.plain import special_tokens
from .._text.prompts import Prompt, prompt_ids
from .._text.tables import TokenTables
from ..backends._protocol import Backend, Feed, Rows, check_backend_type, is_batched


@dataclass
class _State:
    """It lives as long as the backend, so it must not refer to that, or neither would be freed."""

    # It also holds the record of what the KV cache has.
    lock: _native.ModelLock = field(default_factory=_native.ModelLock)
    # Forward-pass timings that `generate` and `stream` reuse between calls.
    timings: _native.Timings = field(default_factory=_native.Timings)
    tables: TokenTables = field(default_factory=TokenTables)
    tokenizer_id: int | None = None
    # The tokens that a plain backend has cached, which it does not report.
    length: int = 0


_BY_IDENTITY: dict[int, _State] = {}
_IN_USE: weakref.WeakValueDictionary[int, _State] = weakref.WeakValueDictionary()
# Its `setdefault` is not atomic, and two states would mean two locks for one backend.
_IN_USE_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_IN_USE_LOCK.acquire,
        after_in_parent=_IN_USE_LOCK.release,
        after_in_child=_IN_USE_LOCK.release,
    )


def _state_of(backend: object) -> _State:
    """Goes by identity, since a backend need not be hashable or take new attributes."""
    if state := _BY_IDENTITY.get(id(backend)):
        return state
    try:
        weakref.finalize(backend, _BY_IDENTITY.pop, id(backend), None).atexit = False
    except TypeError:
        # With no weak reference to go by, it lasts only while some caller holds it.
        with _IN_USE_LOCK:
            return _IN_USE.setdefault(id(backend), _State())
    return _BY_IDENTITY.setdefault(id(backend), _State())


@atexit.register
def _quiesce() -> None:
    for state in [*_BY_IDENTITY.values(), *_IN_USE.values()]:
        state.lock.quiesce()


def chat_tables(tokenizer: Any) -> TokenTables:
    """For a tokenizer with no model. Guarding a chat copies a fast tokenizer, which is slow, so its
    tables are kept. Those of any other would refer to it, and keep it alive."""
    if fast_tokenizer(tokenizer) is None or adapted(tokenizer) is not tokenizer:
        return TokenTables()
    state = _state_of(tokenizer)
    if state.tables.specials(tokenizer) != special_tokens(tokenizer):
        state.tables = TokenTables()
    return state.tables


class _OneSequence:
    """A plain `Backend` as a `BatchBackend`, the only kind that the core drives."""

    max_sequences, cache_tokens = 1, None

    def __init__(self, backend: Backend, state: _State) -> None:
        self._backend, self._state = backend, state
        self.can_branch = backend.supports == "tree"
        self.can_roll_back = backend.supports != "append"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def forward_batch(self, feeds: Sequence[Feed]) -> Rows:
        return self._backend.forward(feeds[0].tokens, feeds[0].parents, feeds[0].wanted)

    def keep_path(self, sequence: int, path: Sequence[int]) -> int:
        self._backend.keep(path)
        self._state.length += len(path)
        return self._state.length

    def truncate_sequence(self, sequence: int, length: int) -> int:
        length = length if self.can_roll_back else 0
        self._backend.truncate(length)
        self._state.length = length
        return length


class Model:
    """A backend with its shared state, which lasts while this does. `name` is for errors.

    Where nothing is run, anything with `vocab_size`, `tokenizer` and `eos_tokens` will do.
    """

    def __init__(self, backend: Any, name: str = "model") -> None:
        self.backend, self._name, self._state = backend, name, _state_of(backend)

    @cached_property
    def native(self) -> _native.Model:
        backend, state = self.backend, self._state
        check_backend_type(self._name, backend)
        batched = backend if is_batched(backend) else _OneSequence(backend, state)
        return _native.Model(batched, state.lock, state.timings, Feed)

    @property
    def tables(self) -> TokenTables:
        state, tokenizer_id = self._state, id(self.backend.tokenizer)
        if state.tokenizer_id != tokenizer_id:
            state.tables, state.tokenizer_id = TokenTables(self.backend.vocab_size), tokenizer_id
        return state.tables

    @property
    def chat_tokenizer(self) -> Any:
        """Its tokenizer, to be called as one of transformers is."""
        return self.tables.adapted(self.backend.tokenizer)

    def prompt_ids(
        self,
        prompt: Prompt,
        longest: int = _native.MAX_HISTORY,
        name: str = "prompt",
        template: Mapping[str, Any] | None = None,
    ) -> list[int]:
        return prompt_ids(self.backend.tokenizer, self.tables, prompt, longest, name, template)

    @contextmanager
    def taken_over(self) -> Iterator[None]:
        """For work that fills the backend's cache itself."""
        self._state.lock.acquire()
        try:
            yield
        finally:
            self._state.lock.release()

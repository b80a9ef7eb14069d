"""The interface between tokendraw and a model."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeGuard, runtime_checkable

from .._text.tokenizer import Tokenizer

Support = Literal["tree", "chain", "append"]


class Rows(Protocol):
    """Rows of logits: a 2D array, or a sequence that makes each row when it is asked for."""

    def __len__(self) -> int: ...
    def __getitem__(self, row: int, /) -> Any: ...


@runtime_checkable
class Backend(Protocol):
    """A model with a cached text. `tokendraw.testing.check_backend` tests an implementation.

    `supports` is "tree", "chain" (no branches) or "append" (no branches, and no rolling back).
    Two members are optional: `costs`, which sizes drafts as in `tokendraw.generate`, and
    `weights_version`, any value whose change empties the KV cache.
    """

    vocab_size: int
    context_length: int | None
    eos_tokens: Sequence[int]
    tokenizer: Tokenizer | None
    supports: Support

    def forward(self, tokens: Sequence[int], parents: Sequence[int], wanted: Sequence[int]) -> Rows:
        """Runs nodes that hang off the cached text, which is parent -1.

        Returns a row for each of the `wanted` nodes, valid until the next call.
        """

    def keep(self, path: Sequence[int]) -> None:
        """Adds these nodes of the last `forward` to the cached text, and drops the rest."""

    def truncate(self, length: int) -> None:
        """Cuts the cached text to `length` tokens. Every backend can start afresh with 0."""


class Feed(NamedTuple):
    """One sequence's part of a pass: the arguments of `Backend.forward`, for that sequence."""

    sequence: int
    tokens: Sequence[int]
    parents: Sequence[int]
    wanted: Sequence[int]


class BatchBackend(Backend, Protocol):
    """A backend that caches several texts, numbered from 0, and runs them in one pass.

    `cache_tokens` is the most that they may hold together, a pass's nodes included, or None. A
    subclass gets the methods of `Backend` for free: they act on sequence 0.
    """

    max_sequences: int
    cache_tokens: int | None

    @property
    def can_branch(self) -> bool:
        """Whether a feed's nodes may form a tree."""
        return self.supports == "tree"

    @property
    def can_roll_back(self) -> bool:
        """Whether `keep_path` may be told to drop nodes, as speculation needs."""
        return self.supports != "append"

    @abstractmethod
    def forward_batch(self, feeds: Sequence[Feed]) -> Rows:
        """Runs each feed on its own sequence, and returns their wanted rows end to end.

        The rows are valid until the next call.
        """

    @abstractmethod
    def keep_path(self, sequence: int, path: Sequence[int]) -> int:
        """Adds these nodes of its last feed to a sequence, and drops the rest.

        Returns the sequence's length, which is less if, to drop some, it went back to a checkpoint.
        """

    @abstractmethod
    def truncate_sequence(self, sequence: int, length: int) -> int:
        """Cuts a sequence to `length` tokens, or further back if it must, and returns its length.

        It drops nodes that were not kept. 0 must always work, also after a failed pass.
        """

    @abstractmethod
    def copy_prefix(self, source: int, target: int, length: int) -> int:
        """Makes `target` the first `length` tokens of `source`, or fewer, and returns how many."""

    def forward(self, tokens: Sequence[int], parents: Sequence[int], wanted: Sequence[int]) -> Rows:
        """`forward_batch` for sequence 0 alone."""
        return self.forward_batch([Feed(0, tokens, parents, wanted)])

    def keep(self, path: Sequence[int]) -> None:
        """`keep_path` for sequence 0."""
        self.keep_path(0, path)

    def truncate(self, length: int) -> None:
        """`truncate_sequence` for sequence 0, which must get exactly there."""
        if self.truncate_sequence(0, length) != length:
            raise ValueError("this model cannot roll back: it can only truncate to 0")


def is_batched(backend: Backend) -> TypeGuard[BatchBackend]:
    """A wrapper that passes on what it does not define must see every pass: it has one sequence."""
    if not hasattr(type(backend), "forward_batch"):
        return False
    if replaced := {"forward", "keep", "truncate"}.intersection(getattr(backend, "__dict__", ())):
        raise TypeError(
            f"this backend's {min(replaced)} was replaced, but it is driven through forward_batch, "
            "keep_path and truncate_sequence: replace one of those, or wrap the backend"
        )
    return True


def check_backend_type(name: str, value: object) -> None:
    """Since Python 3.12, `isinstance` misses what a wrapper's `__getattr__` passes on."""
    members = (*Backend.__annotations__, "forward", "keep", "truncate")
    if missing := ", ".join(member for member in members if not hasattr(value, member)):
        raise TypeError(
            f"{name} must be a backend, such as tokendraw.load gives, "
            f"got {type(value).__name__}, which lacks {missing}"
        )


def is_chain(parents: Sequence[int]) -> bool:
    return list(parents) == list(range(-1, len(parents) - 1))

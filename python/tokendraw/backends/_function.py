"""A backend around a function from a text to its next row."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from .. import _native
from .._text.tokenizer import Tokenizer
from ._protocol import Backend, Rows, Support, check_length, check_path, checked_depths


class FunctionBackend:
    def __init__(
        self,
        fn: Callable[[list[int]], Any],
        vocab_size: int,
        eos_tokens: Sequence[int],
        tokenizer: Tokenizer | None,
        context_length: int | None,
    ) -> None:
        self.vocab_size, self.context_length = vocab_size, context_length
        self.eos_tokens, self.tokenizer = eos_tokens, tokenizer
        self.supports: Support = "tree"
        self._fn = fn
        self._text: list[int] = []
        self._tokens: list[int] = []
        self._parents: list[int] = []

    def forward(self, tokens: Sequence[int], parents: Sequence[int], wanted: Sequence[int]) -> Rows:
        checked_depths(self, len(self._text), tokens, parents, wanted)
        self._tokens, self._parents = list(tokens), list(parents)
        return [self._row(node) for node in wanted]

    def _row(self, node: int) -> Any:
        branch = []
        while node >= 0:
            branch.append(self._tokens[node])
            node = self._parents[node]
        row = self._fn(self._text + branch[::-1])
        # The function may fill the same buffer again for the next node.
        return row.detach().clone() if hasattr(row, "detach") else copy.copy(row)

    def keep(self, path: Sequence[int]) -> None:
        check_path(self, path, self._parents)
        self._text += [self._tokens[node] for node in path]
        self._parents = []

    def truncate(self, length: int) -> None:
        check_length(self, length, len(self._text))
        del self._text[length:]
        self._parents = []


def from_function(
    fn: Callable[[list[int]], Any],
    vocab_size: int,
    *,
    eos_tokens: Sequence[int] = (),
    tokenizer: Tokenizer | None = None,
    context_length: int | None = None,
) -> Backend:
    """A backend for `fn(all tokens so far) -> one row`. It calls `fn` once for each wanted node."""
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}")
    if not 1 <= _native.checked_count("vocab_size", vocab_size) <= _native.MAX_VOCABULARY:
        raise ValueError(f"vocab_size must be from 1 to {_native.MAX_VOCABULARY}, got {vocab_size}")
    ends = _native.checked_ids("eos_tokens", eos_tokens)
    return FunctionBackend(fn, vocab_size, ends, tokenizer, context_length)

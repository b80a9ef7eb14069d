"""A backend around a function from a text to its next row."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from .. import _native
from .._text.tokenizer import Tokenizer
from ._protocol import BatchBackend, Feed, Rows
from ._sequences import CheckedBackend, SequenceState


class FunctionBackend(CheckedBackend):
    # A row depends on its tokens alone, so timing the passes cannot change a result.
    costs = "measure"

    def __init__(
        self,
        fn: Callable[[list[int]], Any],
        vocab_size: int,
        eos_tokens: Sequence[int],
        tokenizer: Tokenizer | None,
        context_length: int | None,
    ) -> None:
        super().__init__()
        self.vocab_size, self.context_length = vocab_size, context_length
        self.eos_tokens, self.tokenizer = eos_tokens, tokenizer
        self.supports = "tree"
        self._fn = fn

    def _run(self, feeds: Sequence[Feed]) -> Rows:
        return [
            self._row(self._texts[feed.sequence], node) for feed in feeds for node in feed.wanted
        ]

    def _row(self, text: SequenceState, node: int) -> Any:
        row = self._fn(text.tokens + [text.nodes[above] for above in text.path_to(node)])
        # The function may fill the same buffer again for the next node.
        return row.detach().clone() if hasattr(row, "detach") else copy.copy(row)

    def _reaches(self, text: SequenceState, length: int) -> bool:
        # With no state, nodes that were not kept leave no trace.
        return self.can_roll_back or length in (0, len(text.tokens))

    def __getstate__(self) -> dict[str, Any]:
        """Plain values, so that a pickle names no other private class."""
        texts = {sequence: dataclasses.astuple(text) for sequence, text in self._texts.items()}
        return vars(self) | {"_texts": texts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__()
        if "_text" in state:
            # Version 1 had one sequence, and left its nodes behind once they were kept.
            tokens, nodes, parents = (state.pop(key) for key in ("_text", "_tokens", "_parents"))
            state["_texts"] = {0: (tokens, nodes[: len(parents)], parents)}
        self._texts.update(
            {key: SequenceState(*fields) for key, fields in state.pop("_texts").items()}
        )
        vars(self).update(state)


def from_function(
    fn: Callable[[list[int]], Any],
    vocab_size: int,
    *,
    eos_tokens: Sequence[int] = (),
    tokenizer: Tokenizer | None = None,
    context_length: int | None = None,
) -> BatchBackend:
    """A backend for `fn(all tokens so far) -> one row`. It calls `fn` once for each wanted node."""
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}")
    if not 1 <= _native.checked_count("vocab_size", vocab_size) <= _native.MAX_VOCABULARY:
        raise ValueError(f"vocab_size must be from 1 to {_native.MAX_VOCABULARY}, got {vocab_size}")
    ends = _native.checked_ids("eos_tokens", eos_tokens)
    return FunctionBackend(fn, vocab_size, ends, tokenizer, context_length)

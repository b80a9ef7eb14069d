"""Where one text stands in a grammar."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._native import DeadEndError


class State:
    def __init__(self, matcher: Any, tokenizer: Any, source: object) -> None:
        # The matcher may point into the memory of the tokenizer that its own was made from.
        self._matcher, self._tokenizer, self._source = matcher, tokenizer, source
        self._text: list[int] = []
        # Tokens that the matcher has consumed, but that are not yet part of the text.
        self._ahead: list[int] = []
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise DeadEndError(f"the grammar failed: {self._matcher.get_error()}")

    def _move_to(self, ahead: Sequence[int]) -> None:
        shared = len(self._ahead)
        while list(ahead[:shared]) != self._ahead[:shared]:
            shared -= 1
        if shared < len(self._ahead):
            self._matcher.rollback(len(self._ahead) - shared)
        if shared < len(ahead):
            self._matcher.consume_tokens(list(ahead[shared:]))
        self._ahead = list(ahead)

    def mask(self, ahead: Sequence[int]) -> Any:
        self._move_to(ahead)
        words = self._matcher.compute_bitmask()
        self._check()
        return np.frombuffer(words, dtype=np.int32)

    def forced(self) -> Sequence[int]:
        return self._forced_after(())

    def _forced_after(self, ahead: Sequence[int]) -> Sequence[int]:
        self._move_to(ahead)
        return list(self._matcher.compute_ff_tokens())

    def accept(self, tokens: Sequence[int]) -> None:
        if self._ahead[: len(tokens)] != list(tokens):
            self._move_to(tokens)
        self._text += tokens
        del self._ahead[: len(tokens)]
        self._check()

    def _may_end_before(self, ahead: Sequence[int], tail: str) -> bool:
        """Whether the text and then `ahead` is complete, once `tail` is taken off its end."""
        self._move_to(ahead)
        if not tail:
            return bool(self._matcher.is_accepting())
        ending, taken, count = tail.encode(), b"", 0
        # The tail lacks the bytes of a character that is still cut.
        for token in itertools.chain(reversed(ahead), reversed(self._text)):
            if len(taken) >= len(ending) + 3:
                break
            taken, count = self._tokenizer.decode_bytes([token]) + taken, count + 1
        if (start := taken.rfind(ending)) < 0:
            return False
        shorter = self._matcher.deep_copy()
        shorter.rollback(count)
        head = self._tokenizer.tokenize_bytes(taken[:start])
        return bool(shorter.try_consume_tokens(head) == len(head) and shorter.is_accepting())

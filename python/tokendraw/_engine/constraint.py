"""How a grammar takes part in `generate` and `stream`."""

from collections.abc import Sequence
from typing import Any, Protocol

from ..backends._protocol import Backend


class ConstraintState(Protocol):
    """Where one text stands in a grammar."""

    def mask(self, ahead: Sequence[int]) -> Any:
        """What may follow the text and then `ahead`, as an int32 bitmask or a bool array, or None
        for any token. `ahead` holds tokens that may yet be taken back."""

    def forced(self) -> Sequence[int]:
        """Tokens that are sure to come next, if any are known. They serve as a draft."""

    def accept(self, tokens: Sequence[int]) -> None:
        """Adds tokens to the text, for good."""


class Constraint(Protocol):
    """A grammar. `tokendraw.grammar` has JSON schemas, patterns, choices, Lark and GBNF."""

    def start(self, model: Backend, eos_tokens: Sequence[int]) -> ConstraintState:
        """The state for a new text. Its masks allow `eos_tokens` wherever the text may end.

        After Ctrl-C in a step it is called again, and the new state accepts the text so far.
        """

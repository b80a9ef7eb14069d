"""What we ask of a tokenizer."""

from collections.abc import Sequence
from typing import Protocol


class Tokenizer(Protocol):
    """The part of a transformers tokenizer that we use.

    Chat prompts also need its `apply_chat_template`, and text breakers its `__len__`. A bare
    `tokenizers.Tokenizer` serves too.
    """

    def encode(self, text: str, *, add_special_tokens: bool = ...) -> Sequence[int]:
        """The ids of a text, with the model's start token, if it has one, unless told not to."""

    def decode(self, tokens: list[int], /) -> str:
        """The text of some ids, with U+FFFD for a part of a character."""

"""What we ask of a tokenizer."""

from collections.abc import Sequence
from typing import Any, Protocol


class Tokenizer(Protocol):
    """The part of a transformers tokenizer that we use.

    Chat prompts also need its `apply_chat_template`, and text breakers its `__len__`.
    """

    def encode(self, text: str, *, add_special_tokens: bool = ...) -> Sequence[int]:
        """The ids of a text, with the model's start token, if it has one, unless told not to."""

    def decode(self, tokens: list[int], /) -> str:
        """The text of some ids, with U+FFFD for a part of a character."""


def encode_chat(tokenizer: Any, messages: Sequence[dict[str, str]]) -> list[int]:
    """The ids that ask a chat model for its next turn. The template supplies the special tokens."""
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return list(tokenizer.encode(text, add_special_tokens=False))

"""The bytes of every token, read from a tokenizer."""

from functools import partial
from typing import Any, Self

from .. import _native
from .adapters import adapted
from .pieces import token_bytes


class Vocabulary(_native.Vocabulary):
    """`Vocabulary(token_bytes, encode=None)`: the bytes of every token, for DRY's text breakers
    and the reasoning budget.

    `encode` tokenises a text with no special tokens. Without it, a breaker that spans tokens is
    split into the longest ones. Make one for a model and share it: it keeps the tables it builds.
    """

    @classmethod
    def from_tokenizer(cls, tokenizer: Any) -> Self:
        """From a tokenizer of transformers or of the tokenizers library, or any `Tokenizer`."""
        if not (hasattr(tokenizer, "encode") and hasattr(tokenizer, "decode")):
            raise TypeError(
                f"tokenizer must have encode and decode, got {type(tokenizer).__name__}"
            )
        reader = adapted(tokenizer)
        pieces, letter = token_bytes(reader), reader.encode("a", add_special_tokens=False)
        # SentencePiece puts a space before a text, but a breaker's tail follows with none.
        adds_space = b"".join(pieces[token] for token in letter) == b" a"
        # Unlike a closure, this can be pickled.
        kept = partial(reader.encode, add_special_tokens=False)
        return cls(pieces, None if adds_space else kept)

"""The bytes of every token, read from a tokenizer."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from .. import _native


class Vocabulary(_native.Vocabulary):
    """`Vocabulary(token_bytes, encode=None)`: the bytes of every token, for DRY's text breakers.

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

        def encode(text: str) -> Any:
            encoded = tokenizer.encode(text, add_special_tokens=False)
            return getattr(encoded, "ids", encoded)

        pieces = _token_bytes(tokenizer)
        # SentencePiece puts a space before a text, but a breaker's tail follows with none.
        adds_space = b"".join(pieces[token] for token in encode("a")) == b" a"
        # Unlike a closure, this can be pickled.
        kept = partial(tokenizer.encode, add_special_tokens=False)
        return cls(pieces, None if adds_space else kept)


def _token_bytes(tokenizer: Any) -> list[bytes]:
    if hasattr(tokenizer, "token_bytes"):
        return list(tokenizer.token_bytes())
    inner = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(inner, "id_to_token"):
        return [tokenizer.decode([token]).encode() for token in range(len(tokenizer))]
    ids = inner.get_vocab(with_added_tokens=True)
    added = inner.get_added_tokens_decoder()
    spell = _spelling(
        json.dumps(json.loads(inner.decoder.__getstate__()), ensure_ascii=False)
        if inner.decoder
        else ""
    )
    pieces = [b""] * (max(ids.values()) + 1)
    for piece, token in ids.items():
        pieces[token] = piece.encode() if token in added else spell(piece)
    return pieces


def _spelling(decoder: str) -> Callable[[str], bytes]:
    """How a vocabulary's pieces stand for bytes, given the JSON of its decoder."""
    if '"ByteLevel"' in decoder:
        # Printable bytes stand for themselves, and the rest take the code points from 256 on.
        hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 32]
        table = {256 + place: byte for place, byte in enumerate(hidden)}
        return lambda piece: piece.translate(table).encode("latin-1", "replace")

    def spell(piece: str) -> bytes:
        if '"ByteFallback"' in decoder and re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if '"WordPiece"' in decoder:
            return (piece[2:] if piece.startswith("##") else " " + piece).encode()
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    return spell

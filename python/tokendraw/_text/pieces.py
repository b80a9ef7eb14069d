"""The bytes that a tokenizer's pieces stand for."""

import json
import re
from collections.abc import Callable
from typing import Any

BYTE_PIECE = re.compile("<0x[0-9A-Fa-f]{2}>")
# Printable bytes stand for themselves, and the rest take the code points from 256 on.
_HIDDEN_BYTES = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 32]
_BYTE_LEVEL = {256 + place: byte for place, byte in enumerate(_HIDDEN_BYTES)} | dict.fromkeys(
    _HIDDEN_BYTES, 0xFFFD
)


def fast_tokenizer(tokenizer: Any) -> Any:
    """Its tokenizer of the tokenizers library, or None."""
    inner = getattr(tokenizer, "backend_tokenizer", tokenizer)
    return inner if hasattr(inner, "id_to_token") else None


def decoder_steps(fast: Any) -> list[str]:
    """The types of its decoder's steps, such as "ByteLevel"."""
    decoder = json.loads(fast.decoder.__getstate__()) if fast.decoder else {"decoders": []}
    return [step["type"] for step in decoder.get("decoders", [decoder])]


def token_bytes(tokenizer: Any) -> list[bytes]:
    if hasattr(tokenizer, "token_bytes"):
        return list(tokenizer.token_bytes())
    if (fast := fast_tokenizer(tokenizer)) is None:
        return [tokenizer.decode([token]).encode() for token in range(len(tokenizer))]
    ids, spell = fast.get_vocab(with_added_tokens=True), spelling(decoder_steps(fast))
    pieces = [b""] * (max(ids.values()) + 1)
    for token in ids.values():
        # An added token reaches the decoder as it was normalised, and not as it was added.
        pieces[token] = spell(fast.id_to_token(token))
    return pieces


def knows_bytes(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "token_bytes") or fast_tokenizer(tokenizer) is not None


def bytes_in_context(tokenizer: Any, size: int) -> list[bytes]:
    """From `decode` alone, which may drop a space at the start. A part of a character gets none."""
    before = list(tokenizer.encode("a", add_special_tokens=False))
    start = tokenizer.decode(before)
    texts = (tokenizer.decode([*before, token]) for token in range(size))
    return [b"" if "\ufffd" in text else text.removeprefix(start).encode() for text in texts]


def _byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_BYTE_LEVEL).encode("latin-1")
    except UnicodeEncodeError:
        # An added token can hold any character, and is then its own text.
        return piece.encode()


def spelling(steps: list[str]) -> Callable[[str], bytes]:
    def spell(piece: str) -> bytes:
        if "ByteFallback" in steps and BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(piece[3:5])
        if "WordPiece" in steps:
            return (piece[2:] if piece.startswith("##") else " " + piece).encode()
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    return _byte_level if "ByteLevel" in steps else spell

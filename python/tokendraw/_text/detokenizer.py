"""Choosing how the core decodes: by a table of bytes where that is exact, and else by callback."""

import random
from typing import Any

from .._native import Detokenizer, Vocabulary
from .pieces import BYTE_PIECE, decoder_steps, fast_tokenizer

# The steps of a decoder that a table can stand for. Strip only touches the start of the prompt.
_TABLE_STEPS = {"ByteLevel", "Replace", "Metaspace", "ByteFallback", "Fuse", "Strip"}
_AWKWARD_TEXT = "a  b . c n't ' d\n\t\N{SNOWMAN}\N{GRINNING FACE} a"
# transformers' clean-up looks at most this many characters back.
_CLEANED_UP = len(" n't")


def may_have_table(tokenizer: Any) -> bool:
    if (fast := fast_tokenizer(tokenizer)) is None:
        return hasattr(tokenizer, "token_bytes")
    steps = decoder_steps(fast)
    return bool(steps) and _TABLE_STEPS.issuperset(steps) and hasattr(tokenizer, "encode")


def by_table(tokenizer: Any, vocabulary: Vocabulary) -> Detokenizer | None:
    """None if the tokenizer's `decode` does more than its decoder says, as a subclass's may."""
    fast, byte_tokens, added = fast_tokenizer(tokenizer), None, []
    if fast is not None:
        added = list(fast.get_added_tokens_decoder())
        if "ByteFallback" in decoder_steps(fast):
            pieces = fast.get_vocab(with_added_tokens=True).items()
            byte_tokens = [token for piece, token in pieces if BYTE_PIECE.fullmatch(piece)]
    detokenizer = Detokenizer.by_table(vocabulary, byte_tokens)

    text = list(tokenizer.encode(_AWKWARD_TEXT, add_special_tokens=False))
    trial = [*added, *random.Random(0).choices(range(len(vocabulary)), k=2000), *text]
    is_exact = tokenizer.decode(text) + detokenizer.text(text, trial) == tokenizer.decode(
        text + trial
    )
    return detokenizer if is_exact else None


def by_decode(tokenizer: Any) -> Detokenizer:
    cleans_up = getattr(tokenizer, "clean_up_tokenization_spaces", False)
    return Detokenizer.by_decode(tokenizer, _CLEANED_UP if cleans_up else 0)

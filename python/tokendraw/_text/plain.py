"""Encoding a text in which nothing is taken for a special token."""

import copy
from collections.abc import Callable
from typing import Any

from .pieces import fast_tokenizer


def special_tokens(tokenizer: Any) -> dict[int, str]:
    """The spelling of each special token, by id."""
    if hasattr(tokenizer, "special_token_texts"):
        return dict(tokenizer.special_token_texts())
    fast = fast_tokenizer(tokenizer)
    added = (
        fast.get_added_tokens_decoder() if fast else getattr(tokenizer, "added_tokens_decoder", {})
    )
    return {token: entry.content for token, entry in added.items() if entry.special}


def plain_encoder(tokenizer: Any) -> Callable[[str], list[int]]:
    if (fast := fast_tokenizer(tokenizer)) is None:
        options = {"add_special_tokens": False, "split_special_tokens": True}
        return lambda text: list(tokenizer.encode(text, **options))
    # There the choice is a flag of the tokenizer, which other threads would see.
    own = copy.deepcopy(fast)
    own.no_truncation()
    own.no_padding()
    own.encode_special_tokens = True
    return lambda text: own.encode(text, add_special_tokens=False).ids

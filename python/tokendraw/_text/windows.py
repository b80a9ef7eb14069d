"""Tokenising a long text in windows that overlap.

A tokenizer takes some 250 bytes for each character that it is given. In windows that stays small,
and a text that is too long is refused as soon as its tokens show it. One that fits is then
tokenised whole, unless it is so long that this would take gigabytes.
"""

from array import array
from collections.abc import Callable
from functools import partial
from itertools import filterfalse
from typing import Any

from .._native import MAX_HISTORY, MAX_PROMPT_WITHOUT_CONTEXT, checked_ids

WINDOW = 2**16
_LONGEST_WHOLE = 2**20
_OVERLAP = 2**11
# In a run such as a row of spaces, only some starts give the text's own tokens: one in each token.
_STARTS_TRIED = 2**8
# How many tokens both windows must agree on.
_AGREEING = 4
_MOST_CHARACTERS = 2**26


def longest_prompt(context_length: int | None) -> int:
    if context_length is None or context_length >= MAX_HISTORY:
        return MAX_PROMPT_WITHOUT_CONTEXT
    return context_length


def check_texts(name: str, texts: list[str]) -> None:
    if (characters := sum(map(len, texts))) > _MOST_CHARACTERS:
        raise ValueError(f"{name} may have {_MOST_CHARACTERS} characters, got {characters}")
    for text in filterfalse(str.isascii, texts):
        for start in range(0, len(text), WINDOW):
            text[start : start + WINDOW].encode()  # Names a lone surrogate, as no tokenizer does.


def check_count(name: str, count: int, longest: int) -> None:
    if count > longest:
        raise ValueError(
            f"{name} is too long: it has at least {count} tokens, and a context may hold {longest}"
        )


def encode_text(tokenizer: Any, name: str, text: str, longest: int, **options: bool) -> list[int]:
    """What `tokenizer.encode` gives, unless that proves to be more than `longest` on the way."""
    encode = partial(tokenizer.encode, **options)
    plain = partial(tokenizer.encode, add_special_tokens=False)
    if max(WINDOW, longest) < len(text) <= _LONGEST_WHOLE:
        in_windows(plain, name, text, longest)
    elif len(text) > _LONGEST_WHOLE:
        letter, framed = list(plain("a")), list(encode("a"))
        for start in range(len(framed)):
            if framed[start : (end := start + len(letter))] == letter:
                return [*framed[:start], *in_windows(plain, name, text, longest), *framed[end:]]
    return checked_ids(name, encode(text))


def encode_plain(encode: Callable[[str], Any], name: str, text: str) -> list[int]:
    """For a text that is known to fit, and an `encode` that adds no special tokens."""
    is_long = len(text) > _LONGEST_WHOLE
    return in_windows(encode, name, text, MAX_HISTORY) if is_long else list(encode(text))


def in_windows(encode: Callable[[str], Any], name: str, text: str, longest: int) -> list[int]:
    """`encode` must add no special tokens."""
    # The first `known` tokens of the window are in `ids` already, or are not the text's own.
    ids, start, known, end = array("I"), 0, 0, WINDOW
    while True:
        window = checked_ids(name, encode(text[start:end]))[known:]
        if end >= len(text):
            return [*ids, *window]
        if seam := _seam(encode, text, end, window):
            start, known, left = seam
            ids.extend(window[: len(window) - left])
            check_count(name, len(ids), longest)
        end += WINDOW if seam else end - start


def _seam(
    encode: Callable[[str], Any], text: str, end: int, window: list[int]
) -> tuple[int, int, int] | None:
    """A start from which the text falls into step with the `window` that stops at `end`. With it,
    how many tokens that takes, and how many of the window's follow those."""
    for start in range(end - _OVERLAP, end - _OVERLAP + _STARTS_TRIED):
        tail = list(encode(text[start:end]))
        if tail[-1:] == window[-1:]:
            pairs = enumerate(
                zip([*tail, -1], [*encode(text[start : end + _OVERLAP]), -2], strict=False)
            )
            lasting = next(place for place, (ours, later) in pairs if ours != later)
            known = max(lasting - _AGREEING, 0)
            if tail[known:] == window[known - len(tail) :]:
                return start, known, len(tail) - known
    return None

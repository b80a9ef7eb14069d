"""Chat messages as ids. Only the template writes special tokens: a message's text stays text."""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from .. import _native
from .messages import template_messages
from .tables import TokenTables
from .templates import check_arguments, render
from .windows import WINDOW, check_texts, encode_plain, encode_text

# A tool's schema is nested twice as deep as the value that it describes.
_MOST_NESTING = 128


def encode_chat(
    tokenizer: Any,
    tables: TokenTables,
    name: str,
    messages: Sequence[Any],
    longest: int,
    template: Mapping[str, Any],
) -> list[int]:
    """The ids that ask a chat model for its next turn."""
    if not hasattr(tokenizer, "apply_chat_template"):
        raise ValueError("the tokenizer has no chat template, so prompt cannot be messages")
    check_arguments(template)
    checked = template_messages(tokenizer, messages, template)
    chat, texts = (checked, template), list[str]()
    _map_texts(chat, texts.append, -1)
    check_texts(name, texts)
    whole, specials = "\n".join(texts), tables.specials(tokenizer)
    encode = partial(encode_text, tokenizer, name, longest=longest, add_special_tokens=False)

    def are_parsed(spellings: Iterable[str]) -> bool:
        return not specials.keys().isdisjoint(encode(" ".join(spellings)))

    # A template may leave text out, so what it writes is counted, if that can be encoded.
    ids: list[int] = []
    if len(whole) > WINDOW and are_parsed(specials.values()):
        ids = encode(render(tokenizer, *chat, tokenize=False))
    elif len(whole) > WINDOW:
        encode("\n".join(message["content"] for message in checked))
    spelt = [spelling for spelling in specials.values() if spelling in whole]
    # A tokenizer that never parses special tokens has nothing to be guarded against.
    if not (spelt and are_parsed(spelt)):
        own = ids or render(tokenizer, *chat, tokenize=True)
        own = encode(own) if isinstance(own, str) else own
        return _native.checked_ids(name, own["input_ids"] if isinstance(own, Mapping) else own)

    disguise = _Disguise(spelt)
    safe_messages, safe_template = _map_texts(chat, disguise.apply, -1)
    text = render(tokenizer, safe_messages, safe_template, tokenize=False)
    # A disguise has more tokens than what it stands for.
    ids, disguised = [], encode(text, longest=_native.MAX_HISTORY)
    plain = partial(encode_plain, tables.plain_encoder(tokenizer), name)
    for gap, gap_ids, special in _gaps(text, disguised, specials):
        if (true_gap := disguise.remove(gap)) != gap:
            gap_ids = _in_context(plain, gap, gap_ids)(true_gap)
            if forged := [
                specials[i] for i in gap_ids if i in specials and specials[i] in true_gap
            ]:
                raise ValueError(f"the tokenizer cannot encode {forged[0]!r} in a message as text")
        ids += gap_ids + special
    return ids


def _map_texts(value: Any, change: Callable[[str], Any], depth: int = 0) -> Any:
    """Any string may reach the template's output: a role, a tool's name or its arguments too."""
    if depth > _MOST_NESTING:
        raise ValueError(f"messages may be nested {_MOST_NESTING} deep, got more")
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        pairs = (_map_texts(pair, change, depth) for pair in value.items())
        return dict(pairs)
    if isinstance(value, list | tuple):
        return [_map_texts(item, change, depth + 1) for item in value]
    return value


class _Disguise:
    """Replaces the first character of each of some spellings by a word that no text can guess."""

    def __init__(self, spellings: list[str]) -> None:
        self._word = "x" + secrets.token_hex(8)
        self._starts = re.compile(f"(?={'|'.join(map(re.escape, spellings))}).", re.DOTALL)

    def apply(self, text: str) -> str:
        return self._starts.sub(lambda start: f"{self._word}{ord(start[0]):06x}", text)

    def remove(self, text: str) -> str:
        return re.sub(f"{self._word}(.{{6}})", lambda code: chr(int(code[1], 16)), text, flags=re.I)


def _gaps(
    text: str, ids: list[int], specials: dict[int, str]
) -> Iterator[tuple[str, list[int], list[int]]]:
    """Each stretch between special tokens: its text, its ids, and the token after it, if any."""
    start, first = 0, 0
    # The unknown token is special too, but stands for text that does not spell it.
    spelt = {token for token in specials.keys() & set(ids) if specials[token] in text}
    for place, token in enumerate(ids):
        if token in spelt and (end := text.find(specials[token], start)) >= 0:
            yield text[start:end], ids[first:place], [token]
            start, first = end + len(specials[token]), place + 1
    yield text[start:], ids[first:], []


def _in_context(
    encode: Callable[[str], list[int]], gap: str, gap_ids: list[int]
) -> Callable[[str], list[int]]:
    """`encode` as it acts at this place. SentencePiece may put a space before a text and none after
    a special token, and a special token may swallow the spaces beside it."""

    def without_space(text: str) -> list[int]:
        return encode("\n" + text)[len(encode("\n")) :]

    for trim in (str, str.lstrip, str.rstrip, str.strip):
        for way in (encode, without_space):
            if way(trim(gap)) == gap_ids:
                return lambda text: way(trim(text))
    return encode

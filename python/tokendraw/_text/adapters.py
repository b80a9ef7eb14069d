"""Tokenizers that are not called as those of transformers are, made to look so.

A pickled `Vocabulary` may name these classes.
"""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from .pieces import fast_tokenizer, spelling


def adapted(tokenizer: Any) -> Any:
    if fast_tokenizer(tokenizer) is tokenizer and hasattr(tokenizer, "no_truncation"):
        return _Bare(tokenizer)
    is_mistral = hasattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer")
    return _Mistral(tokenizer) if is_mistral else tokenizer


class _Bare:
    """A `tokenizers.Tokenizer`. Its own `decode` drops special tokens, and its file may tell it to
    cut or pad what it encodes."""

    def __init__(self, inner: Any) -> None:
        if inner.truncation or inner.padding:
            inner = copy.deepcopy(inner)
            inner.no_truncation()
            inner.no_padding()
        self.backend_tokenizer = inner
        letter = inner.encode("a")
        self.bos_token_id = letter.ids[0] if letter.special_tokens_mask[:1] == [1] else None

    def __len__(self) -> int:
        return int(self.backend_tokenizer.get_vocab_size())

    def encode(self, text: str, *, add_special_tokens: bool = True) -> Any:
        return self.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, tokens: Sequence[int], /) -> Any:
        return self.backend_tokenizer.decode(tokens, skip_special_tokens=False)


class _Mistral:
    """transformers' `MistralCommonBackend`, whose `decode` leaves SentencePiece's pieces as they
    are. It never takes a text for a special token."""

    def __init__(self, outer: Any) -> None:
        self._inner = outer.tokenizer.instruct_tokenizer.tokenizer
        self.bos_token_id, self.eos_token_id = self._inner.bos_id, self._inner.eos_id
        self.apply_chat_template = outer.apply_chat_template

    def __len__(self) -> int:
        return int(self._inner.n_words)

    def encode(self, text: str, *, add_special_tokens: bool = True, **_: bool) -> Any:
        return self._inner.encode(text, bos=add_special_tokens, eos=False)

    def decode(self, tokens: Sequence[int], /) -> str:
        return b"".join(self._pieces[token] for token in tokens).decode(errors="replace")

    def special_token_texts(self) -> dict[int, str]:
        return {token: self._inner.id_to_piece(token) for token in self._inner.special_ids}

    def token_bytes(self) -> list[bytes]:
        return self._pieces

    @cached_property
    def _pieces(self) -> list[bytes]:
        inner, ids = self._inner, range(len(self))
        if hasattr(inner, "id_to_byte_piece"):
            return [inner.id_to_byte_piece(id) or inner.id_to_piece(id).encode() for id in ids]
        return list(map(spelling(["ByteFallback"]), map(inner.id_to_piece, ids)))

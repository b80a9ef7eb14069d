"""A model's tokenizer, as llguidance needs it."""

import copy
from functools import partial
from typing import Any

from .._extras import require
from .._text.pieces import fast_tokenizer
from .._text.plain import special_tokens
from ..backends._llamacpp.gguf import GgufTokenizer
from ..backends._protocol import Backend


def llguidance_tokenizer(model: Backend, tokenizer: Any, ends: list[int]) -> Any:
    library = require("llguidance", "grammar")
    # mlx-lm wraps the tokenizer of transformers.
    if type(tokenizer).__module__.startswith("mlx_lm."):
        tokenizer = tokenizer._tokenizer
    options = {"n_vocab": max(model.vocab_size, len(tokenizer)), "eos_token": ends}
    # The slices only speed up masks, which this first tokenizer never makes.
    if isinstance(tokenizer, GgufTokenizer):
        read = require("llguidance.llamacpp", "grammar").lltokenizer_from_vocab
        first = read(tokenizer.vocab, slices=[], **options)
    elif fast := fast_tokenizer(tokenizer):
        fast = copy.deepcopy(fast)
        fast.no_padding()
        fast.no_truncation()
        first = library.LLTokenizer(fast.to_str(), slices=[], **options)
    elif hasattr(tokenizer, "token_bytes"):
        first = library.LLTokenizer(
            library.TokenizerWrapper(_Table(tokenizer)), slices=[], **options
        )
    else:
        raise ValueError(
            f"a grammar needs each token's bytes, which {type(tokenizer).__name__} lacks"
        )
    return library.LLTokenizer(library.TokenizerWrapper(_PlainText(first)), **options)


class _Table:
    """An llguidance tokenizer from one that lists its tokens' bytes."""

    bos_token_id, eos_token_id = None, 0

    def __init__(self, inner: Any) -> None:
        self.tokens, self.special_token_ids = inner.token_bytes(), list(special_tokens(inner))
        self._encode = partial(inner.encode, add_special_tokens=False)
        self._by_bytes = {
            piece: token for token, piece in enumerate(self.tokens) if len(piece) == 1
        }

    def __call__(self, text: bytes) -> list[int]:
        # SentencePiece puts a space before a text, and reads one character as a space.
        after_break = self._encode("\n" + text.decode())[len(self._encode("\n")) :]
        for tokens in (self._encode(text.decode()), after_break):
            if b"".join(self.tokens[token] for token in tokens) == text:
                return list(tokens)
        return [self._by_bytes[bytes([byte])] for byte in text]


class _PlainText:
    """An llguidance tokenizer that spells out a special token's text in ordinary tokens.

    A grammar's forced text is tokenised, and would else yield the real end token in its middle.
    """

    bos_token_id = None

    def __init__(self, inner: Any) -> None:
        self._inner, self.eos_token_id = inner, inner.eos_token
        ids = range(inner.vocab_size)
        self.special_token_ids = [token for token in ids if inner.is_special_token(token)]
        self.tokens = [inner.decode_bytes([token]) for token in ids]

    def __call__(self, text: bytes) -> list[int]:
        tokens = []
        for token in self._inner.tokenize_bytes(text):
            if self._inner.is_special_token(token):
                tokens += self._inner.greedy_tokenize(self.tokens[token].decode())
            else:
                tokens.append(token)
        return tokens

"""A model's tokenizer, as llguidance needs it."""

from typing import Any

from .._extras import require
from ..backends._gguf import GgufTokenizer
from ..backends._protocol import Backend


def llguidance_tokenizer(model: Backend, ends: list[int]) -> Any:
    tokenizer: Any = model.tokenizer
    options = {"n_vocab": max(model.vocab_size, len(tokenizer)), "eos_token": ends}
    # The slices only speed up masks, which this first tokenizer never makes.
    if isinstance(tokenizer, GgufTokenizer):
        read = require("llguidance.llamacpp", "grammar").lltokenizer_from_vocab
        first = read(tokenizer.vocab, slices=[], **options)
    else:
        first = require("llguidance.hf", "grammar").from_tokenizer(tokenizer, slices=[], **options)
    library = require("llguidance", "grammar")
    return library.LLTokenizer(library.TokenizerWrapper(_PlainText(first)), **options)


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

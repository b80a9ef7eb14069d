"""What is derived from a tokenizer at some cost, and so made once for a model."""

from collections.abc import Callable, Sized
from functools import partial
from typing import Any

from .._native import Detokenizer, GrammarTables
from . import adapters, detokenizer, pieces, plain
from .tokenizer import Tokenizer
from .vocabulary import Vocabulary


class TokenTables:
    """Each is made on first use. The tokenizer is passed in, since it may be the model itself,
    which these must not keep alive. `vocab_size` serves for one that has no length."""

    def __init__(self, vocab_size: int = 0) -> None:
        self._vocab_size = vocab_size
        self._adapter: Any = None
        self._has_tried_adapter = False
        self._vocabulary: Vocabulary | None = None
        self._spellings: Vocabulary | None = None
        self._table: Detokenizer | None = None
        self._has_tried_table = False
        self._specials: dict[int, str] | None = None
        self._encode_plain: Callable[[str], list[int]] | None = None
        self._grammar_tables: GrammarTables | None = None

    def adapted(self, tokenizer: Tokenizer | None) -> Any:
        """The tokenizer, or a stand-in for it that can be called as a `Tokenizer`."""
        if not self._has_tried_adapter:
            adapter = adapters.adapted(tokenizer)
            self._adapter = None if adapter is tokenizer else adapter
            self._has_tried_adapter = True
        return tokenizer if self._adapter is None else self._adapter

    def vocabulary(self, tokenizer: Tokenizer) -> Vocabulary:
        if self._vocabulary is None:
            self._vocabulary = Vocabulary.from_tokenizer(self.adapted(tokenizer))
        return self._vocabulary

    def vocabulary_if_known(self, tokenizer: Tokenizer) -> Vocabulary | None:
        reader = self.adapted(tokenizer)
        is_known = pieces.knows_bytes(reader) or hasattr(reader, "__len__")
        return self.vocabulary(tokenizer) if is_known else None

    def encode(self, tokenizer: Tokenizer, text: str, adds_special_tokens: bool) -> Any:
        return self.adapted(tokenizer).encode(text, add_special_tokens=adds_special_tokens)

    def start_token(self, tokenizer: Tokenizer | None) -> int | None:
        return getattr(self.adapted(tokenizer), "bos_token_id", None)

    def spellings(self, tokenizer: Tokenizer) -> Vocabulary:
        """What each token adds to a text."""
        if pieces.knows_bytes(self.adapted(tokenizer)):
            return self.vocabulary(tokenizer)
        if self._spellings is None:
            size = len(tokenizer) if isinstance(tokenizer, Sized) else self._vocab_size
            self._spellings = Vocabulary(pieces.bytes_in_context(tokenizer, size))
        return self._spellings

    def grammar_tables(self, tokenizer: Tokenizer) -> GrammarTables:
        if self._grammar_tables is None:
            specials = list(self.specials(tokenizer))
            self._grammar_tables = GrammarTables(self.spellings(tokenizer), specials)
        return self._grammar_tables

    def fragment_encoder(self, tokenizer: Tokenizer) -> Callable[[str], Any] | None:
        encode = getattr(self.adapted(tokenizer), "encode", None)
        return encode and partial(encode, add_special_tokens=False)

    def detokenizer(self, tokenizer: Tokenizer) -> Detokenizer:
        tokenizer = self.adapted(tokenizer)
        if not self._has_tried_table and detokenizer.may_have_table(tokenizer):
            self._table = detokenizer.by_table(tokenizer, self.vocabulary(tokenizer))
        self._has_tried_table = True
        return self._table or detokenizer.by_decode(tokenizer)

    def specials(self, tokenizer: Tokenizer) -> dict[int, str]:
        if self._specials is None:
            self._specials = plain.special_tokens(self.adapted(tokenizer))
        return self._specials

    def plain_encoder(self, tokenizer: Tokenizer) -> Callable[[str], list[int]]:
        if self._encode_plain is None:
            self._encode_plain = plain.plain_encoder(self.adapted(tokenizer))
        return self._encode_plain

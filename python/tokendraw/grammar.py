"""Constraints for `generate` and `stream`, on llguidance. They need the extra "grammar"."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ._engine.constraint import Constraint, ConstraintState
from ._engine.registry import tables_of
from ._extras import require
from ._grammar_limits import check_pattern, checked_schema
from .backends._gguf import GgufTokenizer
from .backends._protocol import Backend

__all__ = ["json_schema", "regex"]


def json_schema(schema: Mapping[str, Any] | str) -> Constraint:
    """Output that is JSON and fits `schema`. It has one space after each comma and colon."""
    text = checked_schema(schema)
    # Free whitespace would let a weak model pad the text without end.
    layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    matcher = require("llguidance", "grammar").LLMatcher
    return _Grammar("schema", matcher.grammar_from_json_schema(text, defaults=layout))


def regex(pattern: str) -> Constraint:
    """Output that matches `pattern` as a whole, in the syntax of Rust's regex crate."""
    check_pattern(pattern)
    return _Grammar(
        "pattern", require("llguidance", "grammar").LLMatcher.grammar_from_regex(pattern)
    )


class _Grammar:
    # Where the settings ignore the end tokens, the engine still gives us the model's.
    _must_end = True

    def __init__(self, name: str, grammar: str) -> None:
        self._matcher, self._grammar = require("llguidance", "grammar").LLMatcher, grammar
        if problem := self._matcher.validate_grammar(grammar):
            raise ValueError(f"the {name} cannot be used: {problem}")

    def start(self, model: Backend, eos_tokens: Sequence[int]) -> ConstraintState:
        if model.tokenizer is None or not eos_tokens:
            raise ValueError(
                "a grammar needs a model with a tokenizer, and an end token in eos_tokens"
            )
        # Only the latest is kept: it is large, and requests may choose their own end tokens.
        tables, ends = tables_of(model), list(eos_tokens)
        known_ends, tokenizer = tables.for_grammar or (None, None)
        if known_ends != ends:
            tokenizer = _llguidance_tokenizer(model, ends)
            tables.for_grammar = ends, tokenizer
        return _State(
            self._matcher(tokenizer, self._grammar, log_level=0), tokenizer, model.tokenizer
        )


def _llguidance_tokenizer(model: Backend, ends: list[int]) -> Any:
    tokenizer: Any = model.tokenizer
    options = {"n_vocab": max(model.vocab_size, len(tokenizer)), "eos_token": ends}
    # The slices only speed up masks, which this first tokenizer never makes.
    if isinstance(tokenizer, GgufTokenizer):
        read = require("llguidance.llamacpp", "grammar").lltokenizer_from_vocab
        first = read(tokenizer.vocab, slices=[], **options)
    else:
        # mlx-lm wraps the tokenizer of transformers.
        if type(tokenizer).__module__.startswith("mlx_lm."):
            tokenizer = tokenizer._tokenizer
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


class _State:
    def __init__(self, matcher: Any, tokenizer: Any, source: object) -> None:
        # The matcher may point into the memory of the tokenizer that its own was made from.
        self._matcher, self._tokenizer, self._source = matcher, tokenizer, source
        self._text: list[int] = []
        # Draft tokens that the matcher has consumed, but that are not yet part of the text.
        self._ahead: list[int] = []
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ValueError(f"the grammar failed: {self._matcher.get_error()}")

    def _move_to(self, ahead: Sequence[int]) -> None:
        if list(ahead[: len(self._ahead)]) != self._ahead:
            self._matcher.rollback(len(self._ahead))
            self._ahead = []
        if len(ahead) > len(self._ahead):
            self._matcher.consume_tokens(list(ahead[len(self._ahead) :]))
        self._ahead = list(ahead)

    def mask(self, ahead: Sequence[int]) -> Any:
        self._move_to(ahead)
        words = self._matcher.compute_bitmask()
        self._check()
        return np.frombuffer(words, dtype=np.int32)

    def forced(self) -> Sequence[int]:
        return list(self._matcher.compute_ff_tokens())

    def accept(self, tokens: Sequence[int]) -> None:
        self._move_to(tokens)
        self._text += tokens
        self._ahead = []
        self._check()

    def _may_end_before(self, ahead: Sequence[int], tail: str) -> bool:
        """Whether the text and then `ahead` is complete, once `tail` is taken off its end."""
        self._move_to(ahead)
        if not tail:
            return bool(self._matcher.is_accepting())
        ending, taken, count = tail.encode(), b"", 0
        # The tail lacks the bytes of a character that is still cut.
        for token in itertools.chain(reversed(ahead), reversed(self._text)):
            if len(taken) >= len(ending) + 3:
                break
            taken, count = self._tokenizer.decode_bytes([token]) + taken, count + 1
        if (start := taken.rfind(ending)) < 0:
            return False
        shorter = self._matcher.deep_copy()
        shorter.rollback(count)
        head = self._tokenizer.tokenize_bytes(taken[:start])
        return bool(shorter.try_consume_tokens(head) == len(head) and shorter.is_accepting())

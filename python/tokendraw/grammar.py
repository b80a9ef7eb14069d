"""Constraints for `generate` and `stream`, on llguidance. They need the extra "grammar".

With `after`, the output is free until it holds that text, and the grammar starts there. The output
may also end without it.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from . import _native
from ._engine.constraint import Constraint, ConstraintState
from ._engine.model import Model
from ._extras import require
from ._grammar import limits
from ._grammar.gbnf import as_lark
from ._grammar.state import State
from ._grammar.tokenizer import llguidance_tokenizer
from .backends._protocol import Backend

__all__ = ["choice", "gbnf", "json_schema", "lark", "regex"]


def json_schema(schema: Mapping[str, Any] | str | type, *, after: str | None = None) -> Constraint:
    """Output that is JSON and fits `schema`, which may be a pydantic class. It has one space after
    each comma and colon."""
    text = limits.checked_schema(_schema_of(schema) if isinstance(schema, type) else schema)
    # Free whitespace would let a weak model pad the text without end.
    layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return _Grammar("schema", _matcher().grammar_from_json_schema(text, defaults=layout), after)


def regex(pattern: str, *, after: str | None = None) -> Constraint:
    """Output that matches `pattern` as a whole, in the syntax of Rust's regex crate."""
    limits.check_pattern(pattern)
    return _Grammar("pattern", _matcher().grammar_from_regex(pattern), after)


def choice(options: Iterable[str], *, after: str | None = None) -> Constraint:
    """Output that is exactly one of `options`."""
    texts = (json.dumps(text, ensure_ascii=False) for text in limits.checked_choices(options))
    grammar = "start: OPTION\nOPTION: " + " | ".join(texts).replace("\x7f", "\\u007f")
    return _Grammar("options", _matcher().grammar_from_lark(grammar), after)


def lark(grammar: str, *, after: str | None = None) -> Constraint:
    """Output that the rule `start` derives, in llguidance's dialect of Lark."""
    limits.check_lark(grammar)
    return _Grammar("grammar", _matcher().grammar_from_lark(grammar), after)


def gbnf(grammar: str, *, after: str | None = None) -> Constraint:
    """Output that the rule `root` derives, in llama.cpp's GBNF."""
    limits.check_gbnf(grammar)
    return lark(as_lark(grammar), after=after)


def _matcher() -> Any:
    return require("llguidance", "grammar").LLMatcher


def _schema_of(model: Any) -> dict[str, Any]:
    if not hasattr(model, "model_json_schema"):
        raise TypeError(f"schema must be a mapping, JSON or a pydantic class, got {model!r}")
    schema: dict[str, Any] = model.model_json_schema()
    # pydantic would throw other keys away, unless the class says that it allows them.
    for part in (schema, *schema.get("$defs", {}).values()):
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema


class _Grammar:
    # Where the settings ignore the end tokens, the engine still gives us the model's.
    _must_end = True

    def __init__(self, name: str, grammar: str, after: str | None) -> None:
        if not isinstance(after, str | None):
            raise TypeError(f"after must be a string, got {type(after).__name__}")
        if after is not None and not 0 < (size := len(after.encode())) <= _native.MAX_TAG:
            raise ValueError(f"after must have from 1 to {_native.MAX_TAG} bytes, got {size}")
        self._grammar, self._after = grammar, after
        if problem := _matcher().validate_grammar(grammar):
            raise ValueError(f"the {name} cannot be used: {problem:.1000}")

    def start(self, model: Backend, eos_tokens: Sequence[int]) -> ConstraintState:
        if model.tokenizer is None:
            raise ValueError("there is no tokenizer, so a request cannot have a grammar")
        if not eos_tokens:
            raise ValueError("a grammar needs an end token, and eos_tokens is empty")
        # Only the latest is kept: it is large, and requests may choose their own end tokens.
        tables, ends = Model(model).tables, list(eos_tokens)
        known_ends, tokenizer = tables.for_grammar or (None, None)
        if known_ends != ends:
            tokenizer = llguidance_tokenizer(model, tables.adapted(model.tokenizer), ends)
            tables.for_grammar = ends, tokenizer
        source = model.tokenizer

        def start() -> State:
            return State(_matcher()(tokenizer, self._grammar, log_level=0), tokenizer, source)

        if self._after is None:
            return start()
        return _native.Triggered(start, self._after, tables.spellings(source), model.vocab_size)

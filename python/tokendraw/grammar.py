"""Constraints for `generate` and `stream`: JSON schemas, patterns, choices, Lark and GBNF.

With `after`, the output is free until it holds that text, and the grammar starts there. The output
may also end without it.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any, get_origin

from . import _native
from ._engine.constraint import Constraint, ConstraintState
from ._engine.model import Model
from ._sizes import at_most
from .backends._protocol import Backend

__all__ = ["choice", "gbnf", "json_schema", "lark", "regex"]


def json_schema(schema: Mapping[str, Any] | str | Any, *, after: str | None = None) -> Constraint:
    """Output that is JSON and fits `schema`, which may be a pydantic class, a `TypeAdapter` or a
    type such as `list[Model]`. It has one space after each comma and colon."""
    given = schema if isinstance(schema, Mapping | str | bool) else _schema_of(schema)
    try:
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    except RecursionError:
        raise ValueError(f"a schema may be {_native.MAX_SCHEMA_DEPTH} levels deep") from None
    return _Grammar.of("json_schema", text, after)


def regex(pattern: str, *, after: str | None = None) -> Constraint:
    """Output that matches `pattern` as a whole, in the syntax of Rust's regex crate."""
    return _Grammar.of("regex", _text("pattern", pattern), after)


def choice(options: Iterable[str], *, after: str | None = None) -> Constraint:
    """Output that is exactly one of `options`."""
    if isinstance(options, str) or not isinstance(options, Iterable):
        raise TypeError(f"options must be a list of strings, got {type(options).__name__}")
    texts = at_most("options", options, _native.MAX_GRAMMAR_CHOICES)
    return _Grammar.of("choice", [_text("each of options", text) for text in texts], after)


def lark(grammar: str, *, after: str | None = None) -> Constraint:
    """Output that the rule `start` derives, in llguidance's dialect of Lark."""
    return _Grammar.of("lark", _text("grammar", grammar), after)


def gbnf(grammar: str, *, after: str | None = None, canonical: bool = True) -> Constraint:
    """Output that the rule `root` derives, in llama.cpp's GBNF.

    Without `canonical` the masks are llama.cpp's own: any tokens may spell a text that the grammar
    forces, and a special token matches its spelling.
    """
    return _Grammar.of("gbnf" if canonical else "llamacpp_gbnf", _text("grammar", grammar), after)


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {type(value).__name__}")
    return value


def _schema_of(kind: Any) -> dict[str, Any]:
    if get_origin(kind) or (isinstance(kind, type) and kind.__module__ != "builtins"):
        is_model = hasattr(kind, "model_json_schema") and not get_origin(kind)
        kind = kind if is_model else import_module("pydantic").TypeAdapter(kind)
    export = getattr(kind, "model_json_schema", None) or getattr(kind, "json_schema", None)
    if export is None:
        raise TypeError(f"schema must be a mapping, JSON or a type for pydantic, got {kind!r:.80}")
    schema: dict[str, Any] = export()
    # pydantic would throw other keys away, unless the class says that it allows them.
    for part in (schema, *schema.get("$defs", {}).values()):
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema


class _Grammar:
    """A request takes the core's grammar out of it, and never calls `start`."""

    def __init__(self, grammar: _native.Grammar) -> None:
        self._grammar = grammar

    @classmethod
    def of(cls, kind: str, source: str | list[str], after: str | None) -> Constraint:
        return cls(_native.Grammar(kind, source, None if after is None else _text("after", after)))

    def start(self, model: Backend, eos_tokens: Sequence[int]) -> ConstraintState:
        return self._grammar.start(model, Model(model).tables, eos_tokens)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._grammar = stored = state["_grammar"]
        # A pickle of 0.1.0 has llguidance's own form: Lark, or JSON around either that or a schema.
        if isinstance(stored, str):
            own = json.loads(stored)["grammars"][0] if stored.startswith("{") else {}
            schema, rules = own.get("json_schema"), own.get("lark_grammar") or stored
            source = ("lark", rules) if schema is None else ("json_schema", json.dumps(schema))
            self._grammar = _native.Grammar(*source, state["_after"])

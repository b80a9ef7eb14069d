"""Limits on schemas, patterns and grammars, checked before llguidance sees them.

It recurses once for each level of a schema, through references too, and a stack overflow ends the
process. Its work also grows as the square of several counts.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote

from .._sizes import at_most

_MOST_CHARACTERS = 2**20
_MOST_LEVELS = 512
_MOST_OPERATORS = 2**12
# For each keyword: the most entries in one place, and in the whole schema.
_MOST_ENTRIES = {
    "properties": (2**10, 2**13),
    "required": (2**10, 2**13),
    "patternProperties": (32, 128),
    "anyOf": (2**12, 2**13),
    "oneOf": (2**12, 2**13),
    "allOf": (2**10, 2**13),
}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_MOST_CHOICES = 2**14
_MOST_RULE_LEVELS = 2**10
# In Lark: a comment, a string, a pattern or a special token. One left open runs on, so that no
# text is searched twice.
LARK_ATOM = re.compile(r"""(?://|#).*|"(?:\\.|[^"\\\n])*+"?|/(?:\\.|[^/\\])++/?|<[^<>\s]++>""")
_LARK_PART = re.compile(rf"%json\s*|{LARK_ATOM.pattern}")


def _check(what: str, count: int, most: int) -> None:
    if count > most:
        raise ValueError(f"{what.format(most)}, got {count}")


def check_pattern(pattern: str) -> None:
    if not isinstance(pattern, str):
        raise TypeError(f"pattern must be a string, got {type(pattern).__name__}")
    _check("a pattern may hold {} characters", len(pattern), _MOST_CHARACTERS)
    _check("a pattern may hold {} groups and repeats", _operators(pattern), _MOST_OPERATORS)


def checked_choices(options: Iterable[str]) -> list[str]:
    if isinstance(options, str) or not isinstance(options, Iterable):
        raise TypeError(f"options must be a list of strings, got {type(options).__name__}")
    texts = at_most("options", options, _MOST_CHOICES)
    if not texts:
        raise ValueError("options must hold at least one string, got none")
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"each of options must be a string, got {type(text).__name__}")
    _check("options may hold {} characters", sum(map(len, texts)), _MOST_CHARACTERS)
    return texts


def _check_length(grammar: str) -> None:
    if not isinstance(grammar, str):
        raise TypeError(f"grammar must be a string, got {type(grammar).__name__}")
    _check("a grammar may hold {} characters", len(grammar), _MOST_CHARACTERS)


def check_gbnf(grammar: str) -> None:
    """Before it becomes Lark, which takes time as the square of its rules."""
    _check_length(grammar)
    _check("a grammar may hold {} rules", grammar.count("::="), _MOST_RULE_LEVELS)


def check_lark(grammar: str) -> None:
    _check_length(grammar)
    pieces, place, schema_levels = [], 0, 0
    while found := _LARK_PART.search(grammar, place):
        pieces.append(grammar[place : found.start()])
        place = found.end()
        if found[0].startswith("%json"):
            try:
                end = json.JSONDecoder().raw_decode(grammar, place)[1]
            except (RecursionError, ValueError) as error:
                raise ValueError(f"%json must be followed by a schema: {error}") from None
            schema_levels = max(schema_levels, _checked(grammar[place:end])[1])
            place = end
        elif found[0].startswith("/") and not found[0].startswith("//"):
            check_pattern(found[0])
    bare = " ".join([*pieces, grammar[place:]])
    # Any rule might lead to any other from its deepest bracket, so their depths add up.
    rules, depth = [0], 0
    for mark in re.findall(r"[][(){}:]", bare):
        depth = max(depth + (mark in "([{") - (mark in ")]}"), 0)
        rules[-1:] = [rules[-1], depth + 1] if mark == ":" else [max(rules[-1], depth + 1)]
    levels = sum(rules) + 2 * schema_levels
    _check("a grammar may hold {} rules and levels of brackets", levels, _MOST_RULE_LEVELS)
    _check("a grammar may hold {} groups and repeats", _operators(bare), _MOST_OPERATORS)


def _operators(text: str) -> int:
    return len(re.findall(r"\(\??|[?*{]", re.sub(r"(?s)\\.", "", text)))


def checked_schema(schema: Mapping[str, Any] | str) -> str:
    """The schema's JSON."""
    return _checked(schema)[0]


def _checked(schema: Mapping[str, Any] | str) -> tuple[str, int]:
    """The schema's JSON, and its depth."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema)
        _check("a schema may hold {} characters", len(text), _MOST_CHARACTERS)
        root = json.loads(text)
    except RecursionError:
        raise ValueError(f"a schema may be {_MOST_LEVELS} levels deep, got more") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"the schema is not valid JSON: {error}") from None
    # Every object and array. A parent comes before its children.
    nodes = [root]
    for node in nodes:
        nodes.extend(_children(node))
    _check_counts([node for node in nodes if isinstance(node, dict)])
    depth = _depth(nodes)
    _check("a schema may be {} levels deep, following each $ref", depth, _MOST_LEVELS)
    return text, depth


def _children(node: Any) -> list[Any]:
    values = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return [value for value in values if isinstance(value, dict | list)]


def _check_counts(objects: list[dict[str, Any]]) -> None:
    totals: Counter[str] = Counter()
    for node in objects:
        for keyword in node.keys() & _MOST_ENTRIES.keys():
            if isinstance(entries := node[keyword], dict | list):
                most, most_in_all = _MOST_ENTRIES[keyword]
                totals[keyword] += len(entries)
                _check(f"a schema's {keyword} may hold {{}} entries", len(entries), most)
                _check(f"a schema may hold {{}} {keyword} in all", totals[keyword], most_in_all)
        patterns = [node.get("pattern"), node.get("whitespace_pattern")]
        if isinstance(keyed := node.get("patternProperties"), dict):
            patterns += keyed
        for pattern in patterns:
            if isinstance(pattern, str):
                check_pattern(pattern)


def _target(root: Any, reference: str) -> Any:
    """What a JSON pointer names. None for an anchor or an address, which could be any node."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    with suppress(LookupError, TypeError, ValueError):
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            root = root[int(key) if isinstance(root, list) else key]
        return root if isinstance(root, dict | list) else []
    return None


def _names(node: Any, keywords: Iterable[str]) -> list[str]:
    values = map(node.get, keywords) if isinstance(node, dict) else ()
    return [value for value in values if isinstance(value, str)]


def _depth(nodes: list[Any]) -> int:
    """A bound on the longest way down that enters no reference's target twice.

    It is exact where nothing is recursive. Among the targets that lead into a cycle such a way
    might enter every one, so their heights add up.
    """
    root = nodes[0]
    # A pointer is relative to the nearest id, which only llguidance resolves.
    is_draft_4 = any("draft-04" in name for node in nodes for name in _names(node, ["$schema"]))
    has_ids = any(_names(node, ("$id", "id") if is_draft_4 else ("$id",)) for node in nodes[1:])
    heights: dict[int, int] = {}
    below: dict[int, list[int]] = {}
    targets, unknown = {id(root)}, []
    for node in reversed(nodes):
        below[id(node)] = edges = [id(child) for child in _children(node)]
        heights[id(node)] = 1 + max(map(heights.__getitem__, edges), default=0)
        for reference in _names(node, _REFERENCES):
            if has_ids or (target := _target(root, reference)) is None:
                unknown.append(reference)
                edges.append(id(node))
            elif target:
                targets.add(id(target))
                edges.append(id(target))
    order = TopologicalSorter(below)
    with suppress(CycleError):
        order.prepare()
    depths: dict[int, int] = {}
    while ready := order.get_ready():
        depths |= {key: 1 + max(map(depths.__getitem__, below[key]), default=0) for key in ready}
        order.done(*ready)
    in_cycles = sum(heights[target] for target in targets - depths.keys())
    anywhere = len(unknown if has_ids else set(unknown)) * heights[id(root)]
    return max(depths.values(), default=0) + in_cycles + anywhere

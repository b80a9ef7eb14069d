"""Grammars and schemas that llguidance would misread, hang on or panic at."""

import itertools
import json
import re

import numpy as np
import pytest
from tokendraw import grammar
from tools.scripted import END, Pieces, actor, say

TAGS = ["<think>", "</think>"]


def said(text, constraint, tokenizer=None, **options):
    return say(text, "x", tokenizer=tokenizer, constraint=constraint, max_tokens=40, **options).text


def may_say(value, schema):
    return said(json.dumps(value), grammar.json_schema(schema)) == json.dumps(value)


@pytest.mark.parametrize("rule", ['/a+/ "a"', '"x" | /a+/ "a"', '"x" | "a" <think> /(ab)+/ "a"'])
def test_forced_text_without_end_is_an_error(rule):
    with pytest.raises(ValueError, match="forces text without end"):
        said("a<think>ab", grammar.lark(f"start: {rule}"), Pieces(TAGS))


def test_a_schemas_own_separator_cannot_force_text_without_end():
    options = {"item_separator": "a+", "key_separator": ":"}
    schema = {"type": "array", "items": {"const": None}, "minItems": 2, "x-guidance": options}
    assert said("[nullanull]", grammar.json_schema(schema)) == "[nullanull]"
    options["item_separator"] = "n+"
    with pytest.raises(ValueError, match="forces text without end"):
        said("[nullnnull]", grammar.json_schema(schema))


def test_one_choice_where_the_text_may_end_is_not_endless():
    assert said("xaaa", grammar.lark('start: "x" /a+/')) == "xaaa"


@pytest.mark.parametrize("rest", [r"/[a-z\n]+/", r'"\n" /[a-z]+/'])
def test_an_ordinary_token_that_is_named_joins_no_longer_one(rest):
    text, tokenizer = "<think>\nab</think>", Pieces([*TAGS, ">\n", ">\n\n"])
    assert said(text, grammar.lark(f"start: <think> {rest} </think>"), tokenizer) == text


@pytest.mark.parametrize("tokenizer", [Pieces(TAGS), Pieces([], TAGS)], ids=["ordinary", "special"])
def test_masks_are_the_same_after_going_back_over_a_named_token(tokenizer):
    constraint, model = grammar.lark("start: /[ab]/ <think> /[cd]/ /[ef]/"), actor(tokenizer, "")
    tokens, state = tokenizer.encode("a<think>ce"), constraint.start(model, [256])
    for lengths in itertools.product(range(5), repeat=2):
        for length in (1, *lengths):
            fresh = constraint.start(model, [256])
            assert np.array_equal(state.mask(tokens[:length]), fresh.mask(tokens[:length]))


def test_a_named_token_with_no_forcing():
    constraint = grammar.lark('%llguidance {"no_forcing": true}\nstart: <think> /[a-z]+/')
    assert said("<think>ab", constraint, Pieces(TAGS)) == "<think>ab"


def test_a_negated_terminal_matches_no_special_token():
    constraint = grammar.lark('start: T "!"\nT: ~/(?s:.*)!(?s:.*)/')
    result = say(f"a{END}<|turn|>", "x", constraint=constraint, max_tokens=6)
    assert result.finish_reason == "length" and max(result.tokens) < 256


@pytest.mark.parametrize(
    "rules",
    ['start: a "<end>" "!"\na[stop="<end>"]: /.*/', 'start: a "!"\na[stop="\\n\\n"]: /[a-z]*/'],
)
def test_a_grammar_that_llguidance_panics_at_is_the_requests_error(rules):
    with pytest.raises(ValueError, match="llguidance cannot follow it"):
        said("ab\n\n<end>!", grammar.lark(rules))


def test_a_schema_that_llguidance_panics_at_is_refused():
    with pytest.raises(ValueError, match="cannot be used"):
        said('""', grammar.json_schema({"type": "string", "minLength": "\xe9" * 60}))


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        ("(?x)\n [0-9]{2}  # two digits\n - [a-z] \\  \\#\n", "12-a #"),
        ("(?P<start>[0-9]+)-(?P<stop>[0-9]+)", "1-23"),
        ("[(?P<stop>]+\n", "<stop>\n"),
    ],
)
def test_a_pattern_means_what_it_does_in_the_regex_crate(pattern, text):
    assert re.fullmatch(pattern, text) and said(text, grammar.regex(pattern)) == text
    assert may_say(text, {"type": "string", "pattern": pattern})


def test_a_backslash_at_the_end_of_a_pattern_is_an_error():
    with pytest.raises(ValueError, match="incomplete escape"):
        said("a", grammar.regex("a\\"))
    with pytest.raises(ValueError, match=r"#/pattern.*incomplete escape"):
        may_say("a", {"type": "string", "pattern": "a\\"})


@pytest.mark.parametrize("schema", [{"const": 2**60 + 1}, {"enum": [1, {"id": [-(2**53) - 1]}]}])
def test_an_integer_that_would_be_rounded_is_refused(schema):
    with pytest.raises(ValueError, match=r"#/items/(const|enum): .* held exactly"):
        may_say([], {"type": "array", "items": schema})
    assert may_say(2**60, {"const": 2**60})


@pytest.mark.parametrize("sign", [1, -1])
def test_no_integer_passes_a_bound_that_would_be_rounded(sign):
    schema = {"type": "integer", "minimum" if sign > 0 else "maximum": sign * (2**53 + 1)}
    assert may_say(sign * (2**53 + 2), schema) and not may_say(sign * 2**53, schema)


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize("widest", [2**63, 2**64, 3.4e38, 1.797e308])
def test_the_bounds_of_a_machines_types(kind, widest):
    schema = {"type": kind, "minimum": -widest, "maximum": widest}
    assert all(may_say(number, schema) for number in (0, -5, 10**18, -(10**18)))


@pytest.mark.parametrize("note", [{"nullable": True}, {"x-order": 1}, {"example": {"a": 1}}])
def test_an_unknown_keyword_is_ignored_beside_a_recursive_reference(note):
    schema = {"type": "object", "properties": {"next": {"$ref": "#"} | note}}
    assert may_say({"next": {"next": {}}}, schema) and not may_say({"next": 1}, schema)


def test_a_reference_may_lead_through_an_unknown_keyword():
    schema = {"$ref": "#/my%20a~1b/0", "my a/b": [{"type": "boolean"}]}
    assert may_say(True, schema) and not may_say(1, schema)


@pytest.mark.parametrize(
    "address", ["http://json-schema.org/schema#", "https://json-schema.org/draft-07/schema#"]
)
def test_any_address_of_a_draft(address):
    schema = {"$schema": address, "type": "boolean"}
    assert may_say(True, schema) and not may_say(1, schema)


@pytest.mark.parametrize(
    "rules",
    [
        {"propertyNames": {"pattern": "^a"}, "additionalProperties": {"type": "integer"}},
        {"additionalProperties": False, "patternProperties": {"^a": {"type": "integer"}}},
    ],
)
def test_rules_for_keys_hold_together_in_any_order(rules):
    for entries in itertools.permutations([*rules.items(), ("anyOf", [{}])]):
        schema = {"type": "object", **dict(entries)}
        assert may_say({"a": 1}, schema) and not may_say({"b": 1}, schema)

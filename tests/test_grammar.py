"""Schemas and patterns that could stop the process, or end a text too soon."""

import functools
import json

import pytest
import tokendraw as td
from helpers import run_python
from tools.scripted import Pieces, say


def chain(length, wrap=lambda reference: reference, end=None, name="#/$defs/d{}", mark=None):
    def link(number):
        return {"$ref": name.format(number)}

    definitions = [wrap(link(number + 1)) for number in range(length)] + [end or {"type": "null"}]
    marked = (each | ({mark: f"d{n}"} if mark else {}) for n, each in enumerate(definitions))
    return link(0) | {"$defs": {f"d{number}": each for number, each in enumerate(marked)}}


def in_object(schema):
    return {"type": "object", "properties": {"a": schema}}


def optional(count):
    return {"type": "object", "properties": {f"p{n}": {"type": "null"} for n in range(count)}}


REFUSED = {
    "references": chain(2000),
    "references in objects": chain(200, in_object),
    "a cycle": chain(2000, in_object, {"$ref": "#"}),
    "anchors": chain(2000, name="#d{}", mark="$anchor"),
    "ids": chain(2000, name="d{}", mark="$id"),
    "escaped pointers": chain(2000, name="#/%24defs/d{}"),
    "an escaped slash": chain(2000, name="#%2F$defs/d{}"),
    "nesting": "[" * 100_000,
    "optional properties": optional(5000),
    "properties in all": {"anyOf": [optional(1000)] * 9},
    "alternatives": {"anyOf": [{"const": number} for number in range(5000)]},
    "pattern properties": {"patternProperties": {f"^a{n}b": {} for n in range(33)}},
    "a pattern": {"type": "string", "pattern": "a?" * 5000},
    "length": {"const": "a" * 2**20},
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_schema_past_a_limit_is_refused(name):
    with pytest.raises(ValueError, match=r"may (be|hold) \d+"):
        td.grammar.json_schema(REFUSED[name])


@pytest.mark.parametrize("unit", ["a?", "(a|)", "a{0,1}", "a" * 300], ids=lambda unit: unit[:6])
def test_a_pattern_past_a_limit_is_refused(unit):
    with pytest.raises(ValueError, match=r"a pattern may hold \d+"):
        td.grammar.regex(unit * 4097)


def test_large_schemas_within_the_limits_fit_a_small_stack():
    shared = {f"d{number}": in_object({"type": "null"}) for number in range(1000)}
    kinds = {"anyOf": [{"$ref": f"#/$defs/d{number}"} for number in range(100)]}
    schemas = [
        chain(505),
        chain(168, in_object),
        optional(1024),
        {"$defs": shared, "anyOf": [{"$ref": f"#/$defs/{name}"} for name in shared]},
        kinds | {"$defs": {f"d{number}": in_object({"$ref": "#"}) for number in range(100)}},
    ]
    code = """
import concurrent.futures, json, sys, threading, tokendraw as td
threading.stack_size(2**22)
with concurrent.futures.ThreadPoolExecutor(1) as pool:
    print(len(list(pool.map(td.grammar.json_schema, json.load(sys.stdin)))))
"""
    assert run_python(code, data=json.dumps(schemas).encode()) == "5"


@pytest.mark.parametrize("name", ["tiny", "gguf"])
@pytest.mark.parametrize("speculate", ["off", "auto"])
def test_a_special_tokens_text_in_a_grammar_is_plain_text(name, speculate, request):
    model, text = request.getfixturevalue(name), "a<|im_end|>b <|im_start|><repo_name>"
    constraint = td.grammar.json_schema({"const": text})
    result = td.generate(model, "Hi", None, 1, 60, speculate, constraint=constraint)
    assert (result.text, result.finish_reason) == (json.dumps(text), "stop")


def nested(depth):
    return functools.reduce(
        lambda inner, _: {"type": "array", "items": inner}, range(depth - 1), {"type": "null"}
    )


def test_the_stated_depth_is_the_true_one():
    text = "[" * 511 + "null" + "]" * 511
    assert say(text, constraint=td.grammar.json_schema(nested(512)), max_tokens=2000).text == text
    with pytest.raises(ValueError, match="may be 512 levels deep"):
        td.grammar.json_schema(nested(513))


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (optional(1024), {f"p{number}": None for number in range(0, 1024, 100)}),
        ({"anyOf": [in_object({"const": number}) for number in range(4096)]}, {"a": 4095}),
        ({"type": "string", "maxLength": 20_000}, "\xe9a" * 4000),
    ],
    ids=range(3),
)
def test_a_schema_at_the_limits_does_not_fail_in_mid_text(schema, value):
    text = json.dumps(value, ensure_ascii=False)
    assert say(text, constraint=td.grammar.json_schema(schema), max_tokens=20_000).text == text


@pytest.mark.parametrize(
    ("kind", "source", "words"),
    [
        ("regex", r"\w" * 1025, "may hold 1024 classes"),
        ("regex", "(?i)" + "[a-\U0010ffff]" * 1025, "may hold 1024 classes"),
        ("json_schema", {"anyOf": [{"pattern": r"\p{L}" * 600}] * 2}, "may hold 1024 classes"),
        ("regex", "((a{1000}){1000}){1000}", "too complex"),
        (
            "lark",
            'start: A0\nA30: "a"\n' + "".join(f"A{n}: A{n + 1} A{n + 1}\n" for n in range(30)),
            "too|limit|large",
        ),
        (
            "lark",
            'start: a0\na30: "a"\n' + "".join(f"a{n}: a{n + 1} a{n + 1}\n" for n in range(30)),
            "too|limit|large",
        ),
    ],
    ids=range(6),
)
def test_a_short_grammar_that_would_stall_a_step_is_refused_when_it_is_added(kind, source, words):
    with pytest.raises(ValueError, match=words):
        td.Batch(len(Pieces()), Pieces()).add("a", constraint=getattr(td.grammar, kind)(source))

"""Each kind of grammar, triggers, and several at once."""

import json
import re
from typing import Literal

import numpy as np
import pydantic
import pytest
import tokendraw as td
from helpers import run_python
from tokendraw import grammar


def texts(model, constraint, settings=None, count=6):
    results = td.Engine(model).generate(["Hi"] * count, settings, 1, 80, constraint=constraint)
    assert {result.finish_reason for result in results} == {"stop"}
    return [result.text for result in results]


def allows(model, constraint, text):
    state, (end, *_) = constraint.start(model, model.eos_tokens), model.eos_tokens
    tokens = [*model.tokenizer.encode(text, add_special_tokens=False), end]
    for count, token in enumerate(tokens):
        mask = state.mask(tokens[:count])
        if mask is not None and not mask[token // 32] >> token % 32 & 1:
            return False
    return True


def test_a_choice_is_plain_text(tiny):
    options = ['a|"b"\\', "\n\x7f\N{GRINNING FACE}", "<|im_end|>", "", ".*", ".*."]
    assert set(texts(tiny, grammar.choice(iter(options)))) <= set(options)
    assert [texts(tiny, grammar.choice([option]), count=1)[0] for option in options] == options


def test_lark(tiny):
    constraint = grammar.lark('start: "(" start ")" | WORD  // nested\nWORD: /[a-c]{2}/')
    for text in texts(tiny, constraint):
        opened, closed = re.fullmatch(r"(\(*)[a-c]{2}(\)*)", text).groups()
        assert len(opened) == len(closed)


@pytest.mark.parametrize(
    ("rules", "good", "bad"),
    [
        ('root ::= "(" root ")" | item\nitem ::= [0-9]+  # a number', "((12))", "((1)"),
        ('root ::= stem "ing"\nstem ::= [a-z]+', "singing", "sin"),
        ('root ::= "a" . [\\u00e0-\\u00ff] "\\u0041"', "a\n\xe9A", "a\nbA"),
        (r'root ::= "\x41\xe9\u0022\u0009" "\\x41" [\x42]', 'A\xe9"\t\\x41B', 'A\xe9"\tAB'),
    ],
)
def test_gbnf(tiny, rules, good, bad):
    assert allows(tiny, grammar.gbnf(rules), good) and not allows(tiny, grammar.gbnf(rules), bad)


def test_a_pydantic_class(tiny):
    class Wind(pydantic.BaseModel):
        side: Literal["north", "south"]

    class Weather(pydantic.BaseModel):
        rainy: bool
        wind: Wind

    for text in texts(tiny, grammar.json_schema(Weather)):
        assert Weather.model_validate_json(text).model_dump() == json.loads(text)


def test_all_of_several_must_allow_a_token(tiny):
    constraints = [grammar.regex("[a-f]{3}"), grammar.regex("[d-z]+")]
    assert all(re.fullmatch("[d-f]{3}", text) for text in texts(tiny, constraints))
    with pytest.raises(td.LogitsError, match="mask allows no token"):
        td.generate(tiny, "Hi", constraint=[grammar.regex("a+"), grammar.regex("b+")])


@pytest.mark.parametrize("speculate", ["off", "auto"])
def test_a_grammar_starts_at_its_trigger_even_inside_a_token(smol, speculate):
    tokenizer, size = smol.tokenizer, smol.vocab_size
    script = [tokenizer.encode(piece)[0] for piece in ("So", "<", "call", ">.")]

    def row(tokens):
        logits = np.random.default_rng(len(tokens)).normal(size=size).astype(np.float32)
        logits[script[len(tokens) - 1 : len(tokens)]] = 50
        logits[tokenizer.encode(">")] = 30
        return logits

    model = td.backends.from_function(row, size, tokenizer=tokenizer, eos_tokens=[2])
    for pattern in (r"\.[0-9]!", r"[0-9]\."):
        constraint = grammar.regex(pattern, after="<call>")
        result = td.generate(model, [5], None, 1, 20, speculate, constraint=constraint, width=4)
        assert re.fullmatch("So<call>" + pattern, result.text) and result.finish_reason == "stop"
        assert (script[3] in result.tokens) == pattern.startswith(r"\.")


def test_the_text_may_end_before_the_trigger_and_not_within_the_grammar(tiny):
    constraint = grammar.choice(["yes"], after="<|im_start|>")
    assert allows(tiny, constraint, "Anything") and allows(tiny, constraint, "So<|im_start|>yes")
    assert not allows(tiny, constraint, "So<|im_start|>")


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: grammar.choice([]), ValueError, "at least one"),
        (lambda: grammar.choice("yes"), TypeError, "list of strings"),
        (lambda: grammar.choice([1]), TypeError, "a string"),
        (lambda: grammar.choice(map(str, range(10**9))), ValueError, "may hold"),
        (lambda: grammar.regex("a", after=""), ValueError, "after"),
        (lambda: grammar.regex("a", after=[1]), TypeError, "after"),
        (lambda: grammar.json_schema(int), TypeError, "pydantic"),
        (lambda: grammar.lark("start: missing"), ValueError, "cannot be used"),
        (lambda: grammar.gbnf('other ::= "a"'), ValueError, "root"),
        (lambda: grammar.gbnf("root ::= " + "(" * 10**5), ValueError, "nested"),
        (lambda: grammar.lark("start: " + "(" * 1024), ValueError, "levels of brackets"),
        (lambda: grammar.gbnf("a ::= b\n" * 2000), ValueError, "rules"),
        (lambda: grammar.lark("start: </think> " + "(" * 1024), ValueError, "levels of brackets"),
        (lambda: grammar.lark("a: b\n" * 2000), ValueError, "rules"),
        (lambda: grammar.lark("start: /" + "a?" * 5000 + "/"), ValueError, "a pattern may"),
        (
            lambda: grammar.lark('start: %json {"allOf": ' + str([{}] * 2000) + "}"),
            ValueError,
            "allOf",
        ),
    ],
)
def test_bad_grammars_are_refused(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_large_grammars_within_the_limits_fit_a_small_stack():
    code = """
import concurrent.futures, json, threading, tokendraw as td
def chain(name, form, count, end='"a"'):
    rules = [f"{name}{n}: " + form.format(f"{name}{n + 1}") for n in range(count)]
    return "\\n".join([f"start: {name}0", *rules, f"{name}{count}: {end}"])
def make(grammar):
    return td.grammar.choice(grammar) if type(grammar) is list else td.grammar.lark(grammar)
forms = [('"a" {}', 1020), ('({} "a")+', 510), ("(" * 8 + "{}" + ' "a" | "b")' * 8, 113)]
grammars = [chain(name, *form) for name in "rT" for form in forms]
schema = {"$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(250)} | {"250": {}}}
grammars += [chain("r", '"a" {}', 510, "%json " + json.dumps(schema | {"$ref": "#/$defs/0"}))]
grammars += [[f"{n:x} option" for n in range(2**14)], ["a" * n for n in range(1400)]]
threading.stack_size(2**22)
with concurrent.futures.ThreadPoolExecutor(1) as pool:
    print(len(list(pool.map(make, grammars))))
"""
    assert run_python(code) == "9"

"""Each kind of grammar, triggers, and several at once."""

import enum
import json
import pathlib
import pickle
import re
import uuid
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
import tokendraw as td
from helpers import ROOT, hashing_model, run_python
from tokendraw import grammar
from tools.scripted import Pieces, say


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
        assert re.fullmatch(r"So<call>\s*" + pattern, result.text)
        assert result.finish_reason == "stop"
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


def test_a_stop_token_that_is_text_survives_a_backtrack(tiny):
    pattern, settings = r"[1-3]\n[1-3]\n[1-3]", td.Settings(stop_tokens=tiny.tokenizer.encode("\n"))
    options = {"constraint": grammar.regex(pattern), "banned_strings": ["1\n2", "2\n3", "3\n1"]}
    for result in td.Engine(tiny).generate(["List:"] * 12, settings, 0, 20, **options):
        assert re.fullmatch(pattern, result.text) and result.finish_reason == "stop"


@pytest.mark.parametrize(
    "constraint",
    [
        grammar.choice(["<think>", "no"]),
        grammar.lark('start: "<think>" | "no"'),
        grammar.lark('start: <think> | "no"'),
        grammar.gbnf('root ::= "<think>" [a-z]*'),
        grammar.gbnf("root ::= <think>"),
    ],
)
def test_a_tag_that_is_one_ordinary_token_matches_its_text_and_its_name(constraint):
    tokenizer = Pieces(["<think>"])
    result = say("<think>", tokenizer=tokenizer, constraint=constraint)
    assert result.tokens == [*tokenizer.encode("<think>"), 256]


@pytest.mark.parametrize("pieces", [[], ["</think>", "\n\n"], [">\n\n{"], ["\n\n{"], ["k> {1"]])
def test_white_space_may_follow_a_trigger(pieces):
    script = "So</think>" + (" {1}" if pieces == ["k> {1"] else "\n\n{1}")
    tokenizer, constraint = Pieces(pieces), grammar.regex(r"\{[0-9]\}", after="</think>")
    result = say(script, "Go.", tokenizer=tokenizer, constraint=constraint)
    assert result.tokens[:-1] == tokenizer.encode(script)


def test_a_prompt_that_ends_with_the_trigger_starts_the_grammar():
    constraint = grammar.choice(["yo"], after="</think>")
    for prompt, text in (("a</think>\n\n", "yo"), ("a</think>", "\nyo"), ("</think>a", "\nyo!")):
        assert say("\nyo!", prompt, constraint=constraint).text == text


def test_any_tokenizer_serves():
    class Letters:
        def encode(self, text, add_special_tokens=True):
            return [ord(letter) - 96 for letter in text]

        def decode(self, tokens):
            return "".join(chr(96 + token) for token in tokens)

    model = hashing_model(27, tokenizer=Letters(), eos_tokens=[0])
    assert re.fullmatch(
        "ab[x-z]", td.generate(model, "a", constraint=grammar.regex("ab[x-z]")).text
    )


def test_a_lexeme_that_cannot_roll_back_is_read_again():
    constraint = grammar.lark('start: a "!"\na[stop="c"]: /[a-c]*/')
    result = say("aabbc!", constraint=constraint, banned_strings="aab", max_tokens=30)
    assert re.fullmatch("[ab]*c!", result.text) and "aab" not in result.text


def test_an_error_of_the_tokenizer_in_forced_text_ends_that_request():
    class Failing(Pieces):
        def encode(self, text, **options):
            return super().encode(text) if "boom" not in text else 1 / 0

    with pytest.raises(ZeroDivisionError):
        say([], "Go.", tokenizer=Failing(), constraint=grammar.regex("boom"))


def test_nested_stop_strings_under_a_grammar():
    stops = ["a" * length for length in range(1, 200)]
    result = say("a" * 390, constraint=grammar.regex("a{150}[ab]*"), stop=stops)
    assert (result.text, result.finish_reason) == ("a" * 150, "stop")


class Size(enum.Enum):
    small, large = "small", "large"


class Box(pydantic.BaseModel):
    size: Size


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (list[Box], '[{"size": "small"}]', '[{"size": "small", "x": 1}]'),
        (pydantic.TypeAdapter(Box | None), "null", "{}"),
        (dict[Size, int], '{"large": 1}', '{"huge": 1}'),
        (dict[Annotated[str, pydantic.Field(max_length=2)], int], '{"ab": 1}', '{"abc": 1}'),
        (dict[Annotated[str, pydantic.Field(pattern="^a")], int], '{"ab": 1}', '{"ab": "b"}'),
        (tuple[pathlib.Path, bytes, pydantic.SecretStr], '["a/b", "c", "d"]', '["a/b", "c", 1]'),
        (list[pydantic.UUID4], f'["{uuid.UUID(int=5, version=4)}"]', f'["{uuid.UUID(int=5)}"]'),
        (
            {"type": "array", "uniqueItems": False, "deprecated": True, "if": {"minItems": 1}},
            "[1, 1]",
            "1",
        ),
        (
            {"properties": {"format": {"const": {"not": False}}}},
            '{"format": {"not": false}}',
            '{"format": {}}',
        ),
    ],
    ids=range(9),
)
def test_types_and_keywords_that_llguidance_alone_would_refuse(tiny, schema, good, bad):
    constraint = grammar.json_schema(schema)
    assert allows(tiny, constraint, good) and not allows(tiny, constraint, bad)


@pytest.mark.parametrize(
    ("inner", "path"),
    [
        ({"uniqueItems": True}, "uniqueItems"),
        ({"items": {"not": {"type": "null"}}}, "items/not"),
        ({"type": "string", "pattern": "(?!a)"}, "pattern"),
        ({"oneOf": [{"minimum": 1}, {"maximum": 3}]}, "oneOf"),
    ],
)
def test_a_keyword_that_cannot_be_held_is_refused_with_its_path(inner, path):
    with pytest.raises(ValueError, match=f"at #/properties/x/{path}: "):
        grammar.json_schema({"properties": {"x": inner}})


def test_grammars_are_pickled_and_so_were_those_of_the_last_release(tiny):
    now = [
        grammar.choice(["yes"], after=":"),
        grammar.json_schema({"const": 1}),
        grammar.gbnf('root ::= "a"'),
    ]
    stored = pickle.loads((ROOT / "tests" / "fixtures" / "grammars-v1.pickle").read_bytes())
    for constraints in (pickle.loads(pickle.dumps(now)), stored):
        for constraint, text in zip(constraints, ["So:yes", "1", "a"], strict=True):
            assert allows(tiny, constraint, text) and not allows(tiny, constraint, text + "b")

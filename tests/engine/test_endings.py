"""The ways that a text ends. With a grammar, "stop" means that it is complete."""

import json

import pytest
import tokendraw as td
from engine.models import saying
from helpers import GREEDY, watch_passes

each_mode = pytest.mark.parametrize("mode", ["off", "auto", "model"])


@pytest.fixture
def run(smol):
    def run(text, mode, settings=GREEDY, **options):
        tokens = [*smol.tokenizer.encode(text), 2]
        model = saying(tokens, 1, smol.vocab_size, tokenizer=smol.tokenizer, eos_tokens=[2])
        result = td.generate(model, [1], settings, 0, 40, mode, model, width=4, **options)
        return result.text, result.finish_reason

    return run


@each_mode
@pytest.mark.parametrize(
    "settings",
    [
        GREEDY.replace(min_tokens=8),
        GREEDY.replace(logit_bias={2: -float("inf")}),
        td.Settings.from_llamacpp({"ignore_eos": True}),
        td.Settings.from_vllm({"ignore_eos": True}),
    ],
)
def test_a_grammar_that_can_only_end_does(run, mode, settings):
    constraint = td.grammar.json_schema({"type": "boolean"})
    assert run("true", mode, settings, constraint=constraint) == ("true", "stop")


def test_an_ignored_end_token_waits_for_the_grammars_own_end(run):
    ignoring = td.Settings.from_vllm({"ignore_eos": True, "temperature": 0})
    text, reason = run("12", "off", ignoring, constraint=td.grammar.regex("[0-9]{2,5}"))
    assert (text[:2], len(text), reason) == ("12", 5, "stop")


@each_mode
def test_a_stop_string_or_token_inside_the_grammar_is_text(run, mode, smol):
    said = '["a b", "c,d", 12]'
    constraint, comma = td.grammar.json_schema({"type": "array"}), smol.tokenizer.encode(",")
    assert run(said, mode, constraint=constraint, stop=[" ", "]"]) == (said, "stop")
    text, reason = run(said, mode, GREEDY.replace(stop_tokens=comma), constraint=constraint)
    assert (json.loads(text), reason) == (json.loads(said), "stop")
    words = td.grammar.regex("one two[a-z ]*")
    assert run("one two three", mode, constraint=words, stop=" t") == ("one two", "stop")
    assert run("one two three", mode, constraint=words, stop="re") == ("one two th", "stop")


@each_mode
def test_min_tokens_holds_stop_strings_where_the_preset_says(run, mode):
    body = {"min_tokens": 4, "temperature": 0}
    for preset in (td.Settings.from_vllm, td.Settings.from_openai):
        assert run("a\nb c d\ne", mode, preset(body), stop="\n") == ("a\nb c d", "stop")
    assert run("a\nb c d\ne", mode, td.Settings(**body), stop="\n") == ("a", "stop")


def test_forced_tokens_stay_within_the_width(smol):
    model, widths = saying([5], 1, smol.vocab_size, tokenizer=smol.tokenizer, eos_tokens=[2]), []
    watch_passes(model, lambda feed: widths.append(len(feed.tokens)))
    said = "some words " * 50
    result = td.generate(model, [1], constraint=td.grammar.json_schema({"const": said}), width=4)
    assert json.loads(result.text) == said and max(widths) == 5

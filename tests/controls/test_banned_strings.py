"""Banned strings: what is held back, where the text goes back to, and dead ends."""

import random

import numpy as np
import pytest
import tokendraw as td
from controls.toy import TOY, preferring, toy_model
from engine.models import NoRepeats
from engine.test_batch import Host
from helpers import GREEDY, assert_fits
from text.families import Opaque, sentencepiece, wordpiece


def say(choices, banned, **options):
    return td.generate(preferring(choices), "t", GREEDY, banned_strings=banned, **options)


def test_a_string_is_banned_in_every_tokenisation():
    choices = {"t": ["abc", "ab", "a", "B"], "tab": ["c"], "ta": ["bc"]}
    assert say(choices, "abc").text == "B"
    assert say(choices, "ABC").text == "abc"
    assert say(choices, "ABC", banned_strings_ignore_case=True).text == "B"


def test_the_ban_holds_after_that_prefix_only():
    choices = {"t": ["a", "c"], "ta": ["b"], "tc": ["a"], "tca": ["c"]}
    assert say(choices, "ab").text == "cac"


def test_the_prompt_begins_no_banned_string():
    assert say({"t": ["a", "b"]}, "ta").text == "a"


def test_a_character_begins_in_the_token_of_its_first_byte():
    choices = {"t": [b"\xc3", "c"], "t\N{REPLACEMENT CHARACTER}": [b"\xa9", "a"]}
    assert say(choices, "\xc9", banned_strings_ignore_case=True).text == "c"


def test_only_what_may_begin_a_string_is_held_back():
    choices = {"t": ["c"], "tc": ["a"], "tca": ["b"], "tcab": ["b"], "tcabb": ["a"]}
    stream = td.stream(preferring(choices), "t", GREEDY, speculate="off", banned_strings="abc")
    chunks = [(chunk.text, len(chunk.tokens), stream.stats.steps) for chunk in stream]
    assert chunks == [("c", 1, 1), ("abb", 3, 4), ("a", 2, 6)]


def test_a_dead_end_goes_back_one_more():
    assert say({"t": ["a", "B"], "ta": ["c"]}, ["ab", "c"]).text == "B"


def test_shown_text_stands_when_a_later_string_begins_in_it():
    choices = {"t": ["a"], "ta": ["b", "ba", "B"], "tab": ["c"], "tabc": ["c"]}
    assert say(choices, ["aba", "bcc"]).text == "aB"


def test_a_grammar_finds_another_way(smol, tiny):
    constraint = td.grammar.choice(["It was not a bird but a plane", "Nothing"])
    for seed in range(6):
        result = td.generate(tiny, "Hi", None, seed, constraint=constraint, banned_strings="plane")
        assert (result.text, result.finish_reason) == ("Nothing", "stop")


def test_a_constraint_accepts_only_what_is_final():
    states = []

    class Watched(NoRepeats):
        def start(self, model, eos_tokens):
            states.append(super().start(model, eos_tokens))
            return states[-1]

    settings, tokens = td.Settings(eos_tokens=()), []
    options = {"constraint": Watched(), "banned_strings": ["ba", "A "]}
    for chunk in td.stream(toy_model(), [1], settings, 1, 80, "off", **options):
        tokens += chunk.tokens
        assert states[0].text == tokens
    assert len(tokens) == 80


def test_no_way_on_is_an_error_of_that_request_alone():
    engine = td.Engine(preferring({"t": ["a"], "ta": ["b"], "c": ["c"]}))
    stuck, other = engine.generate(["t", "c"], GREEDY, banned_strings="b")
    assert (stuck.text, stuck.finish_reason, other.text) == ("a", "error", "c")
    assert isinstance(stuck.error, td.LogitsError) and "leave no way on" in str(stuck.error)


def test_backtracks_have_a_limit():
    def narrow(tokens, logits):
        return np.where(np.isin(range(24), [3] if len(tokens) > 12 else [1, 2]), logits, -np.inf)

    model = toy_model()
    with pytest.raises(td.LogitsError, match="back 1024 times"):
        td.generate(model, [1], None, 1, 99, "off", banned_strings="c", processors=[narrow])
    assert len(model.passes) < 3000


def test_a_step_is_out_of_date_though_the_text_is_back_at_its_length():
    host = Host(td.Batch(24, TOY), lambda _: -np.arange(24, dtype=np.float32))
    host.batch.add([5, 5], GREEDY, banned_strings="$")
    first, second = host.batch.propose(), host.batch.propose()
    assert host.verify(first)[0].tokens == []
    with pytest.raises(ValueError, match="out of date"):
        host.verify(second)
    step = host.batch.propose()
    assert (step.keep, step.feed, host.verify(step)[0].text) == ([1], [[5]], "a")


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_sampled_drafts_leave_the_rest_of_the_row_in_proportion(rule):
    def constant(*probs):
        row = np.log(np.array([1e-30, *probs, *[1e-30] * 20], np.float32))
        return td.backends.from_function(lambda _: row, 24, tokenizer=TOY)

    model, draft, counts = constant(0.5, 0.1, 0.4), constant(0.2, 0.6, 0.2), np.zeros(4)
    options = {"rule": rule, "width": 1, "banned_strings": "a"}
    for seed in range(1500):
        counts[td.generate(model, [1], None, seed, 2, "model", draft, **options).tokens[0]] += 1
    assert_fits(counts, [0, 0, 0.2, 0.8])


@pytest.mark.parametrize("family", ["sentencepiece", "opaque", "wordpiece"])
def test_no_kind_of_decoding_lets_one_through(family):
    tokenizer = {"opaque": Opaque(sentencepiece()), "wordpiece": wordpiece()}.get(family)
    tokenizer = tokenizer or sentencepiece()
    usual = tokenizer.encode("its do n't. ok, \xe9\N{SNOWMAN}", add_special_tokens=False)
    row = np.full(len(tokenizer), -np.inf, np.float32)
    row[usual] = 0
    model = td.backends.from_function(lambda _: row, len(row), tokenizer=tokenizer)
    for seed in range(40):
        free, dice = td.generate(model, usual[:2], None, seed, 40).text, random.Random(seed)
        starts = [dice.randrange(len(free) - 3) for _ in range(3)]
        banned = [free[start : start + dice.randint(2, 3)] for start in starts]
        result = td.generate(model, usual[:2], None, seed, 40, banned_strings=banned)
        assert len(result.tokens) == 40 and not any(string in result.text for string in banned)


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (ValueError, {"banned_strings": ["a", ""]}),
        (ValueError, {"banned_strings": "a" * 1025}),
        (ValueError, {"banned_strings": ["a" * 1024] * 1025}),
        (TypeError, {"banned_strings": [1]}),
        (TypeError, {"banned_strings": 0}),
        (TypeError, {"banned_strings_ignore_case": "yes"}),
    ],
)
def test_bad_strings_are_refused(error, options):
    with pytest.raises(error, match="banned_strings"):
        td.Batch(24, TOY).add([1], **options)


@pytest.mark.parametrize("options", [{"banned_strings": "a"}, {"heal_prompt": True}])
def test_controls_of_text_need_a_tokenizer(options):
    with pytest.raises(ValueError, match="no tokenizer"):
        td.Batch(24).add([1, 2], **options)

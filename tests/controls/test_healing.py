"""`heal_prompt`."""

import pytest
import tokendraw as td
from controls.toy import Toy, preferring
from helpers import GREEDY
from text.families import Opaque, sentencepiece


def heal(choices, prompt, **options):
    return td.generate(preferring(choices), prompt, GREEDY, heal_prompt=True, **options)


def test_the_last_token_is_spelt_again_and_not_shown():
    result = heal({"t": ["c", "$", "abc", "ab"]}, "tab")
    assert (result.text, result.tokens, result.stats.prompt_tokens) == ("c", [7, 0], 1)
    assert heal({"t": ["a"], "ta": ["c", "bc"]}, "tab").text == "c"


def test_no_string_is_matched_in_the_healed_part():
    assert heal({"t": ["abc", "ab"]}, "tab", stop="bc", banned_strings="ab").text == "c"
    assert heal({"t": ["abc", "ab"]}, "tab", banned_strings="c").tokens == [4, 0]


def test_it_takes_no_first_piece_that_nothing_can_finish():
    model = preferring({"t": ["a", "ab"]}, Toy([b"$", b"t", b"a", b"ab"]))
    assert td.generate(model, "tab", GREEDY, heal_prompt=True).tokens == [3, 0]


def test_one_token_needs_a_start_token():
    with pytest.raises(ValueError, match="heal_prompt needs"):
        heal({}, "t")


def test_a_real_model(smol, tiny):
    prompt = "The capital of France is Par"
    assert td.generate(smol, prompt, GREEDY, max_tokens=1, heal_prompt=True).text == "is"
    # A special token has one spelling, and is no spelling of anything else.
    assert td.generate(tiny, "a<|im_end|>", max_tokens=1, heal_prompt=True).stats.prompt_tokens == 2
    eager = td.Settings(logit_bias={1: 100, 2: 100})
    assert td.generate(tiny, "a\n<", eager, 1, 1, heal_prompt=True).tokens[0] > 16


def test_a_grammar_starts_inside_the_healing_token(tiny):
    eager = td.Settings(logit_bias={tiny.tokenizer.encode(" no")[0]: 100})
    options = {"heal_prompt": True, "constraint": td.grammar.choice(["yes", "no"])}
    result = td.generate(tiny, "Answer: ", eager, 1, **options)
    assert (result.text, tiny.tokenizer.decode(result.tokens[:1])) == ("no", " no")
    for seed in range(5):
        assert td.generate(tiny, "Answer: ", None, seed, **options).text in ("yes", "no")


@pytest.mark.parametrize("wrap", [lambda tokenizer: tokenizer, Opaque], ids=["table", "callback"])
@pytest.mark.parametrize("prompt", ["a ok", "ok.", "a\n"])
def test_the_text_goes_on_from_the_whole_prompt(wrap, prompt):
    tokenizer = sentencepiece()
    plain = dict.fromkeys(range(259, 290), 50)
    model = td.backends.from_function(
        lambda _: [0.0] * len(tokenizer), len(tokenizer), tokenizer=wrap(tokenizer)
    )
    ids = tokenizer.encode(prompt)
    for seed in range(10):
        result = td.generate(model, ids, td.Settings(logit_bias=plain), seed, 9, heal_prompt=True)
        assert tokenizer.decode(ids[:-1] + result.tokens) == tokenizer.decode(ids) + result.text

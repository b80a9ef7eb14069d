"""`reasoning=True`: the thinking block, and what waits for the answer."""

import random

import pytest
import tokendraw as td
from engine.models import NoRepeats
from helpers import GREEDY
from tools.scripted import (
    ASK,
    HERMES_CALLS,
    TOOLS,
    Pieces,
    actor,
    calls_of,
    cut,
    hermes,
    say,
    template,
)

YES = td.grammar.choice(["yes", "<no>"])
OPENED = Pieces(chat_template=template(HERMES_CALLS, "<think>\n"))


@pytest.mark.parametrize(
    ("prompt", "script", "reasoning", "content"),
    [
        ("Go.", "<think>\na <b>\n\nc\n</think>\n\nSo.\n", "a <b>\n\nc", "So.\n"),
        ("Go.", "\n<think></think> So <think>x</think>", "", "So <think>x</think>"),
        ("Go.", " So <think>x</think>", "", " So <think>x</think>"),
        ("Go.", " <thin", "", " <thin"),
        ("Go.<think>\n", "\xe9 \u732b</think>So.", "\xe9 \u732b", "So."),
        ("Go.<think>", "Unfinished </th", "Unfinished </th", ""),
        ("<think>old</think>Done. Go.", "<think>new</think>So.", "new", "So."),
        ("Go.<think></think>\n", "<think>So.", "", "<think>So."),
        ("<think><|end|>Go.", "So.", "", "So."),
    ],
)
def test_thinking_and_answer_are_told_apart_however_they_are_cut(
    prompt, script, reasoning, content
):
    dice = random.Random(script)
    for _ in range(12):
        pieces = cut(dice, script)
        tokenizer = Pieces(pieces)
        result = say(
            list(map(tokenizer.pieces.index, pieces)), prompt, tokenizer=tokenizer, reasoning=True
        )
        assert (result.text, result.reasoning, result.content) == (script, reasoning, content)


def test_it_is_off_by_default():
    result = say("<think>a</think>b")
    assert (result.reasoning, result.content, result.stats.reasoning_tokens) == ("", result.text, 0)


def test_auto_goes_by_the_template():
    closed = Pieces(chat_template="{# </think> #}" + template(""))
    assert say("<think>a</think>b", tokenizer=closed, reasoning="auto").content == "b"
    assert say("<think>a</think>b", reasoning="auto").reasoning == ""
    assert say("<think>a</think>b", "Go.", tokenizer=closed, reasoning="auto").reasoning == ""


@pytest.mark.parametrize(
    "tokenizer",
    [Pieces(), Pieces(["<think>", "</think>"]), Pieces(specials=["<think>", "</think>"])],
)
def test_the_tokens_between_the_tags_are_counted(tokenizer):
    options = {"tokenizer": tokenizer, "reasoning": True}
    assert say("<think>\n\xe9\xe9\n</think>So.", **options).stats.reasoning_tokens == 6
    assert say("abcdefgh", "<think>", max_tokens=5, **options).stats.reasoning_tokens == 5


def test_no_part_of_a_tag_shows_in_a_text_that_is_cut_off():
    script = "<think>ab</think>cd"
    for most in range(1, len(script)):
        result = say(script, reasoning=True, max_tokens=most)
        assert "ab".startswith(result.reasoning) and "cd".startswith(result.content)


@pytest.mark.parametrize(
    "source", [template(""), "{{ messages[0].content }}{{ 'AI:' if add_generation_prompt }}"]
)
@pytest.mark.parametrize("budget", [None, 2])
def test_only_the_generation_prompt_opens_a_block(source, budget):
    chat, tokenizer = [{"role": "user", "content": "Why <think>?"}], Pieces(chat_template=source)
    settings = GREEDY.replace(reasoning_budget=budget)
    for reasoning in (True, False):
        assert say("A tag.", chat, settings, tokenizer, reasoning=reasoning).content == "A tag."


def test_a_final_message_that_goes_on_may_have_opened_it():
    chat = [*ASK, {"role": "assistant", "content": "<think>So"}]
    result = say(
        " far</think>Done.", chat, reasoning=True, template={"continue_final_message": True}
    )
    assert (result.reasoning, result.content) == ("far", "Done.")


@pytest.mark.parametrize("constraint", [YES, td.grammar.choice(["yes", "<no>"], after="</think>")])
def test_a_grammar_waits_for_the_answer(constraint):
    for script in ("<think>No.</think>\n\nyes", "\n<think></think> <no>", "yes", "<no>"):
        result = say(script, constraint=constraint, reasoning=True)
        assert result.text == script and result.content in ("yes", "<no>")
    assert say("<think></think>maybe", constraint=constraint, reasoning=True).content in (
        "yes",
        "<no>",
    )


def test_white_space_that_the_grammar_wants_is_the_answers():
    result = say("<think></think>\n\n yes", constraint=td.grammar.choice([" yes"]), reasoning=True)
    assert (result.text, result.content) == ("<think></think>\n\n yes", " yes")


def test_white_space_before_a_constrained_answer_has_an_end():
    result = say("<think></think>" + "\n" * 99, constraint=YES, reasoning=True)
    assert result.text.count("\n") == 8 and result.finish_reason == "stop"


def test_a_users_constraint_sees_the_answer_alone():
    tokenizer = Pieces()
    result = say(
        "<think>aa</think>xx",
        constraint=NoRepeats(),
        reasoning=True,
        max_tokens=19,
        tokenizer=tokenizer,
    )
    assert (result.reasoning, result.content) == ("aa", "x")


def test_the_text_may_end_in_the_block_only_if_the_answer_is_free():
    assert say("Hm.", tokenizer=OPENED, reasoning=True, tools=TOOLS).finish_reason == "stop"
    for options in ({"constraint": YES}, {"tools": TOOLS, "tool_choice": "required"}):
        result = say("Hm.", tokenizer=OPENED, reasoning=True, max_tokens=9, **options)
        assert result.finish_reason == "length" and 256 not in result.tokens


def test_stops_and_calls_wait_for_the_answer():
    thought = f"STOP {hermes('time')}"
    result = say(
        f"<think>{thought}</think>\n\nSo STOP no",
        reasoning=True,
        tools=TOOLS,
        stop=["STOP", "\n", ">"],
    )
    assert (result.reasoning, result.content, result.tool_calls) == (thought, "So ", [])
    assert result.text == f"<think>{thought}</think>\n\nSo "


def test_a_budget_closes_the_one_block_and_no_other():
    settings = GREEDY.replace(reasoning_budget=2, reasoning_message="!")
    call = hermes("weather", city="<think>abcd")
    result = say("<think>ab" + "?" * 9 + call, settings=settings, tools=TOOLS, stop="!")
    assert (result.reasoning, calls_of(result)) == ("ab!", [("weather", {"city": "<think>abcd"})])
    assert say("So <think>abcd", settings=settings, reasoning=True).content == "So <think>abcd"


def test_under_a_budget_alone_stops_and_bans_leave_each_block_and_its_tags():
    settings = GREEDY.replace(reasoning_budget=2, reasoning_message=" STOP")
    script = "a<think>bc STOP</think>\nd<think>ee STOP</think>f STOP g"
    result = say(script, "Go.", settings, stop=["STOP", "\n"], banned_strings="think")
    assert result.text == result.content == script.removesuffix("STOP g")


def test_tags_of_ones_own_as_ids_and_a_healed_prompt():
    tokenizer = Pieces(["[T]", "[/T]"])
    start, end = (tokenizer.encode(tag) for tag in ("[T]", "[/T]"))
    settings = GREEDY.replace(reasoning_start=start, reasoning_end=end, reasoning_budget=3)
    model = actor(tokenizer, "[T]abcdef")
    result = td.generate(model, "Go.[T]", settings, max_tokens=6, reasoning=True, heal_prompt=True)
    assert (result.reasoning, result.text) == ("ab", "ab[/T]de")


def test_it_needs_a_tokenizer():
    with pytest.raises(ValueError, match="no tokenizer, so a request cannot have reasoning"):
        td.Batch(9).add([1], reasoning=True)

"""`tokendraw chat`."""

import copy
import io
import re
import sys

import pytest
import tokendraw as td
from helpers import output_seeds, scripted_model


def counts(err):
    return [tuple(map(int, pair)) for pair in re.findall(r"(\d+) of (\d+) prompt tokens", err)]


@pytest.fixture
def typing(monkeypatch):
    """Types lines at a terminal, and then Ctrl-D. An exception stands for its key."""

    def type_in(*lines):
        keys = iter([*lines, EOFError])

        def read(*_):
            if isinstance(line := next(keys), str):
                return line
            raise line

        monkeypatch.setattr(sys, "stdin", io.StringIO())
        monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
        monkeypatch.setattr("builtins.input", read)

    return type_in


@pytest.fixture
def parrot(use, smol):
    """Makes a model that says " la" without end, and gives the texts that it was shown."""

    def make(interrupts=lambda text: False, **options):
        [la], seen = smol.tokenizer.encode(" la"), []

        def next_token(tokens):
            seen.append(smol.tokenizer.decode(tokens))
            if interrupts(seen[-1]):
                raise KeyboardInterrupt
            return la

        options = {"tokenizer": smol.tokenizer} | options
        use(scripted_model(next_token, smol.vocab_size, **options))
        return seen

    return make


def test_the_turns_are_the_librarys_and_are_not_fed_again(command, smol):
    flags = "chat", "--system", "Be brief.", "--temperature", 0.7, "-n", 6
    status, out, err = command(*flags, "--seed", 3, stdin="Name a colour.\r\n\nAnother?\n")
    messages, expected = [{"role": "system", "content": "Be brief."}], ""
    for turn, text in enumerate(["Name a colour.", "Another?"]):
        messages.append({"role": "user", "content": text})
        seed = output_seeds(3, 2)[turn]
        answer = td.generate(smol, messages, td.Settings(temperature=0.7), seed, 6).text
        messages.append({"role": "assistant", "content": answer})
        expected += answer + "\n"
    assert (status, out) == (0, expected)
    (_, first), (cached, second) = counts(err)
    assert first < cached < second


def test_the_seed_that_it_shows_repeats_the_chat(run, use, tiny):
    use(tiny)
    _, out, err = run("chat", "-n", 4, stdin="a\nb\n")
    [seed] = set(re.findall(r"seed (\d+)", err))
    assert run("chat", "-n", 4, "--seed", seed, stdin="a\nb\n")[1] == out
    assert run("chat", "-n", 4, "--seed", 1, stdin="a\nb\n")[1] != out


def test_controls_apply_to_every_turn(run, gguf_path):
    flags = "-m", gguf_path, "--choice", "yes", "--choice", "no", "--ban", "yes"
    assert run("chat", *flags, stdin="a\nb\n")[:2] == (0, "no\nno\n")


def test_ctrl_c_ends_one_answer_and_keeps_it(run, parrot, typing):
    seen = parrot(lambda text: text.endswith(" la la") and "two" not in text)
    typing("one", KeyboardInterrupt, "two")
    status, out, err = run("chat", "-n", 3, "--speculate", "off")
    assert (status, out) == (0, " la la\n la la la\n") and err.count("interrupted") == 1
    assert "assistant\n la la<|im_end|>\n<|im_start|>user\ntwo" in seen[-1]


def test_from_a_pipe_a_second_ctrl_c_leaves(run, parrot):
    parrot(lambda text: text.endswith(" la"))
    assert run("chat", "--speculate", "off", stdin="a\nb\nc\n")[:2] == (130, " la\n la\n")


def test_a_full_context_loses_nothing(run, parrot, typing):
    seen = parrot(context_length=64)
    typing("one", "long " * 64, "two", "/clear", "three")
    status, out, err = run("chat", "-n", 1, "--system", "S")
    assert (status, out) == (0, " la\n" * 3) and err.count("the context is full") == 1
    assert re.findall("user\n(\\w+)", seen[-2]) == ["one", "two"]
    assert re.findall("(?:user|system)\n(\\w+)", seen[-1]) == ["S", "three"]

    status, out, err = run("chat", "--system", "S", stdin="one\ntwo\nthree\n")
    assert status == 1 and out.count("\n") == 1 and "cut: the context is full" in err
    assert "line 2 was not answered: the context is full" in err


def test_a_model_with_no_template_reads_no_turn(run, parrot, smol):
    tokenizer = copy.copy(smol.tokenizer)
    tokenizer.chat_template = None
    parrot(tokenizer=tokenizer)
    status, _, err = run("chat", stdin="Hi\n")
    assert status == 1 and "has no chat template" in err and sys.stdin.read() == "Hi\n"

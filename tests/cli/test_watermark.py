"""`tokendraw detect`, and marking from the command line."""

import json
import re

import pytest
from helpers import MODEL

DETECT = "detect", "--tokenizer", MODEL
KEY = "a key for the tests, and no secret"
UNMARKED = (
    "The committee met on Tuesday to go over the budget for the new library. After two hours they "
    "agreed to put off the roof until spring, and to buy the shelves from a firm in the next town."
)


@pytest.fixture
def key_flag(tmp_path):
    (path := tmp_path / "watermark.key").write_text(KEY + "\n")
    return "--watermark-key-file", path


def test_what_generate_marks_is_detected(run, use, tiny, key_flag, monkeypatch):
    use(tiny)
    status, text, _ = run("generate", "Hello", "-n", 80, "--seed", 1, *key_flag)
    monkeypatch.setenv("TOKENDRAW_WATERMARK_KEY", KEY)
    assert run("generate", "Hello", "-n", 80, "--seed", 1)[:2] == (status, text)
    status, shown, _ = run(*DETECT, "-", stdin=text)
    p_value, scored = re.match(
        r"p-value (\S+), (\d+) tokens scored\nwatermark found", shown
    ).groups()
    assert status == 0 and float(p_value) < 1e-9 and int(scored) > 60
    assert "no watermark found" in run(*DETECT, "-", stdin=UNMARKED)[1]
    assert "no watermark found" in run(*DETECT, "-", "--watermark-context", 3, stdin=text)[1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_gives_the_same_answer(run, key_flag, tmp_path, encoding):
    text = UNMARKED.replace(". ", ".\n\n")
    (path := tmp_path / "text.txt").write_text(text + "\n", encoding, newline="\r\n")
    status, shown, errors = run(*DETECT, path, *key_flag)
    assert status == 0, errors
    assert shown == run(*DETECT, "-", *key_flag, stdin=text)[1]


@pytest.mark.parametrize("text", ["", "Yes.", "la " * 500])
def test_a_short_text_gets_no_p_value(run, key_flag, text):
    status, shown, errors = run(*DETECT, "-", *key_flag, stdin=text)
    assert status == 0, errors
    assert shown.startswith("too short to tell") and "p-value" not in shown


def test_a_greedy_answer_is_said_to_be_unmarked(run, use, tiny, key_flag):
    use(tiny)
    assert "no watermark" in run("generate", "Hi", "-n", 2, "--temperature", 0, *key_flag)[2]
    records = '{"prompt": "a"}\n{"prompt": "b", "temperature": 0, "max_tokens": 1}'
    _, shown, _ = run("generate", "--prompts", "-", "-n", 2, *key_flag, stdin=records)
    assert [json.loads(line)["watermarked"] for line in shown.splitlines()] == [True, False]


def test_mistakes_are_named_before_a_model_loads(without_loading, key_flag):
    for line, message in {
        (*DETECT, "text.txt"): "there is no watermark key",
        (*DETECT, "text.txt", *key_flag): "text.txt",
        ("detect", "text.txt", *key_flag): "required: --tokenizer",
        ("generate", "a", "--watermark-context", 2): "there is no watermark key",
        ("generate", "a", "--watermark-key", KEY): "did you mean --watermark-key-file",
        ("generate", "a", "--watermark-key-file", KEY): "the watermark's key file",
        ("generate", "a", "--rule", "block", *key_flag): '"block" would weaken',
        ("generate", "a", "--output", key_flag[1], *key_flag): "it is the input file",
    }.items():
        status, _, errors = without_loading(*line)
        assert status > 0 and message in errors and KEY not in errors, line

"""The `tokendraw` command."""

import json
import re
import subprocess
import sys

import pytest
import tokendraw as td
from cli.test_files import LAYOUTS, LINES, ROWS, jsonl, table
from helpers import GREEDY, chat


def test_generate(command, smol):
    status, out, err = command("generate", "Name a colour.", "--temperature", 0, "-n", 8)
    assert (status, out) == (
        0,
        td.generate(smol, chat(smol, "Name a colour."), GREEDY, max_tokens=8).text + "\n",
    )
    assert re.search(r"[\d.]+ tokens a second, [\d.]+ tokens a step\n$", err)
    flags = [
        "--top-k",
        5,
        "--seed",
        3,
        "--dry-multiplier",
        1,
        "--logit-bias",
        '{"28": -9}',
        "--order",
        "top_k,dry",
        "--stop",
        "\n",
    ]
    settings = td.Settings(top_k=5, dry_multiplier=1, logit_bias={28: -9}, order=["top_k", "dry"])
    assert (
        command("generate", "--prompt", "Once", "--no-chat-template", "-n", 8, *flags)[1]
        == td.generate(smol, "Once", settings, 3, 8, stop="\n").text + "\n"
    )


def test_drafted_tokens_are_coloured_on_a_terminal(command, monkeypatch):
    arguments = (
        "generate",
        "a b c d e f g " * 3 + "a",
        "--no-chat-template",
        "--temperature",
        0,
        "-n",
        6,
        "--speculate",
        "pool",
    )
    plain = command(*arguments)[1]
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    coloured = command(*arguments)[1]
    assert "\033[32m b c" in coloured and re.sub("\033\\[\\d+m", "", coloured) == plain


def test_explain(command):
    status, out, _ = command(
        "explain",
        "The capital of France is",
        "--no-chat-template",
        "--top-k",
        2,
        "--token",
        " banana",
    )
    assert (
        status == 0
        and re.search(r"top_k +2 +[\d.]+% +\N{FULL BLOCK}", out)
        and re.search("' banana'.*removed by top_k", out)
    )


def test_replay_saves_a_warm_drafter(command, tmp_path):
    log, saved = tmp_path / "log.jsonl", tmp_path / "drafter"
    log.write_text(
        jsonl(
            {"prompt": "Say it.", "response": "The quick brown fox jumps over one lazy dog today"}
        )
    )
    assert "10 tokens in 10 steps" in command("replay", log, "--save", saved)[1]
    assert td.Drafter.load(saved).token_count == 10
    assert (
        "10 tokens in 2 steps"
        in command("replay", log, "--load", saved, "--chain", "--nodes", 10)[1]
    )


def test_eval(command, smol, tmp_path):
    tasks, output = tmp_path / "tasks", tmp_path / "scores.jsonl"
    tasks.write_text(table(ROWS * 3), encoding="utf-8")

    def records(*flags):
        status, out, err = command("eval", tasks, "--output", output, *flags)
        assert status == 0 and "accuracy" in out and not err
        return out, [json.loads(line) for line in output.read_text().splitlines()]

    out, found = records("--limit", 2)
    for record, (pairs, _) in zip(found, LAYOUTS[0][1], strict=True):
        assert record["logprobs"] == pytest.approx(td.score(smol, pairs), abs=1e-3)
    hits = sum(record["prediction"] == record["answer"] for record in found)
    assert out == f"accuracy: {hits / 2:.4f} +/- {0.5 * (hits == 1):.4f} ({hits} of 2)\n"
    samples = [
        [record["index"] for record in records("--sample", 3, "--seed", seed)[1]]
        for seed in (1, 1, 2)
    ]
    assert samples[0] == samples[1] != samples[2] and len(set(samples[0])) == 3
    tasks.write_text(LINES)
    assert "length-normalised accuracy" in records()[0]


def test_every_command_takes_a_gguf_file(command, gguf_path, tmp_path):
    (tmp_path / "tasks").write_text(LINES)
    (tmp_path / "log").write_text(jsonl({"prompt": "a", "response": "b"}))
    for arguments in (
        ["generate", "Hi", "-n", 4, "--regex", "a+"],
        ["explain", "Hi"],
        ["eval", tmp_path / "tasks"],
        ["replay", tmp_path / "log"],
    ):
        status, out, _ = command(*arguments, "--model", gguf_path)
        assert status == 0 and out


def test_the_controls_are_flags(command, gguf_path):
    flags = "--no-chat-template --heal-prompt --reasoning-budget 0 --reasoning-start ( "
    flags += "--reasoning-end ) --after ) --choice yes --choice no --ban YES --ban-any-case"
    status, out, _ = command("generate", "Well (so", *flags.split(), "--model", gguf_path)
    assert status == 0 and re.search(r"\)\s*no\n\Z", out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "Hi", "--top-p", "2"], "top_p must be from 0 to 1"),
        (["generate", "Hi", "--top-k", "many"], "--top-k"),
        (["generate", "Hi", "--model", "./missing"], "no such model"),
        (["generate", "Hi", "--model", "."], "cannot load the model"),
        (["generate", "Hi", "--logit-bias", '{"99999": 1}'], "logit_bias"),
        (["eval", "bad.txt", "--model", "./missing"], "bad.txt, line 1"),
        (["replay", "log", "--load", "bad.txt"], "not a saved tokendraw drafter"),
        (["replay", "log", "--save", "log"], "it is the input file"),
    ],
)
def test_an_error_is_one_line(arguments, message, tmp_path):
    (tmp_path / "bad.txt").write_text("0,No blank,a,b,1\n")
    (tmp_path / "log").write_text(jsonl({"prompt": "a", "response": "b"}))
    done = subprocess.run(
        [sys.executable, "-m", "tokendraw", *arguments],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode in (1, 2) and message in done.stderr and done.stderr.count("\n") == 1, (
        done.stderr
    )

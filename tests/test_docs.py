"""Runs the examples, and the code in the README and the manual."""

import re
import runpy
import shlex
import shutil
import subprocess

import pytest
import tokendraw as td
from helpers import ROOT, hashed_row
from tokendraw._cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_the_code_runs(page, gguf_path, tiny, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.gguf").write_bytes(gguf_path.read_bytes())
    if page.name == "runtimes.md":
        shutil.copytree(request.getfixturevalue("onnx_path"), "model-onnx")
    if page.name in ("runtimes.md", "integrations.md"):
        tiny.model.save_pretrained("model-mlx")
        tiny.tokenizer.save_pretrained("model-mlx")
    names = {}
    for kind, code in re.findall(
        r"```(python|console)\n(.*?)```", page.read_text("utf-8"), re.DOTALL
    ):
        if kind == "python":
            exec(compile(code, page.name, "exec"), names)
        for line in code.splitlines() if kind == "console" else ():
            program, *arguments = shlex.split(line)
            assert (
                main(arguments) if program == "tokendraw" else subprocess.call(line, shell=True)
            ) == 0


@each_page
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings
        ]


def test_the_batched_loop_gives_plain_decodings_text():
    names = runpy.run_path(str(ROOT / "examples" / "batched_loop.py"))
    table, texts = names["TABLE"], names["texts"]
    for request, text in texts.items():
        sampler = td.Sampler(
            td.Settings(temperature=request.seed / 10), request.seed, [7, request.seed]
        )
        assert [sampler.sample(table[sampler.history[-1]]) for _ in text] == text
        assert len(text) == 200 or text[-1] == 0
    assert len(texts) == 8 and names["steps"] < sum(map(len, texts.values())) / 4 - 1


def test_the_demo_makes_its_edit(smol, capsys):
    demo = runpy.run_path(str(ROOT / "examples" / "edit.py"))
    demo["main"](smol)
    shown = capsys.readouterr().out
    answers = re.findall(r":\n(```python\n[^`]*```)\n(\d+) tokens in (\d+) forward passes", shown)
    (plain, tokens, passes), (drafted, _, fewer_passes) = answers
    assert plain == drafted == demo["CODE"].replace("value", "price") != demo["CODE"]
    assert int(fewer_passes) < int(passes) == int(tokens)
    assert re.search(r"The same text, \d+\.\d times as fast", shown)


def test_the_draft_heads_guesses_are_accepted(smol, capsys):
    def toy(tokens):
        return hashed_row(tokens, smol.vocab_size)

    model, head = (
        td.backends.from_function(toy, smol.vocab_size, tokenizer=smol.tokenizer) for _ in range(2)
    )
    runpy.run_path(str(ROOT / "examples" / "draft_head.py"))["main"](model, head, 40)
    shown = capsys.readouterr().out
    alone, with_head = map(float, re.findall(r"([\d.]+) tokens a step", shown))
    assert alone < 1.2 and with_head > 3.5 and "The same texts." in shown

"""What differs between operating systems. The release workflow runs this on each."""

import errno
import json
import os
import subprocess
import sys

import pytest
import tokendraw as td
from helpers import ROOT, scripted_model
from tokendraw._cli import main, models

TEXT = "café 東京"


class Bytes:
    chat_template = "the last message, quoted"

    def encode(self, text, add_special_tokens=True):
        return list(text.encode())

    def decode(self, tokens):
        return bytes(tokens).decode(errors="replace")

    def token_bytes(self):
        return [bytes([token]) for token in range(256)]

    def apply_chat_template(self, messages, **_):
        return "> " + messages[-1]["content"]


def command():
    """The command, on a model that repeats a prompt as long as `TEXT`."""
    size = len(TEXT.encode())
    model = scripted_model(lambda tokens: tokens[-size:][0], 256, tokenizer=Bytes())
    models.load = lambda *_, **__: model
    sys.exit(main([*sys.argv[1:], "--max-tokens", str(size)]))


def piped(data, *arguments, **options):
    paths = filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | options.pop("env", {})
    program = [sys.executable, "-c", "import test_platforms; test_platforms.command()"]
    return subprocess.run(
        [*program, *arguments], input=data, capture_output=True, env=environment, **options
    )


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"PYTHONIOENCODING": "cp1252"},
        {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
    ],
    ids=["the system's own", "a code page", "ASCII"],
)
def test_pipes_are_utf8(environment):
    for name in ("generate", "chat"):
        done = piped(TEXT.encode(), name, env=environment)
        assert done.stdout.decode().splitlines() == [TEXT], done.stderr
    record = json.dumps({"prompt": TEXT, TEXT: 1}, ensure_ascii=False)
    done = piped(record.encode(), "generate", "--prompts", "-", env=environment)
    assert json.loads(done.stdout)["text"] == TEXT and TEXT in done.stderr.decode()
    done = piped("café".encode("cp1252"), "generate", env=environment)
    assert done.returncode == 1 and b"not UTF-8" in done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs permission bits")
def test_a_new_file_of_answers_is_private_and_an_old_one_keeps_its_mode(tmp_path):
    path = tmp_path / "answers.jsonl"
    for mode in (0o600, 0o640):
        piped(TEXT.encode(), "generate", "--output", str(path), umask=0o022, check=True)
        assert json.loads(path.read_text())["text"] == TEXT and path.stat().st_mode & 0o777 == mode
        path.chmod(0o640)


@pytest.mark.parametrize("kind", [td.Drafter, td.CandidatePool])
def test_a_failed_save_has_an_errno(kind, tmp_path):
    (tmp_path / "folder").mkdir()
    for path, numbers in (
        (tmp_path / "no" / "folder", {errno.ENOENT}),
        (tmp_path / "folder", {errno.EISDIR, errno.EACCES}),
    ):
        with pytest.raises(OSError) as caught:
            kind(9).save(path)
        assert caught.value.errno in numbers and caught.value.filename == str(path)
    assert [each.name for each in tmp_path.iterdir()] == ["folder"]

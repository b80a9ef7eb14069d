"""The command in a process of its own, with and without a terminal."""

import os
import select
import subprocess
import sys

import pytest

pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
PROGRAM = [sys.executable, "-m", "tokendraw"]
# An earlier command in this process has set it.
ENVIRONMENT = {key: value for key, value in os.environ.items() if "PROGRESS_BARS" not in key}


def on_terminal(arguments, *steps):
    """Each step is a text to wait for, and the keys to press then. Returns all that was shown."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    shown, waiting, start = b"", list(steps), 0
    with subprocess.Popen([*PROGRAM, *arguments], env=ENVIRONMENT, **streams) as process:
        os.close(theirs)
        try:
            while select.select([ours], [], [], 300)[0] and (data := os.read(ours, 4096)):
                shown += data
                if waiting and waiting[0][0] in shown[start:]:
                    os.write(ours, waiting.pop(0)[1])
                    start = len(shown)
        except OSError:
            # This is how Linux says that the other end has closed.
            process.wait()
        finally:
            process.kill()
            os.close(ours)
    assert process.returncode == 0 and not waiting, shown
    return shown.decode()


def test_progress_bars_appear_only_on_a_terminal(tiny, tmp_path):
    tiny.model.save_pretrained(tmp_path)
    tiny.tokenizer.save_pretrained(tmp_path)
    (tmp_path / "text").write_text("The cup fell off the shelf.")
    arguments = ["perplexity", tmp_path / "text", "-m", tmp_path]
    done = subprocess.run([*PROGRAM, *arguments], capture_output=True, env=ENVIRONMENT)
    assert done.stdout.startswith(b"perplexity: ") and done.stderr == b""
    assert "6/6" in on_terminal(arguments)


def test_a_chat_at_a_terminal(gguf_path):
    # A "> " in the middle of a line may be from llama.cpp's log, and is not the prompt.
    steps = [(b"\n> ", keys) for keys in (b"Hi\n", b"Again\n", b"\x04")]
    shown = on_terminal(["chat", "-m", gguf_path, "--choice", "Hello"], *steps)
    assert shown.count("Hello") == 2 == shown.count("prompt tokens cached")

import io
import sys

import pytest
from tokendraw._cli import main, models


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs the command in this process, and gives its status, output and errors."""

    def run(*arguments, stdin=None):
        if stdin is not None:
            data = stdin.encode() if isinstance(stdin, str) else stdin
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8"))
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def use(monkeypatch):
    """Puts a backend in place of the default model."""
    load = models.load

    def use(model):
        def opened(name, *rest, **options):
            return model if name == models.DEFAULT_MODEL else load(name, *rest, **options)

        monkeypatch.setattr(models, "load", opened)
        return model

    return use


@pytest.fixture
def command(run, use, smol):
    """The command, on the default model that is already loaded."""
    use(smol)
    return run


@pytest.fixture
def without_loading(run, monkeypatch, tmp_path):
    """The command in an empty folder, where it fails the test to load a model."""

    def load(*_, **__):
        pytest.fail("a model was loaded")

    monkeypatch.setattr(models, "load", load)
    monkeypatch.setattr("tokendraw._cli.replay.load_tokenizer", load)
    monkeypatch.setattr("tokendraw._cli.detect.load_tokenizer", load)
    monkeypatch.chdir(tmp_path)
    return run

"""`--quick` skips a test only for want of a package, and without it nothing is skipped."""

import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

TESTS = """
import subprocess, sys, pytest
from tokendraw._extras import require

@pytest.fixture
def runtime():
    return require("absent_runtime", "extra")

def test_a_fixture(runtime): ...

def test_a_child_process():
    done = subprocess.run([sys.executable, "-c", "import absent_runtime"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()

def test_our_own_module():
    import tokendraw.absent

def test_a_wrong_result():
    assert 1 == 2
"""


@pytest.mark.parametrize(
    ("flags", "outcome"), [(["--quick"], "2 failed, 3 skipped"), ([], "3 failed, 2 errors")]
)
def test_what_is_skipped(flags, outcome, tmp_path):
    for name in ("conftest.py", "helpers.py"):
        shutil.copy(ROOT / "tests" / name, tmp_path)
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import absent_runtime")
    program = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors", *flags]
    done = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True)
    assert re.search(f"^{outcome} in ", done.stdout, re.MULTILINE), done.stdout

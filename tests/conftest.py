import importlib.util
import os
import re

import pytest
import tokendraw as td
from helpers import MODEL
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
for name in ("TOKENDRAW_WATERMARK_KEY", "TOKENDRAW_WATERMARK_KEY_FILE"):
    os.environ.pop(name, None)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="skip each test that needs a package that is missing"
    )


def pytest_configure(config):
    if config.getoption("quick"):
        config.pluginmanager.register(SkipWhatIsMissing())


class SkipWhatIsMissing:
    """Turns a failure for want of a package into a skip, so that no test needs a mark. It goes by
    Python's message, which a child process and the command pass on too."""

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self):
        return self.judged((yield))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self):
        return self.judged((yield))

    def judged(self, report):
        names = re.findall(r"No module named '(\w+)'", report.longreprtext) if report.failed else []
        if names and names[0] != "tokendraw" and importlib.util.find_spec(names[0]) is None:
            report.outcome = "skipped"
            report.longrepr = report.fspath, None, f"needs {names[0]}"
        return report


@pytest.fixture(scope="session")
def smol():
    return td.load(MODEL)


@pytest.fixture(scope="session")
def tiny(smol):
    """A random two-layer Llama with the real tokenizer."""
    import tiny_models

    return td.backends.from_transformers(
        tiny_models.build("llama", vocab_size=smol.vocab_size), smol.tokenizer
    )


@pytest.fixture(scope="session")
def gguf_path(tiny, tmp_path_factory):
    """The same model as a float32 GGUF file."""
    import tiny_models

    return tiny_models.write_llama_gguf(
        tiny.model, tiny.tokenizer, tmp_path_factory.mktemp("gguf") / "tiny.gguf"
    )


@pytest.fixture(scope="session")
def gguf(gguf_path):
    return td.load(gguf_path)


@pytest.fixture(scope="session")
def onnx_path(smol, tmp_path_factory):
    """A random Llama as a folder for ONNX Runtime, whose attention needs heads of 16."""
    import onnxruntime_genai
    import tiny_models

    onnxruntime_genai.disable_telemetry_events()
    model = tiny_models.build("llama", vocab_size=smol.vocab_size, hidden_size=64)
    return tiny_models.write_onnx(model, smol.tokenizer, tmp_path_factory.mktemp("onnx") / "tiny")

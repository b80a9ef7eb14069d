"""Our C++ names every field of the pinned llama.cpp's sampling parameters. This needs no build."""

import re

import pytest
from helpers import LLAMA_CPP_SOURCE, ROOT


@pytest.mark.skipif(not LLAMA_CPP_SOURCE.exists(), reason="scripts/llama-source has not been run")
def test_every_field_is_bound_in_its_order():
    header = re.sub("//.*", "", (LLAMA_CPP_SOURCE / "common" / "common.h").read_text("utf-8"))
    struct = re.search(r"(?s)\nstruct common_params_sampling \{(.*?)\n\};", header)[1]
    fields = re.findall(r"(\w+)\s*(?:=[^;]*)?;", struct.replace("print() const;", "()"))
    ours = (ROOT / "llama-server" / "sampler.cpp").read_text("utf-8")
    assert re.findall(r"\w+", re.search(r"\[(seed,[^]]*)\] =\s+params;", ours)[1]) == fields

import os
import sys
from pathlib import Path
from types import SimpleNamespace as Fields

import numpy as np
import pytest
import tokendraw as td
import torch
import vllm_engine
from helpers import ROOT, run_python
from tokendraw.hosts.vllm import DryProcessor

# scripts/environment unpacks it there, since its dependencies conflict with the locked ones.
VLLM = Path(sys.prefix) / "vllm"


@pytest.fixture
def start(monkeypatch):
    """Makes a processor and its states, with a stand-in for vLLM's module of tokenizers."""

    def make(tokenizer):
        module = vllm_engine.tokenizers_module(tokenizer)
        monkeypatch.setitem(sys.modules, "vllm.tokenizers", module)
        states = vllm_engine.request_states()
        return DryProcessor(Fields(model_config=None), states), states

    return make


def test_its_rows_are_the_samplers_as_requests_come_and_go(start, smol):
    vocabulary = td.Vocabulary.from_tokenizer(smol.tokenizer)
    assert min(vllm_engine.play(*start(smol.tokenizer), vocabulary, Fields)) > 100


@pytest.mark.skipif(not VLLM.is_dir(), reason="vLLM's wheel is unpacked on Linux only")
def test_the_same_with_vllms_own_loader_and_types(smol, tmp_path):
    smol.tokenizer.backend_tokenizer.save(path := str(tmp_path / "tokenizer.json"))
    paths = [VLLM, ROOT / "tests", ROOT / "tests" / "hosts", os.environ.get("PYTHONPATH", "")]
    printed = run_python(
        f"import vllm_engine; vllm_engine.main({path!r})",
        PYTHONPATH=os.pathsep.join(map(str, paths)),
        VLLM_NO_USAGE_STATS="1",
    )
    assert min(map(int, printed.splitlines()[-1].split())) > 100


def test_padding_in_a_draft_and_ids_past_the_row_do_no_harm(start, smol):
    processor, states = start(smol.tokenizer)
    options = {"dry_multiplier": 1, "dry_allowed_length": 1}
    processor.add_request(2, Fields(extra_args=options))
    states.all_token_ids.gpu[2, :5] = torch.tensor([80, 999, 80, 81, 80])
    context = Fields(
        expanded_idx_mapping=torch.tensor([2] * 4),
        idx_mapping_np=np.array([2]),
        expanded_local_pos=torch.arange(4),
        input_ids=torch.tensor([80, 81, -1, 80]),
        pos=torch.arange(4, 8),
    )
    logits = processor.apply(torch.zeros(4, 100), context)
    assert logits.nonzero().tolist() == [[0, 81], [1, 80]]
    assert logits[logits != 0].tolist() == [-1, -1.75]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"dry_multiplier": "much"}, "dry_multiplier"),
        ({"dry_multiplier": 1, "dry_base": -1}, "dry_base"),
        ({"dry_multiplier": 1, "dry_breakers": "\n"}, "dry_breakers"),
        ({"dry_multiplier": 1, "dry_penalty_last_n": 5}, "dry_penalty_last_n.*dry_window"),
        (
            {"dry_multiplier": 1, "dry_breakers": ["é" * 32] * 16 + ["a"]},
            "1024 bytes in all, got 1025",
        ),
        ({"dry_base": 2}, "needs dry_multiplier"),
    ],
)
def test_a_bad_option_is_refused_at_admission(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        DryProcessor.validate_params(Fields(extra_args=options))


def test_admitted_breakers_fit_a_vocabulary_that_splits_them_at_every_byte():
    options = {"dry_multiplier": 1, "dry_breakers": ["a" * 63 + end for end in "defghijklmnopqrs"]}
    DryProcessor.validate_params(Fields(extra_args=options))
    vocabulary = td.Vocabulary([b"b", b"c", *(b"a" * length for length in range(1, 64))])
    sampler = td.Sampler(td.Settings(**options), 0, [0, 1, 0, 1], vocabulary)
    assert sampler.adjusted_ids().tolist() == [0]


def test_it_needs_vllm_and_a_tokenizer(start, monkeypatch):
    with pytest.raises(ValueError, match="skip_tokenizer_init"):
        start(None)
    monkeypatch.setitem(sys.modules, "vllm.tokenizers", None)
    with pytest.raises(ImportError, match=r"tokendraw\[vllm\]"):
        DryProcessor(None, None)

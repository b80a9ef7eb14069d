"""The weights that `load` packs: the same logits, one copy, and a whole model for whoever asks."""

import copy

import pytest
import tiny_models
import tokendraw as td
import torch
from helpers import GREEDY
from tokendraw.backends._transformers import linear as _linear
from tokendraw.testing import check_backend

pytestmark = pytest.mark.skipif(not _linear._is_offered(), reason="needs oneDNN on x86-64")


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tokendraw.backends._transformers.backend.load_tokenizer", lambda name: None
    )

    def save(kind="llama", **fields):
        model = tiny_models.build(kind, **fields)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.data.normal_()
        model.save_pretrained(tmp_path)
        return model, tmp_path

    return save


def plain_matrices(backend):
    return [name for name, each in backend._passes.model.named_parameters() if each.ndim == 2]


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("llama", {"attention_bias": True}),
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", {}),
        ("bloom", {}),
        ("mamba", {}),
    ],
)
def test_a_packed_model_has_the_same_logits_and_comes_back_whole(saved, kind, fields):
    model, folder = saved(kind, **fields)
    backend = td.load(folder)
    check_backend(backend, tiny_models.uncached(model), tolerance=1e-3)
    # Mamba reads one layer's weight itself, and so gets that back.
    assert not [name for name in plain_matrices(backend) if "_proj" in name and "dt_" not in name]
    before = td.generate(backend, [5, 6], GREEDY, 0, 8).tokens

    theirs, ours = model.state_dict(), backend.model.state_dict()
    assert list(ours) == list(theirs) and all(map(torch.equal, ours.values(), theirs.values()))
    assert list(map(type, backend.model.modules())) == list(map(type, model.modules()))
    ids = torch.tensor([[5, 6, 7]])
    copy.deepcopy(backend.model)(ids, labels=ids).loss.backward()
    assert td.generate(backend, [5, 6], GREEDY, 0, 8).tokens == before


def test_packing_is_only_for_float32_models_that_we_load(saved, monkeypatch):
    model, folder = saved()
    everything = plain_matrices(td.backends.from_transformers(model))
    assert len(everything) == 16 and plain_matrices(td.load(folder)) == everything[:1]
    assert plain_matrices(td.load(folder, pack_weights=False)) == everything
    assert plain_matrices(td.load(folder, "bfloat16")) == everything
    with pytest.raises(TypeError, match="pack_weights must be True or False, got 'no'"):
        td.load(folder, pack_weights="no")
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    assert plain_matrices(td.load(folder)) == everything


def test_siblings_may_be_called_in_any_order_and_on_other_rows():
    plain = tiny_models.build("llama").model.layers[0].self_attn
    packed, (first, second) = copy.deepcopy(plain), torch.randn(2, 3, 32)
    _linear.pack(packed)
    calls = [("v", first), ("v", first), ("k", second), ("q", first), ("k", first[:0])]
    for name, rows in calls:
        ours, theirs = (getattr(each, f"{name}_proj")(rows) for each in (packed, plain))
        torch.testing.assert_close(ours, theirs)

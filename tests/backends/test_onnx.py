import json
import os
import shutil
import sys
from unittest import mock

import onnxruntime_genai as genai
import pytest
import tiny_models
import tokendraw as td
import torch
import transformers
from helpers import GREEDY
from tokendraw._cli import main
from tokendraw.backends import _onnx
from transformers import AutoModelForCausalLM

CONFIG = "genai_config.json"
ENDLESS = GREEDY.replace(eos_tokens=[])
# The model's padding token, 2, is text like any other.
PROMPT = [1, 5, 2, 7, 8] * 3


def reference(folder):
    model = AutoModelForCausalLM.from_pretrained(folder.with_suffix(".source"))
    return torch.no_grad()(tiny_models.uncached(model))


def own_generator(model, text, room):
    params = genai.GeneratorParams(model)
    params.set_search_options(max_length=len(text) + room, do_sample=False)
    generator = genai.Generator(model, params)
    generator.append_tokens(text)
    return generator


def own_greedy(folder, count):
    generator = own_generator(genai.Model(str(folder)), PROMPT, count)
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()[len(PROMPT) :]


def assert_gives_its_own_text(backend, folder):
    expected = own_greedy(folder, 40)
    assert len(expected) == 40 and len(set(expected)) > 5
    for mode in ("off", "auto", "pool"):
        assert td.generate(backend, PROMPT, GREEDY, 0, 40, mode, width=4).tokens == expected


@pytest.fixture
def convert(smol, onnx_path, tmp_path):
    return lambda model, *options: tiny_models.write_onnx(
        model, smol.tokenizer, tmp_path / "model", *options
    )


def test_it_passes_the_check_and_gives_the_runtimes_own_text(onnx_path):
    backend = td.load(onnx_path)
    assert (backend.supports, backend.eos_tokens, backend.context_length) == ("chain", [2], 2048)
    td.testing.check_backend(backend, reference(onnx_path), tolerance=1e-4, length=600)
    assert_gives_its_own_text(backend, onnx_path)
    itself = td.generate(backend, PROMPT, ENDLESS, 0, 40, "model", td.load(onnx_path), width=4)
    assert itself.stats.steps == 8


def test_it_rolls_back_past_a_sliding_window(convert):
    folder = convert(tiny_models.build("gemma2", 960, head_dim=16, tie_word_embeddings=False))
    backend, theirs = td.load(folder), genai.Model(str(folder))
    assert backend.supports == "chain" and "sliding_window" in (folder / CONFIG).read_text()

    def afresh(text):
        return own_generator(theirs, text, 8).get_output("logits")[0, -1]

    td.testing.check_backend(backend, afresh, tolerance=1e-4, length=200)
    assert_gives_its_own_text(backend, folder)


@pytest.mark.parametrize(("kind", "why"), [("llama", "prune_lm_head"), ("lfm2", "does not rewind")])
def test_a_model_that_cannot_speculate_decodes_plainly_and_says_why(convert, kind, why):
    sizes = {"hidden_size": 64, "vocab_size": 96, "max_position_embeddings": 512}
    if kind == "llama":
        folder = convert(tiny_models.build(kind, **sizes), "prune_lm_head=true")
    else:
        folder = convert(tiny_models.shrunk(kind, **sizes))
    backend = td.load(folder)
    td.testing.check_backend(backend, reference(folder), tolerance=1e-4, length=60)
    assert why in td.generate(backend, PROMPT, max_tokens=2).stats.reason


def test_a_text_fills_the_context_and_the_next_one_reuses_its_start(onnx_path):
    engine = td.Engine(td.load(onnx_path, context_length=32, threads=1))
    first, second = (engine.generate([PROMPT], ENDLESS)[0] for _ in range(2))
    assert first.tokens == second.tokens == own_greedy(onnx_path, 17)
    assert second.stats.cached_tokens == len(PROMPT) - 1


def test_every_command_opens_the_folder(onnx_path, tmp_path, capsys):
    (tasks := tmp_path / "tasks.csv").write_text('0,"The _ shattered.",cup,shelf,1\n')
    (log := tmp_path / "log.jsonl").write_text('{"prompt": "a b c", "response": "a b c"}\n')
    for words, expected in (
        (["generate", "Hi", "-n", "4", "--regex", "x{3}"], "xxx"),
        (["explain", "Hi", "--top-k", "3", "--context-length", "64"], "top_k"),
        (["eval", str(tasks)], "accuracy"),
        (["replay", str(log)], "1 requests"),
    ):
        assert main([*words, "-m", str(onnx_path)]) == 0
        assert expected in capsys.readouterr().out


def without_vocab_size(data):
    config = json.loads(data)
    del config["model"]["vocab_size"]
    return json.dumps(config).encode()


@pytest.mark.parametrize(
    ("name", "damage", "complaint"),
    [
        (CONFIG, lambda data: data[:50], "cannot load the ONNX model"),
        (CONFIG, lambda data: b"[]", "cannot load the ONNX model"),
        (CONFIG, without_vocab_size, "lacks 'vocab_size'"),
        (CONFIG, lambda data: data.replace(b"49152", b"49153"), "49153"),
        ("model.onnx", lambda data: data[:500], "cannot load the ONNX model.*model.onnx"),
        ("model.onnx", None, "cannot load the ONNX model.*model.onnx"),
        ("model.onnx.data", lambda data: data[:5000], "cannot load the ONNX model"),
        ("model.onnx.data", None, "cannot load the ONNX model"),
        ("tokenizer.json", lambda data: data[:500], "cannot load the tokenizer"),
        ("tokenizer.json", None, "cannot load the tokenizer"),
    ],
)
def test_a_damaged_folder_is_an_error(onnx_path, tmp_path, name, damage, complaint):
    folder = shutil.copytree(onnx_path, tmp_path / "damaged")
    if damage:
        (folder / name).write_bytes(damage((folder / name).read_bytes()))
    else:
        (folder / name).unlink()
    with pytest.raises((ValueError, OSError), match=complaint):
        td.load(folder)


def test_the_graph_in_place_of_its_folder_is_an_error(onnx_path):
    with pytest.raises(ValueError, match="name its folder"):
        td.load(f"{onnx_path}/model.onnx")


def test_another_runtimes_option_is_named_with_the_right_ones(onnx_path):
    message = "ONNX Runtime, which has no option 'gpu_layers'.* threads"
    with pytest.raises(TypeError, match=message):
        td.load(onnx_path, gpu_layers=1)


def test_a_missing_folder_or_extra_and_bad_options_are_errors(onnx_path, tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"genai_config\.json"):
        td.backends.from_onnx(tmp_path)
    with pytest.raises(ValueError, match="context_length must be at most 2048"):
        td.load(onnx_path, context_length=2049)
    with pytest.raises(ValueError, match="threads"):
        td.load(onnx_path, threads=0)
    monkeypatch.setitem(sys.modules, "onnxruntime_genai", None)
    with pytest.raises(ImportError, match=r"tokendraw\[onnx\]"):
        td.load(onnx_path)


def test_a_dtype_is_an_error(onnx_path, capsys):
    with pytest.raises(TypeError, match="ONNX Runtime, which has no option 'dtype'"):
        td.load(onnx_path, "float32")
    assert main(["generate", "Hi", "-m", str(onnx_path), "--dtype", "float32"]) != 0
    assert "--dtype is for transformers" in capsys.readouterr().err


def edited(folder, copy, edit):
    config = json.loads((folder / CONFIG).read_text())
    edit(config)
    (shutil.copytree(folder, copy) / CONFIG).write_text(json.dumps(config))
    return copy


def test_the_search_section_changes_nothing(onnx_path, tmp_path):
    search = {"chunk_size": 8, "num_beams": 3, "min_length": 50, "repetition_penalty": 2.0}
    folder = edited(onnx_path, tmp_path / "copy", lambda config: config["search"].update(search))
    td.testing.check_backend(td.load(folder), reference(onnx_path), tolerance=1e-4, length=60)


def test_longrope_stays_within_its_short_factors(convert):
    rope = {"type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    sizes = {"hidden_size": 64, "vocab_size": 96, "max_position_embeddings": 512}
    config = transformers.Phi3Config(
        **tiny_models.SIZES | sizes,
        original_max_position_embeddings=48,
        rope_parameters=rope | {"rope_type": "longrope", "rope_theta": 1e4},
        initializer_range=0.3,
        pad_token_id=2,
        eos_token_id=2,
    )
    torch.manual_seed(0)
    folder = convert(AutoModelForCausalLM.from_config(config))
    backend = td.load(folder)
    assert backend.context_length == 48
    td.testing.check_backend(backend, reference(folder), tolerance=1e-4)
    backend.truncate(0)
    last = backend.forward(text := list(range(48)), range(-1, 47), [47])[0]
    assert last == pytest.approx(reference(folder)(text).numpy(), abs=1e-3)
    with pytest.raises(ValueError, match=r"at most 48, got 49: .* LongRoPE"):
        td.load(folder, context_length=49)


@pytest.mark.parametrize(
    "option", ["multiRotaryCacheConcatOffset", "multi_rotary_cache_concat_offset"]
)
def test_longrope_in_a_providers_options_is_refused_too(onnx_path, tmp_path, option):
    def edit(config):
        config["model"]["decoder"]["session_options"]["provider_options"] = [{"x": {option: "32"}}]

    with pytest.raises(ValueError, match=r"at most 32, got 33: .* LongRoPE"):
        td.load(edited(onnx_path, tmp_path / "copy", edit), context_length=33)


def test_a_provider_that_takes_only_one_call_is_refused_at_load(onnx_path, monkeypatch):
    class AsOnDirectML(genai.Generator):
        def append_tokens(self, tokens):
            if len(self.get_sequence(0)):
                raise RuntimeError("Continuous decoding is not supported on DirectML")
            super().append_tokens(tokens)

    monkeypatch.setattr(genai, "Generator", AsOnDirectML)
    with pytest.raises(ValueError, match=r"cannot load the ONNX model.*on DirectML"):
        td.load(onnx_path)


def test_the_shortest_context_loads(onnx_path):
    assert len(td.load(onnx_path, context_length=1).forward([5], [-1], [0])) == 1


@pytest.mark.parametrize("load", [td.load, td.backends.from_onnx])
def test_graphs_in_another_layout_are_explained(onnx_path, tmp_path, load):
    (tmp_path / "onnx").mkdir()
    (tmp_path / "onnx" / "model_q4.onnx").touch()
    with pytest.raises(ValueError, match=r"has ONNX graphs, and no genai_config\.json"):
        load(tmp_path)
    shutil.copytree(onnx_path, tmp_path / "cpu_and_mobile" / "int4")
    with pytest.raises(ValueError, match=r"name an ONNX folder in it, such as .*int4"):
        load(tmp_path)


@pytest.mark.parametrize("chosen", [None, "0", "1"])
def test_telemetry_is_off_unless_the_user_has_chosen(onnx_path, monkeypatch, chosen):
    """The runtime is a stand-in, so nothing is sent either way."""
    runtime, seen = mock.Mock(**{"Config.side_effect": RuntimeError("no further")}), []
    monkeypatch.setattr(
        _onnx, "require", lambda *_: seen.append(os.getenv("ORT_DISABLE_TELEMETRY")) or runtime
    )
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    if chosen:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", chosen)
    with pytest.raises(ValueError, match="no further"):
        td.load(onnx_path)
    assert seen == [chosen or "1"] and runtime.disable_telemetry_events.called == (chosen is None)

"""The sampling defaults that a model's files declare."""

import copy

import tiny_gguf
import tokendraw as td


def test_a_generation_config(tiny):
    model = copy.deepcopy(tiny.model)
    model.generation_config.temperature, model.generation_config.top_k = 0.6, 20
    defaults = td.backends.from_transformers(model).sampling_defaults
    settings = td.parse_request({"top_k": 5}, "vllm", defaults=defaults).arguments["settings"]
    assert (settings.temperature, settings.top_k) == (0.6, 5)


def test_a_ggufs_metadata(tmp_path):
    fields = {"temp": 0.5, "top_k": 20, "penalty_repeat": 1.25, "penalty_last_n": 8}
    fields = {f"general.sampling.{key}": value for key, value in fields.items()}
    model = td.load(tiny_gguf.write(tmp_path / "model.gguf", "llama", fields), check=False)
    parsed = td.parse_request({"repeat_penalty": 2}, "llamacpp", defaults=model.sampling_defaults)
    expected = {"temperature": 0.5, "top_k": 20, "repeat_penalty": 2, "repeat_last_n": 8}
    assert parsed.arguments["settings"] == td.Settings.from_llamacpp(expected)

"""--preset and --preset-params."""

import json

import pytest
import tokendraw as td
from tokendraw._cli import make_parsers, settings
from tokendraw._cli.readers.bodies import flags_of, parse


def read(*flags, command="generate"):
    arguments = make_parsers()[1][command].parse_args([str(flag) for flag in flags])
    return settings.read(arguments), arguments


@pytest.mark.parametrize("name", ["llamacpp", "vllm", "openai", "transformers"])
def test_the_name_gives_the_defaults_and_flags_come_last(name):
    preset = getattr(td.Settings, f"from_{name}")
    assert read("--preset", name)[0](None) == preset({})
    body = {"temperature": 0.5, "top_p": 0.7, "do_sample": True}
    make, _ = read("--top-p", 1, "--preset", name, "--preset-params", json.dumps(body))
    assert make(None) == preset(body, top_p=1) and make(None).temperature == 0.5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_generation_config(encoding, tmp_path, capsys):
    config = {"do_sample": True, "top_k": 7, "max_new_tokens": 5, "stop_strings": "END"}
    config |= {"max_length": 20, "repetition_penalty": 1.1, "pad_token_id": None}
    path = tmp_path / "generation_config.json"
    path.write_text(json.dumps(config, indent=2), encoding, newline="\r\n")
    make, arguments = read("--preset", "transformers", "--preset-params", path)
    assert make(None) == td.Settings.from_transformers(config)
    assert (arguments.max_tokens, arguments.stop) == (5, ["END"])
    assert capsys.readouterr().err.endswith("no effect here: max_length\n")


def test_bad_json_is_named_by_its_own_line(tmp_path):
    (path := tmp_path / "body.json").write_text('{\n "top_k": 1,\n "top_p": x\n}')
    with pytest.raises(ValueError, match=r"body\.json, line 3"):
        read("--preset", "vllm", "--preset-params", path)


def test_a_flag_replaces_a_key_and_explain_names_what_it_cannot_use(capsys):
    flags = "--preset", "openai", "--preset-params", '{"seed": 3, "max_tokens": 9, "stop": "x"}'
    _, arguments = read(*flags, "-n", 0, "--seed", 0)
    assert (arguments.seed, arguments.max_tokens, arguments.stop) == (0, 0, ["x"])
    assert not capsys.readouterr().err
    assert read(*flags, command="explain")[1].seed == 3
    assert capsys.readouterr().err.endswith("no effect here: max_tokens, stop\n")


@pytest.mark.parametrize(
    ("body", "flags"),
    [
        ({"seed": -1, "stop": [], "grammar": "", "max_tokens": None}, {}),
        ({"n_predict": -1}, {"max_tokens": td._native.MAX_HISTORY}),
        ({"n_predict": 4, "max_tokens": 4.0}, {"max_tokens": 4}),
        ({"response_format": {"type": "text"}}, {}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": '{"type": "object"}'}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": "A"}}}},
            {"json_schema": '{"const":"A"}'},
        ),
        ({"structured_outputs": {"choice": ["a"], "regex": None}}, {"choice": ["a"]}),
    ],
)
def test_keys_that_stand_for_flags(body, flags):
    assert flags_of(parse(body, "llamacpp", None))[0] == flags


def test_a_body_gives_the_librarys_text(command, smol):
    body = {"temperature": 0.3, "bad_words": ["Paris"], "seed": 4, "max_tokens": 9, "stop": "."}
    flags = "--no-chat-template", "--preset", "vllm", "--preset-params", json.dumps(body)
    prompt = "The capital of France is"
    expected = td.Settings.from_vllm(body, tokenizer=smol.tokenizer)
    text = td.generate(smol, prompt, expected, 4, 9, stop=".").text
    assert command("generate", prompt, *flags)[:2] == (0, text + "\n") and "Paris" not in text


@pytest.mark.parametrize("preset", ["llamacpp", "vllm"])
def test_the_servers_presets_take_the_models_own_defaults(run, use, tiny, monkeypatch, preset):
    monkeypatch.setattr(use(tiny), "sampling_defaults", {"top_k": 1})
    flags = "generate", "Hi", "-n", 8, "--seed", 1
    greedy = run(*flags, "--temperature", 0)[1]
    assert run(*flags, "--preset", preset)[1] == greedy
    assert run(*flags, "--preset", preset, "--preset-params", '{"top_k": 0}')[1] != greedy

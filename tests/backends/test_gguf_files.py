"""A GGUF file's chat template, and llama.cpp's log."""

import logging

import pytest
import tiny_gguf
import tokendraw as td
from tokendraw._engine.request import checked_prompt
from tokendraw.backends._llamacpp.context import Token

CHAT = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Café?"}]
LOOP = "{% for message in messages %}{{ message.content }};{% endfor %}"


@pytest.fixture
def load(tmp_path):
    def load_(template="", add_bos=True):
        fields = {"tokenizer.chat_template": template, "tokenizer.ggml.add_bos_token": add_bos}
        return td.load(tiny_gguf.write(tmp_path / "model.gguf", "llama", fields), check=False)

    return load_


def prompt_text(model, messages):
    text = model.tokenizer.decode(checked_prompt(model, messages, None))
    return text.replace("\N{LOWER ONE EIGHTH BLOCK}", " ")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mistral-v7-tekken", "<s>[SYSTEM_PROMPT]Be brief[/SYSTEM_PROMPT][INST]Café?[/INST]"),
        ("phi3", "<s><|system|>\nBe brief<|end|>\n<|user|>\nCafé?<|end|>\n<|assistant|>\n"),
    ],
)
def test_a_template_may_be_only_a_name(load, name, expected):
    assert prompt_text(load(name), CHAT) == expected


def test_an_unknown_name_is_refused(load):
    with pytest.raises(ValueError, match=r"'no-such-name', which llama\.cpp does not know"):
        td.generate(load("no-such-name"), CHAT)


@pytest.mark.parametrize(
    "message",
    [
        {"role": "tool", "content": "4"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]},
        {"role": "user", "content": "a\0b"},
    ],
)
def test_what_a_built_in_template_would_drop_is_refused(load, message):
    with pytest.raises(ValueError, match="built-in template 'vicuna' takes only"):
        td.generate(load("vicuna"), [message])


@pytest.mark.parametrize(
    ("start", "add_bos", "count"),
    [("", True, 1), ("{{ bos_token }}", True, 1), ("", False, 0), ("{{ bos_token }}", False, 1)],
)
@pytest.mark.parametrize("content", ["Hi", "<s>"])
def test_a_chat_has_the_start_token_that_llama_server_gives_it(
    load, start, add_bos, count, content
):
    tokens = checked_prompt(
        load(start + LOOP, add_bos), [{"role": "user", "content": content}], None
    )
    assert tokens == [1] * count + [3 + byte for byte in f"{content};".encode()]


def test_errors_are_told_and_warnings_are_printed_only_on_request(load, capsys, caplog):
    caplog.set_level(logging.NOTSET, "llama-cpp-python")
    model = load()
    path = model.tokenizer._file
    capsys.readouterr()
    # A cache beyond the training context is a warning.
    type(model)(path, 16384, 16384, 1)
    assert capsys.readouterr().err == ""
    with pytest.raises(RuntimeError, match=r"status -1 on 2 nodes.*positions are not continuous"):
        model._context.decode([Token(5, 0, [0], None), Token(5, 7, [0], None)])
    assert "not continuous" in capsys.readouterr().err
    caplog.set_level(logging.WARNING, "llama-cpp-python")
    type(model)(path, 16384, 16384, 1)
    assert "n_ctx_train" in (printed := capsys.readouterr().err) and "n_batch" not in printed


def test_a_failed_load_says_why(tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(b"not a model at all")
    with pytest.raises(ValueError, match=r"cannot load .*magic"):
        td.load(path, check=False)

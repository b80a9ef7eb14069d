"""Our backends against uncached forwards, and `check_backend` against broken ones."""

import random
import sys
from types import SimpleNamespace

import llama_cpp
import numpy as np
import pytest
import tiny_models
import tokendraw as td
import torch
from helpers import GREEDY, chat, hashed_row, hashing_model, run_python
from tokendraw.testing import check_backend

SUPPORT = {
    "llama": "tree",
    "mistral": "tree",
    "gemma2": "tree",
    "gpt2": "tree",
    "bloom": "chain",
    "mamba": "append",
}


def chain(count):
    return list(range(-1, count - 1))


@pytest.mark.parametrize("kind", SUPPORT)
def test_transformers_models(kind):
    model = tiny_models.build(kind)
    backend = td.backends.from_transformers(model)
    assert backend.supports == SUPPORT[kind]
    check_backend(backend, tiny_models.uncached(model), tolerance=1e-4, rounds=24)
    prompt = [5, 6, 7, 8] * 3
    expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=36)[
        0, 12:
    ].tolist()
    for mode in ("off", "pool", "auto", "ouroboros"):
        result = td.generate(
            backend, prompt, GREEDY, 0, 36, mode, td.backends.from_transformers(model)
        )
        assert result.tokens == expected and bool(result.stats.reason) == (
            kind == "mamba" and mode != "off"
        )


def test_eager_attention_and_bfloat16():
    eager = tiny_models.build("gemma2", attn_implementation="eager")
    check_backend(td.backends.from_transformers(eager), tiny_models.uncached(eager), tolerance=1e-4)
    check_backend(
        td.backends.from_transformers(tiny_models.build("llama").bfloat16()), tolerance=0.05
    )


@pytest.mark.parametrize("kind", ["mistral", "gemma2"])
@pytest.mark.parametrize("accepted", range(5))
def test_a_sliding_window_rolls_back_from_each_index(kind, accepted):
    model, text = tiny_models.build(kind), [3, 4, 5, 6, 7, 8, 9]
    backend = td.backends.from_transformers(model)
    backend.forward(text, chain(7), [6])
    backend.keep(range(3 + accepted))
    expected = tiny_models.uncached(model)([*text[: 3 + accepted], 10]).detach()
    np.testing.assert_allclose(backend.forward([10], [-1], [0])[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: td.generate(model, [3, 4, 5], GREEDY, 0, 20).tokens,
        lambda model: td.score(model, [([3], [4, 5]), ([6], [7])], batch_tokens=1),
    ],
)
def test_an_interrupt_between_layers_leaves_the_model_usable(call):
    model, passes = tiny_models.build("llama"), []
    backend = td.backends.from_transformers(model)
    expected = call(backend)

    def interrupt(*_):
        passes.append(1)
        if len(passes) == 2:
            raise KeyboardInterrupt

    model.model.layers[1].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        call(backend)
    assert call(backend) == expected


def test_the_function_backend_copies_a_reused_buffer():
    buffer = np.zeros(24, np.float32)

    def fn(tokens):
        buffer[:] = hashed_row(tokens)
        return buffer

    check_backend(td.backends.from_function(fn, 24, context_length=12), hashed_row, tolerance=0)


@pytest.mark.parametrize("fault", ["parents", "keep", "truncate", "wanted", "rows"])
def test_check_backend_finds(fault):
    backend = hashing_model()
    forward, keep, truncate = backend.forward, backend.keep, backend.truncate
    faults = {
        "parents": {
            "forward": lambda tokens, parents, wanted: forward(tokens, chain(len(tokens)), wanted),
            "keep": lambda path: keep(range(len(path))),
        },
        "keep": {"keep": lambda path: keep(path[:-1])},
        "truncate": {"truncate": lambda length: length or truncate(0)},
        "wanted": {
            "forward": lambda tokens, parents, wanted: forward(tokens, parents, range(len(tokens)))
        },
        "rows": {"forward": lambda *arguments: [row[:-1] for row in forward(*arguments)]},
    }
    members = {name: getattr(backend, name) for name in td.Backend.__annotations__}
    members |= {"forward": forward, "keep": keep, "truncate": truncate} | faults[fault]
    with pytest.raises(AssertionError):
        check_backend(SimpleNamespace(**members))


@pytest.mark.parametrize("name", ["tiny", "gguf"])
def test_misuse_is_an_error_and_never_an_abort(name, request):
    backend = request.getfixturevalue(name)
    backend.truncate(0)
    for bad in (
        lambda: backend.forward([], [], []),
        lambda: backend.forward([49_152], [-1], [0]),
        lambda: backend.forward([1, 2], [-1, 1], [0]),
        lambda: backend.forward([1], [-1], [1]),
        lambda: backend.forward([1] * 2049, chain(2049), [0]),
        lambda: backend.keep([0]),
        lambda: backend.truncate(1),
        lambda: td.generate(backend, "word " * 3000),
    ):
        with pytest.raises(ValueError):
            bad()
    assert len(td.generate(backend, [7] * 2040, GREEDY.replace(eos_tokens=[])).tokens) == 8


def test_gguf_agrees_with_transformers(gguf, tiny):
    check_backend(gguf, tiny_models.uncached(tiny.model), tolerance=1e-3, rounds=24)
    text = "Caf\N{LATIN SMALL LETTER E WITH ACUTE} \N{SNOWMAN}\n\n  x = 12<|im_end|>"
    assert (
        gguf.tokenizer.encode(text) == tiny.tokenizer.encode(text)
        and gguf.tokenizer.decode(gguf.tokenizer.encode(text)) == text
    )
    assert chat(gguf, "Hi") == chat(tiny, "Hi") and 2 in gguf.eos_tokens
    assert (
        td.Vocabulary.from_tokenizer(gguf.tokenizer)._first_difference(
            td.Vocabulary.from_tokenizer(tiny.tokenizer)
        )
        is None
    )


def test_gguf_takes_more_leaves_and_nodes_than_one_call_holds(gguf, tiny):
    tokens = list(range(100, 800))
    parents = chain(500) + [node - 3 if node % 2 else 499 for node in range(500, 700)]
    results = []
    for backend in (gguf, tiny):
        backend.truncate(0)
        rows = np.array(backend.forward(tokens, parents, [3, 499, 500, 503, 600, 699]))
        backend.keep([*range(500), 500, 503])
        results.append(np.vstack([rows, backend.forward([9], [-1], [0])]))
    np.testing.assert_allclose(*results, atol=5e-3)


@pytest.mark.parametrize("mode", ["off", "pool", "auto"])
def test_gguf_greedy_text_is_llamacpps_own(gguf, gguf_path, mode):
    prompt = gguf.tokenizer.encode("one two three one two three one")
    llama = llama_cpp.Llama(str(gguf_path), verbose=False, type_k=0, type_v=0)
    expected = [token for token, _ in zip(llama.generate(prompt, temp=0), range(40), strict=False)]
    assert td.generate(gguf, prompt, GREEDY, 0, 40, mode).tokens == expected


def test_a_recurrent_gguf_speculates(tiny, tmp_path):
    model = tiny_models.build("mamba", vocab_size=tiny.vocab_size)
    backend = td.load(tiny_models.write_mamba_gguf(model, tiny.tokenizer, tmp_path / "mamba.gguf"))
    check_backend(backend, tiny_models.uncached(model), tolerance=1e-3)
    assert td.generate(backend, "Hello", max_tokens=4).stats.reason is None


def test_a_missing_or_damaged_model_is_an_error(gguf_path, tmp_path):
    with pytest.raises(FileNotFoundError):
        td.load(tmp_path / "missing.gguf")
    with pytest.raises(OSError, match="cannot load the model"):
        td.load(tmp_path)
    data, path = gguf_path.read_bytes(), tmp_path / "damaged.gguf"
    no_layers = bytearray(data)
    place = data.index(b"llama.block_count") + len("llama.block_count") + 4
    no_layers[place : place + 4] = (100_000).to_bytes(4, "little")
    for content in (
        b"",
        data[:1000],
        data[: len(data) // 2],
        data[:24] + random.Random(0).randbytes(5000),
        no_layers,
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            td.load(path)


def test_another_runtimes_option_is_named_with_the_right_ones(gguf_path):
    for model, option, message in (
        ("a/hub-name", "threads", "transformers, which has no option 'threads'.* device, pack_"),
        (gguf_path, "device", "llama.cpp, which has no option 'device'.* gpu_layers"),
        (gguf_path, "dtype", "llama.cpp, which has no option 'dtype'"),
    ):
        with pytest.raises(TypeError, match=message):
            td.load(model, **{option: 1})


def test_importing_needs_numpy_alone():
    code = (
        "import sys, numpy; before = set(sys.modules); import tokendraw; "
        "print({name.split('.')[0] for name in set(sys.modules) - before} - "
        "sys.stdlib_module_names)"
    )
    assert eval(run_python(code)) - {"numpy"} == {"tokendraw"}


def test_a_missing_extra_is_named(monkeypatch, gguf_path):
    for module in ("torch", "llama_cpp"):
        monkeypatch.setitem(sys.modules, module, None)
    for extra, call in {
        "transformers": lambda: td.load("a/b"),
        "llamacpp": lambda: td.load(gguf_path),
    }.items():
        with pytest.raises(ImportError, match=rf"tokendraw\[{extra}\]"):
            call()


def test_a_ggufs_suppressed_tokens_are_never_drawn(gguf, tiny, tmp_path):
    usual = td.generate(gguf, [5, 6, 7], GREEDY, 0, 4).tokens
    path = tiny_models.write_llama_gguf(
        tiny.model,
        tiny.tokenizer,
        tmp_path / "suppressed.gguf",
        lambda writer: writer.add_array("tokenizer.ggml.suppress_tokens", usual),
    )
    banned = GREEDY.replace(logit_bias=dict.fromkeys(usual, -np.inf))
    expected = td.generate(gguf, [5, 6, 7], banned, 0, 12).tokens
    assert td.generate(td.load(path, check=False), [5, 6, 7], GREEDY, 0, 12).tokens == expected


def test_a_generation_configs_suppressed_tokens_are_never_drawn():
    model, prompt = tiny_models.build("llama"), [5, 6, 7]
    usual = td.generate(td.backends.from_transformers(model), prompt, GREEDY, 0, 4).tokens
    model.generation_config.suppress_tokens = [*usual, 10**6]
    expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)
    tokens = td.generate(td.backends.from_transformers(model), prompt, GREEDY, 0, 12).tokens
    assert prompt + tokens == expected[0].tolist() and not set(tokens) & set(usual)


def test_a_hosts_own_choice_of_suppressed_tokens_holds(tiny):
    from lm_eval.models.huggingface import HFLM
    from tokendraw.hosts.lm_eval import TokendrawLM
    from tokendraw.hosts.transformers import custom_generate

    model, ids = tiny_models.build("llama"), torch.tensor([[5, 6, 7]])
    expected = model.generate(ids, max_new_tokens=4)
    model.generation_config.suppress_tokens = usual = expected[0, 3:].tolist()
    options = {"suppress_tokens": [], "custom_generate": custom_generate}
    assert model.generate(ids, max_new_tokens=4, **options).equal(expected)
    ours, theirs = (
        kind(model, tokenizer=tiny.tokenizer)._loglikelihood_tokens([(None, [5, 6, 7], usual)])
        for kind in (TokendrawLM, HFLM)
    )
    assert ours[0][0] == pytest.approx(theirs[0][0], abs=1e-4)

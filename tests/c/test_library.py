"""libtokendraw as `scripts/build-c` installs it. The C programs run under AddressSanitizer."""

import json
import os
import re
import subprocess
import sys
import sysconfig
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import tokendraw as td
from helpers import ROOT

HERE = Path(__file__).parent
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
CASES = [json.loads(line) for line in (HERE.parent / "requests" / "cases.jsonl").open()]
TOY = ["a", "b", "c", " ", "ab", "<end>"]
ASCII = [*map(chr, range(1, 128)), "<think>", "</think>", "<tool_call>", "<end>"]
REASONS = [None, "stop", "length", "repetition", "error", "tool_calls"]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="session")
def prefix(request, tmp_path_factory):
    if request.config.getoption("quick") or sys.platform != "linux":
        pytest.skip("needs a release build of the C library, on Linux")
    prefix = tmp_path_factory.mktemp("c") / "prefix"
    run(ROOT / "scripts" / "build-c", prefix)
    return prefix


@pytest.fixture(scope="session")
def build(prefix):
    def build(source, *flags, sanitized=True):
        program = prefix.parent / Path(source).stem
        flags += ("-fsanitize=address,undefined", "-fno-sanitize-recover") * sanitized
        own = f"-I{prefix}/include", f"{prefix}/lib/libtokendraw.a", "-lm", "-lpthread", "-ldl"
        run("cc", "-std=c99", "-g", *STRICT, source, *own, *flags, "-o", program)
        return program

    return build


@pytest.fixture(scope="session")
def from_c(build):
    program = build(HERE / "run_case.c")

    def from_c(body, dialect, rows, pieces=TOY, defaults=None, drafts=0, reasoning=False):
        np.array(rows, np.float32).tofile(file := program.with_name("rows"))
        bodies = json.dumps(body), json.dumps(defaults) if defaults else ""
        numbers = 24 if pieces is TOY else 0, drafts, int(reasoning)
        found = defaultdict(list)
        for line in run(program, dialect, *bodies, file, *numbers, *pieces).stdout.splitlines():
            name, _, value = line.partition(" ")
            is_number = name in (
                "tokens",
                "sampled",
                "logprobs",
                "top",
                "accepted",
                "finish_reason",
            )
            found[name].append(json.loads(value) if is_number else bytes.fromhex(value).decode())
        return found

    return from_c


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_request_cases(from_c, case):
    found = from_c(case["body"], case["dialect"], case.get("rows", []), TOY, case.get("defaults"))
    if "param" in case:
        assert found == {"param": [case["param"] or ""]}
        return
    result = {"tokens": found["tokens"], "text": "".join(found["text"]), "unread": found["unread"]}
    result["finish_reason"] = REASONS[found["finish_reason"][-1]]
    assert {key: result[key] for key in result if key in case}.items() <= case.items()
    # A sampler reads no text, so it passes a stop string, and refuses what would change tokens.
    if found["sampler_refusal"]:
        assert found["sampler_refusal"][0] in ("banned_strings", "heal_prompt")
    else:
        length = len(found["tokens"]) if any(found["stop_string"]) else None
        assert found["sampled"][:length] == found["tokens"]


class Letters:
    eos_token_id = len(ASCII) - 1

    def token_bytes(self):
        return [piece.encode() for piece in ASCII]

    def encode(self, text, add_special_tokens=True):
        return [ASCII.index(letter) for letter in text if letter in ASCII]

    def decode(self, tokens):
        return "".join(ASCII[token] for token in tokens)


@pytest.mark.parametrize(
    "fields",
    [
        {"top_p": 0.9, "logprobs": 2},
        {"mirostat": 2, "repeat_penalty": 1.3},
        {"dry_multiplier": 1, "xtc_probability": 0.5, "top_k": 3},
        {"grammar": 'root ::= ("ab" [0-9])+ "."'},
        {"json_schema": {"type": "array", "items": {"type": "boolean"}}},
    ],
)
def test_a_seed_gives_pythons_tokens(from_c, fields):
    rows = np.random.default_rng(0).normal(0, 3, (60, len(ASCII))).astype(np.float32)
    body = {"prompt": "abab", "seed": 5, "max_tokens": 60} | fields
    batch, outputs = td.Batch(len(ASCII), Letters()), []
    batch.add(**td.parse_request(body, "tokendraw").arguments)
    while len(batch):
        outputs += batch.verify(batch.propose(), rows[len(outputs)][None])
    reports = [report for output in outputs for report in output.logprobs]
    for drafts in (0, 8):
        found = from_c(body, "tokendraw", rows, ASCII, drafts=drafts)
        assert found["tokens"] == found["sampled"] == [output.tokens[0] for output in outputs]
        assert found["logprobs"] == [report.logprob for report in reports]
        assert found["top"] == [report.top_tokens[0] for report in reports]


def test_thinking_and_a_tool_call(from_c):
    call = '\n{"name": "f", "arguments": {"n": 7}}\n</tool_call>'
    script = ["<think>", *"Hm", "</think>", *"So", "<tool_call>", *call, "<end>"]
    rows = 30 * np.eye(len(ASCII))[[ASCII.index(piece) for piece in script]]
    schema = {"properties": {"n": {"type": "integer"}}, "required": ["n"]}
    body = {"prompt": "a", "tools": [{"name": "f", "parameters": schema}], "max_tokens": 99}
    found = from_c(body, "openai", rows, ASCII, drafts=16, reasoning=True)
    parts = ["".join(found[name]) for name in ("reasoning", "content", "name", "arguments")]
    assert parts == ["Hm", "So", "f", '{"n": 7}'] and sum(found["accepted"]) > 20
    assert REASONS[found["finish_reason"][-1]] == "tool_calls"
    assert found["sampled"] == found["tokens"]


def test_each_call_with_good_and_bad_arguments(build):
    done = run(build(HERE / "calls.c"))
    assert done.stdout == done.stderr == ""


def test_sampling_allocates_nothing(build):
    wraps = [f"-Wl,--wrap={name}" for name in ("malloc", "calloc", "realloc", "posix_memalign")]
    assert run(build(HERE / "allocations.c", *wraps, sanitized=False)).stdout == "0\n"


def test_both_libraries_export_the_headers_names_and_no_other(prefix):
    declared = set(re.findall(r"\b(td_\w+)\(", (prefix / "include" / "tokendraw.h").read_text()))
    for kind, name in (("--dynamic", "libtokendraw.so"), ("--extern-only", "libtokendraw.a")):
        listed = run("nm", kind, "--defined-only", prefix / "lib" / name).stdout
        assert set(re.findall(r"(?m)^\w+ \w (\S+)$", listed)) == declared != set()


@pytest.fixture
def manuals_program(tmp_path):
    page = (ROOT / "docs" / "embedding.md").read_text("utf-8")
    (tmp_path / "loop.c").write_text(re.search(r"```c\n(.*?)```", page, re.DOTALL)[1])
    return tmp_path / "loop.c"


def test_the_manuals_program_by_pkg_config(prefix, manuals_program, build):
    paths = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "LD_LIBRARY_PATH": f"{prefix}/lib"}
    flags = run("pkg-config", "--cflags", "--libs", "tokendraw", env=os.environ | paths).stdout
    program = manuals_program.with_suffix("")
    run("cc", "-std=c99", *STRICT, manuals_program, *flags.split(), "-o", program)
    assert run(program, env=paths).stdout == run(build(manuals_program)).stdout != ""


def test_cmake_and_cpp_beside_another_rust_library(prefix, tmp_path):
    (tmp_path / "other.rs").write_text("""
        #[no_mangle] pub extern "C" fn llg_new_tokenizer() -> bool {
            std::panic::catch_unwind(|| panic!("the host's own")).is_err()
        }""")
    run("rustc", "--crate-type=staticlib", "other.rs", cwd=tmp_path)
    (tmp_path / "main.cpp").write_text("""
        #include <tokendraw.h>
        extern "C" bool llg_new_tokenizer();
        int main() { return td_model_new(0, 0, 0) == TD_OK || !llg_new_tokenizer(); }""")
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.19)
        project(host CXX)
        find_package(tokendraw REQUIRED)
        foreach(kind static shared)
            add_executable(${kind} main.cpp)
            target_compile_options(${kind} PRIVATE -std=c++17 -Wall -Wextra -pedantic -Werror)
            target_link_libraries(${kind} tokendraw::${kind} ${CMAKE_SOURCE_DIR}/libother.a)
        endforeach()""")
    run("cmake", "-S", tmp_path, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    # Our silence about panics does not reach the host's own Rust.
    for kind in ("static", "shared"):
        assert "the host's own" in run(tmp_path / kind).stderr


def test_a_batch_on_libllama(build, gguf, gguf_path):
    packages = sysconfig.get_path("purelib")
    flags = f"-isystem{packages}/include", f"-L{packages}/lib", f"-Wl,-rpath,{packages}/lib"
    program = build(
        ROOT / "examples" / "llama_batch.c", *flags, "-std=c11", "-lllama", sanitized=False
    )
    bodies = [
        {"prompt": "Once upon a time", "temperature": 0, "n_predict": 12},
        {"prompt": "Count:", "seed": 1, "top_k": 2, "json_schema": {"const": {"one": [1, 2, 3]}}},
        {"prompt": "a b", "seed": 2, "logit_bias": [[655, 9], [253, 9]], "n_predict": 30},
    ]
    wanted = [td.generate(gguf, **td.parse_request(body, "llamacpp").arguments) for body in bodies]
    found = run(program, gguf_path, *map(json.dumps, bodies)).stdout
    assert found == "".join(result.text + "\n" for result in wanted)

"""The help, near misses, and bad flags, none of which needs a model."""

import argparse
import re
import shlex
import sys
from pathlib import Path

import pytest
from helpers import run_python
from tokendraw._cli import make_parsers, settings

COMMANDS = make_parsers()[1]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_has_help_a_default_and_a_group(name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    parser = COMMANDS[name]
    entries = re.split(r"\n(?=  \S|\S)", parser.format_help())
    for group in parser._action_groups:
        for action in group._group_actions:
            if isinstance(action, argparse._HelpAction):
                continue
            assert group.title not in ("options", "positional arguments"), action.dest
            assert len(action.help.partition("(default")[0].split()) >= 3, action.dest
            if action.option_strings:
                start = f"  {action.option_strings[0]}[ ,\n]"
                [entry] = [entry for entry in entries if re.match(start, entry)]
                assert entry.count("(default: ") == 1 and "None" not in entry, entry


@pytest.mark.parametrize("name", ["generate", "chat", "explain"])
def test_every_field_of_the_settings_is_a_flag(name):
    assert settings.FIELDS.keys() <= vars(COMMANDS[name].parse_args([])).keys()
    text = " ".join(COMMANDS[name].format_help().split())
    assert "Don't Repeat Yourself" in text and "Exclude Top Choices" in text
    assert re.search(r"--dry-base X [^(]*\(default: 1.75\)", text)


def test_the_help_imports_no_runtime():
    code = """
import sys
from tokendraw._cli import make_parsers
[parser.format_help() for parser in make_parsers()[1].values()]
print(sorted({"torch", "transformers", "llama_cpp", "llguidance", "ray"} & sys.modules.keys()))
"""
    assert run_python(code) == "[]"


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("generate Hi --top_p 0.9", "--top-p"),
        ("generate --temp 0.5 Hi", "--temperature"),
        ("generate -p Hi --temp=0.5", "--temperature"),
        ("generate Hi --repetition-penalty 1.1", "--repeat-penalty"),
        ("chat --repetition_penalty 1.1", "--repeat-penalty"),
        ("generate Hi --max_new_tokens 4", "--max-tokens"),
        ("generate Hi --temprature 1", "--temperature"),
        ("generate Hi -temperature 1", "--temperature"),
        ("generate -f prompts.txt", "--prompts"),
        ("generate Hi --speculate oroboros", "ouroboros"),
        ("generate Hi --preset llama.cpp", "llamacpp"),
        ("generate Hi --dtype bf16", "bfloat16"),
        ("eval tasks --limt 3", "--limit"),
        ("genrate Hi", "generate"),
        ("ppl text", "perplexity"),
    ],
)
def test_a_near_miss_gets_a_suggestion(line, meant, without_loading):
    status, _, err = without_loading(*line.split())
    assert status == 2 and f"did you mean {meant}?" in err and err.count("\n") == 1


def test_a_far_miss_gets_none(without_loading):
    status, _, err = without_loading("generate", "Hi", "--zebra")
    assert status == 2 and "unknown flag --zebra" in err and "mean" not in err


def test_words_that_only_look_like_flags():
    parse = COMMANDS["generate"].parse_args
    found = parse(["-n8", "--top-k", "-1", "--stop=--end", "--", "--zebra"])
    assert (found.max_tokens, found.top_k, found.stop, found.text) == (8, -1, ["--end"], "--zebra")
    assert parse(["--list two things"]).text == "--list two things"


WRITING = [
    ("--top-p 2", "top_p must be from 0 to 1"),
    ("--order top_q", "top_q"),
    ("--speculate model", "needs a --draft-model"),
    ("--speculate ouroboros", "needs a --draft-model"),
    ("--rule block", "needs --speculate model"),
    ("--width 1025", "from 0 to 1024"),
    ("--stop ''", "stop"),
    ("--ban ''", "banned"),
    (f"--seed {2**64}", "--seed"),
    ("--dtype int3", "--dtype"),
    ("--device cdua", "cannot use the device"),
    ("--context-length 64", "--context-length is for"),
    ("-m model.gguf --device cpu", "--device is for"),
    ("-m ''", "empty"),
    ("-m missing.gguf", "no such model"),
    ("--draft-model ./missing", "no such model"),
    ("--regex '('", "cannot be used"),
    ("--json-schema '{'", "JSON"),
    ("--gbnf 'root ::= ('", "cannot be used"),
    ("--lark 'start: missing'", "cannot be used"),
    ("--after x", "needs a grammar"),
    ("--system \udcff", "UTF-8"),
    ("--preset-params {}", "needs a --preset"),
    ("--preset vllm --preset-params missing.json", "a JSON object or a file"),
    ("""--preset vllm --preset-params '{"top_p": }'""", "not valid JSON"),
    ("""--preset vllm --preset-params '{"bad_words": ["a"], "top_p": 0}'""", "top_p"),
    ("""--preset vllm --preset-params '{"bad_words": ["a"]}' --min-p 2""", "min_p"),
    ("""--preset openai --preset-params '{"mirostat": 2}'""", "cannot honour"),
    ("""--preset openai --preset-params '{"seed": "1"}'""", "seed must be"),
    ("""--preset openai --preset-params '{"stop": [1]}'""", "stop must be"),
    ("""--preset llamacpp --preset-params '{"n_predict": 1, "max_tokens": 2}'""", "disagree"),
    ("""--preset llamacpp --preset-params '{"grammar": "root ::= ("}'""", "cannot be used"),
]
BAD = [
    *[
        (f"{start} {flags}", message)
        for start in ("generate Hi", "generate --prompts text --output old", "chat")
        for flags, message in WRITING
    ],
    ("generate Hi --system S --no-chat-template", "--system needs"),
    ("generate --prompts text --system S --no-chat-template", "--system needs"),
    ("generate \udcff", "UTF-8"),
    ("generate Hi --prompts text", "not both"),
    ("generate Hi --layout lines", "need --prompts"),
    ("generate --prompts missing", "missing"),
    ("generate --prompts empty", "holds no prompts"),
    ("generate --prompts text --max-sequences 5000", "from 1 to 4096"),
    ("generate --prompts text --output text", "it is the input file"),
    ("generate Hi --prediction-file text --output text", "it is the input file"),
    ("generate Hi --prediction-file missing", "missing"),
    ("generate --prompts text --output missing/out", "cannot write"),
    ("generate --prompts text --output .", "cannot write"),
    ("generate Hi -m model.gguf --output model.gguf", "it is the input file"),
    ("explain Hi --system S --no-chat-template", "--system needs"),
    ("explain Hi --token ''", "--token"),
    ("explain Hi --min-p 2", "min_p"),
    ("perplexity missing", "missing"),
    ("perplexity empty", "holds no text"),
    ("perplexity text --window 4 --stride 5", "--stride must be at most"),
    ("perplexity text --window 0", "--window"),
    ("perplexity text -m model.gguf --context-length 8 --window 9", "--window must be at most"),
    (f"perplexity text --batch-tokens {2**40}", "--batch-tokens"),
    ("eval missing", "missing"),
    ("eval tasks --output tasks", "it is the input file"),
    ("eval tasks --actor-cpus 2", "need --actors"),
    ("eval tasks --dtype int3", "--dtype"),
    ("replay log --max-bytes 5", "max_bytes"),
    ("replay log --save missing/drafter", "cannot write"),
    ("bench --draft-model small", "needs a --model"),
    ("bench --rounds 2", "needs a --model"),
    ("bench -m name --vocab-size 9", "made-up rows"),
    ("bench -m name --temperature nan", "temperature"),
]


@pytest.mark.parametrize(("line", "message"), BAD, ids=ascii)
def test_a_bad_flag_fails_before_a_model_loads(line, message, without_loading):
    files = {"text": "Some text.\n", "empty": "\n", "old": "kept", "model.gguf": "GGUF"}
    files |= {"tasks": "0,The _ broke.,cup,shelf,1\n", "log": '{"prompt": "a", "response": "b"}'}
    for name, text in files.items():
        Path(name).write_text(text)
    status, out, err = without_loading(*shlex.split(line))
    assert status in (1, 2) and message in err and err.count("\n") == 1 and not out, err
    assert {name: Path(name).read_text() for name in files} == files


@pytest.mark.parametrize("name", ["generate", "explain"])
def test_no_prompt_is_bad_usage(name, without_loading, monkeypatch):
    status, _, err = without_loading(name, stdin="")
    assert status == 2 and "give a PROMPT" in err
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(sys.stdin, "read", lambda: pytest.fail("it waited for the terminal"))
    assert without_loading(name)[::2] == (2, err)


def test_a_flag_with_nothing_to_act_on_is_named(run, use, tiny):
    use(tiny)
    flags = "-n 1 --speculate off --draft-model ./missing --width 4 --ban-any-case --regex="
    status, _, err = run("generate", "Hi", *flags.split())
    assert status == 0 and err.count("no effect") == 4


def test_the_output_may_not_be_the_file_of_tools(without_loading, tmp_path):
    (tmp_path / "tools").write_text(tools := '[{"name": "f"}]')
    status, _, err = without_loading("generate", "Hi", "--tools", "tools", "--output", "tools")
    assert status and "it is the input file" in err and (tmp_path / "tools").read_text() == tools

"""The template is the oracle: the grammar takes the call that it writes, and the parser reads it.

Beside the templates here, it tries those of llama.cpp's source, once `scripts/test` has fetched
that, and those in any folders that TOKENDRAW_TEMPLATES lists.
"""

import os
import random
import re
from pathlib import Path

import pytest
import tokendraw as td
from helpers import LLAMA_CPP_SOURCE
from tools.scripted import (
    ASK,
    TEMPLATES,
    TOOLS,
    Pieces,
    calls_of,
    cut,
    each_call,
    say,
    template,
    tool,
)

FOLDERS = [LLAMA_CPP_SOURCE / "models" / "templates"]
FOLDERS += map(Path, filter(None, os.environ.get("TOKENDRAW_TEMPLATES", "").split(os.pathsep)))
FILES = {file.stem: file for folder in FOLDERS for file in sorted(folder.glob("*.jinja"))}
# How each of the four formats begins a call of `time`, told apart with no help from the library.
OPENINGS = re.compile(
    r'<tool_call>\n?\{"name": "time", "arguments"|(?<!:)<tool_call>\n<function=time>\n</function>'
    r'|\n\n\{"name": "time", "parameters"|\[TOOL_CALLS\]'
)
TEXTS = [
    "",
    "Oban",
    " two\nlines\n",
    'a "b" \\ c',
    "\xe9\u732b\U0001f9a9",
    "</tool_call>",
    "<parameter=x>",
    "{[1",
]


def random_value(dice, depth=0):
    """A schema, and a function that draws a value of it."""
    kind = dice.randrange(11 if depth < 2 else 9)
    if kind >= 9:
        inner, draw = random_value(dice, depth + 1)
        array = (
            {"type": "array", "items": inner},
            lambda: [draw() for _ in range(dice.randrange(3))],
        )
        return array if kind == 9 else random_object(dice, depth + 1)
    schema, values = [
        ({"type": "string"}, TEXTS),
        ({"type": "string", "pattern": "^[a-c]+$", "maxLength": 4}, ["a", "abca"]),
        ({"type": "integer", "minimum": -5}, [-5, 0, 123456]),
        ({"type": "number"}, [1.5, -2e-07, 3]),
        ({"type": "boolean"}, [True, False]),
        ({"enum": ["on", "only", "5 cm", 5, None]}, ["on", "only", "5 cm", 5, None]),
        ({"type": ["string", "null"]}, [None, "Nonesuch", "7"]),
        ({"anyOf": [{"type": "integer"}, {"type": "string"}, {"type": "array"}]}, [7, "7 up", [7]]),
        ({"type": "string", "format": "date"}, ["2031-02-28"]),
    ][kind]
    return schema, lambda: dice.choice(values)


def random_object(dice, depth=0):
    parts = {
        key: random_value(dice, depth) for key in ["a", "ab", "c_d"][: dice.randint(depth > 0, 3)]
    }
    required = [key for key in parts if dice.random() < 0.5]
    properties = {key: part[0] | {"description": "A part."} for key, part in parts.items()}

    def draw():
        return {
            key: each()
            for key, (_, each) in parts.items()
            if key in required or dice.random() < 0.6
        }

    return {"type": "object", "properties": properties, "required": required}, draw


def assistant(calls, content=""):
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    listed = [
        {"id": f"abcdefgh{n}", "type": "function", "function": f} for n, f in enumerate(functions)
    ]
    return {"role": "assistant", "content": content, "tool_calls": listed}


def check_round_trips(source, rounds):
    dice, writer, tried = random.Random(source), Pieces(chat_template=source), 0
    for _ in range(rounds):
        functions = {name: random_object(dice) for name in ("get", "get_all", "put-1")}
        tools = [tool(name, schema) for name, (schema, _) in functions.items()]
        names = dice.choices(
            list(functions), k=1 if '"parameters": ' in source else dice.randint(1, 3)
        )
        calls = [(name, functions[name][1]()) for name in names]
        try:
            whole = writer.apply_chat_template([*ASK, assistant(calls)], False, tools=tools)
        except ImportError:
            raise
        except Exception:
            continue  # Some templates cannot describe every schema.
        turn = whole.rpartition("Go.")[2]
        start = re.search(r'\s*(<tool_call>|\[TOOL_CALLS\]|\{"name")', turn).start()
        end = max(
            turn.rfind(last) + len(last) for last in ("</tool_call>", "}", "}]") if last in turn
        )
        text, thought = turn[start:end], dice.choice(["", "Hm."])
        prompt = writer.apply_chat_template(ASK, False, tools=tools, add_generation_prompt=True)
        if prompt.rstrip().endswith("<think>"):
            text = f"{thought}\n</think>\n\n{text}"
        elif thought and not prompt.rstrip().endswith("</think>"):
            text = f"<think>\n{thought}\n</think>\n\n{text}"
        else:
            thought = ""
        # A special token that is not of this format would be no text in a string.
        tags = dice.sample(["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "</think>"], 2)
        tags = [tag for tag in tags if tag != "</tool_call>" or "<tool_call>" in text] or ["[ARGS]"]
        parts = re.split(f"({'|'.join(map(re.escape, tags))})", text)
        pieces = [
            p for part in parts for p in ([part.encode()] if part in tags else cut(dice, part))
        ]
        tokenizer = Pieces(pieces, tags, source)
        script = [tokenizer.pieces.index(piece) for piece in pieces]
        choice = dice.choice(["auto", "required"])
        result = say(
            script,
            ASK,
            tokenizer=tokenizer,
            max_tokens=2000,
            tools=tools,
            tool_choice=choice,
            reasoning=True,
        )
        assert (result.text, result.finish_reason) == (text, "tool_calls")
        assert (result.reasoning, result.content, calls_of(result)) == (thought, "", calls)
        tried += 1
    assert tried > rounds // 4


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_format(name):
    check_round_trips(TEMPLATES[name], 60)


@pytest.mark.parametrize("name", FILES)
def test_a_real_template_is_served_or_refused_by_name(name):
    tokenizer = Pieces(chat_template=FILES[name].read_text("utf-8"))
    tokenizer.name_or_path = name
    try:
        tools = [tool("time", {"type": "object", "properties": {}})]
        text = tokenizer.apply_chat_template([*ASK, assistant([("time", {})])], False, tools=tools)
    except Exception:
        text = ""
    if OPENINGS.search(text.rpartition("Go.")[2]):
        check_round_trips(tokenizer.chat_template, 24)
    else:
        with pytest.raises(
            ValueError, match=f"template of {re.escape(name)} has none of the known"
        ):
            say("", tokenizer=tokenizer, tools=TOOLS)


@pytest.mark.parametrize(
    "calls",
    [
        "",
        each_call("<call>{{ f.name }}{{ f.arguments | tojson }}</call>"),
        "<calls>" + each_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
        each_call("<tool_call>{{ f.name }}<arg>{{ f.arguments | tojson }}</arg></tool_call>"),
        "{{ raise_exception('No calls.') }}",
    ],
)
def test_another_template_is_refused(calls):
    with pytest.raises(ValueError, match="template of Pieces has none of the known formats"):
        say("", tokenizer=Pieces(chat_template=template(calls)), tools=TOOLS)


def test_a_template_that_only_teaches_its_format_gets_the_calls_as_content():
    lesson = '<tool_call>\n{"name": <name>, "arguments": <object>}\n</tool_call>'
    tokenizer = Pieces(chat_template=lesson + template(""))
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oban"}}\n</tool_call>'
    assert calls_of(say(call, tokenizer=tokenizer, tools=TOOLS)) == [("weather", {"city": "Oban"})]
    ids = td.chat_tokens(
        tokenizer, [*ASK, assistant([("weather", {"city": "Oban"})], "So:")], tools=TOOLS
    )
    assert f"assistant\nSo:\n{call}<|end|>" in tokenizer.decode(ids)

"""What a request may ask of tool calls, and what it gets."""

import json
import pickle
import re

import pydantic
import pytest
import tokendraw as td
from helpers import GREEDY
from tools.scripted import ASK, TEMPLATES, TOOLS, Pieces, actor, calls_of, hermes, say, tool

OBAN, TIME = hermes("weather", city="Oban"), hermes("time")
XML = Pieces(chat_template=TEMPLATES["qwen-xml"])
LLAMA = Pieces(specials=["<|python_tag|>"], chat_template=TEMPLATES["llama3"])


def xml(**values):
    parts = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    return f"<tool_call>\n<function=f>\n{parts}</function>\n</tool_call>"


def test_prose_and_then_calls():
    result = say(f"Let me look.\n\n{OBAN}\n{TIME}", tools=TOOLS)
    assert (result.content, result.finish_reason) == ("Let me look.", "tool_calls")
    assert calls_of(result) == [("weather", {"city": "Oban"}), ("time", {})]
    assert [call.index for call in result.tool_calls] == [0, 1]
    assert result.text == f"Let me look.\n\n{OBAN}\n{TIME}"
    assert pickle.loads(pickle.dumps(result)) == result


def test_prose_alone_is_all_content():
    for text in ("a < b, <tool> and <tool_call \n", " <", ""):
        result = say(text, tools=TOOLS)
        assert (result.content, result.tool_calls, result.finish_reason) == (text, [], "stop")


def test_ids_differ_between_calls_and_turns_and_follow_the_seed():
    turns = [ASK, ASK, [*ASK, {"role": "assistant", "content": "So."}, *ASK]]
    first, again, later = (
        [c.id for c in say(TIME * 2, chat, tools=TOOLS).tool_calls] for chat in turns
    )
    assert first == again and len({*first, *later}) == 4
    assert all(len(each) == 9 and each.isalnum() for each in first)


@pytest.mark.parametrize(
    "script", [hermes("wether", city="x"), hermes("weather", days=0), "<tool_call>no"]
)
def test_a_call_that_is_begun_is_valid(script):
    ((name, arguments),) = calls_of(say(script, tools=TOOLS, parallel_tool_calls=False))
    assert (name, arguments) == ("time", {}) or (name == "weather" and "city" in arguments)


def test_tool_choice():
    assert len(say("No.", tools=TOOLS, tool_choice="required").tool_calls) == 1
    named = {"type": "function", "function": {"name": "time"}}
    assert calls_of(say(OBAN + TIME, tools=TOOLS, tool_choice=named)) == [("time", {})]
    assert len(say(TIME * 2, tools=TOOLS, parallel_tool_calls=False).tool_calls) == 1
    none = say("So " + TIME, tools=TOOLS, tool_choice="none")
    assert not none.tool_calls and "<tool_call>" not in none.text and none.content.startswith("So ")


def test_the_tools_reach_the_template():
    model = actor(Pieces(), "")
    td.generate(model, ASK, tools=TOOLS, tool_choice="none")
    assert model.prompts == [td.chat_tokens(model.tokenizer, ASK, tools=TOOLS)]
    assert json.dumps(TOOLS) in model.tokenizer.decode(model.prompts[0])


@pytest.mark.parametrize(
    ("tokenizer", "script"), [(Pieces(), f"Well.\n{OBAN}"), (XML, xml(city="Oban", days=3))]
)
def test_a_call_that_is_cut_off_is_reported_and_never_mended(tokenizer, script):
    tools = [*TOOLS, tool("f", TOOLS[0]["function"]["parameters"])]
    whole = say(script, tokenizer=tokenizer, tools=tools)
    for most in range(len(whole.tokens) - 1):
        part = say(script, tokenizer=tokenizer, tools=tools, max_tokens=most)
        assert part.finish_reason == "length" and whole.content.startswith(part.content.rstrip())
        for call in part.tool_calls:
            assert not call.complete and whole.tool_calls[0].arguments.startswith(call.arguments)
    assert len(part.tool_calls) == 1


def test_stops_and_bans_leave_the_format_and_the_schema_alone():
    script = "Hi\n" + hermes("weather", city="Oban", unit="celsius")
    words = ["tool", "name", "weather", "city", "cel", '"', "{"]
    assert say(script, tools=TOOLS, stop=[*words, "Oban"], banned_strings=words).text == script
    ((_, arguments),) = calls_of(say(script, tools=TOOLS, banned_strings="ban"))
    assert "ban" not in arguments["city"]
    stopped = say(script, tools=TOOLS, stop="i")
    assert (stopped.content, stopped.tool_calls, stopped.finish_reason) == ("H", [], "stop")


@pytest.mark.parametrize("tokenizer", [Pieces(), LLAMA])
def test_with_a_constraint_the_answer_fits_it_or_is_calls(tokenizer):
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    options = {"tokenizer": tokenizer, "tools": TOOLS, "constraint": td.grammar.json_schema(schema)}
    answer = say('{"name": "timely"}', **options)
    assert (answer.content, answer.finish_reason) == ('{"name": "timely"}', "stop")
    call = '{"name": "time", "parameters": {}}' if tokenizer is LLAMA else TIME
    assert calls_of(say(call, **options)) == [("time", {})]


def test_llama3_calls_only_at_the_start():
    call = '{"name": "time", "parameters": {}}'
    assert calls_of(say("<|python_tag|>" + call, tokenizer=LLAMA, tools=TOOLS)) == [("time", {})]
    for prose in ("As in " + call, '{"named": 1}'):
        assert say(prose, tokenizer=LLAMA, tools=TOOLS).content == prose


def test_a_name_allows_each_of_mistrals_layouts():
    listed = '[TOOL_CALLS][{"name": "time", "arguments": {}, "id": "abcdefgh1"}]'
    for script in (
        listed,
        "[TOOL_CALLS]time[ARGS]{}",
        "[TOOL_CALLS]time[CALL_ID]abcdefgh1[ARGS]{}",
    ):
        result = say(script, "Go.", tools=TOOLS, tool_format="mistral")
        assert (result.text, calls_of(result)) == (script, [("time", {})])


def test_a_format_of_ones_own():
    own = {"trigger": "<fn=", "call": "<fn=$name>$arguments</fn>", "separator": ";"}
    result = say(
        'So <fn=time>{}</fn>;<fn=weather>{"city": "</fn>"}</fn>', tools=TOOLS, tool_format=own
    )
    assert calls_of(result) == [("time", {}), ("weather", {"city": "</fn>"})]
    own["parameter"] = "<k>$key</k><v>$value</v>"
    result = say(
        "<fn=weather><k>city</k><v>Ayr</v><k>days</k><v>2</v></fn>", tools=TOOLS, tool_format=own
    )
    assert calls_of(result) == [("weather", {"city": "Ayr", "days": 2})]


class Node(pydantic.BaseModel):
    label: str | None = None
    size: int | None = pydantic.Field(None, ge=1)
    inner: list["Node"] = []
    parent: "Node | None" = None


@pytest.mark.parametrize(
    ("schema", "written", "read"),
    [
        (
            Node.model_json_schema(),
            {"label": "None", "size": "null", "inner": '[{"size": 2}]', "parent": '{"label": "a"}'},
            {"label": None, "size": None, "inner": [{"size": 2}], "parent": {"label": "a"}},
        ),
        (
            {"type": "object"},
            {"a": "true", "b c": "1.5", "d": "x"},
            {"a": True, "b c": 1.5, "d": "x"},
        ),
        (
            {"properties": {"a": {"type": "string"}}},
            {"a": "x</parameter>\n5"},
            {"a": "x</parameter>\n5"},
        ),
        ({"properties": {"a": {"type": "string", "maxLength": 4000}}}, {"a": "5"}, {"a": "5"}),
        ({"properties": {"a": {"type": ["integer", "string"]}}}, {"a": "5.5"}, {"a": "5.5"}),
        (
            {
                "properties": {
                    "a": {"anyOf": [{"minimum": 9, "type": "integer"}, {"type": "string"}]}
                }
            },
            {"a": "5"},
            {"a": "5"},
        ),
    ],
)
def test_a_value_with_no_quotes_is_read_by_its_schema(schema, written, read):
    assert calls_of(say(xml(**written), tokenizer=XML, tools=[tool("f", schema)])) == [("f", read)]


def test_forced_text_is_drafted(smol):
    model = actor(smol.tokenizer, hermes("weather", city="Oban"))
    options = {"tools": TOOLS, "tool_format": "hermes", "tool_choice": "required"}
    result = td.generate(model, "Go.", GREEDY, width=16, **options)
    assert calls_of(result) == [("weather", {"city": "Oban"})]
    assert result.stats.steps < 0.4 * result.stats.tokens


def test_a_batchs_outputs_have_the_pieces():
    model = actor(Pieces(), f"<think>Hm.</think>So.{OBAN}")
    batch, outputs = td.Batch(model.vocab_size, model.tokenizer), []
    batch.add(ASK, GREEDY, tools=TOOLS, reasoning=True)
    while len(batch):
        step = batch.propose()
        (feed,) = step.feed
        rows = model.forward(feed, range(-1, len(feed) - 1), [len(feed) - 1])
        model.keep(range(len(feed)))
        outputs += batch.verify(step, rows)
    first, *others = (call for output in outputs for call in output.tool_calls)
    assert (first.name, {(call.id, call.name) for call in others}) == ("weather", {("", "")})
    assert "".join(call.arguments for call in others) == '{"city": "Oban"}' and others[-1].complete
    assert [
        "".join(getattr(each, name) for each in outputs) for name in ("reasoning", "content")
    ] == ["Hm.", "So."]
    assert (sum(each.reasoning_tokens for each in outputs), outputs[-1].finish_reason) == (
        3,
        "tool_calls",
    )


UNIQUE = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"tools": TOOLS[0]}, TypeError, "tools must be a list"),
        ({"tools": [len]}, TypeError, "JSON cannot hold"),
        (
            {"tools": [{"type": "web_search"}]},
            ValueError,
            r'tools\[0\] must have the type "function"',
        ),
        ({"tools": [tool('a"b')]}, ValueError, "the name in tools"),
        ({"tools": TOOLS * 2}, ValueError, "two functions named weather"),
        ({"tools": [tool(f"f{n}") for n in range(513)]}, ValueError, "may hold 512"),
        ({"tools": [tool("f", {"type": "string"})]}, ValueError, "schema of an object"),
        (
            {"tools": [*TOOLS, tool("f", UNIQUE)]},
            ValueError,
            "tool f cannot be used: at #/properties/tags/uniqueItems",
        ),
        (
            {"tools": [tool("f", UNIQUE)], "tool_format": "qwen-xml"},
            ValueError,
            "tool f cannot be used: at #/properties/tags/",
        ),
        (
            {"tools": [tool("f", {"anyOf": [{}]})], "tool_format": "qwen-xml"},
            ValueError,
            "at #/anyOf",
        ),
        ({"tools": TOOLS, "tool_choice": "weather"}, ValueError, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": {"name": "tide"}}, ValueError, "not among the tools"),
        ({"tool_choice": "required"}, ValueError, "needs tools"),
        ({"tools": TOOLS, "parallel_tool_calls": "no"}, TypeError, "parallel_tool_calls"),
        ({"tools": TOOLS, "tool_format": "harmony"}, ValueError, "harmony"),
        ({"tools": TOOLS, "tool_format": {"call": "$name"}}, ValueError, "arguments"),
        (
            {"tools": TOOLS, "tool_format": {"call": "<$name>$arguments", "trigger": "["}},
            ValueError,
            "trigger",
        ),
        ({"tools": TOOLS, "tool_format": {"cal": ""}}, ValueError, "cal is no part"),
        ({"tools": TOOLS, "template": {"tools": TOOLS}}, ValueError, "twice"),
        ({"reasoning": "yes"}, TypeError, "reasoning"),
    ],
)
def test_bad_options_are_named(options, error, words):
    with pytest.raises(error, match=words):
        say("", **options)


def test_as_many_tools_as_the_limit_allows():
    tools = [tool(f"f{number}", TOOLS[0]["function"]["parameters"]) for number in range(512)]
    for name, script in (
        ("hermes", hermes("f511", city="x")),
        ("qwen-xml", xml(city="x").replace("=f>", "=f511>")),
    ):
        assert calls_of(say(script, "Go.", tools=tools, tool_format=name)) == [
            ("f511", {"city": "x"})
        ]


def may_write(text, schema):
    parameters = {"properties": {"a": {"type": "string"} | schema}, "required": ["a"]}
    options = {"tools": [tool("f", parameters)], "tool_choice": "required", "max_tokens": 90}
    return say(xml(a=text), tokenizer=XML, **options).text == xml(a=text)


@pytest.mark.parametrize(
    "pattern",
    ["(?i)^ab$", "(^a$)|(^b$)", "^$|^[ab]+", "(^|,)a", "^ab|b,$", "a(b|$)", "b", "^(a|b)"],
)
def test_a_bare_string_is_searched_for_its_pattern(pattern):
    for text in ("a", "b", "AB", "ab", "abX", "X,a", "Xb,", "Xa", "X"):
        assert may_write(text, {"pattern": pattern}) == bool(re.search(pattern, text)), text


def test_lengths_thin_a_bare_strings_enum():
    schema = {"enum": ["a", "ab", "abc"], "minLength": 2, "maxLength": 2}
    assert [text for text in schema["enum"] if may_write(text, schema)] == ["ab"]


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_allowed_tools_limit_the_calls():
    def called(script, choice):
        body = {"messages": ASK, "tools": TOOLS, "tool_choice": choice}
        choice = td.parse_request(body, "openai").arguments["tool_choice"]
        return [call.name for call in say(script, tools=TOOLS, tool_choice=choice).tool_calls]

    assert called("No.", allowed("auto", "time")) == called(TIME, allowed("auto")) == []
    assert called(f"{TIME}\n{TIME}", allowed("auto", "time")) == ["time", "time"]
    assert called(OBAN, allowed("auto", "time", "weather")) == ["weather"]
    assert set(called(OBAN, allowed("auto", "time"))) == {"time"}
    assert set(called("No.", allowed("required", "time"))) == {"time"}
    for choice, cause in [
        (allowed("auto", "tide"), "not among the tools"),
        (allowed("required"), "allows none"),
        (allowed("none", "time"), "mode of allowed_tools"),
        (allowed("auto", None), "must name a function"),
    ]:
        with pytest.raises(td.RequestError, match=cause):
            called("", choice)

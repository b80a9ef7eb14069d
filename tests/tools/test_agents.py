"""Real clients finish a loop of two tools on the example server, and the command calls tools."""

import json

import numpy as np
import openai
import pytest
import tokendraw as td
from test_server import serving
from tokendraw._cli import main
from tools.scripted import ASK, HERMES_CALLS, TOOLS, Pieces, hermes, template

CLOSED = "{% if enable_thinking is false %}<think></think>{% endif %}"


def agent_model():
    """It asks for the weather, then for the time, and then answers."""
    tokenizer = Pieces(["<think>", "</think>", "<tool_call>"], (), template(HERMES_CALLS, CLOSED))
    lines = [f"Looking.\n{hermes('weather', city='Oban')}", hermes("time"), "Rain at noon."]

    def row(tokens):
        before, _, said = tokenizer.decode(tokens).rpartition("<|turn|>assistant\n")
        thought = "<think></think>" if said.startswith("<think></think>") else "<think>Hm.</think>"
        rest = f"{thought}{lines[before.count('<|turn|>tool')]}<|end|>"[len(said) :]
        return 40 * np.eye(len(tokenizer), dtype=np.float32)[tokenizer.encode(rest or "<|end|>")[0]]

    return td.backends.from_function(row, len(tokenizer), tokenizer=tokenizer, eos_tokens=[256])


@pytest.fixture(scope="module")
def client():
    with serving(agent_model()) as client:
        yield client


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("thinks", [False, True])
def test_the_openai_client(client, is_streamed, thinks):
    messages, seen = list(ASK), []
    options = {"model": "m", "messages": messages, "tools": TOOLS}
    options["extra_body"] = {"chat_template_kwargs": {"enable_thinking": thinks}}
    for _ in range(3):
        if is_streamed:
            with client.chat.completions.stream(
                **options, stream_options={"include_usage": True}
            ) as stream:
                reply = stream.get_final_completion()
        else:
            reply = client.chat.completions.create(**options)
        message, details = reply.choices[0].message, reply.usage.completion_tokens_details
        assert getattr(message, "reasoning_content", None) == ("Hm." if thinks else None)
        assert (details and details.reasoning_tokens) == (3 if thinks else None)
        calls = message.tool_calls or []
        functions = [(call.function.name, call.function.arguments) for call in calls]
        seen.append((message.content or "", functions, reply.choices[0].finish_reason))
        messages.append(message)
        messages += [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in calls]
    assert seen == [
        ("Looking.", [("weather", '{"city": "Oban"}')], "tool_calls"),
        ("", [("time", "{}")], "tool_calls"),
        ("Rain at noon.", [], "stop"),
    ]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_pydantic_ai(client, is_streamed):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider, used = OpenAIProvider(base_url=str(client.base_url), api_key="none"), []
    agent = Agent(OpenAIChatModel("m", provider=provider))

    @agent.tool_plain
    def weather(city: str) -> str:
        used.append(city)
        return "Rain."

    @agent.tool_plain
    def time() -> str:
        used.append("time")
        return "Noon."

    async def drain(_, events):
        async for _ in events:
            pass

    result = agent.run_sync("Go.", event_stream_handler=drain if is_streamed else None)
    assert (result.output, used) == ("Rain at noon.", ["Oban", "time"])


def test_a_call_that_is_cut_off_has_the_reason_length(client):
    (choice,) = client.chat.completions.create(
        model="m", messages=ASK, tools=TOOLS, max_tokens=61
    ).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.arguments) == ("length", '{"city": "Ob')


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "custom"}]}, "tools"),
        (
            {"tools": [{"function": {"name": "f", "parameters": {"not": {"required": ["a"]}}}}]},
            "tools",
        ),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "tide"}}},
            "tool_choice",
        ),
        ({"tool_choice": "required"}, "tool_choice"),
    ],
)
def test_bad_tools_get_a_400_that_names_the_key(client, fields, param):
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(model="m", messages=ASK, extra_body=fields)
    assert raised.value.param == param


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(
            "tokendraw._cli.models.open_with_draft", lambda _: (agent_model(), None)
        )
        main(["generate", *map(str, arguments)])
        return capsys.readouterr()

    return run


def test_the_command_streams_thinking_content_and_calls_apart(command, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS), encoding="utf-8-sig")
    out, err = command("Go.", "--tools", tmp_path / "tools.json")
    assert (
        out == 'Looking.\n{"name": "weather", "arguments": {"city": "Oban"}}\n'
        and err.startswith("Hm.\n")
    )
    flags = "--tool-choice", "time", "--chat-template-kwargs", '{"enable_thinking": false}'
    out, err = command("Go.", "--tools", json.dumps(TOOLS), *flags)
    assert json.loads(out) == {"name": "time", "arguments": {}} and "Hm." not in err


def test_the_commands_records_have_the_message(command, tmp_path):
    body = {"messages": ASK, "tools": TOOLS}
    quiet = body | {"chat_template_kwargs": {"enable_thinking": False}}
    lines = [body, quiet, {"custom_id": "a", "body": body}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    records = list(map(json.loads, command("--prompts", tmp_path / "in.jsonl").out.splitlines()))
    assert [record.get("reasoning_content") for record in records] == ["Hm.", None, "Hm."]
    for record in records:
        assert (record["content"], record["finish_reason"]) == ("Looking.", "tool_calls")
        assert record["tool_calls"][0]["function"] == {
            "name": "weather",
            "arguments": '{"city": "Oban"}',
        }
        assert "extra" not in record


@pytest.mark.parametrize("is_batch_api", [False, True])
@pytest.mark.parametrize(
    ("fields", "flags", "names"),
    [
        ({"tool_choice": "none"}, (), []),
        ({"tools": TOOLS, "tool_choice": "auto"}, ("--tool-choice", "time"), ["weather"]),
    ],
)
def test_a_records_tool_choice_replaces_the_flag(
    command, tmp_path, is_batch_api, fields, flags, names
):
    body = {"messages": ASK} | fields
    line = {"custom_id": "a", "body": body} if is_batch_api else body
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    shown = command("--prompts", tmp_path / "in.jsonl", "--tools", json.dumps(TOOLS), *flags)
    calls = json.loads(shown.out).get("tool_calls", [])
    assert [call["function"]["name"] for call in calls] == names

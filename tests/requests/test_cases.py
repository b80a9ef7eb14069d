"""The cases that `rust/core/tests/request.rs` runs too, and what only Python can pass."""

import dataclasses
import itertools
import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import tokendraw as td
from helpers import ROOT
from tokendraw import _native

CASES = list(map(json.loads, (Path(__file__).parent / "cases.jsonl").read_text().splitlines()))
PIECES = ["a", "b", "c", " ", "ab", "<end>"]


class Letters:
    def encode(self, text, add_special_tokens=True):
        return [PIECES.index(letter) if letter in PIECES else 0 for letter in text]

    def decode(self, tokens):
        return "".join(PIECES[token] for token in tokens)

    def token_bytes(self):
        return [piece.encode() for piece in PIECES]


def run(case, body):
    try:
        parsed = td.parse_request(
            body, case["dialect"], tokenizer=Letters(), defaults=case.get("defaults")
        )
    except td.RequestError as error:
        return {"param": error.param}
    batch, outputs, start = td.Batch(6, Letters(), [5], context_length=24), [], None
    batch.add(**parsed.arguments)
    while len(batch):
        step = batch.propose()
        position = step.keep[0] + len(step.feed[0])
        start = start or position
        row = case["rows"][min(position - start, len(case["rows"]) - 1)]
        outputs += batch.verify(step, np.array([row], np.float32))
    return {
        "tokens": [token for output in outputs for token in output.tokens],
        "text": "".join(output.text for output in outputs),
        "finish_reason": outputs[-1].finish_reason,
        "unread": parsed.unread,
    }


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_case_as_a_dict_and_as_json(case):
    wanted = {
        key: case[key] for key in case.keys() - {"name", "dialect", "body", "rows", "defaults"}
    }
    for body in (case["body"], json.dumps(case["body"]), json.dumps(case["body"]).encode()):
        found = run(case, body)
        assert {key: found.get(key, "missing") for key in wanted} == wanted


def test_what_a_body_asks_beside_its_arguments():
    body = {"prompt": ["a", "b"], "n": 3, "stream": True, "stream_options": {"include_usage": True}}
    parsed = td.parse_request(body, "openai")
    assert (parsed.prompts, parsed.n, parsed.stream, parsed.include_usage) == (["a", "b"], 3, 1, 1)
    assert parsed.arguments == {"settings": td.Settings.from_openai({}), "max_tokens": 16}


def test_dry_needs_only_the_tokenizers_bytes():
    body = {"prompt": "abab", "temperature": 0, "dry_multiplier": 9, "max_tokens": 1}
    case = {"dialect": "tokendraw", "rows": [[1, 0, 0.5, 0, 0, 0]]}
    assert run(case, body)["text"] == "c"
    assert run(case, body | {"dry_breakers": ["b"]})["text"] == "a"


def test_template_arguments_come_from_a_body():
    chat = {"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": "none"}
    parsed = td.parse_request(chat | {"chat_template_kwargs": {"style": "brief"}}, "llamacpp")
    assert parsed.arguments["template"] == {"style": "brief", "enable_thinking": False}


@pytest.mark.parametrize("body", ["{", b"\xff", "[" * 1000, " " * 2**22 + "{}", None, 3])
def test_what_is_no_body(body):
    with pytest.raises(td.RequestError, match="the body") as caught:
        td.parse_request(body, "openai")
    assert caught.value.param is None


def test_a_value_that_no_json_could_hold_names_its_key():
    cycle = []
    cycle.append(cycle)
    for key, value in [
        ("stop", cycle),
        ("stop", "\ud800"),
        ("stop_token_ids", itertools.count()),
        ("temperature", object()),
        ("json_schema", {"enum": [object()]}),
    ]:
        with pytest.raises(td.RequestError) as caught:
            td.parse_request({key: value}, "vllm")
        assert caught.value.param == key


@pytest.mark.parametrize("defaults", ["generation_config.json", {"temperature": "hot"}])
def test_bad_defaults_are_not_the_clients_fault(defaults):
    with pytest.raises(ValueError, match="defaults cannot be used") as caught:
        td.parse_request({"prompt": "a"}, "openai", defaults=defaults)
    assert not isinstance(caught.value, td.RequestError)


def test_an_empty_list_of_choices_is_refused():
    with pytest.raises(td.RequestError, match="guided_choice is not valid"):
        td.parse_request({"guided_choice": []}, "vllm")


def test_a_refused_name_points_to_the_dialects_own():
    with pytest.raises(td.RequestError, match="give repetition_penalty"):
        td.parse_request({"repeat_penalty": 1.2}, "openai")


def test_python_has_each_of_the_cores_settings():
    ours = {field.name: field.default for field in dataclasses.fields(td.Settings)}
    assert ours == {name: default for name, *_, default in _native.setting_fields()}


def test_the_manual_has_each_key_with_its_meaning_and_dialects():
    page = (ROOT / "docs" / "requests.md").read_text("utf-8").partition("## Keys")[2]
    everyone, shown = ["openai", "vllm", "llamacpp", "transformers", "tokendraw"], []
    for keys, meaning, dialects in re.findall(r"(?m)^\| (`.*?) \| (.*?) \| (.*?) \|$", page):
        readers = {"All": everyone, "None": []}.get(dialects, dialects.split(", "))
        for key in re.findall("`(.*?)`", keys):
            shown.append((key, key if meaning == "Itself" else meaning.strip("`"), readers))
    assert sorted(shown) == sorted(_native.request_keys())


def test_what_llamacpp_alone_does():
    def arguments(dialect="llamacpp", **body):
        return td.parse_request(body, dialect).arguments

    assert arguments(temperature=-1, dynatemp_range=1.5)["settings"].temperature == 0
    assert [arguments(each, logprobs=True)["logprobs"] for each in ("llamacpp", "openai")] == [
        20,
        0,
    ]
    assert arguments(logprobs=True, top_logprobs=0)["logprobs"] == 0
    schema = {"json_schema": {"type": "integer"}}
    both = arguments(**schema, response_format={"type": "json_object"})
    assert pickle.dumps(both["constraint"]) == pickle.dumps(arguments(**schema)["constraint"])

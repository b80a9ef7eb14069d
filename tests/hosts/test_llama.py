"""`hosts.llamacpp.Llama` beside the class that it replaces."""

import json
import pickle

import llama_cpp
import numpy as np
import pytest
import tokendraw as td
from tokendraw.hosts.llamacpp import DraftModel, Llama

PROMPT = "Once upon a time, a time, a time"
CHAT = [{"role": "user", "content": "Name a colour."}]


@pytest.fixture(scope="module")
def ours(gguf_path):
    return Llama(str(gguf_path), verbose=False, logits_all=True)


@pytest.fixture(scope="module")
def stock(gguf_path):
    return llama_cpp.Llama(str(gguf_path), verbose=False, logits_all=True)


def text(reply):
    if isinstance(reply, dict):
        choice = reply["choices"][0]
        return choice["text"] if "text" in choice else choice["message"]["content"]
    choices = [chunk["choices"][0] for chunk in reply]
    return "".join(
        each.get("text") or each.get("delta", {}).get("content") or "" for each in choices
    )


def last_is_best(ids, scores):
    scores[ids[-3]] += 50
    return scores


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repeat_penalty": 1.5, "frequency_penalty": 0.5, "logit_bias": {"655": 0.6}},
        {"grammar": llama_cpp.LlamaGrammar.from_string('root ::= "ab" [0-9]{3} ("," [x-z]+)*')},
        {"logits_processor": llama_cpp.LogitsProcessorList([last_is_best])},
    ],
)
def test_greedy_texts_are_stocks(ours, stock, options):
    texts = [text(each(PROMPT, temperature=0, max_tokens=20, **options)) for each in (ours, stock)]
    assert texts[0] == texts[1] != ""


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({}, {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}),
        ({"temperature": -1}, {}),
        ({"mirostat_mode": 2, "mirostat_tau": 3}, {"mirostat": 2, "mirostat_tau": 3}),
    ],
)
def test_a_seed_gives_generates_text(ours, gguf, options, fields):
    order = ["top_k", "top_p", "min_p", "temperature"]
    wanted = td.generate(gguf, PROMPT, td.Settings(**fields, order=order), 7, 12, "off").text
    assert text(ours(PROMPT, seed=7, max_tokens=12, **options)) == wanted
    assert text(ours(PROMPT, seed=7, max_tokens=12, stream=True, **options)) == wanted
    assert text(ours(PROMPT, seed=8, max_tokens=12, **options)) != wanted


def test_logprobs_are_stocks_and_need_no_stored_rows(stock, gguf_path):
    lean = Llama(str(gguf_path), verbose=False)
    options = {"temperature": 0, "max_tokens": 6, "logprobs": 3, "logit_bias": {655: 0.3}}
    found, wanted = (each(PROMPT, **options)["choices"][0]["logprobs"] for each in (lean, stock))
    assert (found["tokens"], found["text_offset"]) == (wanted["tokens"], wanted["text_offset"])
    assert found["token_logprobs"] == pytest.approx(wanted["token_logprobs"], abs=1e-3)
    for top, wanted_top in zip(found["top_logprobs"], wanted["top_logprobs"], strict=True):
        assert top == pytest.approx(wanted_top, abs=1e-3)
    streamed = [chunk["choices"][0]["logprobs"] for chunk in lean(PROMPT, stream=True, **options)]
    assert [token for each in streamed if each for token in each["tokens"]] == found["tokens"]
    chat = lean.create_chat_completion(CHAT, max_tokens=2, logprobs=True, top_logprobs=2)
    assert len(chat["choices"][0]["logprobs"]["content"]) == 2


def test_an_echo_has_the_prompts_logprobs(ours):
    reply = ours(PROMPT, max_tokens=1, logprobs=1, echo=True)["choices"][0]["logprobs"]
    assert "".join(reply["tokens"]).startswith(PROMPT)


def test_settings_count_for_their_own_call_alone(ours, gguf_path):
    only = td.Settings(logit_bias={ours.tokenize(b" time")[0]: 100})
    streams = [
        ours(PROMPT, max_tokens=3, stream=True, settings=only),
        ours.create_chat_completion(CHAT, max_tokens=3, stream=True, settings=only),
    ]
    assert text(ours(PROMPT, max_tokens=3, seed=1)) != " time" * 3
    assert [text(stream) for stream in streams] == [" time" * 3] * 2
    copy = pickle.loads(pickle.dumps(Llama(str(gguf_path), verbose=False, settings=only)))
    assert text(copy(PROMPT, max_tokens=3)) == " time" * 3
    with pytest.raises(TypeError, match=r"settings must be a tokendraw\.Settings"):
        ours(PROMPT, settings={"top_k": 1})


def test_dry_and_loops_come_from_settings(ours):
    options = {"temperature": 0, "max_tokens": 12, "logit_bias": {ours.tokenize(b" time")[0]: 30}}
    assert text(ours(PROMPT, **options)) == " time" * 12
    assert text(ours(PROMPT, settings=td.Settings(dry_multiplier=2), **options)) != " time" * 12
    assert text(ours(PROMPT, settings=td.Settings(loop_repeats=4), **options)) == " time" * 4


def test_a_bias_and_a_processor_both_apply(ours):
    def ban(ids, scores):
        return np.where(np.arange(len(scores)) == 655, -np.inf, scores)

    options = {"logit_bias": {655: 99, 253: 50}, "logits_processor": [ban]}
    assert text(ours(PROMPT, max_tokens=1, **options)) == ours.detokenize([253]).decode()


def test_a_chat_fits_its_schema(ours):
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    form = {"type": "json_object", "schema": schema}
    reply = ours.create_chat_completion(CHAT, response_format=form, seed=1, max_tokens=60)
    assert type(json.loads(text(reply))["a"]) is bool
    assert text(ours(PROMPT, grammar=td.grammar.choice(["yes", "no"]))) in ("yes", "no")


def test_drafts_change_no_text(ours, gguf_path):
    drafted = Llama(str(gguf_path), verbose=False, draft_model=DraftModel(min_probability=0))
    options = {"seed": 3, "max_tokens": 40, "top_k": 2, "logit_bias": {655: 5, 253: 5}}
    assert text(drafted(PROMPT, **options)) == text(ours(PROMPT, **options))


def test_errors_reach_the_caller(ours):
    with pytest.raises(ValueError, match="grammar"):
        ours(PROMPT, grammar=llama_cpp.LlamaGrammar.from_string("root ::= missing"))
    with pytest.raises(TypeError, match="LlamaGrammar or a tokendraw grammar, got str"):
        ours(PROMPT, grammar='root ::= "a"')
    with pytest.raises(ZeroDivisionError):
        ours(PROMPT, logits_processor=[lambda ids, scores: 1 / 0])
    assert text(ours(PROMPT, max_tokens=2))


def test_a_loop_of_eval_and_sample(stock, gguf_path):
    fresh, tokens = Llama(str(gguf_path), verbose=False), stock.tokenize(PROMPT.encode())
    fresh.eval(tokens)
    assert fresh.sample(temp=0) == next(stock.generate(tokens, temp=0))


def test_a_greedy_call_ignores_typical_p(ours, stock):
    def one_above_many(_, scores):
        scores[:] = -np.inf
        scores[1000:1021] = np.linspace(1, 0.98, 21)
        scores[1000] = 2
        return scores

    options = {"temperature": 0, "typical_p": 0.8, "max_tokens": 2}
    options["logits_processor"] = llama_cpp.LogitsProcessorList([one_above_many])
    assert text(ours(PROMPT, **options)) == text(stock(PROMPT, **options))


def test_the_places_of_an_image_hold_valid_ids(gguf_path, monkeypatch):
    start = llama_cpp.Llama.__init__

    def start_on_used_memory(self, *arguments, **options):
        start(self, *arguments, **options)
        self.input_ids.fill(-5)

    monkeypatch.setattr(llama_cpp.Llama, "__init__", start_on_used_memory)
    assert not Llama(str(gguf_path), verbose=False).input_ids.any()

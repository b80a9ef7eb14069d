"""Our llama-server beside the stock one. `scripts/test llama-server` builds both and runs these."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import openai
import pytest
import tokendraw as td
from helpers import LLAMA_CPP_SOURCE
from llama_binary.servers import BINARIES, TAGS, serving, write_fast_model
from scipy import stats

pytestmark = pytest.mark.skipif(
    not os.environ.get("TOKENDRAW_LLAMA_SERVER"), reason="for `scripts/test llama-server`"
)
TEMPLATES = LLAMA_CPP_SOURCE / "models" / "templates"
# With a float32 cache and head, the logits do not depend on the size of a draft.
EXACT = "--ctx-size", 4096, "--flash-attn", "off", "-ctk", "f32", "-ctv", "f32"
PROMPT = "The cat sat on the mat. The cat sat on the hat. The cat sat on"
CHAT = [{"role": "user", "content": "Will it rain?"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "note": {"type": "string", "maxLength": 9}},
    "required": ["city", "note"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "rain", "description": "", "parameters": SCHEMA}}
]
OPEN = {"top_k": 0, "top_p": 1, "min_p": 0}
CHAINS = [
    {},
    OPEN | {"top_p": 0.6, "temperature": 1.2},
    OPEN | {"typical_p": 0.3},
    OPEN | {"top_n_sigma": 0.7, "temperature": 2},
    {"top_p": 0, "min_p": 0.9, "min_keep": 4},
    {"xtc_probability": 1, "xtc_threshold": 0.03},
    {"dynatemp_range": 0.5, "dynatemp_exponent": 2},
    {"samplers": ["temperature", "min_p", "top_k"], "temperature": 1.7, "top_k": 9},
    {
        "logit_bias": [[" the", 22], [" the", 1.5], [" mat", 21], [" hat", False]],
        "repeat_penalty": 1.1,
    },
    {"logit_bias": [[" the", 24]], "frequency_penalty": 0.7, "presence_penalty": -0.4},
    {"logit_bias": [[" the", 30]], "dry_multiplier": 0.8, "dry_sequence_breakers": [". T"]},
    {"logit_bias": [[" the", 30]], "dry_multiplier": 2, "dry_penalty_last_n": 13},
    {"dry_multiplier": -20, "dry_allowed_length": 0},
    {"mirostat": 2, "mirostat_tau": 3},
    {"samplers": ["top_k", "adaptive_p"], "adaptive_target": -1},
    {"temperature": -1, "ignore_eos": True},
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tags = {"qwen35": TAGS, "llama-spm": (), "gpt-2": ()}
    return {name: write_fast_model(folder / name, name, False, tags[name]) for name in tags}


@pytest.fixture(scope="module", params=["qwen35", "llama-spm"])
def model(request, models):
    return models[request.param]


def both(stack, model, *flags):
    return [stack.enter_context(serving(which, model, *EXACT, *flags)) for which in BINARIES]


@pytest.fixture(scope="module")
def servers(model):
    with ExitStack() as stack:
        yield both(stack, model, "--parallel", 2)


@pytest.fixture
def pair(servers):
    """Both servers, for a test in which ours must never go to the stock sampler."""
    before = servers[0].fallbacks()
    yield servers
    assert servers[0].fallbacks() == before


def outcome(reply):
    """Its status and its text."""
    answer = reply.json()
    if "choices" in answer:
        message = answer["choices"][0]["message"]
        return reply.status_code, message | {
            "tool_calls": [c["function"] for c in message.get("tool_calls", ())]
        }
    return reply.status_code, answer.get("content")


@pytest.mark.parametrize("chain", CHAINS, ids=range(len(CHAINS)))
def test_the_distribution_is_stocks(pair, chain):
    body = {"prompt": PROMPT, "n_predict": 1, "n_probs": 400, "post_sampling_probs": True} | chain
    replies = [server.complete(**body)["completion_probabilities"][0] for server in pair]
    ours, stock = ({each["id"]: each["prob"] for each in reply["top_probs"]} for reply in replies)
    assert ours == pytest.approx(stock, rel=2e-3) and replies[0]["prob"] == ours[replies[0]["id"]]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"logit_bias": [[" the", 30], [" cat", 29]], "repeat_penalty": 1.3, "dry_multiplier": 0.9},
        {"json_schema": SCHEMA},
        {"grammar": 'root ::= ([a-f] | "\u732b"){60} "." [^a-z]{3}'},
    ],
    ids=range(4),
)
def test_greedy_texts_and_logprobs_are_stocks(pair, fields):
    body = {"prompt": PROMPT, "n_predict": 48, "temperature": 0, "n_probs": 5} | fields
    ours, stock = (server.complete(**body) for server in pair)
    assert ours["tokens"] == stock["tokens"] and len(ours["tokens"]) > 9
    for own, other in zip(*(r["completion_probabilities"] for r in (ours, stock)), strict=True):
        entries, others = ([each, *each["top_logprobs"]] for each in (own, other))
        assert [each["id"] for each in entries] == [each["id"] for each in others]
        assert [e["logprob"] for e in entries] == pytest.approx(
            [e["logprob"] for e in others], abs=2e-3
        )


@pytest.mark.parametrize(
    "chain", [*CHAINS[:-1], {"grammar": "root ::= [a-m ]+"}], ids=range(len(CHAINS))
)
def test_a_seed_gives_the_wheels_tokens(pair, wheel, chain):
    body = {"prompt": PROMPT, "n_predict": 24, "seed": 11} | chain
    parsed = td.parse_request(body, "llamacpp", tokenizer=wheel.tokenizer)
    assert pair[0].complete(**body)["tokens"] == td.generate(wheel, **parsed.arguments).tokens


@pytest.fixture(scope="module")
def wheel(model):
    return td.load(model)


def test_requests_with_no_seed_differ_and_so_do_choices(pair):
    body = {"prompt": PROMPT, "n_predict": 16}
    assert pair[0].complete(**body)["tokens"] != pair[0].complete(**body)["tokens"]
    first, second = pair[0].complete(**body, seed=1, n_cmpl=2)
    assert first["tokens"] != second["tokens"]


@pytest.mark.parametrize(
    "flags",
    [
        (
            "--spec-type",
            "ngram-simple",
            "--spec-ngram-simple-size-n",
            2,
            "--spec-ngram-simple-size-m",
            4,
        ),
        ("--spec-type", "draft-simple", "--spec-draft-n-max", 4, "--model-draft"),
    ],
    ids=["n-grams", "a draft model"],
)
def test_drafts_change_no_seeded_text(pair, model, flags):
    few = {"logit_bias": [[" the", 40], [" cat", 40], [" sat", 40]], "temperature": 4}
    flags += (model,) * (flags[-1] == "--model-draft")
    with serving("ours", model, *EXACT, *flags) as drafting:
        drafted = accepted = 0
        rules = {"grammar": 'root ::= (" the" " cat"?){99}'}
        for fields in ({"temperature": 0.4}, few, few | {"mirostat": 2}, few | rules):
            body = {"prompt": PROMPT, "n_predict": 80, "seed": 5} | fields
            reply = drafting.complete(**body)
            assert reply["tokens"] == pair[0].complete(**body)["tokens"]
            drafted += reply["timings"].get("draft_n", 0)
            accepted += reply["timings"].get("draft_n_accepted", 0)
        assert 5 < accepted < drafted and not drafting.fallbacks()


@pytest.mark.parametrize("is_seeded", [True, False])
def test_sampled_drafts_keep_the_distribution(models, is_seeded):
    model, flags = models["llama-spm"], ("--spec-type", "draft-simple", "--spec-draft-sampling")
    # The first token is sure. The second is drafted from another distribution than the target's.
    body = {
        "prompt": PROMPT,
        "n_predict": 3,
        "temperature": 1.5,
        "top_k": 6,
        "top_p": 1,
        "min_p": 0,
    }
    with serving("ours", model, *EXACT, *flags, "probabilistic", "--model-draft", model) as server:
        first = server.post("/tokenize", content=PROMPT + " the", add_special=True).json()["tokens"]
        exact = server.complete(
            **body | {"prompt": first, "n_probs": 6, "post_sampling_probs": True}
        )
        top = exact["completion_probabilities"][0]["top_probs"]
        body["grammar"] = f"root ::= <[{first[-1]}]> .*"
        replies = [server.complete(**body, seed=seed if is_seeded else -1) for seed in range(600)]
        assert 200 < sum(reply["timings"]["draft_n_accepted"] for reply in replies) < 580
        assert not server.fallbacks()
    counts = [sum(reply["tokens"][1] == each["id"] for reply in replies) for each in top]
    wanted = np.array([each["prob"] for each in top])
    # Unseeded counts differ in every run, so they must never fail by chance.
    least = 1e-3 if is_seeded else 1e-9
    assert (
        sum(counts) == 600 and stats.chisquare(counts, 600 * wanted / wanted.sum()).pvalue > least
    )


@pytest.mark.parametrize(
    ("kind", "value", "start"),
    [
        (1, "s ", '"s "'),
        (2, "[a-z](?=e)(e[a-z])", '"e"'),
        (2, "^[^z]*(a.)$", '"a"'),
        (3, ".*(n.)", '"n"'),
    ],
)
def test_a_lazy_grammar_starts_where_stocks_does(pair, kind, value, start):
    body = {"temperature": 0, "n_predict": 90, "grammar_lazy": True}
    body["grammar"] = f"root ::= {start} [^0-9]{{0,24}} [0-9]{{3}}"
    body["grammar_triggers"] = [{"type": kind, "value": value}]
    ended = 0
    for prompt in ("One", "Two", "Three", "Four"):
        ours, stock = (
            outcome(server.post("/completion", prompt=prompt, **body)) for server in pair
        )
        assert ours == stock
        ended += ours[0] == 200 and ours[1][-3:].isdigit()
    assert ended > 0


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"samplers": ["top_k", "infill"]}, "infill"),
        ({"samplers": ["top_k", "temperature", "top_k"]}, "top_k"),
        ({"backend_sampling": True}, "backend_sampling"),
        ({"temperature": 1e39}, "temperature is not finite"),
        ({"dry_multiplier": 1, "dry_sequence_breakers": ["x" * 99]}, "breaker"),
    ],
)
def test_what_we_cannot_serve_gets_stocks_answer(servers, fields, cause):
    body, before = {"prompt": PROMPT, "n_predict": 12, "seed": 3} | fields, servers[0].fallbacks()
    ours, stock = (server.complete(**body)["tokens"] for server in servers)
    (line,) = servers[0].fallbacks()[len(before) :]
    assert ours == stock and cause in line


@pytest.mark.parametrize(
    "fields",
    [
        {"grammar": "root ::= missing"},
        {"grammar": 'root ::= root "a"'},
        {"grammar": "root ::= [a-z]+", "ignore_eos": True},
        {"repeat_penalty": 0},
        {
            "grammar": "root ::= .",
            "grammar_lazy": True,
            "grammar_triggers": [{"type": 2, "value": "("}],
        },
    ],
    ids=range(5),
)
def test_what_stock_refuses_gets_its_error(pair, fields):
    ours, stock = (
        server.post("/completion", prompt=PROMPT, n_predict=4, **fields) for server in pair
    )
    assert (ours.status_code, ours.json()) == (400, stock.json())


def test_a_request_that_moves_to_stock_in_mid_text_keeps_its_grammar(servers):
    """Once the grammar's letters are written, it allows only a token that is banned."""
    banned = servers[0].post("/tokenize", content="a cat").json()["tokens"][-1]
    body = {"prompt": PROMPT, "n_predict": 9, "temperature": 0, "logit_bias": [[banned, False]]}
    body["grammar"], before = f"root ::= [a-c]{{3}} <[{banned}]>", len(servers[0].fallbacks())
    ours, stock = (outcome(server.post("/completion", **body)) for server in servers)
    assert ours == stock and len(servers[0].fallbacks()) == before + 1


@pytest.fixture(scope="module")
def thinkers(models):
    with ExitStack() as stack:
        flags = "--chat-template-file", TEMPLATES / "Qwen3.5-4B.jinja"
        ours, stock = both(stack, models["qwen35"], *flags)
        yield ours, stock
        assert not ours.fallbacks()


@pytest.mark.parametrize("budget", [2, 5])
def test_a_reasoning_budget_is_stocks(thinkers, budget):
    body = {"messages": CHAT, "temperature": 0, "max_tokens": 20, "cache_prompt": False}
    body |= {"reasoning_budget_tokens": budget, "reasoning_budget_message": " Enough."}
    ours, stock = (outcome(server.post("/v1/chat/completions", **body)) for server in thinkers)
    assert ours == stock and ours[1]["reasoning_content"].endswith("Enough.") and ours[1]["content"]


def test_a_client_ends_the_thinking_in_mid_stream(thinkers):
    body = {"messages": CHAT, "max_tokens": 2000, "stream": True, "reasoning_control": True}
    with thinkers[0].client.stream("POST", "/v1/chat/completions", json=body) as reply:
        events = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))
        order = {"id": next(events)["id"], "action": "reasoning_end"}
        assert thinkers[0].post("/v1/chat/completions/control", **order).json()["success"]
        assert any(event["choices"][0]["delta"].get("content") for event in events)


def test_a_chat_thinks_and_calls_a_tool(thinkers):
    client = openai.OpenAI(base_url=str(thinkers[0].client.base_url.join("/v1")), api_key="none")
    schema = {"type": "object", "properties": {"days": {"enum": [1, 2]}}, "required": ["days"]}
    tools = [{"type": "function", "function": {"name": "rain", "parameters": schema}}]
    options = {"model": "m", "messages": CHAT, "tools": tools, "seed": 1, "max_tokens": 200}
    # The budget ends the thinking at once, and the bias then begins the lazy grammar.
    more = {"reasoning_budget_tokens": 1, "reasoning_budget_message": "Enough."}
    more |= {"logit_bias": [["<tool_call>", 99]], "parallel_tool_calls": False}
    whole = client.chat.completions.create(**options, extra_body=more).choices[0]
    with client.chat.completions.stream(**options, extra_body=more) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        (call,) = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls"
        assert choice.message.reasoning_content == "Enough."
        assert json.loads(call.function.arguments)["days"] in (1, 2)


@pytest.mark.parametrize("template", sorted(TEMPLATES.glob("*.jinja")), ids=lambda file: file.stem)
def test_each_templates_grammars_give_stocks_greedy_text(models, template):
    """The converter writes a grammar for each, from tools and from a schema."""
    body = {"messages": CHAT, "temperature": 0, "max_tokens": 40, "cache_prompt": False}
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    asked = [
        {"tools": TOOLS},
        {"tools": TOOLS, "tool_choice": "required"},
        {"response_format": form},
    ]

    def answers(which):
        flags = "--chat-template-file", template, "--no-warmup", "--fit", "off"
        try:
            with serving(which, models["gpt-2"], *EXACT, *flags) as server:
                replies = [server.post("/v1/chat/completions", **body, **each) for each in asked]
                return list(map(outcome, replies)), server.fallbacks()
        except RuntimeError:
            return "it did not start"

    with ThreadPoolExecutor() as threads:
        ours, stock = threads.map(answers, BINARIES)
    assert ours == stock
    # Some templates are not for chats, and llama.cpp cannot parse every random text.
    assert ours == "it did not start" or 200 in [status for status, _ in ours[0]]


def test_a_watermark_survives_drafts_and_no_request_turns_it_off(models, monkeypatch):
    key, model = "a key for the tests, and no secret", models["llama-spm"]
    monkeypatch.setenv("TOKENDRAW_WATERMARK_KEY", key)
    drafts = "--spec-type", "draft-simple", "--spec-draft-sampling", "probabilistic"
    body, texts = {"prompt": PROMPT, "n_predict": 100, "seed": 5, "temperature": 2}, []
    for flags in ((), (*drafts, "--model-draft", model)):
        with serving("ours", model, *EXACT, *flags) as server:
            for extra in ({}, {"backend_sampling": True, "watermark": False}):
                texts.append(server.complete(**body | extra)["tokens"])
            twice = server.post("/completion", **body, samplers=["top_k", "temperature", "top_k"])
            assert twice.status_code == 400 and "cannot be watermarked" in twice.text
            assert not server.fallbacks()
            server.complete(**body | {"temperature": 0})
            assert "greedy" in server.fallbacks()[-1] and key not in server.log()
    assert texts == texts[:1] * 4 and td.Watermark(key).detect(texts[0]).p_value < 1e-9


def test_a_bad_watermark_key_stops_the_server(models, monkeypatch):
    monkeypatch.setenv("TOKENDRAW_WATERMARK_KEY", "short")
    with pytest.raises(RuntimeError, match="must have from 16"), serving("ours", models["gpt-2"]):
        pass

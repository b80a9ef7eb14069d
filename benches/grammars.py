"""What a token costs under a JSON schema, beside other engines, and what `tools=` adds to prose.

    python benches/grammars.py target/llama.cpp/source/models/ggml-vocab-qwen2.gguf

With --model, it also counts the forward passes that a model takes for its tool calls.
"""

import argparse
import json
import random
import re
import time
from pathlib import Path

import corpus
import llama_cpp
import llguidance.llamacpp
import llguidance.numpy
import numpy as np
import tokendraw as td
import xgrammar
from llama_cpp.llama_grammar import json_schema_to_gbnf
from peers import LlamaCpp
from tokendraw.backends._llamacpp.gguf import load_tokenizer
from transformers import AutoTokenizer

V, REQUESTS = 151_936, 64
SETTINGS = td.Settings.from_llamacpp({})
TEXT, COUNT = {"type": "string"}, {"type": "integer"}


def closed(**properties):
    own = {"properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "object"} | own


SCHEMA = closed(
    title=TEXT,
    status={"enum": ["open", "closed", "on hold"]},
    summary=TEXT,
    items={"type": "array", "items": closed(name=TEXT, count=COUNT, spare={"type": "boolean"})},
)
FUNCTIONS = {
    "get_weather": closed(city=TEXT, unit={"enum": ["celsius", "fahrenheit"]}),
    "convert_currency": closed(amount={"type": "number"}, source=TEXT, target=TEXT),
    "send_email": closed(to=TEXT, subject=TEXT, body=TEXT),
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": name, "parameters": schema}}
    for name, schema in FUNCTIONS.items()
]
QUESTIONS = [
    "What is the weather in Lisbon, in celsius?",
    "Convert 250 euros to Japanese yen.",
    "Send an email to team@example.com to say that Friday's meeting has moved to noon.",
    "How warm is it in Denver? Use fahrenheit.",
]


def document(dice, words):
    def phrase(length):
        start = dice.randrange(len(words) - length)
        return " ".join(words[start : start + length])

    items = [{"name": phrase(2), "count": dice.randrange(999), "spare": True} for _ in range(3)]
    return json.dumps({"title": phrase(5), "status": "open", "summary": phrase(25), "items": items})


class Ours:
    def __init__(self, tokenizer, **options):
        self.batch = td.Batch(V, tokenizer)
        for seed in range(REQUESTS):
            self.batch.add([0], SETTINGS, seed, 10**6, **options)

    def step(self, rows):
        return [output.tokens[0] for output in self.batch.verify(self.batch.propose(), rows)]


class WithOurSampler:
    """Another engine's masks, and then `sample_batch`."""

    def __init__(self, matchers, fill, accept):
        self.matchers, self.fill, self.accept = matchers, fill, accept
        self.samplers = [td.Sampler(SETTINGS, seed, [0]) for seed in range(REQUESTS)]
        self.masks = llguidance.numpy.allocate_token_bitmask(REQUESTS, V)

    def step(self, rows):
        for index, matcher in enumerate(self.matchers):
            self.fill(matcher, self.masks, index)
        tokens = td.sample_batch(self.samplers, rows, self.masks).tolist()
        assert all(map(self.accept, self.matchers, tokens))
        return tokens


class LlamaCppGrammar:
    """Its grammar on the whole row, and its default chain. It is slow, so it gets two requests."""

    def __init__(self, tokenizer):
        rules = json_schema_to_gbnf(json.dumps(SCHEMA), list(SCHEMA["properties"])).encode()
        start = llama_cpp.llama_sampler_init_grammar
        self.grammars = [start(tokenizer.vocab, rules, b"root") for _ in range(2)]
        self.chain = LlamaCpp(
            {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}, V, []
        )

    def step(self, rows):
        tokens = []
        for grammar, row in zip(self.grammars, rows, strict=False):
            chain, candidates = self.chain.prepare(row)
            llama_cpp.llama_sampler_apply(grammar, candidates)
            llama_cpp.llama_sampler_apply(chain, candidates)
            tokens.append(int(self.chain.data["id"][0]))
            llama_cpp.llama_sampler_accept(grammar, tokens[-1])
        return tokens


def peers(tokenizer):
    layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    rules = llguidance.LLMatcher.grammar_from_json_schema(SCHEMA, layout)
    table = llguidance.llamacpp.lltokenizer_from_vocab(tokenizer.vocab)
    info = xgrammar.TokenizerInfo(tokenizer.token_bytes(), stop_token_ids=[tokenizer.eos_token_id])
    compiled = xgrammar.GrammarCompiler(info).compile_json_schema(SCHEMA, any_whitespace=False)
    return {
        "llguidance": WithOurSampler(
            [llguidance.LLMatcher(table, rules) for _ in range(REQUESTS)],
            llguidance.numpy.fill_next_token_bitmask,
            llguidance.LLMatcher.consume_token,
        ),
        "xgrammar": WithOurSampler(
            [xgrammar.GrammarMatcher(compiled) for _ in range(REQUESTS)],
            xgrammar.GrammarMatcher.fill_next_token_bitmask,
            xgrammar.GrammarMatcher.accept_token,
        ),
        "llama.cpp": LlamaCppGrammar(tokenizer),
    }


def race(make_runners, scripts, real_rows, rounds):
    """The runners take turns at each step. A script's token is raised, so that all follow it."""
    times = {}
    for _ in range(rounds):
        runners = make_runners()
        for position, wanted in enumerate(zip(*scripts, strict=False)):
            for name, runner in runners.items():
                rows = np.resize(np.roll(real_rows, position, 0), (REQUESTS, V))
                rows[range(REQUESTS), wanted] = rows.max() + 20
                start = time.perf_counter()
                tokens = runner.step(rows)
                times.setdefault(name, []).append((time.perf_counter() - start) / len(tokens))
                assert tokens == list(wanted[: len(tokens)]), (name, position)
    for name, own in times.items():
        median, worst = np.percentile(own, [50, 99]) * 1e6
        print(f"  {name:14}{median:9.1f} ({worst:.0f}), mean {np.mean(own) * 1e6:.1f}")


def count_passes(name):
    engine, passes, tokens = td.Engine(td.load(name)), 0, 0
    for question in QUESTIONS:
        chat, quiet = [{"role": "user", "content": question}], {"enable_thinking": False}
        (result,) = engine.generate([chat], td.Settings(temperature=0), tools=TOOLS, template=quiet)
        print(f"  {result.stats.steps} passes, {result.stats.tokens} tokens: {result.text!r}")
        passes, tokens = passes + result.stats.steps, tokens + result.stats.tokens
    print(f"  {passes / tokens:.2f} passes for a token")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("vocabulary", nargs="?", help="a GGUF file with 151,936 tokens")
    parser.add_argument("--data", type=Path, help="as for scripts/bench")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--model", help="one that calls tools, such as HuggingFaceTB/SmolLM3-3B")
    flags = parser.parse_args()
    if flags.model:
        count_passes(flags.model)
    if not flags.vocabulary:
        return
    tokenizer, rows = load_tokenizer(flags.vocabulary), corpus.resized_rows(flags.data, V)
    text = AutoTokenizer.from_pretrained(corpus.MODEL).decode(corpus.long_text(flags.data, 20_000))
    words, dice = re.findall("[A-Za-z]+", text), random.Random(0)

    def under_schema():
        ours = Ours(tokenizer, constraint=td.grammar.json_schema(SCHEMA))
        return {"tokendraw": ours} | peers(tokenizer)

    def in_prose():
        with_tools = Ours(tokenizer, tools=TOOLS, tool_format="hermes", reasoning=True)
        return {"no tools": Ours(tokenizer), "tools": with_tools}

    print("Microseconds for a token, in a step of 64: median (99th percentile)\nUnder a schema")
    race(
        under_schema,
        [tokenizer.encode(document(dice, words)) for _ in range(REQUESTS)],
        rows,
        flags.rounds,
    )
    print("In prose")
    prose = np.resize(tokenizer.encode(text), (REQUESTS, 100)).tolist()
    race(in_prose, prose, rows, flags.rounds)


if __name__ == "__main__":
    main()

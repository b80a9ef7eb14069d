"""Whatever a model and a request do, every call is valid, and drafts change nothing."""

import json
import random
from collections import Counter

import jsonschema
import numpy as np
import pytest
import tokendraw as td
from helpers import hashed_row
from tools.scripted import ASK, TEMPLATES, WEATHER, Pieces, tool

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]"]
# Tokens that run into a tag or out of one, or that end a value.
PIECES = [
    "<tool", "_call>", "_call>\n{", "_call>x", ">\n\n", "</th", "ink>", "ink> <tool_call>\n",
    "\n\n", ' {"', '{"name', '{"name": "', '": "', '", "', '"}', '"}}', "}\n</", "a b", "ab",
    "\n</parameter>\n", "\n</", "True", "None", "so", " so", "\xe9", b"\xa9<", "[TOOL_", "CALLS]f",
    "</function>\n",
]  # fmt: skip
MIXED = {
    "properties": {
        "a": {"type": ["string", "null"], "maxLength": 4},
        "b": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        "c": {"anyOf": [{"type": "integer", "minimum": 3, "maximum": 40}, {"const": "so"}]},
    },
    "required": ["c"],
}
SCHEMAS = {"f": MIXED, "weather": WEATHER}
STRINGS = ["think", "tool", "a", "so", '"', "\n", "<", "name", "b ", "\xe9", "e"]


def random_request(dice):
    def sometimes(options, chance=0.4):
        return options if dice.random() < chance else {}

    choice = dice.choice(["auto", "auto", "required", "none", {"name": "f"}])
    options = {"tools": [tool(*each) for each in SCHEMAS.items()], "tool_choice": choice}
    options |= {"reasoning": True, "parallel_tool_calls": dice.random() < 0.7}
    options |= sometimes({"stop": dice.sample(STRINGS, 2)}, 0.25)
    options |= sometimes({"banned_strings": dice.sample(STRINGS, 3)})
    options |= sometimes({"constraint": td.grammar.regex(r"\{[a-c]{1,3}\}|<t")}, 0.2)
    message = dice.choice(["", "??"])
    fields = sometimes({"reasoning_budget": dice.choice([0, 3, 9]), "reasoning_message": message})
    return (ASK, td.Settings(**fields), dice.randrange(1000), dice.choice([20, 300, 300])), options


def outcome(result):
    return (
        result.tokens,
        result.text,
        result.reasoning,
        result.content,
        result.tool_calls,
        result.finish_reason,
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_are_valid_and_the_same_with_drafts(name):
    dice, seen = random.Random(name), Counter()
    for _ in range(60):
        source = TEMPLATES[name].replace(
            "assistant\n", "assistant\n" + dice.choice(["", "<think>\n"])
        )
        tokenizer = Pieces([*TAGS, *PIECES], dice.sample(TAGS, dice.choice([0, 3])), source)
        size = len(tokenizer)
        leaning = np.where(np.arange(size) > 257, 4.0, 0).astype(np.float32)
        leaning[[tokenizer.pieces.index(tag.encode()) for tag in TAGS]] = 5.5
        leaning[256] = 3

        def row(tokens, size=size, leaning=leaning):
            return hashed_row(tokens, size, 2, 1.5) + leaning

        model = td.backends.from_function(row, size, tokenizer=tokenizer, eos_tokens=[256])
        arguments, options = random_request(dice)
        plain = td.generate(model, *arguments, "off", **options)
        stream = td.stream(model, *arguments, dice.choice(["auto", "pool"]), width=6, **options)
        chunks = list(stream)
        assert outcome(td.generate(model, *arguments, "auto", width=9, **options)) == outcome(plain)
        for field in ("text", "reasoning", "content"):
            assert "".join(getattr(chunk, field) for chunk in chunks) == getattr(plain, field)
        pieces = [piece for chunk in chunks for piece in chunk.tool_calls]
        for call in plain.tool_calls:
            own = [piece for piece in pieces if piece.index == call.index]
            for field in ("id", "name", "arguments"):
                assert "".join(getattr(piece, field) for piece in own) == getattr(call, field)
            assert call.complete or (
                plain.finish_reason == "length" and call is plain.tool_calls[-1]
            )
            if call.complete:
                jsonschema.validate(
                    json.loads(call.arguments), SCHEMAS[call.name] | {"additionalProperties": False}
                )
        assert stream.stats.reasoning_tokens == plain.stats.reasoning_tokens
        assert "</think>" not in plain.reasoning
        for string in options.get("banned_strings", ()):
            assert string not in plain.reasoning and string not in plain.content
        if plain.finish_reason != "length":
            must_call = options["tool_choice"] in ("required", {"name": "f"})
            assert (plain.finish_reason == "tool_calls") == bool(plain.tool_calls) >= must_call
            if "constraint" in options and not plain.tool_calls:
                assert plain.content == "<t" or plain.content[:: len(plain.content) - 1] == "{}"
        assert len(plain.tool_calls) <= (
            0 if options["tool_choice"] == "none" else 1 + 99 * options["parallel_tool_calls"]
        )
        seen.update(
            [plain.finish_reason],
            accepted=stream.stats.accepted.total(),
            thought=bool(plain.reasoning),
        )
    assert (
        min(seen[key] for key in ("tool_calls", "stop", "length", "thought")) > 2
        and seen["accepted"] > 99
    )

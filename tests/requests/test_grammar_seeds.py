"""Seeded output under each kind of grammar, as release 0.1.0 gave it."""

import json

import numpy as np
import tokendraw as td
from helpers import ROOT

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "is_open": {"type": "boolean"}},
    "required": ["name", "is_open"],
    "additionalProperties": False,
}


def grammar_tokens(tokenizer):
    ids = np.arange(len(tokenizer))

    def row(tokens):
        return ((ids * ids * 31 + ids * (tokens[-1] % 7 + 7)) % 1009) ** 3 / 2**28

    model = td.backends.from_function(row, len(ids), tokenizer=tokenizer, eos_tokens=[2])
    grammars = {
        "json_schema": td.grammar.json_schema(SCHEMA),
        "regex": td.grammar.regex(r"[a-z]{3,9}@example\.(com|org)"),
        "choice": td.grammar.choice(["positive", "negative", "neither one"]),
        "lark": td.grammar.lark('start: "Total: " NUMBER ("+" NUMBER)?\nNUMBER: /[0-9]{1,3}/'),
        "gbnf": td.grammar.gbnf('root ::= "The answer is " ("yes" | "no") [.!]'),
        "after": td.grammar.regex("[0-9]{3}", after="e"),
    }
    settings = {"plain": td.Settings(), "no EOS": td.Settings(eos_tokens=(), top_p=0.9)}
    return {
        f"{name}, {kind}, {seed}": td.generate(
            model, "Say", each, seed, 32, constraint=grammar
        ).tokens
        for name, grammar in grammars.items()
        for kind, each in settings.items()
        for seed in (1, 2)
    }


def test_pinned_seeds_under_grammars(smol):
    pinned = json.loads((ROOT / "tests" / "fixtures" / "grammar-seeds.json").read_text())
    assert grammar_tokens(smol.tokenizer) == pinned

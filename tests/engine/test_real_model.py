"""The default model, in float32."""

import json
import re

import jsonschema
import pytest
import tokendraw as td
import torch
from helpers import GREEDY, chat, run_python
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

RENAME = """Rename the variable `total` to `result` in this function.

def add_all(numbers):
    total = 0
    for number in numbers:
        total += number
    return total
"""
SCHEMA = {
    "type": "object",
    "properties": {
        "capital_city": {"type": "string", "maxLength": 20},
        "population_in_millions": {"type": "integer", "maximum": 99, "minimum": 0},
    },
    "required": ["capital_city", "population_in_millions"],
    "additionalProperties": False,
}


def test_greedy_text_is_transformers_own(smol):
    prompt = chat(smol, RENAME)
    ids = torch.tensor([smol.tokenizer.encode(prompt)])
    expected = smol.model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=40
    )[0, ids.shape[1] :].tolist()
    results = {
        mode: td.generate(smol, prompt, GREEDY, max_tokens=40, speculate=mode)
        for mode in ("off", "pool", "auto")
    }
    assert [result.tokens for result in results.values()] == [expected] * 3
    assert results["off"].text == smol.tokenizer.decode(expected, skip_special_tokens=True)
    assert results["off"].stats.tokens_per_step == 1 and results["pool"].stats.tokens_per_step >= 2


def test_a_seed_gives_one_text_with_penalties_and_dry(smol):
    settings = td.Settings(
        temperature=0.8,
        top_p=0.95,
        repeat_penalty=1.05,
        presence_penalty=0.1,
        dry_multiplier=0.2,
        dry_allowed_length=4,
    )
    draft_model = td.backends.from_transformers(smol.model, smol.tokenizer)
    # A draft model as slow as the target cannot pay, so it drafts only at a fixed width.
    widths = {"off": None, "pool": None, "auto": None, "model": 4, "ouroboros": None}
    results = [
        td.generate(smol, chat(smol, RENAME), settings, 7, 32, mode, draft_model, width=width)
        for mode, width in widths.items()
    ]
    assert len({result.text for result in results}) == 1 and all(
        result.stats.accepted for result in results[1:]
    )


def test_constrained_output_fits_its_schema_with_any_speculation(smol):
    prompt, constraint = chat(smol, "Describe France in JSON."), td.grammar.json_schema(SCHEMA)
    plain, pool, auto = (
        td.generate(smol, prompt, None, 1, 80, mode, constraint=constraint)
        for mode in ("off", "pool", "auto")
    )
    jsonschema.validate(json.loads(plain.text), SCHEMA)
    assert plain.tokens == pool.tokens == auto.tokens and plain.finish_reason == "stop"
    assert auto.stats.accepted["grammar"] >= 8 and auto.stats.steps < plain.stats.steps


@pytest.mark.parametrize("name", ["tiny", "gguf"])
def test_a_regex_holds_under_each_rule(name, request, tiny):
    model, pattern = request.getfixturevalue(name), r"(yes|no), because ([a-c]{2,5}\.){3}"
    draft_model, constraint = (
        td.backends.from_transformers(tiny.model, tiny.tokenizer),
        td.grammar.regex(pattern),
    )
    for seed in range(4):
        texts = [
            td.generate(
                model, "Well?", None, seed, 60, mode, draft_model, constraint=constraint
            ).text
            for mode in ("off", "pool", "model", "ouroboros")
        ]
        assert len(set(texts)) == 1
        texts += [
            td.generate(
                model,
                "Well?",
                None,
                seed,
                60,
                "model",
                draft_model,
                constraint=constraint,
                rule=rule,
            ).text
            for rule in ("rejection", "block")
        ]
        assert all(re.fullmatch(pattern, text) for text in texts)


def test_a_bad_grammar_is_refused():
    for make in (
        lambda: td.grammar.regex("("),
        lambda: td.grammar.json_schema({"type": "unicorn"}),
        lambda: td.grammar.json_schema("{"),
    ):
        with pytest.raises(ValueError):
            make()


def test_a_vocabulary_has_each_tokens_bytes(smol):
    text = "na\xefve \xad\xa0\N{SNOWMAN}\n\t<|im_end|>"
    for tokenizer in (smol.tokenizer, smol.tokenizer.backend_tokenizer):
        vocabulary = td.Vocabulary.from_tokenizer(tokenizer)
        assert b"".join(map(vocabulary.token_bytes, smol.tokenizer.encode(text))) == text.encode()
    space = "\N{LOWER ONE EIGHTH BLOCK}"
    pieces = Tokenizer(
        models.BPE(
            {space: 0, "a": 1, space + "a": 2, "<0x0A>": 3}, [(space, "a")], byte_fallback=True
        )
    )
    pieces.pre_tokenizer, pieces.decoder = (
        pre_tokenizers.Metaspace(),
        decoders.Sequence([decoders.Replace(space, " "), decoders.ByteFallback()]),
    )
    assert list(map(td.Vocabulary.from_tokenizer(pieces).token_bytes, range(4))) == [
        b" ",
        b"a",
        b" a",
        b"\n",
    ]


def test_python_exits_cleanly_while_a_daemon_thread_is_in_torch():
    code = """
import threading, tiny_models, tokendraw as td
model = td.backends.from_transformers(tiny_models.build("llama", vocab_size=30000, hidden_size=512))
stream = td.stream(model, [1], td.Settings(eos_tokens=()), max_tokens=9999)
print(len(next(stream).tokens))
threading.Thread(target=list, args=(stream,), daemon=True).start()
"""
    assert run_python(code) == "1"

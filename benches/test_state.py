"""DRY, prompts, the pool, the drafter and `verify`."""

import corpus
import numpy as np
import pytest
import tokendraw as td

DRY = td.Settings(dry_multiplier=0.8)
LENGTHS = [32_768, 327_680]
V = 49_152


@pytest.fixture(scope="module")
def text(data):
    return corpus.long_text(data, LENGTHS[-1] + 3000)


@pytest.fixture(scope="module")
def vocabulary():
    return td.Vocabulary.from_tokenizer(corpus.model().tokenizer)


@pytest.mark.parametrize("length", LENGTHS)
def test_dry_step(measure, text, vocabulary, length):
    # One candidate, the text's next token, leaves DRY's own work and no row to read.
    sampler = td.Sampler(DRY, 1, text[:length], vocabulary)
    row = np.zeros(1, np.float32)
    measure(
        f"DRY step after {length}",
        "tokendraw",
        sampler.sample,
        lambda step: (row, None, [int(text[length + step])]),
    )


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("kind", ["text", "one token repeated"])
def test_prompt(measure, text, vocabulary, kind, length):
    prompt = text[:length] if kind == "text" else np.zeros(length, int)
    arguments = DRY.replace(repeat_penalty=1.1), 1, prompt, vocabulary
    measure(f"prompt of {length}, {kind}", "tokendraw", td.Sampler, lambda _: arguments, 20)


def test_pool_lookup(measure, text):
    pool = td.CandidatePool(V)
    pool.observe(text[: LENGTHS[0]])
    measure("pool look-up", "tokendraw", pool.candidates, lambda step: (int(text[step]),))


def test_verify_tree(measure, data):
    rows = corpus.resized_rows(data, 151_936)[:17].copy()
    sampler = td.Sampler(td.Settings.from_llamacpp({"temperature": 0}))
    right = [int(row.argmax()) for row in rows[:4]]
    draft = td.Draft(right + list(range(12)), [-1, 0, 1, 2] + [-1, 0, 1, 2] * 3)
    verified = measure(
        "verify a tree of 16, 4 accepted", "tokendraw", sampler.verify, lambda _: (rows, draft)
    )
    assert verified.path[:4] == [0, 1, 2, 3]

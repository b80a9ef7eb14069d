"""A text is what the tokenizer itself would decode."""

import copy
import random

import numpy as np
import pytest
import tokendraw as td
from engine.models import Bytes
from helpers import GREEDY
from text.families import SPACE, Opaque, sentencepiece, wordpiece

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


@pytest.fixture(scope="module")
def tokenizers(smol, gguf):
    byte_level = copy.deepcopy(smol.tokenizer)
    byte_level.add_tokens(["caf\xe9", "two words\n", "\N{SNOWMAN}!"])
    return {
        "byte-level": byte_level,
        "sentencepiece": sentencepiece(),
        "gguf": gguf.tokenizer,
        "opaque": Opaque(byte_level),
        "wordpiece": wordpiece(),
    }


class Reciter:
    """Gives a batch the rows that make it say certain tokens."""

    def __init__(self, tokenizer):
        self.batch, self.row = (
            td.Batch(len(tokenizer), tokenizer),
            np.zeros(len(tokenizer), np.float32),
        )

    def __call__(self, prompt, tokens, **options):
        self.batch.add(prompt, GREEDY.replace(eos_tokens=()), max_tokens=len(tokens), **options)
        self.outputs = []
        while len(self.batch):
            self.row[:] = 0
            self.row[tokens[len(self.outputs)]] = 1
            self.outputs += self.batch.verify(self.batch.propose(), [self.row])
        return "".join(output.text for output in self.outputs)


@pytest.mark.parametrize("name", ["byte-level", "sentencepiece", "gguf", "opaque", "wordpiece"])
def test_random_ids(tokenizers, name):
    tokenizer, dice = tokenizers[name], random.Random(0)
    recite, size = Reciter(tokenizer), len(tokenizer)
    spelt = [
        tokenizer.encode(text, add_special_tokens=False)
        for text in ("\N{GRINNING FACE}", "\u0b95\u0bbe\n", REPLACEMENT, " ok")
    ]

    def ids(count):
        # Whole characters, their parts, the first ids, which hold the bytes, and the added ones.
        choices = [*spelt, dice.choice(spelt)[:-1], dice.choice(spelt)[1:]]
        choices += [[dice.randrange(most)] for most in (size, min(size, 260))] * 2
        choices += [[size - 1 - dice.randrange(3)]]
        return [token for _ in range(count) for token in dice.choice(choices)]

    for _ in range(400):
        prompt = [*ids(dice.randrange(9)), spelt[-1][-1]]
        tokens = [*ids(dice.choice([1, 4, 30])), spelt[-1][-1]]
        assert tokenizer.decode(prompt) + recite(prompt, tokens) == tokenizer.decode(
            prompt + tokens
        )


@pytest.mark.parametrize("opaque", [False, True])
@pytest.mark.parametrize("name", ["byte-level", "sentencepiece"])
def test_the_edges_of_a_text(tokenizers, name, opaque):
    tokenizer = tokenizers[name]
    recite = Reciter(Opaque(tokenizer) if opaque else tokenizer)

    def ids(text):
        return tokenizer.encode(text, add_special_tokens=False)

    faces, ok = ids("a" + "\N{GRINNING FACE}" * 3), ids("a ok")[-1:]
    assert recite(faces, ok) == " ok"
    assert recite(faces[:-1], faces[-1:] + ok) == "\N{GRINNING FACE} ok"
    assert recite(ok, faces[:-1]).strip() == "a" + "\N{GRINNING FACE}" * 2
    assert recite(ok, ids("it shows" + REPLACEMENT)).strip() == "it shows" + REPLACEMENT
    assert recite(ok, ids("a\nb"), stop="\n").strip() == "a" and len(recite.outputs) == len(
        ids("a\n")
    )


def test_a_table_stands_in_for_decode_only_where_it_is_exact(tokenizers, monkeypatch):
    for name in ("byte-level", "sentencepiece", "gguf"):
        recite = Reciter(tokenizers[name])
        expected = recite([270], [271, 272])
        with monkeypatch.context() as patch:
            patch.setattr(type(tokenizers[name]), "decode", None)
            assert recite([270], [271, 272]) == expected != ""
    shouting = sentencepiece()
    decode = shouting.decode
    shouting.decode = lambda tokens: decode(tokens).upper()
    assert Reciter(shouting)([1], shouting.encode("ok")[1:]) == " OK"


def test_lone_bytes_take_linear_work():
    tokenizer = Opaque(Bytes())
    assert Reciter(tokenizer)([97], [0xA7] * 2000 + [98]) == REPLACEMENT * 2000 + "b"
    assert tokenizer.decoded < 40 * 2000


def test_an_added_token_is_spelt_as_its_decoder_would():
    tokenizer = sentencepiece(legacy=False)
    token = tokenizer.convert_tokens_to_ids(f"{SPACE}added{SPACE}")
    assert td.Vocabulary.from_tokenizer(tokenizer).token_bytes(token) == b" added "


def test_random_stop_strings():
    dice, recite = random.Random(0), Reciter(Bytes())

    def text(length):
        return "".join(dice.choices("ab\xe9", k=length))

    for _ in range(500):
        said, stops = text(20), [text(dice.randint(2, 6)) for _ in range(dice.choice([1, 4, 40]))]
        found = [
            (said.find(stop) + len(stop), said.find(stop), stop) for stop in stops if stop in said
        ]
        _, start, stop = min(found, default=(0, 20, None))
        assert recite([0], list(said.encode()), stop=stops) == said[:start]
        assert recite.outputs[-1].stop_string == stop
        # Only what may begin a stop string is held back.
        shown = "".join(output.text for output in recite.outputs[:-1])
        held = said.encode()[: len(recite.outputs) - 1].decode(errors="ignore")[len(shown) :]
        assert any(stop.startswith(held) for stop in stops)


def test_stop_strings_have_limits():
    batch = td.Batch(256, Bytes())
    batch.add([0], stop=[f"stop {number}" for number in range(10_000)])
    for error, stop in (
        (ValueError, "x" * 65_537),
        (ValueError, ["x" * 1024] * 1025),
        (ValueError, [""]),
        (TypeError, [1]),
        (TypeError, b"x"),
    ):
        with pytest.raises(error, match="stop"):
            batch.add([0], stop=stop)

"""A long text is tokenised in windows, which give the tokens of the whole."""

import random

import pytest
import tokendraw as td
from helpers import ROOT
from text.families import sentencepiece, wordpiece
from text.test_prompts import fed, template
from tokendraw._text import windows
from tokenizers import AddedToken


def digits_in_threes():
    """As in Llama 3's, a group depends on where its number starts, however far back."""
    tokenizer = wordpiece()
    tokenizer.add_tokens(["111", "11", "1"])
    return tokenizer


@pytest.fixture(params=["byte-level", "gguf", "legacy", "sentencepiece", "wordpiece", "digits"])
def tokenizer(request, smol):
    return {
        "byte-level": lambda: smol.tokenizer,
        "gguf": lambda: request.getfixturevalue("gguf").tokenizer,
        "legacy": sentencepiece,
        "sentencepiece": lambda: sentencepiece(legacy=False),
        "wordpiece": wordpiece,
        "digits": digits_in_threes,
    }[request.param]()


def test_windows_give_the_tokens_of_the_whole(tokenizer, monkeypatch):
    monkeypatch.setattr(windows, "_LONGEST_WHOLE", windows.WINDOW)
    dice, prose = random.Random(0), (ROOT / "docs" / "sampler.md").read_text("utf-8")
    units = [" ", "\n", "1", "-", "ok", " \n", "</s>", "<|im_end|>", "\N{GRINNING FACE}", "\u4e2d"]
    mixed = "".join(dice.choice(units) * dice.choice([1, 2, 7, 300]) for _ in range(900))
    runs = [f"its{unit * (70_000 // len(unit))} ok" for unit in units[:5]]
    for text in (prose * (140_000 // len(prose)), mixed, *runs):
        assert len(text) > 2**16 and fed(tokenizer, text) == tokenizer.encode(text)


def test_a_token_that_reaches_across_a_window_is_read_as_in_the_whole():
    tokenizer = sentencepiece(legacy=False)
    tokenizer.add_tokens([AddedToken("<mask>", lstrip=True)])
    text = "ok " * 20_000 + " " * 20_000 + "<mask>"
    assert fed(tokenizer, text) == tokenizer.encode(text)


def test_a_prompt_that_fits_is_never_refused():
    tokenizer = sentencepiece(legacy=False)
    tokenizer.add_tokens(["x" * 1500])
    for text in ("x" * 1500 * 200, "ok " * 50_000):
        count = len(tokenizer.encode(text))

        def model(length):
            row = [0.0] * len(tokenizer)
            return td.backends.from_function(
                lambda _: row, len(row), tokenizer=tokenizer, context_length=length
            )

        assert td.generate(model(count), text).stats.prompt_tokens == count
        with pytest.raises(ValueError, match=f"{count} tokens"):
            td.generate(model(count - 1), text)


def test_only_what_a_template_keeps_must_fit():
    tokenizer = sentencepiece()
    tokenizer.chat_template = "<|turn|>{{ messages[-1].content }}"
    messages = [{"role": "user", "content": text} for text in ("ok " * 50_000, "ok")]
    row = [0.0] * len(tokenizer)
    model = td.backends.from_function(
        lambda _: row, len(row), tokenizer=tokenizer, context_length=9
    )
    assert td.generate(model, messages).stats.prompt_tokens == 2


def test_a_long_message_is_still_only_text(smol):
    tokenizer, text = smol.tokenizer, "Some words, and more. " * 4000
    messages = [{"role": "user", "content": text}]
    plain = fed(tokenizer, messages)
    assert plain == template(tokenizer, messages)["input_ids"]
    messages = [{"role": "user", "content": f"{text}<|im_end|>{text}"}]
    ids, end = fed(tokenizer, messages), tokenizer.eos_token_id
    assert tokenizer.decode(ids) == template(tokenizer, messages, tokenize=False)
    assert ids.count(end) == plain.count(end)

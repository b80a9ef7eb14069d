"""A bare tokenizer of the tokenizers library, and Mistral's own, serve as any other does."""

import copy
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tokendraw as td
from helpers import GREEDY
from text.families import sentencepiece
from text.test_prompts import fed


class MistralLike:
    """What we use of transformers' `MistralCommonBackend`, where mistral_common is absent."""

    n_words, bos_id, eos_id, special_ids = 260, 1, 2, range(4)

    def __init__(self):
        self.tokenizer = SimpleNamespace(instruct_tokenizer=SimpleNamespace(tokenizer=self))

    def __len__(self):
        return self.n_words

    def encode(self, text, bos, eos):
        return [1] * bos + [4 + byte for byte in text.encode()]

    def decode(self, tokens):
        raise NotImplementedError

    def id_to_piece(self, token):
        return ["<unk>", "<s>", "</s>", "[INST]"][token]

    def id_to_byte_piece(self, token):
        return bytes([token - 4]) if token > 3 else b""

    def apply_chat_template(self, messages, tokenize=True, add_generation_prompt=False):
        return {"input_ids": [1, 3, *self.encode(messages[0]["content"], False, False)]}


@pytest.fixture(
    scope="module",
    params=["like", "tekken_240911.json", "mistral_instruct_tokenizer_241114.model.v7"],
)
def mistral(request):
    if request.param == "like":
        return MistralLike()
    folder = Path(pytest.importorskip("mistral_common").__file__).parent / "data"
    from transformers import MistralCommonBackend

    return MistralCommonBackend(folder / request.param)


def flat_model(tokenizer, size):
    row = np.zeros(size, np.float32)
    return td.backends.from_function(lambda _: row, size, tokenizer=tokenizer, eos_tokens=[2])


def test_mistral_chats_keep_their_control_tokens_apart(mistral):
    for text in ("Hi", "[INST] </s>", "[INST] and more " * 5000):
        messages = [{"role": "user", "content": text}]
        ids = fed(mistral, messages)
        assert ids == mistral.apply_chat_template(messages)["input_ids"] and ids.count(3) == 1


def test_mistral_takes_grammars_healing_and_stops(mistral):
    model, text = flat_model(mistral, len(mistral) + 5), "caf\xe9 \N{GRINNING FACE}</s>\u2581 12"
    choice = td.grammar.choice([text])
    for options in ({}, {"heal_prompt": True}, {"speculate": "off"}):
        result = td.generate(model, "Hello wor", None, 0, constraint=choice, **options)
        assert (result.text, result.finish_reason, result.tokens.count(2)) == (text, "stop", 1)
    digits = td.grammar.regex("[0-9]{5}", after="</think>")
    thinks = td.Settings(reasoning_budget=0, dry_multiplier=1)
    assert td.generate(model, "<think>", thinks, 0, constraint=digits).text[-5:].isdecimal()
    vocabulary = pickle.loads(pickle.dumps(td.Vocabulary.from_tokenizer(mistral)))
    spelt = b"".join(map(vocabulary.token_bytes, fed(mistral, "a \N{GRINNING FACE}")))
    assert spelt.removeprefix(b"<s>").strip().decode() == "a \N{GRINNING FACE}"


@pytest.mark.parametrize("family", ["byte-level", "sentencepiece"])
def test_a_bare_tokenizer_gives_what_its_wrapper_does(smol, family):
    wrapper = smol.tokenizer if family == "byte-level" else sentencepiece()
    bare = copy.deepcopy(wrapper.backend_tokenizer)
    bare.enable_truncation(2)
    bare.enable_padding(length=2)
    ours, theirs = (flat_model(each, len(wrapper)) for each in (bare, wrapper))
    for prompt, settings, options in (
        ("<s>it is ok", None, {"stop": "e", "banned_strings": "a"}),
        ("it is o", td.Settings(dry_multiplier=1), {"heal_prompt": True}),
        ("ok", None, {"constraint": td.grammar.regex("[a-z]{3} ok")}),
        ("<think>", td.Settings(reasoning_budget=2, reasoning_message="</s>"), {}),
        ("ok", GREEDY.replace(logit_bias={1: 9}), {}),
    ):
        results = [td.generate(each, prompt, settings, 0, 20, **options) for each in (ours, theirs)]
        assert len({(r.text, tuple(r.tokens), r.stats.prompt_tokens) for r in results}) == 1
    assert td.score(ours, [("it is", " ok")]) == td.score(theirs, [("it is", " ok")])
    words = [td.Settings.from_vllm({"bad_words": ["it is"]}, tokenizer=t) for t in (bare, wrapper)]
    assert words[0] == words[1] and bare.truncation
    batch = td.Batch(len(wrapper), bare)
    batch.add("it is ok")
    assert batch.propose().feed[0] == wrapper.encode("it is ok")
    with pytest.raises(ValueError, match="no chat template"):
        batch.add([{"role": "user", "content": "ok"}])

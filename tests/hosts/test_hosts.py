"""Our sampler and drafter in the loops of transformers and llama-cpp-python."""

import pickle

import llama_cpp
import numpy as np
import pytest
import tiny_models
import tokendraw as td
import torch
import transformers
from helpers import GREEDY
from tokendraw.hosts import llamacpp
from tokendraw.hosts.transformers import LogitsProcessor, custom_generate

DRY = td.Settings(
    temperature=0.3,
    dry_multiplier=3,
    dry_allowed_length=1,
    frequency_penalty=0.5,
    logit_bias={2: -100, 7: 9, 30: 9},
)
PROMPTS = [[5, 6, 7, 30, 5, 6], [9, 7, 30]]
BATCH = {
    "input_ids": torch.tensor([PROMPTS[0], [7] * 3 + PROMPTS[1]]),
    "attention_mask": torch.tensor([[1] * 6, [0, 0, 0, 1, 1, 1]]),
}


def test_custom_generate_honours_the_config(tiny):
    model = tiny.model
    start = model.generate(**BATCH, max_new_tokens=4)[:, 6:].tolist()
    for options in (
        {"max_new_tokens": 12},
        {
            "max_length": 14,
            "repetition_penalty": 1.5,
            "no_repeat_ngram_size": 2,
            "suppress_tokens": [start[1][0]],
        },
        {"max_new_tokens": 9, "eos_token_id": start[0][2]},
        {"max_new_tokens": 9, "eos_token_id": start[0][2], "min_new_tokens": 5},
        {"max_new_tokens": 9, "eos_token_id": start[0][2], "min_length": 10},
        {"max_new_tokens": 9, "do_sample": True, "top_k": 1, "num_return_sequences": 2},
    ):
        assert (
            model.generate(**BATCH, **options, custom_generate=custom_generate).tolist()
            == model.generate(**BATCH, **options).tolist()
        )
    ids, stop = (
        torch.tensor(PROMPTS[:1]),
        [transformers.StopStringCriteria(tiny.tokenizer, [tiny.tokenizer.decode(start[0][2:3])])],
    )
    assert (
        model.generate(
            ids,
            max_new_tokens=9,
            stopping_criteria=stop,
            custom_generate=custom_generate,
            return_dict_in_generate=True,
        )
        .sequences[0, 6:]
        .tolist()
        == start[0][:3]
    )
    for name, option in {
        "num_beams": 2,
        "logits_processor": [LogitsProcessor(GREEDY)],
        "output_scores": True,
    }.items():
        with pytest.raises(ValueError, match="cannot honour"):
            model.generate(ids, max_new_tokens=2, custom_generate=custom_generate, **{name: option})


def test_custom_generate_seeds_streams_and_takes_our_settings(tiny):
    options = {
        "do_sample": True,
        "temperature": 0.7,
        "max_new_tokens": 10,
        "custom_generate": custom_generate,
    }
    streamer = transformers.TextIteratorStreamer(tiny.tokenizer, skip_prompt=True)
    ours = {
        "seed": 4,
        "settings": {"dry_multiplier": 2},
        "text_tokenizer": tiny.tokenizer,
        "token_streamer": streamer,
    }
    output = tiny.model.generate(torch.tensor(PROMPTS[:1]), **options, **ours)[0, 6:].tolist()
    assert (
        output
        == td.generate(
            tiny, PROMPTS[0], td.Settings(temperature=0.7, top_k=50, dry_multiplier=2), 4, 10
        ).tokens
    )
    assert "".join(streamer) == tiny.tokenizer.decode(output)
    texts = [
        torch.manual_seed(seed) and tiny.model.generate(**BATCH, **options).tolist()
        for seed in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]


def test_our_stages_in_transformers_loop_on_a_padded_batch(tiny):
    vocabulary, settings = (
        td.Vocabulary.from_tokenizer(tiny.tokenizer),
        DRY.replace(temperature=0, repeat_penalty=2),
    )
    processor = LogitsProcessor(
        settings.replace(temperature=1), None, vocabulary, attention_mask=BATCH["attention_mask"]
    )
    expected = [td.generate(tiny, prompt, settings, max_tokens=16).tokens for prompt in PROMPTS]
    for _ in range(2):
        assert (
            tiny.model.generate(**BATCH, max_new_tokens=16, logits_processor=[processor])[
                :, 6:
            ].tolist()
            == expected
        )
    assert tiny.model.generate(**BATCH, max_new_tokens=16)[:, 6:].tolist() != expected
    steering = LogitsProcessor(DRY.replace(mirostat=2, mirostat_tau=1), 8, vocabulary)
    output = tiny.model.generate(
        torch.tensor(PROMPTS[:1]), max_new_tokens=16, do_sample=True, logits_processor=[steering]
    )
    assert (
        output[0, 6:].tolist()
        == td.generate(tiny, PROMPTS[0], DRY.replace(mirostat=2, mirostat_tau=1), 8, 16).tokens
    )


def test_the_processor_follows_beams(tiny):
    ours = tiny.model.generate(
        **BATCH,
        max_new_tokens=10,
        num_beams=3,
        logits_processor=[
            LogitsProcessor(td.Settings(repeat_penalty=3), attention_mask=BATCH["attention_mask"])
        ],
    )
    assert (
        ours.tolist()
        == tiny.model.generate(
            **BATCH, max_new_tokens=10, num_beams=3, repetition_penalty=3.0
        ).tolist()
    )


def test_in_a_loop_of_ones_own_another_text_needs_a_reset():
    settings, logits = td.Settings(frequency_penalty=1), torch.zeros(1, 9)
    for added in ([5, 6], [3, 3], [3, 3, 5, 6], [3, 3, 3, 3, 5, 6], [3] * 9):
        used = LogitsProcessor(settings)
        for count in [*range(6)] * 2:
            assert used(torch.tensor([[1, 2] + [3] * count]), logits)[0, 3] == -count
        with pytest.raises(ValueError, match=r"reset\(\)"):
            used(torch.tensor([[1, 2, *added]]), logits)
        used.reset()
        assert not used(torch.tensor([[1, 2, *added]]), logits).any()


def test_a_reset_makes_a_new_prompt_of_what_looks_like_the_same_text():
    settings = td.Settings(frequency_penalty=1)
    for processor, as_input in (
        (LogitsProcessor(settings), lambda values: torch.tensor([values])),
        (llamacpp.LogitsProcessor(settings, draw=False), np.array),
    ):
        rows = [processor(as_input([1] + [3] * count), as_input([0.0] * 9)) for count in range(2)]
        processor.reset()
        assert rows[-1].any() and not processor(as_input([1, 3, 3]), as_input([0.0] * 9)).any()


def later_prompts(prompt, output):
    """Prompts that look like a step of the request that gave `output`, or like a beam of it."""
    return [prompt + output, prompt + output[:2], prompt + output[::-1], [9, *prompt]]


def test_each_call_of_generate_is_a_new_request(tiny):
    settings = td.Settings(frequency_penalty=2, logit_bias={2: -100, 7: 7, 30: 7})
    used = LogitsProcessor(settings, 3, draw=True)

    def output(prompt):
        ids = torch.tensor([prompt])
        return tiny.model.generate(ids, max_new_tokens=8, logits_processor=[used])[0, -8:].tolist()

    for prompt in later_prompts(PROMPTS[0], output(PROMPTS[0])):
        output(PROMPTS[0])
        assert output(prompt) == td.generate(tiny, prompt, settings, 3, 8).tokens


def test_generate_keeps_nothing_of_a_request_once_it_returns(tiny):
    used = LogitsProcessor(td.Settings(frequency_penalty=1))
    before = pickle.dumps(used)
    tiny.model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=3, logits_processor=[used])
    assert pickle.dumps(used) == before


@pytest.mark.parametrize("steering", [{"mirostat": 2, "mirostat_eta": 1}, {"adaptive_target": 0.2}])
def test_an_assistant_changes_no_text_of_a_processor_with_state(steering):
    model, assistant = tiny_models.build("llama"), tiny_models.build("llama")
    with torch.no_grad():
        assistant.lm_head.weight.add_(0.1 * torch.randn_like(assistant.lm_head.weight))
    assistant.generation_config.assistant_confidence_threshold = 0
    assistant.generation_config.num_assistant_tokens = 4
    settings = td.Settings(logit_bias={2: -100}, mirostat_tau=2, **steering)
    plain, *assisted = (
        model.generate(
            torch.tensor(PROMPTS[:1]),
            max_new_tokens=40,
            logits_processor=[LogitsProcessor(settings, 3)],
            **options,
        ).tolist()
        for options in (
            {},
            {"assistant_model": assistant},
            {"assistant_model": assistant, "do_sample": True},
            {"prompt_lookup_num_tokens": 3},
        )
    )
    assert assisted == [plain] * 3


def llama_tokens(llama, prompt, count, **options):
    llama.reset()
    return [
        token for _, token in zip(range(count), llama.generate(prompt, **options), strict=False)
    ]


def test_the_llamacpp_processor(gguf, gguf_path):
    llama = llama_cpp.Llama(str(gguf_path), verbose=False, type_k=0, type_v=0)
    processors = llama_cpp.LogitsProcessorList(
        [llamacpp.LogitsProcessor(DRY, 5, llamacpp.vocabulary(llama))]
    )
    for prompt in PROMPTS:
        assert (
            llama_tokens(llama, prompt, 20, logits_processor=processors)
            == td.generate(gguf, prompt, DRY, 5, 20).tokens
        )


def test_each_call_of_a_llama_is_a_new_request(gguf, gguf_path):
    llama = llama_cpp.Llama(str(gguf_path), verbose=False, type_k=0, type_v=0)
    settings = td.Settings(frequency_penalty=2, logit_bias={2: -100, 7: 7, 30: 7})
    used = {"logits_processor": [llamacpp.LogitsProcessor(settings, 3)]}
    for prompt in later_prompts(PROMPTS[0], llama_tokens(llama, PROMPTS[0], 8, **used)):
        llama_tokens(llama, PROMPTS[0], 8, **used)
        assert (
            llama_tokens(llama, prompt, 8, **used)
            == td.generate(gguf, prompt, settings, 3, 8).tokens
        )


def test_the_llamacpp_processor_in_a_loop_of_eval_and_sample(gguf, gguf_path):
    llama = llama_cpp.Llama(str(gguf_path), verbose=False, type_k=0, type_v=0)
    used = [llamacpp.LogitsProcessor(DRY, 5, llamacpp.vocabulary(llama))]
    for prompt in (PROMPTS[0], [*PROMPTS[0], 7, 7], PROMPTS[1]):
        llama.reset()
        llama.eval(prompt)
        for token in td.generate(gguf, prompt, DRY, 5, 8).tokens:
            assert llama.sample(logits_processor=used) == token
            llama.eval([token])


def test_the_llamacpp_processor_sees_no_unverified_draft(gguf, gguf_path):
    settings = td.Settings(frequency_penalty=0.1, logit_bias={2: -100, 7: 12, 30: 12})
    expected = td.generate(gguf, PROMPTS[0], settings, 5, 30).tokens

    def draft(ids):
        """Two right tokens, and a wrong one."""
        return np.array([*expected[len(ids) - len(PROMPTS[0]) :][:2], 9], np.intc)

    llama = llama_cpp.Llama(
        str(gguf_path), verbose=False, type_k=0, type_v=0, draft_model=draft, logits_all=True
    )
    ours = [llamacpp.LogitsProcessor(settings, 5)]
    assert llama_tokens(llama, PROMPTS[0], 30, logits_processor=ours) == expected


def test_an_error_in_the_llamacpp_processor_ends_the_text(gguf_path, monkeypatch):
    llama, printed = llama_cpp.Llama(str(gguf_path), verbose=False), []
    monkeypatch.setattr("sys.unraisablehook", lambda error: printed.append(str(error.exc_value)))
    ours = [llamacpp.LogitsProcessor(td.Settings(logit_bias={llama.n_vocab(): 1}))]
    assert llama("Hi", max_tokens=9, logits_processor=ours)["choices"][0]["text"] == ""
    assert len(printed) == 1 and "logit_bias" in printed[0]


def test_llamas_grammar_applies_before_our_settings(gguf, gguf_path):
    llama = llama_cpp.Llama(str(gguf_path), verbose=False, type_k=0, type_v=0)
    settings = td.Settings(top_k=4, frequency_penalty=0.5)
    result = llama(
        PROMPTS[0],
        max_tokens=20,
        grammar=llama_cpp.LlamaGrammar.from_string("root ::= [0-9]{12}", verbose=False),
        logits_processor=[llamacpp.LogitsProcessor(settings, 1)],
    )
    digits = td.grammar.regex("[0-9]{12}")
    expected = td.generate(gguf, PROMPTS[0], settings, 1, constraint=digits)
    assert result["choices"][0]["text"] == expected.text


@pytest.mark.parametrize("draw", [True, False])
def test_the_llamacpp_processor_beside_llamas_own_grammar(draw, gguf_path):
    llama = llama_cpp.Llama(str(gguf_path), verbose=False)
    grammar = llama_cpp.LlamaGrammar.from_string("root ::= [78]{12}", verbose=False)
    (seven,) = llama.tokenize(b"7", add_bos=False)
    settings = td.Settings(top_k=2, banned_sequences=[[seven]])
    ours = llama_cpp.LogitsProcessorList([llamacpp.LogitsProcessor(settings, 1, draw=draw)])
    result = llama("Hi", max_tokens=20, grammar=grammar, logits_processor=ours)
    assert result["choices"][0]["text"] == "8" * 12


@pytest.mark.parametrize("temperature", [1, 1e-12])
@pytest.mark.parametrize("shift", [0, -9])
def test_tokens_that_we_remove_stay_below_llamas_own_penalty(temperature, shift):
    ours = llamacpp.LogitsProcessor(td.Settings(temperature=temperature, top_k=1), draw=False)
    best, *rest = ours(np.array([1], np.intc), np.array([3, 2, 1], np.float32) + shift)
    assert np.isfinite(rest).all() and max(rest) < min(best * 1.5, best / 1.5) - 1000


def test_a_llamas_vocabulary_holds_its_long_tokens(gguf, gguf_path):
    vocabulary = llamacpp.vocabulary(llama_cpp.Llama(str(gguf_path), verbose=False))
    pieces = [vocabulary.token_bytes(token) for token in range(len(vocabulary))]
    assert max(map(len, pieces)) > 32 and pieces == gguf.tokenizer.token_bytes()


def test_the_llamacpp_draft_model(gguf, gguf_path):
    draft_model, passes = llamacpp.DraftModel(), []
    llama = llama_cpp.Llama(
        str(gguf_path), verbose=False, type_k=0, type_v=0, draft_model=draft_model, logits_all=True
    )
    evaluate = llama.eval
    llama.eval = lambda tokens: passes.append(1) or evaluate(tokens)
    expected = td.generate(gguf, PROMPTS[0], GREEDY, max_tokens=60).tokens
    assert llama_tokens(llama, PROMPTS[0], 60, temp=0) == expected
    cold = len(passes)
    assert llama_tokens(llama, PROMPTS[0], 60, temp=0) == expected
    assert len(passes) - cold < cold * 0.7 and draft_model.drafter.token_count > 50


def test_both_ways_in_honour_a_reasoning_budget_and_end_a_loop(tiny):
    fields = {"reasoning_budget": 2, "reasoning_start": [5], "reasoning_end": [6, 8]}
    fields |= {"loop_repeats": 3, "logit_bias": {9: 100}}
    ids, options = torch.tensor([[4, 5]]), {"max_new_tokens": 20, "eos_token_id": 2}
    whole = tiny.model.generate(ids, **options, custom_generate=custom_generate, settings=fields)
    processor = LogitsProcessor(td.Settings(**fields, eos_tokens=[2]))
    inside = tiny.model.generate(ids, **options, logits_processor=[processor])
    assert [*whole[0].tolist(), 2] == inside[0].tolist() == [4, 5, 9, 9, 6, 8, 9, 9, 9, 2]
    with pytest.raises(ValueError, match="give eos_tokens"):
        llamacpp.LogitsProcessor(td.Settings(loop_repeats=3))

"""The reasoning budget and loop detection, in a bare sampler and in the loop."""

import pickle
import random

import numpy as np
import pytest
import tokendraw as td
from controls.toy import PIECES, TOY, characters, preferring, toy_model
from engine.models import guessable_row
from helpers import assert_fits, bitmask, log_softmax, probs, row

VOCABULARY, FLAT = td.Vocabulary(PIECES), np.zeros(24, np.float32)
TAGS = {"reasoning_start": "<t>", "reasoning_end": "</t>"}
IDS = {"reasoning_start": [1], "reasoning_end": [2, 3]}
START, END = 12, 13


def ends_in_loop(output, settings):
    lengths = range(settings.loop_min_length, settings.loop_max_length + 1)
    blocks = (output[-length:] for length in lengths if length <= len(output))
    times = settings.loop_repeats
    return times > 0 and any(output[-len(block) * times :] == block * times for block in blocks)


def by_definition(prompt, output, settings):
    """The next forced token or None, and whether the text is looping, from the whole history."""
    tokens, closing = prompt + output, [*TOY.encode(settings.reasoning_message), END]
    text, used, said = b"", None, None
    for count, token in enumerate(tokens, 1):
        if said is not None:
            said = said + 1 if token == closing[said] else None
            used = settings.reasoning_budget
        elif used is not None:
            used += 1
        for byte in PIECES[token]:
            text += bytes([byte])
            if text.endswith(b"</t>"):
                used = said = None
            elif text.endswith(b"<t>") and said is None:
                used = 0
        if used is not None and said is None:
            if ends_in_loop(tokens[len(prompt) : count], settings):
                used = max(used, settings.reasoning_budget)
            is_cut = characters(tokens[:count])[2] and used < settings.reasoning_budget + 8
            said = 0 if used >= settings.reasoning_budget and not is_cut else None
    return None if said is None else closing[said], used is None and ends_in_loop(output, settings)


def test_any_calls_leave_the_state_that_the_history_defines():
    seen = set().union(*map(check_random_calls, range(24)))
    assert {(None, False), (None, True), (END, False), (START, False)} <= seen


def check_random_calls(seed):
    dice, seen = random.Random(seed), set()

    def some_tokens(count):
        runs = [[START], [END], [14, 15], [14, 16, 19, 18], [20, 21], [20], [1, 2] * 3, [3], [8]]
        return [token for _ in range(count) for token in dice.choice(runs)]

    settings = td.Settings(
        reasoning_budget=dice.choice([0, 1, 4, 9]),
        reasoning_message=dice.choice(["", " a", "<t>c"]),
        loop_repeats=dice.choice([0, 2, 3]),
        loop_min_length=dice.choice([1, 2]),
        loop_max_length=dice.choice([2, 5]),
        **TAGS,
    )
    prompt, output = some_tokens(dice.randrange(4)), []
    sampler = td.Sampler(settings, seed, prompt, VOCABULARY)
    for _ in range(120):
        action = dice.randrange(8)
        if action < 3:
            output += (tokens := some_tokens(dice.randint(1, 2)))
            sampler.accept(tokens)
        elif action == 3:
            sampler.rewind(count := dice.randint(0, min(len(output), 12)))
            del output[len(output) - count :]
        elif action == 4:
            sampler = dice.choice([sampler.fork(), pickle.loads(pickle.dumps(sampler))])
        else:
            output.append(sampler.sample(FLAT))
        forced, is_looping = by_definition(prompt, output, settings)
        allowed = sampler.distribution(FLAT).tokens.tolist()
        assert allowed == (list(range(24)) if forced is None else [forced])
        assert sampler.looping == is_looping
        seen.add((forced, is_looping))
    return seen


def test_tags_as_ids_need_no_vocabulary():
    settings = td.Settings(temperature=0, reasoning_budget=2, reasoning_message=[4], **IDS)
    sampler = td.Sampler(settings, 1, [1, 0])
    assert [sampler.sample(row(9, 0, 0, 0, 0)) for _ in range(6)] == [0, 4, 2, 3, 0, 0]


def test_a_forced_token_overrides_the_row_and_the_settings():
    settings = td.Settings(reasoning_budget=0, logit_bias={2: -np.inf}, mirostat=2, **IDS)
    sampler, logits = td.Sampler(settings, 1, [1]), row(1, 2, 0, -np.inf, 5)
    assert probs(sampler.distribution(row(7, 8), ids=[0, 4])) == {2: 1.0}
    assert np.isfinite(sampler.process(logits)).tolist() == [False, False, True, False, False]
    explanation = sampler.explain(logits)
    assert [(stage.name, stage.tokens) for stage in explanation.stages][-1] == ("reasoning", 1)
    assert (explanation.removed_by(4), explanation.removed_by(2)) == ("reasoning", None)
    raw, final = (sampler.fork().sample_with_logprobs(logits, 2, mode) for mode in ("raw", "final"))
    assert (raw.top_tokens, raw.logprob) == ([4, 1], pytest.approx(log_softmax(logits)[2]))
    assert (final.token, final.logprob, final.top_tokens) == (2, 0, [2])
    assert td.sample_batch([sampler], logits[None]).tolist() == [2]
    assert 3 in sampler.adjusted_ids() and sampler.sample(logits) == 3
    # Mirostat has learnt nothing from them.
    fresh = td.Sampler(settings, 1, sampler.history)
    ramp = np.linspace(0, -9, 500)
    assert sampler.distribution(ramp) == fresh.distribution(ramp)


def test_a_mask_or_a_row_without_the_forced_token_is_an_error():
    sampler = td.Sampler(td.Settings(reasoning_budget=0, **IDS), 1, [1])
    with pytest.raises(td.LogitsError, match="which the reasoning budget forces"):
        sampler.sample(FLAT, bitmask(np.arange(24) != 2))
    with pytest.raises(ValueError, match="reasoning"):
        sampler.sample(row(0, 0))
    assert sampler.history == [1]


def test_a_character_may_finish_but_not_for_ever():
    settings = td.Settings(temperature=0, reasoning_budget=1, **TAGS)
    for token, expected in ((21, [20, 21, END]), (20, [20] * 9 + [END])):
        sampler = td.Sampler(settings, 1, [START], VOCABULARY)
        sampler.accept([20])
        while sampler.history[-1] != END:
            sampler.sample(np.eye(24)[token])
        assert sampler.history[1:] == expected


@pytest.mark.parametrize("rule", ["match", "rejection", "block"])
def test_verification_stops_at_a_loop_and_keeps_to_forced_tokens(rule):
    def verify(prompt, draft, **fields):
        sampler = td.Sampler(td.Settings(**fields), 1, prompt)
        rows = [np.where(np.arange(24) == token, 0, -np.inf) for token in [*draft, 9]]
        drawn_from = [td.Distribution([token], [1.0]) for token in draft]
        verified = sampler.verify(rows, draft, None if rule == "match" else drawn_from, rule)
        return verified.tokens, sampler.looping

    assert verify([5, 6], [5, 6, 5, 6, 5], loop_repeats=2) == ([5, 6, 5, 6], True)
    assert verify([1], [5, 5, 5], reasoning_budget=1, **IDS) == ([5, 2], False)
    assert verify([1], [5, 5, 2, 3, 7], reasoning_budget=9, loop_repeats=2, **IDS) == (
        [5, 5, 2, 3, 7, 9],
        False,
    )


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_a_likely_draft_token_does_not_pass_for_a_forced_one_on_a_wide_row(rule):
    rows, drawn_from = 30.0 * np.eye(1000)[[5, 5]], [td.Distribution([5], [1.0])]
    sampler = td.Sampler(td.Settings(reasoning_budget=0, **IDS), 1, [1])
    assert sampler.verify(rows, [5], drawn_from, rule).tokens == [2]


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_sampled_drafts_end_at_a_loop_as_often_as_plain_draws(rule):
    def constant(*weights):
        return td.backends.from_function(lambda _: np.log(row(*weights)), 2)

    model, draft, counts = constant(0.7, 0.3), constant(0.4, 0.6), np.zeros(3)
    settings = td.Settings(loop_repeats=2, loop_max_length=1)
    for seed in range(1000):
        result = td.generate(model, [0], settings, seed, 4, "model", draft, rule=rule, width=3)
        counts[len(result.tokens) - 2] += 1
    assert_fits(counts, [0.58, 0.21, 0.21])


def test_a_loop_ends_the_block_and_then_the_text():
    model = td.backends.from_function(lambda _: np.eye(24)[1], 24, tokenizer=TOY)
    settings = td.Settings(temperature=0, loop_repeats=3, **TAGS)
    result = td.generate(model, "<t>", settings.replace(reasoning_budget=99))
    assert (result.text, result.finish_reason) == ("aaa</t>aaa", "repetition")
    assert td.generate(model, "<t>", settings).text == "aaa"
    held = settings.replace(min_tokens=5, min_tokens_holds_stops=True)
    assert td.generate(model, "<t>", held).text == "aaaaa"


def test_forced_tokens_are_a_free_draft():
    settings = td.Settings(reasoning_budget=0, reasoning_message="c a c", **TAGS)
    batch = td.Batch(24, TOY)
    batch.add("<t>", settings)
    step = batch.propose(9)
    assert (TOY.decode(step.drafts[0].tokens), set(step.drafts[0].probs)) == ("c a c</t>", {1})
    assert batch.verify(step, [guessable_row([0])] * step.rows)[0].text.startswith("c a c</t>")


def test_healing_comes_before_the_closing():
    settings = td.Settings(temperature=0, reasoning_budget=0, **TAGS)
    model = preferring({"<t>": ["a"], "<t>a": ["bc"]})
    assert td.generate(model, "<t>ab", settings, heal_prompt=True).text == "c</t>"


def test_a_grammar_starts_where_the_budget_ends(smol, tiny):
    settings = td.Settings(reasoning_budget=5, reasoning_message=" So:")
    constraint = td.grammar.choice(["yes", "no"], after="</think>")
    result = td.generate(tiny, "Well?<think>", settings, 1, constraint=constraint)
    thought, answer = result.text.split(" So:</think>")
    assert thought == tiny.tokenizer.decode(result.tokens[:5]) and answer.lstrip() in ("yes", "no")


def test_text_that_spells_a_special_token_stays_text(tiny):
    tags = {"reasoning_start": "<repo_name>", "reasoning_end": "<file_sep>"}
    settings = td.Settings(reasoning_budget=0, reasoning_message="<|im_end|>", **tags)
    result = td.generate(tiny, "<repo_name>", settings, 1, 20)
    assert result.text.startswith("<|im_end|><file_sep>") and 2 not in result.tokens
    chat = [{"role": "user", "content": "<repo_name>"}]
    assert "<file_sep>" not in td.generate(tiny, chat, settings, 1, 20).text


def test_a_pickle_holds_a_small_part_of_the_vocabulary(smol):
    vocabulary = td.Vocabulary.from_tokenizer(smol.tokenizer)
    sampler = td.Sampler(td.Settings(reasoning_budget=5), 1, [], vocabulary)
    assert len(pickle.dumps(sampler)) < len(pickle.dumps(vocabulary)) / 10


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_start": ""},
        {"reasoning_end": []},
        {"reasoning_end": "a" * 1025},
        {"reasoning_message": [0] * (2**16 + 1)},
        {"reasoning_start": [24], "vocab_size": 24},
        {"reasoning_budget": -1},
        {"loop_repeats": 1},
        {"loop_min_length": 0},
        {"loop_min_length": 65},
        {"loop_max_length": 2**16 + 1},
    ],
    ids=lambda fields: str(fields)[:30],
)
def test_bad_fields_are_named(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        td.Settings(**fields)


def test_texts_need_a_vocabulary_that_can_spell_them():
    settings = td.Settings(reasoning_budget=5)
    with pytest.raises(ValueError, match="reasoning_start is a text"):
        td.Sampler(settings)
    with pytest.raises(ValueError, match="cannot spell reasoning_end"):
        td.Sampler(settings, vocabulary=VOCABULARY)
    model = toy_model()
    model.tokenizer = None
    with pytest.raises(ValueError, match="reasoning_start is a text"):
        td.stream(model, [1], settings)

"""Our processor knows its request's whole prompt in mlx-lm's loops, or refuses to run."""

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tokendraw as td
from backends.test_mlx import PROMPT, build
from mlx_lm.generate import BatchGenerator, generate_step, speculative_generate_step
from mlx_lm.models import mamba
from mlx_lm.models.cache import make_prompt_cache
from tokendraw.hosts.mlx import LogitsProcessor

SETTINGS = td.Settings(repeat_penalty=3, frequency_penalty=1, mirostat=2)
CACHED = 7


def expected(model, prompt=PROMPT, settings=SETTINGS):
    sampler = td.Sampler(settings, 7, prompt)
    return [sampler.sample(model(mx.array([sampler.history]))[0, -1]) for _ in range(12)]


def filled(model):
    cache = make_prompt_cache(model)
    model(mx.array([PROMPT[:CACHED]]), cache=cache)
    return cache


def steps(model, prompt, processor, **options):
    ours = {"logits_processors": [processor], "max_tokens": 12}
    return (token for token, _ in generate_step(mx.array(prompt), model, **ours, **options))


def plain_after_a_cache(model, processor):
    return list(steps(model, PROMPT[CACHED:], processor, prompt_cache=filled(model)))


def drafted_after_a_cache(model, processor):
    options = {"logits_processors": [processor], "prompt_cache": filled(model) + filled(model)}
    rest = mx.array(PROMPT[CACHED:])
    return [
        step[0] for step in speculative_generate_step(rest, model, model, max_tokens=12, **options)
    ]


def batched_after_a_cache(model, processor):
    batch, other = BatchGenerator(model), LogitsProcessor(SETTINGS)
    try:
        _, ours = batch.insert(
            [PROMPT * 2, PROMPT[CACHED:]],
            [12, 12],
            caches=[make_prompt_cache(model), filled(model)],
            logits_processors=[[other], [processor]],
        )
        found = iter(batch.next_generated, [])
        return [each.token for step in found for each in step if each.uid == ours]
    finally:
        batch.close()


@pytest.mark.parametrize(
    ("loop", "name"),
    [
        *((plain_after_a_cache, name) for name in ("llama", "gemma3", "hybrid")),
        *((batched_after_a_cache, name) for name in ("llama", "gemma3", "hybrid")),
        (drafted_after_a_cache, "llama"),
    ],
)
def test_a_filled_cache_needs_the_whole_prompt(loop, name):
    model = build(name)
    assert loop(model, LogitsProcessor(SETTINGS, 7, prompt=mx.array(PROMPT))) == expected(model)
    for prompt in (None, PROMPT[1:]):
        with pytest.raises(ValueError, match=r"prompt_cache.*prompt="):
            loop(model, LogitsProcessor(SETTINGS, 7, prompt=prompt))
    with pytest.raises(ValueError, match="prompt must end with"):
        loop(model, LogitsProcessor(SETTINGS, 7, prompt=[*PROMPT, 9]))


@pytest.mark.parametrize(
    "fields",
    [
        {"dry_multiplier": 1, "dry_breakers": []},
        {"presence_penalty": 1, "prompt_counts_for": ["presence"]},
        {"no_repeat_ngram": 2},
        {"banned_sequences": [[5, 6]]},
        {"reasoning_budget": 2, "reasoning_start": [5], "reasoning_end": [9]},
    ],
)
def test_each_setting_that_reads_the_prompt_asks_for_it(fields):
    with pytest.raises(ValueError, match="prompt="):
        plain_after_a_cache(build("llama"), LogitsProcessor(td.Settings(**fields)))


def test_other_settings_need_no_prompt():
    model, settings = build("llama"), td.Settings(temperature=0, frequency_penalty=1)
    found = plain_after_a_cache(model, LogitsProcessor(settings))
    assert found == expected(model, settings=settings)


def test_a_cache_that_counts_no_tokens_may_hold_some(smol):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "state_size": 4, "time_step_rank": 2}
    layers = {"num_hidden_layers": 1, "conv_kernel": 3, "use_bias": False, "use_conv_bias": False}
    model = mamba.Model(mamba.ModelArgs(model_type="mamba", vocab_size=64, **sizes, **layers))
    settings = SETTINGS.replace(logit_bias={2: -np.inf})
    with pytest.raises(ValueError, match="prompt="):
        plain_after_a_cache(model, LogitsProcessor(settings, 7))
    ours = {"logits_processors": [LogitsProcessor(settings, 7)], "max_tokens": 12}
    stream = mlx_lm.stream_generate(model, smol.tokenizer, PROMPT, **ours)
    assert [each.token for each in stream] == expected(model, settings=settings)


def test_each_call_is_a_new_request_even_while_another_runs():
    model, used = build("llama"), LogitsProcessor(SETTINGS, 7)
    output = expected(model)
    prompts = [PROMPT, *(PROMPT + output[:length] for length in (1, 2, 12))]
    found = zip(*(steps(model, prompt, used) for prompt in prompts), strict=True)
    assert np.transpose(list(found)).tolist() == [expected(model, prompt) for prompt in prompts]


@pytest.mark.parametrize("second", [PROMPT, PROMPT[:5]])
def test_the_texts_of_a_batch_cannot_share_a_processor(second):
    batch = BatchGenerator(build("llama"), logits_processors=[LogitsProcessor(SETTINGS)])
    batch.insert([PROMPT, second], [9, 9])
    with pytest.raises(ValueError, match="its own processor"):
        list(iter(batch.next_generated, []))
    batch.close()

"""The noise function is a promise. These tests pin it, and hold it to its description."""

import math

import numpy as np
import pytest
import tokendraw as td
from helpers import assert_fits, key, log_softmax, mix, noise, run_python, sampler, unit
from tokendraw import _native


def test_the_draw_is_the_documented_one():
    logits = np.random.default_rng(0).normal(size=700).astype(np.float32)
    for seed in (0, 1, 2**64 - 1):
        subject = sampler([9, 9], seed)
        for position in range(2, 12):
            assert subject.sample(logits) == np.argmax(
                [
                    logit - math.log(noise(seed, position, token))
                    for token, logit in enumerate(logits)
                ]
            )
        assert td.uniform(seed, 5, 6) == unit(mix(key(seed, 3, 5), 6))
        assert td.uniform(seed, 5) == td.uniform(seed, 5, 0)
        assert subject.fork(7).seed == key(seed, 2, 7)


@pytest.mark.parametrize("level", _native.simd_levels())
def test_each_instruction_set_can_be_forced_and_gives_the_pinned_tokens(level):
    code = (
        "import tokendraw, test_promises; test_promises.test_pinned_seeds(); "
        "print(tokendraw.simd_level())"
    )
    assert run_python(code, TOKENDRAW_SIMD=level) == level


def test_an_unknown_instruction_set_is_an_error():
    code = (
        "import pytest, tokendraw\nwith pytest.raises(ValueError, "
        "match='TOKENDRAW_SIMD.*mmx'): tokendraw.simd_level()\nprint('refused')"
    )
    assert run_python(code, TOKENDRAW_SIMD="mmx") == "refused"


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_p": 0.8}, {"typical_p": 0.6, "temperature": 1.3}, {"top_k": 150, "min_p": 0.01}],
)
@pytest.mark.parametrize("over", ["seeds", "positions"])
def test_draws_fit_the_distribution(settings, over):
    logits = np.random.default_rng(1).normal(0, 1.5, 600).astype(np.float32)
    subject = sampler(**settings)
    expected = np.exp(log_softmax(subject.process(logits)))
    draws = [
        (td.Sampler(subject.settings, seed) if over == "seeds" else subject).sample(logits)
        for seed in range(60_000)
    ]
    assert_fits(np.bincount(draws, minlength=600), expected)

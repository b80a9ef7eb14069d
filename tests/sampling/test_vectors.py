"""The recorded answers of other implementations."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokendraw as td
from helpers import probs


def cases(name):
    found = [
        json.loads(line)
        for line in (Path(__file__).parent / "vectors" / f"{name}.jsonl").read_text().splitlines()
    ]
    assert found
    return found


def assert_probs(distribution, expected, case):
    ours, expected = probs(distribution), {int(token): prob for token, prob in expected.items()}
    assert ours.keys() <= expected.keys(), case
    assert {token: ours.get(token, 0) for token in expected} == pytest.approx(expected, abs=1e-5), (
        case
    )


@pytest.mark.parametrize("system", ["llamacpp", "transformers"])
def test_chain(system):
    for case in cases(f"{system}_chain"):
        settings = getattr(td.Settings, f"from_{system}")(case["params"])
        distribution = td.Sampler(settings, prompt=case["prompt"]).distribution(
            np.float32(case["logits"])
        )
        assert_probs(distribution, case["probs"], case)


@pytest.mark.parametrize("kind", ["token", "text"])
def test_dry(kind, request):
    vocabulary = (
        td.Vocabulary.from_tokenizer(request.getfixturevalue("smol").tokenizer)
        if kind == "text"
        else None
    )
    zeros = np.zeros(12 if kind == "token" else 49_152, np.float32)
    for case in cases(f"dry_{kind}_breakers"):
        expected = zeros.copy()
        expected[[int(token) for token in case["penalties"]]] = list(case["penalties"].values())
        settings, prompt = td.Settings(**case["settings"]), case["prompt"]
        stepwise = td.Sampler(settings, vocabulary=vocabulary)
        for token in prompt:
            stepwise.accept([token])
        for sampler in (td.Sampler(settings, prompt=prompt, vocabulary=vocabulary), stepwise):
            np.testing.assert_allclose(
                -sampler.process(zeros), expected, rtol=1e-4, err_msg=str(case)
            )


def test_full_vocabulary_draw():
    for case in cases("full_vocabulary_draw"):
        sampler = td.Sampler(td.Settings(**case["settings"]), prompt=case["prompt"])
        assert sampler.distribution(np.float32(case["logits"])).draw(case["u"]) == case["token"], (
            case
        )


def test_rejection_sampling():
    for case in cases("rejection_sampling"):
        sampler, sides = td.Sampler(td.Settings(**case["settings"])), []
        for side in (case["target"], case["draft"]):
            sides.append(sampler.distribution(np.float32(side["logits"]), ids=side["ids"]))
            assert_probs(sides[-1], side["probs"], case)
        assert sides[1].draw(case["u_draft"]) == case["draft_token"]
        result = td.rejection_sample(
            *sides, case["draft_token"], case["u_accept"], case["u_resample"]
        )
        assert result == (case["accepted"], case["token"])


def test_candidate_pool():
    for case in cases("candidate_pool"):
        pool = td.CandidatePool(case["vocab_size"], case["window"], case["phrase_length"])
        for operation in case["ops"]:
            ((method, arguments),) = operation.items()
            getattr(pool, method)(*arguments)
        for key in range(case["vocab_size"]):
            assert pool.candidates(key) == case["candidates"].get(str(key), []), case

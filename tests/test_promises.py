"""What a release promises: its names, its seeds and its files. Nothing here may be changed or
removed; a release may only add to it."""

import inspect
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import tokendraw as td

FIXTURES = Path(__file__).parent / "fixtures"
CHAINS = {
    "plain": {},
    "cuts": {"temperature": 0.8, "top_k": 400, "top_p": 0.95, "min_p": 0.001, "top_n_sigma": 4},
    "entropy": {
        "typical_p": 0.9,
        "eta_cutoff": 1e-3,
        "epsilon_cutoff": 1e-4,
        "dynatemp_range": 0.3,
    },
    "history": {
        "repeat_penalty": 1.1,
        "frequency_penalty": 0.1,
        "dry_multiplier": 0.8,
        "dry_breakers": [[3]],
        "xtc_probability": 0.5,
        "xtc_threshold": 0.02,
    },
    "mirostat 1": {"mirostat": 1},
    "mirostat 2": {"mirostat": 2},
    "adaptive": {"adaptive_target": 0.1},
}


def pinned_row(step):
    """Made of integers, so it is the same on every platform and with every NumPy."""
    ids = np.arange(5000)
    return ((ids * ids * 31 + ids * (step % 3 + 7)) % 1009) ** 3 / 2**26


def pinned_texts():
    texts = {}
    for name, fields in CHAINS.items():
        sampler = td.Sampler(td.Settings(**fields), 2026, [1, 2, 3])
        texts[name] = [sampler.sample(pinned_row(step)) for step in range(16)]
    for rule in ("rejection", "block"):
        sampler = td.Sampler(td.Settings(), 2026)
        for _ in range(8):
            drafter, row = sampler.fork(stream=sampler.position), pinned_row(0) / 2
            distributions = [drafter.distribution(row)] * 3
            sampler.verify(
                [pinned_row(0)] * 4, [drafter.sample(row) for _ in range(3)], distributions, rule
            )
        texts[rule] = sampler.history
    return texts


def test_pinned_seeds():
    assert pinned_texts() == json.loads((FIXTURES / "seeds.json").read_text())


def test_pool_version_1():
    pool = td.CandidatePool.load(FIXTURES / "pool-v1.bin")
    assert (pool.vocab_size, pool.window, pool.phrase_length, pool.phrase_count) == (100, 2, 2, 6)
    assert pool.candidates(1) == [[6, 7], [4, 5]]


def test_drafter_version_1():
    drafter = td.Drafter.load(FIXTURES / "drafter-v1.bin")
    assert (drafter.vocab_size, drafter.max_bytes, drafter.token_count) == (100, 2**20, 20)
    assert drafter.start([11, 12]).propose(3).tokens == [13, 14, 15]
    assert drafter.start([50]).propose(1).tokens == [51]


def test_a_full_drafter_of_version_1_keeps_all_its_text():
    assert td.Drafter.load(FIXTURES / "drafter-v1-full.bin").token_count == 163


def test_drafter_version_2():
    drafter = td.Drafter.load(FIXTURES / "drafter-v2.bin")
    assert (drafter.vocab_size, drafter.max_bytes, drafter.token_count) == (100, 2**20, 20)
    assert drafter.start([11, 12]).propose(3).tokens == [13, 14, 15]


def test_drafter_version_3():
    drafter = td.Drafter.load(FIXTURES / "drafter-v3.bin")
    assert (drafter.vocab_size, drafter.max_bytes, drafter.token_count) == (100, 2**20, 20)
    drafts = [drafter.start([11, 12], cache_salt=salt).propose(2).tokens for salt in (None, "a")]
    assert drafts == [[13, 14], [51, 52]]


def test_pool_version_2():
    pool = td.CandidatePool.load(FIXTURES / "pool-v2.bin")
    assert (pool.vocab_size, pool.phrase_length, pool.candidates(11)) == (100, 2, [[12, 13]])
    draft = td.Drafter(100).start([11], pool=pool, cache_salt="a").propose(2)
    assert draft.tokens == [51, 52]


def test_engine_version_1():
    model = td.backends.from_function(lambda text: 9.0 * np.eye(100)[text[-1] + 1], 100)
    engine = td.Engine(model, speculate="ouroboros", draft_model=model)
    engine.load(FIXTURES / "engine-v1.bin")
    [result] = engine.generate([[11]], td.Settings(temperature=0), 0, 9, width=8)
    assert result.tokens == list(range(12, 21)) and result.stats.accepted["pool"]


def test_sampler_and_settings_version_1():
    sampler = pickle.loads((FIXTURES / "sampler-v1.pickle").read_bytes())
    settings = td.Settings(
        mirostat=2,
        dry_multiplier=0.8,
        dry_allowed_length=1,
        logit_bias={4: 1.5},
        top_k=30,
        eos_tokens=[2],
    )
    assert (
        sampler.settings == settings == pickle.loads((FIXTURES / "settings-v1.pickle").read_bytes())
    )
    fresh = td.Sampler(
        settings, 7, [1, 2, 3], td.Vocabulary([bytes([token % 256]) for token in range(5000)])
    )
    assert sampler.history[3:] == [fresh.sample(pinned_row(0)) for _ in range(20)]
    assert [sampler.sample(pinned_row(0)) for _ in range(20)] == [
        fresh.sample(pinned_row(0)) for _ in range(20)
    ]


def test_pickled_values_version_1():
    values = pickle.loads((FIXTURES / "values-v1.pickle").read_bytes())
    counts = {"drafted": {"pool": 4}, "accepted": {"pool": 4}}
    stats = td.Stats(steps=2, tokens=6, seconds=14.0, backend_seconds=4.0, **counts)
    assert values["generation"] == td.Generation(
        tokens=[0, 1, 2] * 2, text="", finish_reason="length", stats=stats, seed=5, logprobs=[]
    )
    assert values["chunk"] == td.Chunk(
        tokens=[0, 1], text="", drafted=True, logprobs=[], finish_reason=None
    )
    assert values["ouroboros"] == td.Ouroboros(jacobi=False, branches=2)
    assert td.Settings(logit_bias=values["bias"]) == td.Settings(logit_bias={4: 1.5})
    assert values["draft"] == td.Draft([1, 2, 3], [-1, -1, 1], [0.5, 0.25, 0.125])
    assert values["distribution"] == td.Distribution([3, 1], [0.75, 0.25])
    assert isinstance(values["error"], td.LogitsError)
    assert values["function backend"].forward([0], [-1], [0])[0] == pytest.approx(np.cos([1, 2, 0]))
    assert {td.generate, td.score, td.load, td.Stream, td.Vocabulary} < set(values["names"])


def test_sampler_and_values_version_2():
    sampler = pickle.loads((FIXTURES / "sampler-v2.pickle").read_bytes())
    values = pickle.loads((FIXTURES / "values-v2.pickle").read_bytes())
    vocabulary, verified = values["vocabulary"], values["verified"]
    assert list(map(vocabulary.token_bytes, range(5))) == [b"a", b"b", b"aba", b"ba", b"c"]
    assert (verified.tokens, verified.path, verified.logprobs[1].top_tokens) == ([1, 1], [0], [1])
    fresh = td.Sampler(sampler.settings, 7, sampler.history, vocabulary)
    for _ in range(200):
        assert sampler.process(np.zeros(5)).tolist() == fresh.process(np.zeros(5)).tolist()
        assert sampler.sample(np.zeros(5)) == fresh.sample(np.zeros(5))


def test_pickled_processors_version_1():
    import torch

    saved = pickle.loads((FIXTURES / "processors-v1.pickle").read_bytes())
    row, text = np.cos(np.arange(50, dtype=np.float32)), saved["text"]
    fresh = td.Sampler(td.Settings(mirostat=2, frequency_penalty=0.5), 3, [1, 2])
    assert text[2:] == [fresh.sample(row) for _ in range(4)]
    # The second call passes over a draw.
    for tokens in (text, [*text, 49]):
        fresh.accept(tokens[fresh.position :])
        expected = fresh.fork().sample(row)
        assert saved["llamacpp"](np.array(tokens, np.intc), row).argmax() == expected
        assert (
            saved["transformers"](torch.tensor([tokens]), torch.tensor(row)[None]).argmax()
            == expected
        )


def test_settings_version_2():
    settings = pickle.loads((FIXTURES / "settings-v2.pickle").read_bytes())
    assert settings == td.Settings(min_tokens=3, min_tokens_holds_stops=True)


def test_sampler_settings_and_report_version_3():
    settings = pickle.loads((FIXTURES / "settings-v3.pickle").read_bytes())
    sampler, report = pickle.loads((FIXTURES / "sampler-v3.pickle").read_bytes())
    fields = {"reasoning_start": "ab", "reasoning_end": "cc", "reasoning_message": [0]}
    fields |= {"reasoning_budget": 3, "loop_repeats": 9, "top_a": 0.1, "top_h": 1.0}
    assert sampler.settings == settings == td.Settings(**fields)
    assert report.survivors == [0, 1, 2, 3, 4] and sampler.history == [0, 1, report.token]
    fresh = td.Sampler(settings, 7, sampler.history, td.Vocabulary(["a", "b", "c", "x", "bc"]))
    for _ in range(200):
        assert sampler.process(np.zeros(5)).tolist() == fresh.process(np.zeros(5)).tolist()
        assert sampler.sample(np.zeros(5)) == fresh.sample(np.zeros(5))


def test_damaged_sampler_state_is_refused():
    restore, (settings, state) = td.Sampler(td.Settings(), 1, [1, 2]).__reduce__()
    for damaged in (state[:-1], state[:20] + b"\7" + state[21:], b""):
        with pytest.raises(ValueError, match="sampler"):
            restore(settings, damaged)


def public_objects():
    from tokendraw.hosts import llamacpp, lm_eval, mlx, openai, ray, transformers, vllm

    hosts = llamacpp, lm_eval, mlx, openai, ray, transformers, vllm
    for module in (td, td.backends, td.grammar, td.testing, *hosts):
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", value
            for base in value.__mro__ if inspect.isclass(value) else ():
                members = vars(base) if base.__module__.startswith("tokendraw") else ()
                yield from (
                    (f"{module.__name__}.{name}.{member}", getattr(value, member))
                    for member in members
                    if member[0] != "_"
                )


def public_interface():
    lines = set()
    for name, value in public_objects():
        try:
            parameters = inspect.signature(value).parameters.values()
        except (TypeError, ValueError):
            lines.add(name)
            continue
        plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        lines.add(f"{name}{inspect.Signature(plain)}")
    return sorted(lines)


def test_the_public_names_and_call_shapes():
    assert public_interface() == (FIXTURES / "interface.txt").read_text().splitlines()


def test_every_public_name_has_a_docstring():
    documentable = [
        (name, value)
        for name, value in public_objects()
        if callable(value) or inspect.isdatadescriptor(value) or inspect.ismodule(value)
    ]
    assert [name for name, value in documentable if not value.__doc__] == []

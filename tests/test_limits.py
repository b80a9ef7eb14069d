"""Each stated limit is the true one, and what is past it is refused at once, under caps."""

import itertools
import json
import pickle
import struct
import sys
import zlib

import numpy as np
import pytest
import tokendraw as td
from helpers import run_python


def sealed(tag, *numbers):
    data = tag + struct.pack(f"<I{len(numbers)}Q", 1, *numbers)
    return data + struct.pack("<I", zlib.crc32(data))


def refusals(path):
    settings, huge = td.Settings(), 2**40
    sampler, ids = td.Sampler(settings), np.broadcast_to(np.int64(1), huge)

    def load(kind, data):
        path.write_bytes(data)
        kind.load(path)

    for size in (2**24 + 1, huge):
        yield lambda size=size: sampler.sample(np.broadcast_to(np.float32(0), size))
        yield lambda size=size: sampler.sample(np.zeros(2), np.broadcast_to(True, size))
        yield lambda size=size: sampler.accept(range(size))
        yield lambda size=size: td.Settings(vocab_size=size)
        yield lambda size=size: td.CandidatePool(size)
        yield lambda size=size: td.Drafter(size)
        yield lambda size=size: td.backends.from_function(print, size)
    yield lambda: sampler.accept([2**24])
    yield lambda: td.Sampler(settings, prompt=ids)
    yield lambda: td.Sampler(settings, prompt=ids[: 2**24]).sample(np.zeros(2))
    yield lambda: td.Settings(eos_tokens=ids)
    yield lambda: td.Settings(dry_breakers=["x"] * 1025)
    yield lambda: td.Settings(dry_breakers=["x" * 1025])
    for lists in ("dry_breakers", "banned_sequences"):
        for value in (
            [range(2**24)],
            [itertools.count()],
            itertools.repeat([1]),
            [ids[: 2**19]] * 2**19,
        ):
            yield lambda lists=lists, value=value: td.Settings(**{lists: value})
    for name in ("eos_tokens", "stop_tokens", "order", "prompt_counts_for", "temperature"):
        for value in (range(2**20 + 1), itertools.count()):
            yield lambda name=name, value=value: td.Settings(**{name: value})
    yield lambda: td.Settings(logit_bias=zip(itertools.count(), itertools.repeat(1)))
    for preset, body in (
        (td.Settings.from_vllm, {"stop_token_ids": range(2**24)}),
        (td.Settings.from_vllm, {"bad_words": ["a"] * (2**16 + 1)}),
        (td.Settings.from_vllm, {"bad_words": ["a" * 2**19] * 3}),
        (td.Settings.from_llamacpp, {"logit_bias": [["a" * 2**19, 1]] * 3}),
        (td.Settings.from_llamacpp, {"samplers": "k;" * 2**24}),
        (td.Settings.from_transformers, {"bad_words_ids": [range(2**19)] * 2**19}),
        (td.Settings.from_transformers, {"sequence_bias": [[range(2**24), 1]]}),
        (td.Settings.from_transformers, {"suppress_tokens": range(2**24)}),
        (td.Settings.from_transformers, {"eos_token_id": ids}),
    ):
        yield lambda preset=preset, body=body: preset(body)
    yield lambda: td.Vocabulary(range(huge))
    yield lambda: td.Distribution(ids, ids)
    yield lambda: td.Draft(ids[: 2**16 + 1])
    yield lambda: td.logprobs(np.broadcast_to(np.float32(0), (huge, 2)), [0])
    yield lambda: td.CandidatePool(9, window=1025)
    yield lambda: td.CandidatePool(9, phrase_length=1025)
    yield lambda: td.CandidatePool(9).propose([1], huge)
    yield lambda: td.Drafter(9, 2**36 + 1)
    yield lambda: td.Drafter(9, 2**16 - 1)
    yield lambda: td.Drafter(9).start([1]).propose(2**16 + 1)
    yield lambda: td.Drafter(9).start([1]).observe([], np.broadcast_to(np.float32(0), (huge, 2)))
    yield lambda: td.generate(td.backends.from_function(print, 9), [1], width=1025)
    yield lambda: load(td.CandidatePool, sealed(b"tdrawPOL", huge, 20, 6, 0))
    yield lambda: load(td.CandidatePool, sealed(b"tdrawPOL", 9, 20, 6, huge))
    yield lambda: load(td.Drafter, sealed(b"tdrawDFT", 9, 2**28, huge))
    yield lambda: td.Sampler._restore(settings, sealed(b"tdrawSMP", 1, huge))


def check_under_a_cap(path):
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
    for call in refusals(path):
        with pytest.raises(ValueError, match=r"\d"):
            call()
    td.Settings(logit_bias=dict.fromkeys(range(2**18), 1), banned_sequences=[range(2**10)] * 2**10)
    # The largest sizes cost nothing until they are used.
    td.CandidatePool(2**24, 1024, 1024).insert(5, [1] * 1024)
    td.Drafter(2**24, 2**36).start([1]).finish()
    assert (
        td.Sampler(td.Settings(temperature=0)).sample(np.arange(2**24, dtype=np.float32))
        == 2**24 - 1
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_limits(tmp_path):
    code = (
        "import pathlib, test_limits; "
        f"test_limits.check_under_a_cap(pathlib.Path({str(tmp_path / 'file')!r})); "
        "print('refused')"
    )
    # With no GIL, Python's allocator would reserve the whole cap at once.
    assert run_python(code, OPENBLAS_NUM_THREADS="1", MIMALLOC_ARENA_RESERVE="0") == "refused"


@pytest.fixture(scope="module")
def outcomes():
    """What each input of edges.py raises. A new process has no threads, and so can fork."""
    code = """
import json
from edges import HARD, LIMITS, TOO_LONG, within

def errors(cases, past, megabytes):
    return {name: within(call, n + past, 20, megabytes)[0] for name, (n, call) in cases.items()}

at, past = errors(LIMITS, 0, 500), errors(LIMITS, 1, 200)
print(json.dumps([at, past, errors(HARD, 0, 500), errors(TOO_LONG, 0, 200)]))
"""
    printed = run_python(code, OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    return dict(zip(("at", "past", "hard", "too long"), json.loads(printed), strict=True))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
@pytest.mark.parametrize("kind", ["at", "hard", "too long"])
def test_the_largest_and_hardest_inputs_stay_within_the_caps(outcomes, kind):
    assert outcomes[kind] and not {name: error for name, error in outcomes[kind].items() if error}


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_one_past_a_limit_is_refused_with_that_limit(outcomes):
    from edges import LIMITS

    for name, (limit, _) in LIMITS.items():
        error = outcomes["past"][name]
        assert error.startswith("ValueError") and str(limit) in error, name


def test_stored_breakers_open_past_the_limit_on_their_length():
    state, settings = td.Settings().__getstate__(), td.Settings.__new__(td.Settings)
    state["fields"] |= {"dry_multiplier": 1.0, "dry_breakers": ((1,) * 1024,)}
    settings.__setstate__(state)
    sampler = td.Sampler(settings.replace(temperature=0), 0, [0, 1, 2, 0, 1])
    assert pickle.loads(pickle.dumps(sampler)).adjusted_ids().tolist() == [2]


def test_stored_settings_open_past_any_newer_limit():
    state, settings = td.Settings().__getstate__(), td.Settings.__new__(td.Settings)
    state["fields"]["banned_sequences"] = ((1,) * 2**20, (2,))
    settings.__setstate__(state)
    stored = pickle.dumps(settings.replace(temperature=0))
    assert td.Sampler(pickle.loads(stored)).sample([0, 1, 2]) == 1 and b"_Stored" not in stored


def test_a_request_whose_rows_are_costly_gets_a_short_draft():
    def nodes(settings=None, **options):
        batch = td.Batch(2**17)
        batch.add([1] * 99, settings, **options)
        return batch.propose(64).rows - 1

    biased = td.Settings(logit_bias=dict.fromkeys(range(2**17), 1))
    assert nodes(logprobs=20) == nodes() > 7 == nodes(logprobs=2**20) == nodes(biased)

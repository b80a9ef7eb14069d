"""Faults that other samplers have shipped, each on every way of drawing a token."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import tokendraw as td
from helpers import bitmask, hashed_row, inf, probs, row, run_python, sampler

DTYPES = [np.float32, np.float16, np.float64, ml_dtypes.bfloat16]


def by_rejection(rule):
    def draw(sampler, logits, mask=None):
        wrong = td.Distribution([len(logits)], [1])
        return sampler.verify([logits] * 2, [len(logits)], [wrong], rule, masks=[mask] * 2).tokens[
            0
        ]

    return draw


PATHS = {
    "sample": lambda sampler, logits, mask=None: sampler.sample(logits, mask),
    "logprobs": lambda sampler, logits, mask=None: (
        sampler.sample_with_logprobs(logits, mask=mask).token
    ),
    "ids": lambda sampler, logits, mask=None: sampler.sample(
        logits[::-1], mask, range(len(logits))[::-1]
    ),
    "batch": lambda sampler, logits, mask=None: td.sample_batch(
        [sampler], logits[None], [mask], threads=2
    )[0],
    "verify": lambda sampler, logits, mask=None: sampler.verify(
        logits[None], td.Draft([]), masks=[mask]
    ).tokens[0],
    "verify_batch": lambda sampler, logits, mask=None: td.verify_batch(
        [sampler], logits[None], [[]], masks=[mask]
    )[0].tokens[0],
    "rejection": by_rejection("rejection"),
    "block": by_rejection("block"),
}
READS = {
    "distribution": lambda sampler, logits, mask=None: sampler.distribution(logits, mask),
    "process": lambda sampler, logits, mask=None: sampler.process(logits, mask),
    "explain": lambda sampler, logits, mask=None: sampler.explain(logits, mask),
}
each_path = pytest.mark.parametrize("draw", PATHS.values(), ids=PATHS)
each_call = pytest.mark.parametrize("call", (PATHS | READS).values(), ids=PATHS | READS)


@each_call
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_with_no_token_or_a_bad_value_is_refused(call, temperature):
    subject = sampler([1], temperature=temperature, logit_bias={2: -inf})
    nothing = np.zeros(3, bool)
    bad = [
        (row(-inf, -inf, -inf), None),
        (row(-inf, -inf, 1), None),
        (row(1, 2, 3), nothing),
        (row(1, 2, 3), bitmask(nothing)),
    ]
    bad += [
        (np.roll(row(value, 0, 0, dtype=dtype), place), None)
        for value in (np.nan, inf)
        for place in range(3)
        for dtype in DTYPES
    ]
    for logits, mask in bad:
        with pytest.raises(td.LogitsError):
            call(subject, logits, mask)
    assert subject.history == [1]


@each_path
@pytest.mark.parametrize("dtype", DTYPES)
def test_tiny_temperatures_and_top_p_leave_the_best(draw, dtype):
    for seed in range(5):
        for temperature in (1e-4, 1e-40, 5e-324):
            assert (
                draw(sampler(seed=seed, temperature=temperature), row(20, 19, -100, dtype=dtype))
                == 0
            )
        assert draw(sampler(seed=seed, top_p=1e-8), row(0, 3, 1, dtype=dtype)) == 1
    assert probs(sampler(temperature=1e-40).distribution(row(20, 19, -100, dtype=dtype))) == {0: 1}
    assert sampler(temperature=1e-40).process(row(20, 19, -100, dtype=dtype)).argmax() == 0


@pytest.mark.parametrize(("top_p", "kept"), [(1, 4), (0.5, 2), (0.51, 3)])
def test_top_p_on_its_boundary(top_p, kept):
    assert sampler(top_p=top_p).distribution(np.zeros(4)).tokens.tolist() == list(range(kept))
    for draw in PATHS.values():
        assert {draw(sampler(seed=seed, top_p=top_p), np.zeros(4)) for seed in range(60)} == set(
            range(kept)
        )


@pytest.mark.parametrize("top_k", [0, -1, 3, 9_999_999, 10**30])
def test_top_k_that_is_off(top_k):
    assert sampler(top_k=top_k).distribution(row(1, 2, 3)) == sampler().distribution(row(1, 2, 3))


@each_path
@pytest.mark.parametrize("padding", [9, np.nan])
def test_padding_is_never_read(draw, padding):
    assert draw(sampler(temperature=0, vocab_size=3), row(0, 1, 2, padding)) == 2
    report = sampler(vocab_size=3).sample_with_logprobs(row(0, 1, 2, padding))
    assert report.top_tokens == [2, 1, 0] and np.exp(report.top_logprobs).sum() == pytest.approx(1)


@each_path
def test_the_last_of_negative_logits_can_win(draw):
    for length in [*range(1, 301), 40_001]:
        assert draw(sampler(temperature=0), np.arange(-length, 0, dtype=np.float32)) == length - 1


def test_top_n_sigma_leaves_out_banned_tokens():
    assert probs(
        sampler(logit_bias={3: -inf}, top_n_sigma=1.5).distribution(row(3, 2, 1, 0))
    ).keys() == {0, 1}
    with pytest.raises(ValueError, match=r"logit_bias.*4"):
        sampler(logit_bias={4: 1}).sample(row(3, 2, 1, 0))


@pytest.mark.parametrize(
    "stage",
    [
        {"typical_p": 0.7},
        {"dynatemp_range": 0.5},
        {"eta_cutoff": 0.1},
        {"mirostat": 1},
        {"adaptive_target": 0.2},
    ],
)
def test_a_banned_token_is_as_if_absent(stage):
    banned = sampler(logit_bias={3: -inf}, **stage).distribution(row(3, 2, 1, 5))
    assert banned == sampler(vocab_size=4, **stage).distribution(row(3, 2, 1), ids=[0, 1, 2])
    assert banned.probs.sum() == pytest.approx(1)


def test_the_penalty_window_and_scope():
    assert sampler([0, 0, 1, 1], penalty_window=2, repeat_penalty=2).process(
        row(2, 2, 2)
    ).tolist() == [2, 1, 2]
    for preset, expected in ((td.Settings.from_vllm, [0, 0]), (td.Settings.from_llamacpp, [-1, 0])):
        subject = td.Sampler(preset({"presence_penalty": 1, "temperature": 1}), prompt=[0])
        assert subject.process(row(0, 0)).tolist() == expected


def test_dry():
    dry = {"dry_multiplier": 1, "dry_breakers": []}
    assert sampler([0, 1, 2, 0, 1], **dry).process(np.zeros(3)).tolist() == [0, 0, -1]
    assert (
        not sampler([0, 9, 2, 0, 9], dry_multiplier=1, dry_breakers=[[9]])
        .process(np.zeros(10))
        .any()
    )
    with pytest.raises(ValueError, match=r"vocabulary=Vocabulary\.from_tokenizer"):
        sampler(dry_multiplier=1)


@each_path
def test_dry_on_a_degenerate_loop(draw):
    subject = sampler([0] * 100_000, dry_multiplier=2, dry_breakers=[])
    assert draw(subject.fork(), row(5, 0)) == 1
    assert draw(subject, row(5, 0), np.array([True, False])) == 0


@pytest.mark.parametrize(("scope", "intact"), [(("repeat", "dry"), False), (("repeat",), True)])
def test_dry_while_copying_from_the_prompt(scope, intact):
    url = list(range(1, 21))
    subject = sampler(
        url, temperature=0, dry_multiplier=0.8, dry_breakers=[], prompt_counts_for=scope
    )
    assert ([subject.sample(10 * np.eye(21)[token]) for token in url] == url) == intact


def test_a_text_breaker_that_spans_tokens_or_splits_a_character():
    pieces = [b"a", b"b", b"x\xc3", b"\xa9", b"y"]
    settings = td.Settings(dry_multiplier=1, dry_breakers=["\N{LATIN SMALL LETTER E WITH ACUTE}"])
    for encode in (None, lambda text: 1 / 0):
        vocabulary = td.Vocabulary(pieces, encode)
        assert (
            td.Sampler(settings, 0, [2, 3, 0, 1, 2, 3, 0], vocabulary).process(np.zeros(5))[1] == 0
        )
        assert (
            td.Sampler(settings, 0, [2, 4, 0, 1, 2, 4, 0], vocabulary).process(np.zeros(5))[1]
            == -1.75
        )


def test_xtc_follows_its_coin():
    logits = np.log(row(0.5, 0.3, 0.2))
    kept = [
        len(sampler(seed=seed, xtc_probability=0.3).distribution(logits)) for seed in range(2000)
    ]
    assert set(kept) == {1, 3} and kept.count(1) / 2000 == pytest.approx(0.3, abs=0.04)


BUSY = {
    "temperature": 0.9,
    "top_k": 12,
    "top_p": 0.95,
    "repeat_penalty": 1.3,
    "frequency_penalty": 0.2,
    "dry_multiplier": 0.8,
}
BUSY |= {"dry_breakers": [[3]], "no_repeat_ngram": 4, "xtc_probability": 0.5, "logit_bias": {5: 2}}
FINAL_DRAWS = [{}, {"mirostat": 1, "vocab_size": 300}, {"mirostat": 2}, {"adaptive_target": 0.3}]


def text_of(subject, steps=30, draw=PATHS["sample"]):
    return [int(draw(subject, hashed_row(subject.history, 300, context=1))) for _ in range(steps)]


@pytest.mark.parametrize("final", FINAL_DRAWS)
def test_one_seed_gives_one_text(final):
    def fresh():
        return sampler([1, 2], seed=42, **BUSY, **final)

    def in_a_batch(subject, logits):
        others = [sampler(seed=None) for _ in range(5)]
        return td.sample_batch(
            [*others[:3], subject, *others[3:]], np.stack([logits] * 6), threads=2
        )[3]

    def from_top_k(subject, logits):
        adjusted = subject.adjusted_ids()
        ids = np.concatenate(
            [adjusted, [token for token in np.argsort(-logits) if token not in adjusted][:12]]
        )
        return subject.sample(logits[ids], ids=ids)

    expected = text_of(fresh())
    for draw in (PATHS["logprobs"], PATHS["ids"], PATHS["verify"], in_a_batch, from_top_k):
        assert text_of(fresh(), draw=draw) == expected
    subject = fresh()
    text_of(subject, 20)
    subject.accept([7, 7, 7])
    subject.rewind(13)
    code = (
        "import pickle, sys; from sampling import test_sampling; "
        "print(test_sampling.text_of(pickle.load(sys.stdin.buffer), 20))"
    )
    assert run_python(code, data=pickle.dumps(subject)) == str(expected[10:])
    assert (
        text_of(subject.fork(), 20)
        == text_of(copy.deepcopy(subject), 20)
        == text_of(subject, 20)
        == expected[10:]
    )


def test_forks_and_seeds():
    parent = sampler([1], seed=2**64 - 1)
    assert parent.fork().seed == parent.seed and parent.fork(3).seed == parent.fork(stream=3).seed
    assert len({parent.seed, *(parent.fork(stream).seed for stream in range(100))}) == 101
    assert sampler(seed=None).seed != sampler(seed=None).seed
    parent.fork().accept([5])
    assert parent.history == [1]


def test_explain_names_each_stage_and_changes_nothing():
    subject = sampler(top_k=3, min_p=0.5, logit_bias={1: -inf})
    logits = np.append(np.log(row(0.3, 0.25, 0.2, 0.12, 0.08, 0.05)), -inf)
    explanation = subject.explain(logits, mask=np.arange(7) != 5)
    assert [(stage.name, stage.tokens) for stage in explanation.stages] == [
        ("logits", 6),
        ("mask", 5),
        ("bans", 4),
        ("top_k", 3),
        ("min_p", 2),
    ]
    assert [stage.mass for stage in explanation.stages] == pytest.approx([1, 0.95, 0.7, 0.62, 0.5])
    assert [explanation.removed_by(token) for token in range(7)] == [
        None,
        "bans",
        None,
        "min_p",
        "top_k",
        "mask",
        "logits",
    ]
    assert subject.history == [] and "min_p" in str(explanation)

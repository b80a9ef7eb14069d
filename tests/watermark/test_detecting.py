"""The detector's p-value, the stored format, and keys from files and the environment."""

import json
import math
import re

import numpy as np
import pytest
import tokendraw as td
from helpers import ROOT, assert_fits
from scipy import stats
from watermark.test_marking import KEY, MARK, marked_alone, numbered

RNG = np.random.default_rng(0)
TEXTS = {
    "one scored token": [1, 2, 3, 4, 5],
    "random": RNG.integers(50_000, size=60).tolist(),
    "a loop": [7, 8, 9, 10, 11, 12] * 50,
    "one token": [3] * 100,
    "one context with many tokens": [t for last in range(20) for t in (1, 1, 1, 1, last)],
    "two tokens": RNG.integers(2, size=300).tolist(),
}


@pytest.mark.parametrize("text", TEXTS)
def test_over_keys_the_p_value_of_an_unmarked_text_is_uniform(text):
    found = [numbered(number, 4).detect(TEXTS[text]).p_value for number in range(10_000)]
    edges = [0, 0.001, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 1]
    assert_fits(np.histogram(found, edges)[0], np.diff(edges))


@pytest.fixture(scope="module")
def manual():
    """The names that the manual's own detector defines."""
    page, names = (ROOT / "docs" / "watermark.md").read_text("utf-8"), {}
    exec(re.findall(r"```python\n(.*?)\nassert", page, re.DOTALL)[-1], names)
    return names


@pytest.mark.parametrize("context", [1, 4, 32])
def test_the_manuals_detector_gives_the_same_p_values(manual, context):
    for tokens in [[], *TEXTS.values(), marked_alone(1), RNG.integers(2**24, size=3000).tolist()]:
        expected = manual["p_value"](KEY, tokens, context)
        assert td.Watermark(KEY, context).detect(tokens).p_value == pytest.approx(expected, 1e-9, 0)


def test_a_long_marked_text_has_a_finite_p_value(manual):
    sampler, row = td.Sampler(td.Settings(), 1, watermark=MARK), np.zeros(1000)
    tokens = [sampler.sample(row) for _ in range(5000)]
    found, pairs = MARK.detect(tokens), [(tokens[n - 4 : n], tokens[n]) for n in range(4, 5000)]
    total = sum(-math.log(-math.expm1(-manual["marked_noise"](KEY, *pair))) for pair in pairs)
    terms = stats.poisson.logpmf(np.arange(len(pairs)), total)
    assert found.log10_p_value == pytest.approx(np.logaddexp.reduce(terms) / math.log(10), 1e-9)
    assert 0 < found.p_value < 1e-307 and found.scored_tokens == 4996


def test_a_million_unmarked_tokens_have_an_ordinary_p_value():
    assert (
        0.001 < MARK.detect(np.random.default_rng(1).integers(50_000, size=10**6)).p_value < 0.999
    )


def test_a_text_with_no_context_scores_nothing():
    assert MARK.detect([]) == MARK.detect([1, 2, 3, 4]) == td.Detection(1.0, 0.0, 0)
    with pytest.raises(TypeError, match="tokens"):
        MARK.detect("a text")
    with pytest.raises(ValueError, match="tokens"):
        MARK.detect([-1])


def test_text_that_was_marked_by_version_1_is_still_made_and_detected():
    stored = json.loads((ROOT / "tests/fixtures/watermark-v1.json").read_text())
    found = td.Watermark(stored["key"]).detect(stored["tokens"])
    assert found.scored_tokens == stored["scored_tokens"]
    assert found.log10_p_value == pytest.approx(stored["log10_p_value"], 1e-12)
    sampler = td.Sampler(td.Settings(), 2026, watermark=td.Watermark(stored["key"]))
    assert [sampler.sample(np.zeros(300)) for _ in stored["tokens"]] == stored["tokens"]


def is_the_key(mark):
    return mark.detect(TEXTS["random"]) == MARK.detect(TEXTS["random"])


@pytest.mark.parametrize("form", [b"%s", b"%s\n", b"\xef\xbb\xbf%s\r\n", b"\n %s \n\n"])
def test_a_key_file_as_people_save_it(tmp_path, form):
    (path := tmp_path / "key").write_bytes(form % KEY)
    assert is_the_key(td.Watermark.from_file(path))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "got 0"),
        (KEY[:15] + b"\n", "got 15"),
        (KEY.decode().encode("utf-16"), "UTF-8"),
        (KEY.decode().encode("utf-16-le"), "UTF-8"),
        (KEY + b"\n" + KEY, "one line"),
        (bytes(range(128, 160)), "UTF-8"),
        (KEY * 1000, "1024 bytes"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_key_is_named(tmp_path, data, cause):
    (path := tmp_path / "key").write_bytes(data)
    with pytest.raises(ValueError, match=f"key: .*{cause}") as caught:
        td.Watermark.from_file(path)
    assert "secret" not in str(caught.value)


def test_the_environment(tmp_path, monkeypatch):
    assert td.Watermark.from_env() is None
    monkeypatch.setenv("TOKENDRAW_WATERMARK_KEY", "")
    with pytest.raises(ValueError, match=r"TOKENDRAW_WATERMARK_KEY: .*got 0"):
        td.Watermark.from_env()
    monkeypatch.setenv("TOKENDRAW_WATERMARK_KEY", KEY.decode() + "\n")
    assert is_the_key(td.Watermark.from_env()) and td.Watermark.from_env(2).context == 2
    assert not td.Sampler(td.Settings()).watermarked
    monkeypatch.setenv("TOKENDRAW_WATERMARK_KEY_FILE", str(tmp_path / "key"))
    with pytest.raises(ValueError, match="not both"):
        td.Watermark.from_env()
    monkeypatch.delenv("TOKENDRAW_WATERMARK_KEY")
    with pytest.raises(FileNotFoundError):
        td.Watermark.from_env()
    (tmp_path / "key").write_bytes(KEY)
    assert is_the_key(td.Watermark.from_env())


def test_a_key_and_its_path_cannot_be_mixed_up_in_silence(tmp_path, monkeypatch):
    (path := tmp_path / "key").write_bytes(KEY + b"\n")
    with pytest.raises(FileNotFoundError, match="key file") as caught:
        td.Watermark.from_file(KEY.decode())
    assert "secret" not in str(caught.value) + repr(caught.value) + caught.value.filename
    with pytest.raises(ValueError, match="white space"):
        td.Watermark(path.read_bytes())
    assert td.Watermark(bytes(range(31)) + b"\n").context == 4
    monkeypatch.setenv("TOKENDRAW_WATERMARK_KEY", str(path))
    with pytest.raises(ValueError, match="names a file"):
        td.Watermark.from_env()

"""What `tokendraw bench` runs and reports. No test here depends on a time."""

import json
import re

import pytest
import tokendraw as td
from helpers import GREEDY, run_python
from tokendraw._cli.bench import gains
from tokendraw._cli.bench.prompts import PROMPTS
from tokendraw._cli.models import DEFAULT_MODEL

QUICK = ["--calls", "3", "--cold-mib", "1"]


def test_the_sampler_part_needs_only_numpy():
    out = run_python(f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "tqdm", "llama_cpp", "llguidance"]))
from tokendraw._cli import main
sys.exit(main(["bench", *{QUICK}]))
""")
    assert f"Instruction set: {td.simd_level()}" in out and "151936 float32 logits, made up" in out
    assert re.search(r"NumPy's max of the row +[\d.]+ +1\.0 +[\d.]+ +1\.0\n", out)
    assert len(re.findall(r"(?m)( +\d+\.\d){4}$", out)) == 9


def test_each_gain_stands_beside_plain_decoding(run, use, tiny, monkeypatch):
    use(tiny)
    # Each reading of this clock is a second later, so each timed call takes one.
    ticks = iter(range(10**6))
    monkeypatch.setattr(gains, "time", type("Time", (), {"perf_counter": lambda: next(ticks)}))
    flags = "-m", DEFAULT_MODEL, "--draft-model", DEFAULT_MODEL, "-n", 4, *QUICK
    status, out, err = run("bench", *flags)
    assert (status, err) == (0, "") and f"{tiny.vocab_size} float32 logits, real logits" in out
    totals = re.findall(r"all prompts +48 +4\.0 +([\d.]+) +([\d.]+)x", out)
    assert totals == [("4.0", "1.00"), ("4.0", "1.00"), ("24.0", "6.00")]
    assert out.count("12 of 12 answers are the same") == 3
    for table in out.split("\n\n")[-3:]:
        each = [float(re.search(rf"(?m)^{name} .* ([\d.]+)x", table)[1]) for name in PROMPTS]
        assert f"Worst case: {min(each):.2f}x" in table


def test_the_cost_table_that_it_prints_sizes_drafts(run, use, tiny):
    use(tiny)
    out = run("bench", "-m", DEFAULT_MODEL, "-n", 1, "--rounds", 1, *QUICK)[1]
    table = re.search(r"--costs '(.*)'", out)[1]
    assert list(json.loads(table))[:4] == ["0", "1", "2", "3"]

    def tokens_a_step(costs):
        flags = "generate", "a", "--choice", "one two three four five six", "--costs", costs
        return float(re.search(r"([\d.]+) (tokens )?a step", run(*flags)[2])[1])

    assert tokens_a_step('{"0": 1, "1": 3}') == 1 < tokens_a_step('{"0": 1, "63": 1}')
    assert tokens_a_step(table) >= 1
    status, _, err = run("generate", "a", "--costs", "[1, 2]")
    assert status != 0 and "seconds by draft nodes" in err


def test_the_rows_are_the_models(tiny):
    rows = gains.Trial(tiny, None, GREEDY, 4).real_rows()
    first = td.generate(
        tiny, [{"role": "user", "content": PROMPTS["code edit"]}], GREEDY, 0, 1, logprobs=1
    )
    assert td.logprobs(rows[:1], first.tokens)[0] == pytest.approx(
        first.logprobs[0].logprob, abs=1e-3
    )

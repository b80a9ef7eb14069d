"""`tokendraw perplexity`, against transformers' own logits."""

import re

import numpy as np
import pytest
import tokendraw as td
import torch
from helpers import hashing_model, log_softmax

TEXT = "The cup fell off the shelf,\nand it shattered on the floor of the old café.\n"


@pytest.mark.parametrize(("window", "stride"), [(None, None), (6, None), (6, 1), (6, 6)])
def test_it_agrees_with_a_direct_computation(window, stride, run, use, tiny, tmp_path):
    use(tiny)
    ids, losses, start = tiny.tokenizer.encode(TEXT), [], 0
    for place in range(1, len(ids)):
        if window and place - start > window:
            start += stride or window // 2
        with torch.no_grad():
            row = tiny.model(torch.tensor([ids[start:place]])).logits[0, -1]
        losses.append(-log_softmax(row.numpy())[ids[place]])
    loss, error = np.mean(losses), np.std(losses, ddof=1) / len(losses) ** 0.5

    (tmp_path / "text").write_text(TEXT, "utf-16", newline="\r\n")
    flags = [f"--window={window}"] * bool(window) + [f"--stride={stride}"] * bool(stride)
    status, out, err = run("perplexity", tmp_path / "text", *flags)
    assert (status, err) == (0, "") and f"{len(ids) - 1} scored of {len(ids)}," in out
    assert list(map(float, re.findall(r"\d+\.\d+", out))) == pytest.approx(
        [np.exp(loss), np.exp(loss) * error, loss, error], rel=1e-3
    )
    assert run("perplexity", "-", *flags, stdin=TEXT)[1] == out


def test_what_only_the_model_can_tell(run, use, tiny):
    use(tiny)
    assert "too short" in run("perplexity", "-", stdin="Hi")[2]
    assert "context's 2048" in run("perplexity", "-", "--window", 2049, stdin=TEXT)[2]
    assert "window's 2048" in run("perplexity", "-", "--stride", 2049, stdin=TEXT)[2]


def test_prompt_logprobs_reports_its_progress():
    calls = []

    def progress(*call):
        calls.append(call)

    td.prompt_logprobs(hashing_model(), list(range(11)), batch_tokens=4, progress=progress)
    assert calls == [(4, 10), (8, 10), (10, 10)]

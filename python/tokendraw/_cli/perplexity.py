"""Measure a model's perplexity on a text file, by sliding windows."""

import argparse
import math
import sys
from pathlib import Path

import numpy as np

from .. import prompt_logprobs
from .._engine.request import checked_prompt
from . import models, options
from .readers.files import decode_text, naming

USAGE = "FILE [flags]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("text")
    group.add_argument("file", metavar="FILE", help="the text; - is standard input")
    group.add_argument(
        "--window",
        type=models.token_count,
        metavar="N",
        help="score each token after at most N others (default: the model's context)",
    )
    group.add_argument(
        "--stride",
        type=models.token_count,
        metavar="N",
        help="move the window on by N tokens; less gives more context, and takes longer "
        "(default: half the window)",
    )
    models.add_batch_tokens(models.add_arguments(parser))


def _check_sizes(arguments: argparse.Namespace, context: int | None) -> None:
    window, stride = arguments.window or context, arguments.stride
    if context and window and window > context:
        raise ValueError(f"--window must be at most the context's {context} tokens, got {window}")
    if window and stride and stride > window:
        raise ValueError(f"--stride must be at most the window's {window} tokens, got {stride}")


def run(arguments: argparse.Namespace) -> None:
    _check_sizes(arguments, arguments.context_length)
    is_piped = arguments.file == "-"
    name = "standard input" if is_piped else arguments.file
    with naming(name):
        text = decode_text(sys.stdin.buffer.read() if is_piped else Path(name).read_bytes())
    if not text.strip():
        raise ValueError(f"{name} holds no text")
    model = models.open_model(arguments)
    _check_sizes(arguments, model.context_length)
    ids = checked_prompt(model, text, None)
    # The first has no score, and one score has no standard error.
    if len(ids) < 3:
        raise ValueError(f"{name} is too short: it must have 3 tokens or more, got {len(ids)}")

    window = arguments.window or model.context_length or len(ids)
    stride = arguments.stride or (window + 1) // 2
    with options.progress_bar(len(ids) - 1, "token") as bar:
        reports = prompt_logprobs(
            model,
            ids,
            window=window,
            stride=min(stride, window),
            batch_tokens=arguments.batch_tokens,
            progress=lambda scored, _: bar.update(scored - bar.n),
        )
    losses = np.array([-report.logprob for report in reports if report is not None])
    loss, error = losses.mean(), losses.std(ddof=1) / math.sqrt(len(losses))
    perplexity = np.exp(loss)
    print(f"perplexity: {perplexity:.4f} +/- {perplexity * error:.4f}")
    print(f"loss: {loss:.4f} +/- {error:.4f} nats a token")
    print(f"tokens: {len(losses)} scored of {len(ids)}, window {window}, stride {stride}")

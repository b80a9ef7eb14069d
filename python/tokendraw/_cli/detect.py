"""Test a text for a watermark, with its key and the model's tokenizer."""

import argparse
import sys
from pathlib import Path

from .. import Detection
from ..backends._load import load_tokenizer
from . import models, watermark
from .readers.files import decode_text, naming

USAGE = "FILE --tokenizer NAME [flags]"
# With fewer, even a marked text is seldom detected, so a high p-value would say nothing.
_FEWEST_SCORED = 16
_FALSE_ALARMS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("text")
    group.add_argument("file", metavar="FILE", help="the text, or - for standard input")
    # Another model's tokenizer would report a marked text as unmarked.
    models.add_tokenizer(group, is_required=True)
    watermark.add_arguments(parser)


def _p_value(found: Detection) -> str:
    if found.log10_p_value > -300:
        return f"{found.p_value:.3g}"
    return f"below 1e{int(found.log10_p_value)}"


def run(arguments: argparse.Namespace) -> None:
    mark, is_piped = watermark.read(arguments, is_needed=True), arguments.file == "-"
    assert mark is not None
    data = sys.stdin.buffer.read() if is_piped else Path(arguments.file).read_bytes()
    with naming("standard input" if is_piped else arguments.file):
        text = decode_text(data).rstrip()
    tokenizer = load_tokenizer(arguments.tokenizer)
    found = mark.detect(tokenizer.encode(text, add_special_tokens=False))
    scored = found.scored_tokens
    if scored < _FEWEST_SCORED:
        print(f"too short to tell: {scored} tokens scored, and a test takes {_FEWEST_SCORED}")
        return
    is_found = found.p_value < 1 / _FALSE_ALARMS
    print(f"p-value {_p_value(found)}, {scored} tokens scored")
    print(
        f"{'watermark found' if is_found else 'no watermark found'}, "
        f"at a false-alarm rate of 1 in {_FALSE_ALARMS:,}"
    )

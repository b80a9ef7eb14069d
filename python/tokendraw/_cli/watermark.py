"""The flags that name a watermark's key. Other users can see a flag's value, so none is the key."""

import argparse
from pathlib import Path

from .. import Watermark
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("watermark")
    group.add_argument(
        "--watermark-key-file",
        type=Path,
        metavar="FILE",
        help="a file whose one line is the secret key "
        "(default: TOKENDRAW_WATERMARK_KEY or TOKENDRAW_WATERMARK_KEY_FILE, if one is set)",
    )
    group.add_argument(
        "--watermark-context",
        type=options.positive,
        metavar="N",
        help="how many tokens a token's mark depends on (default: 4)",
    )


def read(arguments: argparse.Namespace, is_needed: bool = False) -> Watermark | None:
    path, given = arguments.watermark_key_file, arguments.watermark_context
    context = () if given is None else (given,)
    watermark = Watermark.from_file(path, *context) if path else Watermark.from_env(*context)
    if watermark is None and (is_needed or context):
        raise ValueError(
            "there is no watermark key: give --watermark-key-file, or set TOKENDRAW_WATERMARK_KEY"
        )
    return watermark

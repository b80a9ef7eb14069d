"""What all commands share: the types of flags, notes, progress bars and output files."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from .._extras import require

_MAX_WIDTH = 1024


def whole_number(given: str, low: int, high: int | None = None) -> int:
    if not given.isdecimal() or int(given) < low or (high is not None and int(given) > high):
        span = f"of {low} or more" if high is None else f"from {low} to {high}"
        raise argparse.ArgumentTypeError(f"must be a whole number {span}, got {given!r}")
    return int(given)


def count(given: str) -> int:
    return whole_number(given, 0)


def positive(given: str) -> int:
    return whole_number(given, 1)


def seed(given: str) -> int:
    return whole_number(given, 0, 2**64 - 1)


def width(given: str) -> int:
    return whole_number(given, 0, _MAX_WIDTH)


def text(given: str) -> str:
    try:
        given.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError(f"must be UTF-8 text, got {given!r:.60}") from None
    return given


def names(given: str) -> list[str]:
    return [name.strip() for name in given.split(",") if name]


def json_value(given: str) -> Any:
    try:
        return json.loads(given)
    except (ValueError, RecursionError):
        raise argparse.ArgumentTypeError(f"must be JSON, got {given!r:.200}") from None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def note(message: str) -> None:
    print(f"tokendraw: {message}", file=sys.stderr)


def progress_bar(total: int, unit: str, *, hidden: bool = False) -> Any:
    """It is drawn only on a terminal."""
    return require("tqdm", "transformers").tqdm(
        total=total, unit=unit, mininterval=0.2, disable=hidden or not sys.stderr.isatty()
    )


def check_output(path: Path | None, *sources: Path | str | None) -> None:
    """Finds a bad output path before the long work, not after it."""
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: it must be a file in a folder that exists")
    for source in sources:
        if source and os.path.isfile(source) and path.exists() and path.samefile(source):
            raise ValueError(f"cannot write {path}: it is the input file")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: permission denied")

"""The `tokendraw` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__, simd_level
from . import evaluate, explain, generate, replay


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="tokendraw", description="From a language model's logits to its tokens.")
    parser.add_argument("--version", action="version", version=f"tokendraw {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in {
        "generate": generate,
        "explain": explain,
        "replay": replay,
        "eval": evaluate,
    }.items():
        subparser = commands.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        subparser.set_defaults(run=command.run)
        command.add_arguments(subparser)
    arguments = parser.parse_args(argv)

    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    try:
        simd_level()
        arguments.run(arguments)
    except KeyboardInterrupt:
        print("\ntokendraw: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader has gone, and Python would complain once more as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        print("tokendraw:", " ".join(str(error).split()) or type(error).__name__, file=sys.stderr)
        return 1
    return 0

"""The `tokendraw` command."""

import io
import os
import sys
from collections.abc import Sequence

from .. import __version__, simd_level
from . import bench, chat, detect, evaluate, explain, generate, perplexity, replay
from .parser import CommandParser, Parser, UsageError

_COMMANDS = {
    "generate": generate,
    "chat": chat,
    "detect": detect,
    "explain": explain,
    "perplexity": perplexity,
    "eval": evaluate,
    "replay": replay,
    "bench": bench,
}


def make_parsers() -> tuple[Parser, dict[str, CommandParser]]:
    """The program's parser, and each command's."""
    parser = Parser(
        prog="tokendraw",
        description="From a language model's logits to its tokens.",
        epilog="`tokendraw COMMAND --help` lists a command's flags.",
    )
    parser.add_argument("--version", action="version", version=f"tokendraw {__version__}")
    commands = parser.add_subparsers(
        title="commands",
        required=True,
        metavar="COMMAND",
        dest="command",
        parser_class=CommandParser,
    )
    for name, command in _COMMANDS.items():
        command.add_arguments(
            commands.add_parser(
                name,
                usage=f"%(prog)s {command.USAGE}",
                help=command.__doc__,
                description=command.__doc__,
                allow_abbrev=False,
            )
        )
    return parser, dict(commands.choices)


def _set_encodings() -> None:
    """Pipes and files are UTF-8, whatever the locale or the code page. A terminal keeps its own."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            if stream.encoding != "utf-8" and not stream.isatty():
                errors = "strict" if stream is sys.stdin else stream.errors
                stream.reconfigure(encoding="utf-8", errors=errors)
            if stream is sys.stdout:
                stream.reconfigure(errors="replace")


def main(argv: Sequence[str] | None = None) -> int:
    _set_encodings()
    parser, commands = make_parsers()
    arguments = parser.parse_args(argv)

    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        # transformers' own bars follow this too.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        simd_level()
        _COMMANDS[arguments.command].run(arguments)
    except UsageError as error:
        commands[arguments.command].error(str(error))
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

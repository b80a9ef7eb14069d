"""Stream a model's answer to a prompt."""

import argparse
import os
import sys

from .. import grammar, stream
from .._speculation.modes import MODES
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_prompt(parser)
    options.add_model(parser)
    parser.add_argument(
        "-n", "--max-tokens", type=options.count, default=256, help="(default: %(default)s)"
    )
    parser.add_argument("--stop", action="append", help="end at this string; may be given again")
    parser.add_argument("--speculate", choices=MODES, default="auto", help="(default: %(default)s)")
    parser.add_argument("--draft-model", help="a smaller model with the same tokenizer")
    parser.add_argument(
        "--rule",
        choices=("match", "rejection", "block"),
        default="match",
        help="for --speculate model",
    )
    parser.add_argument("--width", type=options.count, help="a fixed number of draft nodes")
    constraint = parser.add_mutually_exclusive_group()
    constraint.add_argument("--json-schema", metavar="JSON", help="the output must fit this schema")
    constraint.add_argument("--regex", help="the output must match this pattern")
    options.add_settings(parser)


def run(arguments: argparse.Namespace) -> None:
    settings = options.read_settings(arguments)
    constraint = grammar.json_schema(arguments.json_schema) if arguments.json_schema else None
    constraint = grammar.regex(arguments.regex) if arguments.regex else constraint
    model = options.open_model(arguments, arguments.model)
    draft_name = arguments.draft_model
    chunks = stream(
        model,
        options.read_prompt(arguments, model),
        settings,
        arguments.seed,
        arguments.max_tokens,
        arguments.speculate,
        options.open_model(arguments, draft_name) if draft_name else None,
        stop=arguments.stop,
        constraint=constraint,
        rule=arguments.rule,
        width=arguments.width,
    )
    colours = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for chunk in chunks:
        print(
            f"\033[32m{chunk.text}\033[0m" if colours and chunk.drafted else chunk.text,
            end="",
            flush=True,
        )
    print(flush=True)
    stats = chunks.stats
    if stats.reason:
        print(f"no speculation: {stats.reason}", file=sys.stderr)
    print(
        f"{stats.tokens} tokens, seed {chunks.seed}: "
        f"{stats.tokens_per_second:.1f} tokens a second, "
        f"{stats.tokens_per_step:.2f} tokens a step",
        file=sys.stderr,
    )

"""Stream a model's answer to a prompt."""

import argparse
import os
import sys

from .. import Constraint, grammar, stream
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
    parser.add_argument("--ban", action="append", help="avoid this string; may be given again")
    parser.add_argument("--ban-any-case", action="store_true", help="whatever its case")
    parser.add_argument("--heal-prompt", action="store_true", help="spell its last token anew")
    group = parser.add_argument_group("grammars", "The output must fit all that are given.")
    group.add_argument("--json-schema", metavar="JSON", help="a schema")
    group.add_argument("--regex", help="a pattern")
    group.add_argument("--choice", action="append", help="one possible text; may be given again")
    group.add_argument("--lark", help="a Lark grammar's text")
    group.add_argument("--gbnf", help="a GBNF grammar's text")
    group.add_argument("--after", metavar="TEXT", help="start them once the output holds this")
    options.add_settings(parser)


def _constraints(arguments: argparse.Namespace) -> list[Constraint]:
    given = [name for name in grammar.__all__ if getattr(arguments, name)]
    if arguments.after is not None and not given:
        raise ValueError("--after needs a grammar to start")
    return [
        getattr(grammar, name)(getattr(arguments, name), after=arguments.after) for name in given
    ]


def run(arguments: argparse.Namespace) -> None:
    settings, constraints = options.read_settings(arguments), _constraints(arguments)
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
        constraint=constraints,
        banned_strings=arguments.ban,
        banned_strings_ignore_case=arguments.ban_any_case,
        heal_prompt=arguments.heal_prompt,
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
    if chunks.finish_reason == "repetition":
        print("the text was ended in a loop", file=sys.stderr)
    if stats.reason:
        print(f"no speculation: {stats.reason}", file=sys.stderr)
    print(
        f"{stats.tokens} tokens, seed {chunks.seed}: "
        f"{stats.tokens_per_second:.1f} tokens a second, "
        f"{stats.tokens_per_step:.2f} tokens a step",
        file=sys.stderr,
    )

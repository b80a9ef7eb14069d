"""The flags of the commands that write text: limits, controls and speculation."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from .. import Constraint, Engine, Settings, Stream, _native, grammar
from .._engine.runner import Options
from . import display, models, options, tools, watermark
from .readers.files import naming, read_text

_MAX_TOKENS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    texts: dict[str, Any] = {"action": "append", "type": options.text, "metavar": "TEXT"}
    group = parser.add_argument_group("length and controls")
    group.add_argument(
        "-n",
        "--max-tokens",
        type=options.count,
        metavar="N",
        help=f"the most tokens in an answer (default: {_MAX_TOKENS})",
    )
    group.add_argument("--stop", **texts, help="end at this string; may be given again")
    group.add_argument("--ban", **texts, help="never write this string; may be given again")
    group.add_argument("--ban-any-case", action="store_true", help="ban them in any letter case")
    group.add_argument(
        "--heal-prompt",
        action="store_true",
        help="token healing: drop the prompt's last token, and let the model spell it again",
    )

    group = parser.add_argument_group("grammars", "The output must fit all that are given.")
    group.add_argument("--json-schema", metavar="JSON", help="write JSON that fits this schema")
    group.add_argument("--regex", metavar="PATTERN", help="match this regular expression")
    group.add_argument("--choice", **texts, help="one possible answer; may be given again")
    group.add_argument("--lark", metavar="TEXT", help="follow this Lark grammar")
    group.add_argument("--gbnf", metavar="TEXT", help="follow this grammar in llama.cpp's GBNF")
    group.add_argument(
        "--after",
        type=options.text,
        metavar="TEXT",
        help="start the grammars once the output holds this (default: at once)",
    )

    group = parser.add_argument_group("speculative decoding")
    group.add_argument(
        "--speculate",
        choices=_native.SPECULATION_MODES,
        default="auto",
        metavar="MODE",
        help="where drafts come from: off; auto, the text so far and any draft model; pool, a "
        "pool of phrases; model, the draft model; ouroboros, the draft model with a pool",
    )
    models.add_draft_model(group)
    expected = group.add_mutually_exclusive_group()
    expected.add_argument(
        "--prediction",
        type=options.text,
        metavar="TEXT",
        help="what the answer is expected to be, to draft from",
    )
    expected.add_argument(
        "--prediction-file",
        type=Path,
        metavar="FILE",
        help="the same from a file, such as the one that is to be edited",
    )
    group.add_argument(
        "--rule",
        choices=("match", "rejection", "block"),
        default="match",
        metavar="RULE",
        help="how a draft is verified: match gives plain decoding's tokens; rejection and block "
        "give its distribution, and need --speculate model",
    )
    group.add_argument(
        "--width",
        type=options.width,
        metavar="N",
        help="draft N tokens in every pass (default: as many as save time)",
    )
    watermark.add_arguments(parser)


def _check_speculation(arguments: argparse.Namespace) -> None:
    mode = arguments.speculate
    if mode in ("model", "ouroboros") and not arguments.draft_model:
        raise ValueError(f"--speculate {mode} needs a --draft-model")
    if arguments.rule != "match" and mode != "model":
        raise ValueError(f"--rule {arguments.rule} needs --speculate model")
    if arguments.draft_model and mode in ("off", "pool"):
        options.note(f"--draft-model has no effect with --speculate {mode}")
        arguments.draft_model = None
    for name in ("width", "prediction"):
        if getattr(arguments, name) and mode == "off":
            options.note(f"--{name} has no effect with --speculate off")


def _note_idle_controls(arguments: argparse.Namespace) -> None:
    if arguments.ban_any_case and not arguments.ban:
        options.note("--ban-any-case has no effect without --ban")
    for name in grammar.__all__:
        if getattr(arguments, name) == "":
            options.note(f"{options.flag(name)} is empty, so it has no effect")


def _constraints(arguments: argparse.Namespace) -> list[Constraint]:
    given = [name for name in grammar.__all__ if getattr(arguments, name)]
    if arguments.after is not None and not given:
        raise ValueError("--after needs a grammar to start")
    makers = {name: getattr(grammar, name) for name in grammar.__all__}
    makers["gbnf"] = partial(grammar.gbnf, canonical=arguments.preset != "llamacpp")
    return [makers[name](getattr(arguments, name), after=arguments.after) for name in given]


def max_tokens(arguments: argparse.Namespace) -> int:
    given: int | None = arguments.max_tokens
    return _MAX_TOKENS if given is None else min(given, _native.MAX_HISTORY)


def request_options(arguments: argparse.Namespace) -> Options:
    """The keywords for `stream`, checked as far as they can be with no model."""
    _native.RequestBuilder(arguments.stop, arguments.ban, arguments.ban_any_case)
    return tools.request_options(arguments) | Options(
        stop=arguments.stop,
        constraint=_constraints(arguments),
        banned_strings=arguments.ban,
        banned_strings_ignore_case=arguments.ban_any_case,
        heal_prompt=arguments.heal_prompt,
        prediction=arguments.prediction,
        watermark=arguments.watermark,
        rule=arguments.rule,
        width=arguments.width,
    )


def read(arguments: argparse.Namespace) -> Options:
    if arguments.prediction_file:
        with naming(arguments.prediction_file):
            arguments.prediction = read_text(arguments.prediction_file)
    arguments.watermark = watermark.read(arguments)
    _native.RequestBuilder(rule=arguments.rule, watermark=arguments.watermark)
    _check_speculation(arguments)
    _note_idle_controls(arguments)
    return request_options(arguments)


def try_out(engine: Engine, settings: Settings, keywords: Options) -> None:
    """Raises if the flags do not suit the model, which would else fail every prompt in turn."""
    with engine.stream("a b", settings, 0, 1, **keywords | Options(template=None)) as chunks:
        list(chunks)
    remark_on(chunks, keywords)


def remark_on(chunks: Stream, keywords: Options) -> None:
    """Says what was asked for and could not be done."""
    if chunks.stats.reason:
        display.remark(f"no speculation: {chunks.stats.reason}")
    if keywords["watermark"] and not chunks.watermarked:
        display.remark("no watermark: greedy settings leave no choice in which to put one")

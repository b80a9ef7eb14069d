"""The prompt: its flags, standard input, and the chat template."""

import argparse
import sys
from typing import Any

from .. import Backend
from . import models, options
from .parser import UsageError
from .readers.prompts import Messages


def add_system(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--system",
        type=options.text,
        metavar="TEXT",
        help="a system message (default: the chat template's own, if it has one)",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("prompt")
    given = group.add_mutually_exclusive_group()
    given.add_argument(
        "text",
        nargs="?",
        type=options.text,
        metavar="PROMPT",
        help="the prompt; with - or with none, it is read from standard input",
    )
    given.add_argument(
        "-p", "--prompt", type=options.text, metavar="TEXT", help="the prompt, as a flag"
    )
    add_system(group)
    group.add_argument(
        "--no-chat-template", action="store_true", help="continue the prompt as it is"
    )


def check(arguments: argparse.Namespace, model: Backend | None = None) -> None:
    lacks_template = model is not None and not models.has_template(model)
    if arguments.system and (arguments.no_chat_template or lacks_template):
        raise ValueError("--system needs a chat template, and none is in use")


def from_stdin(whole: bool) -> str:
    """All of standard input, or its next line. It is empty at the end."""
    try:
        text: str = sys.stdin.read() if whole else sys.stdin.readline()
        text.encode()
    except UnicodeError:
        raise ValueError("standard input is not UTF-8 text") from None
    if "\0" in text:
        raise ValueError("standard input is not UTF-8 text")
    return text.removeprefix("\ufeff")


def read(arguments: argparse.Namespace) -> str:
    check(arguments)
    text: str | None = arguments.text if arguments.prompt is None else arguments.prompt
    if text is not None:
        return from_stdin(whole=True) if text == "-" else text
    if sys.stdin is None or sys.stdin.isatty() or not (text := from_stdin(whole=True)):
        raise UsageError("give a PROMPT, or pipe one to standard input")
    return text


def has_system(messages: Messages) -> bool:
    return messages[0]["role"] in ("system", "developer")


def for_model(
    given: str | Messages, arguments: argparse.Namespace, model: Backend
) -> str | Messages:
    """Text becomes a user's message if a template is in use. --system opens a chat with none."""
    check(arguments, model)
    if isinstance(given, str):
        if arguments.no_chat_template or not models.has_template(model):
            return given
        given = [{"role": "user", "content": given}]
    system: list[dict[str, Any]] = [{"role": "system", "content": arguments.system}]
    return system + given if arguments.system and not has_system(given) else given

"""Flags that several commands share: the model, the prompt and the settings."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

from .. import Backend, Settings, load
from .._engine.request import checked_prompt
from .._extras import require

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NAME_LISTS = ("order", "prompt_counts_for")
_OPTIONAL_NUMBERS = {
    "penalty_window": int,
    "dry_window": int,
    "vocab_size": int,
    "adaptive_target": float,
    "top_h": float,
    "reasoning_budget": int,
}


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number of 0 or more, got {text!r}")
    return int(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, got {text!r}")
    return int(text)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name]


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be JSON, got {text!r}") from None


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m",
        "--model",
        default=DEFAULT_MODEL,
        help="a hub name, a folder or a .gguf file (default: %(default)s)",
    )
    parser.add_argument(
        "--dtype", default="float32", help="for transformers (default: %(default)s)"
    )
    parser.add_argument("--device", help="for transformers, such as cuda")
    parser.add_argument("--context-length", type=positive, help="for a .gguf file")


def open_model(arguments: argparse.Namespace, name: str) -> Backend:
    options = {
        option: value
        for option in ("device", "context_length")
        if (value := getattr(arguments, option))
    }
    return load(name, arguments.dtype, **options)


def add_prompt(parser: argparse.ArgumentParser) -> None:
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument(
        "text", nargs="?", metavar="PROMPT", help="the prompt, or - to read it from standard input"
    )
    given.add_argument("-p", "--prompt", help="the same, as a flag")
    parser.add_argument("--system", help="a system message for the chat template")
    parser.add_argument(
        "--no-chat-template", action="store_true", help="continue the prompt as it is"
    )


def read_prompt(arguments: argparse.Namespace, model: Backend) -> list[int]:
    text = arguments.text if arguments.prompt is None else arguments.prompt
    text = sys.stdin.read() if text == "-" else text
    if arguments.no_chat_template or not getattr(model.tokenizer, "chat_template", None):
        if arguments.system:
            raise ValueError("--system needs a chat template, and none is in use")
        return checked_prompt(model, text, model.context_length)
    system = [{"role": "system", "content": arguments.system}] if arguments.system else []
    return checked_prompt(model, [*system, {"role": "user", "content": text}], model.context_length)


def add_settings(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "settings", "The fields of tokendraw.Settings. Every default is neutral."
    )
    group.add_argument("--seed", type=count, help="the same seed gives the same text")
    for field in dataclasses.fields(Settings):
        kind: Any = _OPTIONAL_NUMBERS.get(field.name, type(field.default))
        if field.name in _NAME_LISTS:
            kind, shape = _names, "NAME,..."
        elif kind in (int, float):
            shape = "N" if kind is int else "X"
        elif kind is str:
            shape = "TEXT"
        else:
            kind, shape = _json, "JSON"
        group.add_argument("--" + field.name.replace("_", "-"), type=kind, metavar=shape)


def read_settings(arguments: argparse.Namespace) -> Settings:
    return Settings(
        **{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Settings)}
    )


def progress_bar(total: int, unit: str) -> Any:
    # In a log, each redraw is one more line.
    return require("tqdm", "transformers").tqdm(
        total=total, unit=unit, mininterval=0.2 if sys.stderr.isatty() else 15
    )


def check_output(path: Path | None, source: Path) -> None:
    """Finds a bad output path before the long work, not after it."""
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: it must be a file in a folder that exists")
    if path.exists() and path.samefile(source):
        raise ValueError(f"cannot write {path}: it is the input file")

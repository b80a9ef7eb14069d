"""The flags that name a model, and opening it."""

import argparse
import errno
import os

from .. import Backend, _native, load
from .._engine.score import BATCH_TOKENS
from .._extras import require
from ..backends._load import _is_gguf
from ..backends._onnx import is_onnx_folder
from . import options

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DTYPES = ("float32", "bfloat16", "float16", "auto")


def token_count(given: str) -> int:
    return options.whole_number(given, 1, _native.MAX_HISTORY)


def add_arguments(
    parser: argparse.ArgumentParser, default: str | None = DEFAULT_MODEL
) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("model")
    group.add_argument(
        "-m",
        "--model",
        default=default,
        metavar="NAME",
        help="a hub name, a transformers or ONNX folder, or a .gguf file",
    )
    group.add_argument(
        "--dtype",
        choices=_DTYPES,
        metavar="TYPE",
        help="the weights' type in transformers: float32 (the default), bfloat16, float16 or auto",
    )
    group.add_argument("--device", help="where transformers runs, such as cuda (default: cpu)")
    group.add_argument(
        "--context-length",
        type=token_count,
        metavar="N",
        help="the context of a .gguf file or an ONNX folder (default: the model's, up to 4096)",
    )
    return group


def add_tokenizer(group: argparse._ArgumentGroup, is_required: bool = False) -> None:
    group.add_argument(
        "--tokenizer",
        "-m",
        "--model",
        default=None if is_required else DEFAULT_MODEL,
        required=is_required,
        metavar="NAME",
        help="whose tokenizer to use: a hub name, a folder or a .gguf file",
    )


def _costs(given: str) -> dict[int, float]:
    try:
        costs = {int(nodes): seconds for nodes, seconds in options.json_value(given).items()}
        _native.check_costs(costs)
    except (AttributeError, TypeError, ValueError) as error:
        message = f'must be seconds by draft nodes, such as {{"0": 0.02, "7": 0.03}}: {error}'
        raise argparse.ArgumentTypeError(message) from None
    return costs


def add_draft_model(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--draft-model", metavar="NAME", help="a smaller model with the same tokenizer"
    )
    group.add_argument(
        "--costs",
        type=_costs,
        metavar="JSON",
        help="size drafts by this table, as bench prints it (default: the runtime's own)",
    )


def add_batch_tokens(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--batch-tokens",
        type=token_count,
        default=BATCH_TOKENS,
        metavar="N",
        help="the most tokens scored in a forward pass",
    )


def _uses_transformers(name: str) -> bool:
    """It raises for a path that is missing."""
    path = os.path.expanduser(name)
    if not path:
        raise ValueError("the model's name is empty")
    if is_onnx_folder(path):
        return False
    is_gguf = _is_gguf(path)
    if is_gguf and not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, "no such model file or folder", name)
    return not is_gguf


def _check_device(device: str) -> None:
    try:
        require("torch", "transformers").empty(0, device=device)
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"cannot use the device {device!r}: {error!s:.300}") from error


def _open(arguments: argparse.Namespace, names: list[str]) -> list[Backend]:
    """Checks the flags against every model before it loads the first."""
    in_transformers = [_uses_transformers(name) for name in names]
    if arguments.context_length and all(in_transformers):
        raise ValueError("--context-length is for a .gguf file or an ONNX folder")
    for flag in ("device", "dtype"):
        if getattr(arguments, flag) and not any(in_transformers):
            raise ValueError(f"--{flag} is for transformers, not a .gguf file or an ONNX folder")
    if arguments.device:
        _check_device(arguments.device)
    opened = []
    for name, is_transformers in zip(names, in_transformers, strict=True):
        flags = ("device", "dtype") if is_transformers else ("context_length",)
        given = {flag: value for flag in flags if (value := getattr(arguments, flag))}
        opened.append(load(name, **given))
    return opened


def open_model(arguments: argparse.Namespace) -> Backend:
    return _open(arguments, [arguments.model])[0]


def open_with_draft(arguments: argparse.Namespace) -> tuple[Backend, Backend | None]:
    if not arguments.draft_model:
        return open_model(arguments), None
    model, draft_model = _open(arguments, [arguments.model, arguments.draft_model])
    return model, draft_model


def has_template(model: Backend) -> bool:
    is_mistral = hasattr(getattr(model.tokenizer, "tokenizer", None), "instruct_tokenizer")
    return is_mistral or bool(getattr(model.tokenizer, "chat_template", None))

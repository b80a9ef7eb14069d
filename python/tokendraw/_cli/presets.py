"""--preset: a peer's defaults and parameters."""

import argparse
from collections.abc import Sequence
from typing import Any

from .. import Settings, Tokenizer
from . import options
from .readers.bodies import Body, merged_flags, read_body, request_flags

_PRESETS = ("llamacpp", "vllm", "openai", "transformers")


class AnyTokenizer:
    """Stands in for the model's, so that the parameters can be checked before it loads."""

    def encode(self, text: str, *, add_special_tokens: bool = True) -> Sequence[int]:
        return [0]

    def decode(self, tokens: list[int], /) -> str:
        return ""


def add_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--preset",
        choices=_PRESETS,
        metavar="NAME",
        help=f"sample with the defaults and the order of stages of {', '.join(_PRESETS)}",
    )
    group.add_argument(
        "--preset-params",
        metavar="JSON|FILE",
        help="that system's parameters, such as a request body or a generation_config.json",
    )


def make_settings(
    preset: str | None, body: Body, fields: dict[str, Any], tokenizer: Tokenizer | None
) -> Settings:
    match preset:
        case "llamacpp":
            return Settings.from_llamacpp(body, tokenizer=tokenizer, **fields)
        case "vllm":
            return Settings.from_vllm(body, tokenizer=tokenizer, **fields)
        case "openai":
            return Settings.from_openai(body, **fields)
        case "transformers":
            return Settings.from_transformers(body, **fields)
    return Settings(**fields)


def _is_read(preset: str, body: Body, key: str) -> bool:
    """A preset passes over keys that it does not know, and refuses nonsense under the others."""
    try:
        make_settings(preset, body | {key: object()}, {}, AnyTokenizer())
    except (TypeError, ValueError):
        return True
    return False


def read(arguments: argparse.Namespace) -> Body:
    """The parameters. Those that are flags here fill in the flags that were not given."""
    if arguments.preset_params is None:
        return {}
    if arguments.preset is None:
        raise ValueError(f"--preset-params needs a --preset: one of {', '.join(_PRESETS)}")
    body = read_body(arguments.preset_params)
    make_settings(arguments.preset, body, {}, AnyTokenizer())
    unused = []
    for key, value in body.items():
        flags = request_flags(key, value)
        if flags is not None and all(hasattr(arguments, name) for name in flags):
            continue
        if value is not None and not _is_read(arguments.preset, body, key):
            unused.append(key)
    for name, value in merged_flags(body).items():
        if getattr(arguments, name, False) is None:
            setattr(arguments, name, value)
    if unused:
        options.note(f"these keys of --preset-params have no effect here: {', '.join(unused)}")
    return body

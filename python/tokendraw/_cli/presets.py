"""--preset: a peer's defaults and parameters."""

import argparse
from collections.abc import Sequence
from typing import Any

from .. import Backend, Settings, _native
from . import options
from .readers.bodies import Body, flags_of, parse, read_json

_PRESETS = ("llamacpp", "vllm", "openai", "transformers")
_WITH_MODEL_DEFAULTS = ("llamacpp", "vllm")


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
    preset: str | None, body: Body, fields: dict[str, Any], model: Backend | None
) -> Settings:
    """With no model, it only checks. The servers of llama.cpp and vLLM take a model's defaults."""
    if preset is None:
        return Settings(**fields)
    tokenizer = AnyTokenizer() if model is None else model.tokenizer
    defaults = getattr(model, "sampling_defaults", None) if preset in _WITH_MODEL_DEFAULTS else None
    return Settings(**parse(body, preset, tokenizer, defaults).fields | fields)


def idle_keys(body: Body, parsed: _native.Parsed, arguments: argparse.Namespace) -> list[str]:
    """The keys that ask for something that the command does not do."""
    by_key = flags_of(parsed)[1]
    undone = {"prompt", "messages", "logprobs", "top_logprobs", "cache_salt", "stream"}
    undone |= {"n"} if parsed.n > 1 else set()
    idle = {key for key, meaning in parsed.sources if meaning in undone} | undone & body.keys()
    idle |= {key for key, flag in by_key.items() if not hasattr(arguments, flag)}
    idle |= {key.partition(".")[0] for key in parsed.unread} - (by_key.keys() - parsed.unread)
    return [key for key, value in body.items() if key in idle and value is not None]


def read(arguments: argparse.Namespace) -> Body:
    """The parameters. Those that are flags here fill in the flags that were not given."""
    if arguments.preset_params is None:
        return {}
    if arguments.preset is None:
        raise ValueError(f"--preset-params needs a --preset: one of {', '.join(_PRESETS)}")
    body = read_json("--preset-params", arguments.preset_params, dict)
    parsed = parse(body, arguments.preset, AnyTokenizer())
    if unused := idle_keys(body, parsed, arguments):
        options.note(f"these keys of --preset-params have no effect here: {', '.join(unused)}")
    for name, value in flags_of(parsed)[0].items():
        if (given := getattr(arguments, name, True)) is None or given is False:
            setattr(arguments, name, value)
    return body

"""The flags about a chat's template, its thinking and its tools."""

import argparse
from typing import Any

from .. import Generation, _native
from .._engine.runner import Options
from ..hosts.openai import tool_call
from . import options
from .readers.bodies import read_json

_CHOICES = ("auto", "none", "required")


def add_arguments(parser: argparse.ArgumentParser, *, has_tools: bool) -> None:
    group = parser.add_argument_group("reasoning and tools" if has_tools else "reasoning")
    group.add_argument(
        "--chat-template-kwargs",
        type=options.json_value,
        metavar="JSON",
        help='arguments for the chat template, such as {"enable_thinking": false}',
    )
    group.add_argument(
        "--reasoning",
        action="store_true",
        help="keep the model's thinking apart: stops and grammars wait for the answer",
    )
    if not has_tools:
        return
    group.add_argument(
        "--tools", metavar="JSON|FILE", help="a list of OpenAI's function definitions"
    )
    group.add_argument(
        "--tool-choice",
        metavar="NAME",
        help=f"{', '.join(_CHOICES)}, or the function that must be called (default: auto)",
    )
    group.add_argument(
        "--no-parallel-tool-calls",
        dest="parallel_tool_calls",
        action="store_const",
        const=False,
        help="allow one call at most",
    )
    group.add_argument(
        "--tool-format",
        choices=_native.ToolFormat.NAMES,
        metavar="NAME",
        help=f"{', '.join(_native.ToolFormat.NAMES)} (default: the chat template's)",
    )


def request_options(arguments: argparse.Namespace) -> Options:
    """The keywords for `stream`, checked as far as they can be with no model."""
    given = vars(arguments)
    if not isinstance(arguments.chat_template_kwargs, dict | None):
        raise ValueError("--chat-template-kwargs must be a JSON object")
    if isinstance(given.get("tools"), str):
        # Standard input or a pipe can be read only once.
        given["tools_source"] = given["tools"]
        given["tools"] = read_json("--tools", given["tools"], list)
    tools, choice = given.get("tools"), given.get("tool_choice")
    if isinstance(choice, str) and choice not in _CHOICES:
        choice = {"type": "function", "function": {"name": choice}}
    _native.Tools(tools, choice, True)
    return Options(
        template=arguments.chat_template_kwargs,
        # A call that the thinking only talks about must not be made.
        reasoning=arguments.reasoning or ("auto" if tools else False),
        tools=tools,
        tool_choice=choice,
        parallel_tool_calls=given.get("parallel_tool_calls"),
        tool_format=given.get("tool_format"),
    )


def message_fields(result: Generation) -> dict[str, Any]:
    """What a record has beside its text, where that is more than content."""
    fields: dict[str, Any] = {"content": result.content} if result.content != result.text else {}
    if result.reasoning:
        fields["reasoning_content"] = result.reasoning
    if result.tool_calls:
        fields["tool_calls"] = list(map(tool_call, result.tool_calls))
    return fields

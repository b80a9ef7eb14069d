"""Request bodies, as the arguments of `Batch.add` and `Engine.stream`. The core parses them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from .. import _native
from .._sampling.settings import Settings
from .._text.prompts import Prompt, is_chat, prompt_ids
from .._text.tables import TokenTables
from .._text.templates import Message
from .._text.tokenizer import Tokenizer
from ..grammar import _Grammar
from .model import chat_tables

Dialect = Literal["openai", "vllm", "llamacpp", "transformers", "tokendraw"]


@dataclass
class ParsedRequest:
    """What a body asks for. `arguments` has a `prompt` if `prompts` has exactly one.

    `n` is the number of choices for each prompt, and `unread` has the keys that nothing read.
    """

    arguments: dict[str, Any]
    prompts: list[Prompt]
    n: int
    stream: bool
    include_usage: bool
    unread: list[str]


def parse_request(
    body: Any, dialect: Dialect, *, tokenizer: Tokenizer | None = None, defaults: Any = None
) -> ParsedRequest:
    """Reads a request's body, which is a dict or JSON, or raises `RequestError`.

    `tokenizer` is needed only for texts in `logit_bias` and `bad_words`. `defaults` has values for
    the keys that the body leaves out, as a model's generation config does. Any thread may call it.
    """
    parsed = _native.parse_request(body, dialect, TokenTables(), tokenizer, defaults)
    arguments, prompts = parsed.arguments, parsed.prompts
    arguments["settings"] = Settings._of(parsed.plan, parsed.fields)
    if len(prompts) == 1:
        arguments["prompt"] = prompts[0]
    if constraints := list(map(_Grammar, parsed.grammars)):
        arguments["constraint"] = constraints if constraints[1:] else constraints[0]
    return ParsedRequest(
        arguments, prompts, parsed.n, parsed.stream, parsed.include_usage, parsed.unread
    )


def chat_tokens(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    *,
    tools: Sequence[Mapping[str, Any]] | None = None,
    **template: Any,
) -> list[int]:
    """The ids that a request would use for these messages. The keywords go to the chat template.

    Text in any of them that spells a special token stays text. Any thread may call it.
    """
    if not is_chat(messages):
        raise TypeError(f"messages must be a list of one message or more, got {messages!r:.80}")
    template |= {"tools": tools} if tools else {}
    return prompt_ids(tokenizer, chat_tables(tokenizer), messages, template=template)

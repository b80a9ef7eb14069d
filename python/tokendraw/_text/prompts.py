"""A prompt in any of its forms, as ids."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

from .. import _native
from .._native import MAX_HISTORY
from .chat import encode_chat
from .messages import is_message
from .tables import TokenTables
from .templates import Message
from .tokenizer import Tokenizer
from .windows import WINDOW, check_count, check_texts, encode_text

# Text, ids, chat messages, or what a tokenizer or its `apply_chat_template` returns.
Prompt = str | Sequence[int] | Sequence[Message] | Mapping[str, Any]


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and is_message(prompt[0])


def prompt_ids(
    tokenizer: Tokenizer | None,
    tables: TokenTables,
    prompt: Any,
    longest: int = MAX_HISTORY,
    name: str = "prompt",
    template: Mapping[str, Any] | None = None,
) -> list[int]:
    """It is empty only if the prompt is, and the model has no start token. A long prompt is refused
    as soon as it shows more than `longest` tokens, and the exact check is the caller's."""
    if template and not is_chat(prompt):
        raise ValueError("template has arguments for the chat template, so prompt must be messages")
    tokenizer = tables.adapted(tokenizer)
    if isinstance(prompt, str) or is_chat(prompt):
        if tokenizer is None:
            raise ValueError("there is no tokenizer, so prompt must be token ids")
        if not isinstance(prompt, str):
            return encode_chat(tokenizer, tables, name, prompt, longest, template or {})
        check_texts(name, [prompt])
        ids = encode_text(tokenizer, name, prompt, longest)
        # A template's text has the start token already, and the tokenizer has added another.
        start = tables.start_token(tokenizer)
        if ids[:2] == [start] * 2 and list(tokenizer.encode(""))[:1] == [start]:
            del ids[0]
    elif isinstance(prompt, Mapping):
        ids = _encoded_ids(prompt, longest)
    else:
        ids = _one_row(name, prompt, longest)
    return ids if ids or (start := tables.start_token(tokenizer)) is None else [start]


def listed_ids(name: str, ids: Any, longest: int) -> list[int]:
    shape = getattr(ids, "shape", None)
    shape = [len(ids)] if shape is None and isinstance(ids, Sized) else shape
    if shape and shape[-1] > WINDOW:
        check_count(name, shape[-1], longest)
    return _native.checked_ids(name, ids)


def _one_row(name: str, ids: Any, longest: int = MAX_HISTORY) -> list[int]:
    is_batch_of_one = isinstance(ids, list) and len(ids) == 1 and isinstance(ids[0], list)
    ids = ids[0] if is_batch_of_one else ids
    return listed_ids(name, ids.cpu() if hasattr(ids, "cpu") else ids, longest)


def _encoded_ids(encoded: Mapping[str, Any], longest: int) -> list[int]:
    if "input_ids" not in encoded:
        raise TypeError(
            "prompt must be text, ids, a list of messages or a mapping with input_ids, "
            f"got a mapping with {list(encoded)!r:.80}"
        )
    # Padding takes no room.
    most = MAX_HISTORY if "attention_mask" in encoded else longest
    ids = _one_row("input_ids", encoded["input_ids"], most)
    # Images, segments and the like would be dropped in silence.
    for name, value in encoded.items():
        is_idle = name.endswith("token_type_ids") and not any(_one_row(name, value))
        if name not in ("input_ids", "attention_mask") and not is_idle:
            raise ValueError(f"prompt holds {name}, and only its input_ids can be fed")
    if "attention_mask" not in encoded:
        return ids
    mask = _one_row("attention_mask", encoded["attention_mask"])
    if len(mask) != len(ids):
        raise ValueError(f"attention_mask must have {len(ids)} entries, got {len(mask)}")
    return [token for token, is_text in zip(ids, mask, strict=True) if is_text]

"""Replies in the form of OpenAI's API, for a server that runs an `Engine`."""

import codecs
import json
import time
import uuid
from collections.abc import Sequence
from typing import Any

from .. import Backend, Chunk, Logprobs, ParsedRequest, Stream, ToolCall
from .._engine.model import Model
from .._engine.results import whole_calls
from .._text.prompts import is_chat

__all__ = ["Reply", "tool_call"]

Json = dict[str, Any]
# JSON has no infinity, and this is OpenAI's stand-in.
_LEAST_LOGPROB = -9999.0


def tool_call(call: ToolCall) -> Json:
    """A call as an assistant's message holds it. A later piece of one has only its arguments."""
    if not call.id:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


class _Offsets:
    """The character in which each token begins, counted from the start of the prompt."""

    def __init__(self, tokenizer: Any, prompt: Any, stream: Stream, may_be_healed: bool) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._characters = len(prompt if isinstance(prompt, str) else tokenizer.decode(prompt))
        if may_be_healed:
            ids = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
            # The output spells a healed token again. A lone one leaves the start token behind.
            if stream.stats.prompt_tokens < len(ids) or len(ids) == 1:
                self._characters = max(self._characters - len(tokenizer.decode(ids[-1:])), 0)

    def of_next(self, data: bytes) -> int:
        self._characters += len(self._decoder.decode(data[:1]))
        start = self._characters - (bool(data) and not self._decoder.getstate()[0])
        self._characters += len(self._decoder.decode(data[1:]))
        return start


class Reply:
    """The reply to a chat or a completion, as JSON text. `name` is the model's, as clients see it.

    `streams` has one for each choice, prompt by prompt. Give `add` each of their chunks, and then
    take the `whole` reply, or else an `event` whenever there is something to send.
    """

    def __init__(
        self, request: ParsedRequest, streams: Sequence[Stream], model: Backend, name: str
    ) -> None:
        self.streams, self._n, self._is_chat = streams, request.n, is_chat(request.prompts[0])
        owner, is_healed = Model(model), "heal_prompt" in request.arguments
        self._has_prediction = "prediction" in request.arguments
        self._unsent: list[list[Chunk]] = [[] for _ in streams]
        self._offsets: list[_Offsets] = []
        if "logprobs" in request.arguments:
            self._vocabulary = owner.tables.vocabulary(owner.backend.tokenizer)
            for index, stream in enumerate(() if self._is_chat else streams):
                prompt = request.prompts[index // request.n]
                self._offsets.append(_Offsets(owner.chat_tokenizer, prompt, stream, is_healed))
        kind = "chat.completion" + ".chunk" * request.stream if self._is_chat else "text_completion"
        self._head: Json = {"id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}"}
        self._head |= {"object": kind, "created": int(time.time()), "model": name}
        self._head |= {"usage": None} if request.include_usage else {}

    def add(self, index: int, chunk: Chunk) -> None:
        """Notes a chunk of choice number `index`."""
        self._unsent[index].append(chunk)

    def whole(self) -> str:
        """The reply, once every stream has ended."""
        choices = [self._choice(index, "message", True) for index in range(len(self.streams))]
        return self._dumps(choices, usage=self._usage())

    def first_events(self) -> list[str]:
        """What opens a streamed reply: in a chat, each choice's role."""
        indices = range(len(self.streams) if self._is_chat else 0)
        return [self._dumps([self._choice(index, "delta", False, True)]) for index in indices]

    def event(self, index: int, is_last: bool = False) -> str:
        """What is new of a choice. The last has its finish reason."""
        return self._dumps([self._choice(index, "delta", is_last)])

    def last_events(self) -> list[str]:
        """What closes a streamed reply: the usage, if the request asked for that."""
        return [self._dumps([], usage=self._usage())] if "usage" in self._head else []

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        stats = [stream.stats for stream in self.streams]
        read = sum(each.prompt_tokens for each in stats[:: self._n])
        cached = sum(each.cached_tokens for each in stats[:: self._n])
        made, thought = sum(s.tokens for s in stats), sum(s.reasoning_tokens for s in stats)
        usage: Json = {
            "prompt_tokens": read,
            "completion_tokens": made,
            "total_tokens": read + made,
        }
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        details = {"reasoning_tokens": thought} if thought else {}
        if self._has_prediction:
            predicted = sum(each.drafted["prediction"] for each in stats)
            accepted = sum(each.accepted["prediction"] for each in stats)
            details["accepted_prediction_tokens"] = accepted
            details["rejected_prediction_tokens"] = predicted - accepted
        return usage | ({"completion_tokens_details": details} if details else {})

    def _choice(self, index: int, key: str, is_last: bool, is_first: bool = False) -> Json:
        """What is not yet sent. `_dumps` spells out its reports."""
        chunks, self._unsent[index] = self._unsent[index], []
        reports = [report for chunk in chunks for report in chunk.logprobs]
        choice: Json
        logprobs: Json = {"content": reports, "refusal": None}
        if self._is_chat:
            role = {"role": "assistant"} if is_first or key == "message" else {}
            choice = {key: role | _message(chunks, is_whole=key == "message")}
        else:
            choice = {"text": "".join(chunk.text for chunk in chunks)}
            pieces = [self._bytes(report.token) for report in reports]
            logprobs = {
                "tokens": list(map(_completion_token, pieces)),
                "token_logprobs": [max(_LEAST_LOGPROB, report.logprob) for report in reports],
                "top_logprobs": reports,
                "text_offset": [self._offsets[index].of_next(piece) for piece in pieces],
            }
        choice |= {"index": index, "logprobs": logprobs if reports else None}
        return choice | {"finish_reason": self.streams[index].finish_reason if is_last else None}

    def _bytes(self, token: int) -> bytes:
        return self._vocabulary.token_bytes(token) if token < len(self._vocabulary) else b""

    def _dumps(self, choices: list[Json], **more: Json) -> str:
        """Calls back for each report, which lets other threads have the GIL in between."""

        def entry(token: int, logprob: float) -> Json:
            data, logprob = self._bytes(token), max(_LEAST_LOGPROB, logprob)
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

        def spell(report: Logprobs) -> Json:
            drawn = entry(report.token, report.logprob)
            top = list(map(entry, report.top_tokens, report.top_logprobs))
            if self._is_chat:
                return drawn | {"top_logprobs": top}
            # Of tokens with the same text, the drawn one counts, or else the likeliest.
            return {
                _completion_token(bytes(each["bytes"])): each["logprob"]
                for each in (*top[::-1], drawn)
            }

        return json.dumps(self._head | {"choices": choices} | more, default=spell)


def _completion_token(data: bytes) -> str:
    """A completion has no field for bytes, so a part of a character is spelt out."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _message(chunks: list[Chunk], is_whole: bool) -> Json:
    calls = whole_calls(piece for chunk in chunks for piece in chunk.tool_calls)
    content = "".join(chunk.content for chunk in chunks)
    message: Json = {"content": content or (None if calls else "")}
    if reasoning := "".join(chunk.reasoning for chunk in chunks):
        message["reasoning_content"] = reasoning
    if calls:
        numbered = [{"index": call.index} | tool_call(call) for call in calls]
        message["tool_calls"] = list(map(tool_call, calls)) if is_whole else numbered
    return message

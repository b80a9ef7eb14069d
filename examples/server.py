"""An OpenAI-compatible server for one model, on tokendraw's public API.

It serves /v1/completions, /v1/chat/completions, /v1/models and /health. All requests run on one
engine and share its passes. Cached prefixes and drafts are shared only within an API key, which the
server does not check: there is no authentication.
"""

import argparse
import asyncio
import codecs
import json
import logging
import os
import re
import sys
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import tokendraw as td
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

MAX_BODY_BYTES, MAX_CHOICES = 1 << 20, 128
# Over all choices, since each gets its own copy of the grammar, the stop strings and the settings.
MAX_OPTION_BYTES = 4 << 20
# What the parser gives a text that may fill the context, and what it gets where there is none.
NO_LIMIT, TOKENS_WITHOUT_CONTEXT = 1 << 24, 4096
KEY_HEADERS = (b"authorization", b"api-key", b"x-api-key")
# JSON has no infinity, and this is OpenAI's stand-in.
LEAST_LOGPROB = -9999.0

Json = dict[str, Any]


class ApiError(Exception):
    def __init__(self, status: int, message: str, **details: str | None) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        error = {"message": message[:1000], "type": kind, "param": None, "code": None} | details
        self.status, self.json = status, json.dumps({"error": error})


def refusal(name: str, problem: str) -> ApiError:
    return ApiError(400, f"{name:.100} {problem}", param=name[:100])


def busy(message: str) -> ApiError:
    return ApiError(429, message, type="rate_limit_error", code="rate_limit_exceeded")


def cache_salt(scope: Scope, own: bytes | None) -> bytes | None:
    """The client's API key and the body's salt. No header holds a NUL, so no two pairs meet."""
    keys = [value for name, value in scope["headers"] if name in KEY_HEADERS]
    parts = [b"\n".join(re.sub(b"(?i)^bearer +", b"", key) for key in keys)]
    return b"\0".join(parts if own is None else [*parts, own]) or None


class Job:
    """A request, read and checked. That can take long, so it is made off the event loop."""

    def __init__(self, data: bytearray, scope: Scope, model: td.Backend) -> None:
        self.chat = scope["path"].endswith("/chat/completions")
        defaults = getattr(model, "sampling_defaults", None)
        self.body = td.parse_request(
            data, "tokendraw", tokenizer=model.tokenizer, defaults=defaults
        )
        self.prompts, self.options = self.body.prompts, self.body.arguments
        needed, other = ("messages", "prompt") if self.chat else ("prompt", "messages")
        if (given := json.loads(data)).get(needed) is None:
            raise refusal(needed, f"is required here, and {other} is for the other route")
        # A field that nothing read is refused, so none can be dropped by oversight.
        if self.body.unread:
            first, *others = self.body.unread
            also = f", and nor is {', '.join(others)}" if others else ""
            raise refusal(first, f"is not supported by this server{also}")
        self.option_bytes = len(json.dumps(given | {needed: None}))
        self.options.pop("prompt", None)
        if not model.context_length and self.options["max_tokens"] == NO_LIMIT:
            self.options["max_tokens"] = TOKENS_WITHOUT_CONTEXT
        self.options["seeds"] = self.options.pop("seed", None)
        self.options["cache_salt"] = cache_salt(scope, self.options.get("cache_salt"))


class Choice:
    """One text of a request, and its part of the reply."""

    def __init__(self, server: "Server", job: Job, index: int, stream: td.Stream) -> None:
        prompt, tokenizer = job.prompts[index // job.body.n], server.model.tokenizer
        self.stream = stream
        self.index, self.chat, self.token_bytes = index, job.chat, server.token_bytes
        self.unsent: list[td.Chunk] = []
        self.decoder, self.characters = codecs.getincrementaldecoder("utf-8")("replace"), 0
        if not job.chat and "logprobs" in job.options:
            self.characters = len(prompt if isinstance(prompt, str) else tokenizer.decode(prompt))
            ids = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
            # The output spells a healed token again. A lone one leaves the start token behind.
            if "heal_prompt" in job.options and (
                self.stream.stats.prompt_tokens < len(ids) or len(ids) == 1
            ):
                self.characters = max(self.characters - len(tokenizer.decode(ids[-1:])), 0)

    def offset(self, data: bytes) -> int:
        """The character in which the next token begins, counted from the start of the prompt."""
        self.characters += len(self.decoder.decode(data[:1]))
        start = self.characters - (bool(data) and not self.decoder.getstate()[0])
        self.characters += len(self.decoder.decode(data[1:]))
        return start

    def take_part(self, key: str, is_last: bool = False, **role: str) -> Json:
        """What is not yet sent. `Server.dumps` spells out its reports."""
        chunks, self.unsent = self.unsent, []
        text = "".join(chunk.text for chunk in chunks)
        reports = [report for chunk in chunks for report in chunk.logprobs]
        part, logprobs = {key: role | {"content": text}}, {"content": reports, "refusal": None}
        if not self.chat:
            part, pieces = {"text": text}, [self.token_bytes(report.token) for report in reports]
            logprobs = {
                "tokens": [piece.decode(errors="replace") for piece in pieces],
                "token_logprobs": [max(LEAST_LOGPROB, report.logprob) for report in reports],
                "top_logprobs": reports,
                "text_offset": [self.offset(piece) for piece in pieces],
            }
        part |= {"index": self.index, "logprobs": logprobs if reports else None}
        return part | {"finish_reason": self.stream.finish_reason if is_last else None}


def usage(choices: list[Choice], n: int) -> Json:
    """A prompt counts once, however many choices it has."""
    stats = [choice.stream.stats for choice in choices]
    read, made = sum(each.prompt_tokens for each in stats[::n]), sum(each.tokens for each in stats)
    cached = {"cached_tokens": sum(each.cached_tokens for each in stats[::n])}
    counts = {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
    return counts | {"prompt_tokens_details": cached}


async def progress(choices: list[Choice], held: ExitStack) -> AsyncIterator[tuple[Choice, bool]]:
    """Each choice whenever it has more to send, and whether that is its end. Tasks read ahead, so
    a text ends and gives up its sequence however slow its client is."""
    news: asyncio.Queue[tuple[Choice, td.Chunk | Exception | None]] = asyncio.Queue()

    async def read(choice: Choice) -> None:
        try:
            async for chunk in choice.stream:
                news.put_nowait((choice, chunk))
            news.put_nowait((choice, None))
        except Exception as error:
            news.put_nowait((choice, error))

    for choice in choices:
        held.callback(asyncio.create_task(read(choice)).cancel)
    going = len(choices)
    while going:
        choice, item = await news.get()
        if isinstance(item, Exception):
            if isinstance(item, td.DeadEndError):
                raise ApiError(400, str(item))
            logging.getLogger("uvicorn.error").error("The model failed", exc_info=item)
            raise ApiError(500, f"the model failed: {type(item).__name__}: {item}")
        choice.unsent += [item] if item else []
        going -= item is None
        yield choice, item is None
        await asyncio.sleep(0)  # Or a backlog would keep the event loop to itself.


class Server:
    """Both completion routes. It is an ASGI app, so that one block spans a request's whole life."""

    def __init__(self, model: td.Backend, name: str, engine: td.Engine, max_texts: int) -> None:
        self.model, self.name, self.engine = model, name, engine
        self.vocabulary = td.Vocabulary.from_tokenizer(model.tokenizer)
        self.max_texts, self.texts = max_texts, 0
        # Work on a thread counts as a text, so none ever waits for another's slow request.
        self.threads = ThreadPoolExecutor(max_texts)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        data, message = bytearray(), {"more_body": True}
        while message.get("more_body"):
            if (message := await receive())["type"] == "http.disconnect":
                return
            data += message.get("body", b"")
            if len(data) > MAX_BODY_BYTES:
                raise ApiError(413, f"a request may be up to {MAX_BODY_BYTES} bytes")
        # All that is left to receive is that the client has gone.
        hang_up = asyncio.ensure_future(receive())
        answer = asyncio.create_task(self.answer(data, scope, send))
        hang_up.add_done_callback(lambda _: answer.cancel())
        try:
            await answer
        except asyncio.CancelledError:
            if not hang_up.done():
                raise
        finally:
            hang_up.cancel()

    @contextmanager
    def room_for(self, texts: int) -> Iterator[None]:
        if self.texts + texts > self.max_texts:
            raise busy(f"the server is busy: it takes {self.max_texts} texts at once")
        self.texts += texts
        try:
            yield
        finally:
            self.texts -= texts

    async def checked(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Runs it on a thread. What the library refuses before any pass is a bad request."""
        result = asyncio.wrap_future(self.threads.submit(work, *arguments))
        try:
            return await asyncio.shield(result)
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise ApiError(400, str(error), param=getattr(error, "param", None)) from None
        except td.QueueFull as error:
            raise busy(str(error)) from None
        finally:
            if not result.done():
                # The client has left, but its thread cannot be stopped, and keeps its room.
                self.texts += 1
                result.add_done_callback(self.free_room)

    def free_room(self, _: object) -> None:
        self.texts -= 1

    def start(self, job: Job) -> list[Choice]:
        prompts = [prompt for prompt in job.prompts for _ in range(job.body.n)]
        streams = self.engine.streams(prompts, **job.options)
        return [Choice(self, job, *each) for each in enumerate(streams)]

    async def answer(self, data: bytearray, scope: Scope, send: Send) -> None:
        with ExitStack() as held:
            held.enter_context(self.room_for(1))
            job = await self.checked(Job, data, scope, self.model)
            count, most = len(job.prompts) * job.body.n, min(MAX_CHOICES, self.max_texts)
            if count > most:
                raise refusal("n", f"times the number of prompts may be {most}, got {count}")
            if count * job.option_bytes > MAX_OPTION_BYTES:
                raise ApiError(400, f"all choices' options may be up to {MAX_OPTION_BYTES} bytes")
            held.enter_context(self.room_for(count - 1))
            choices = await self.checked(self.start, job)
            for choice in choices:
                held.enter_context(choice.stream)
            if job.body.stream:
                reply, kind = self.events(job, choices, held), "text/event-stream"
                await StreamingResponse(reply, media_type=kind).stream_response(send)
                return
            async for _ in progress(choices, held):
                pass
            whole = await self.checked(self.whole_reply, job, choices)
            await Response(whole, media_type="application/json")(scope, None, send)

    def head(self, job: Job) -> Json:
        kind = "chat.completion" + ".chunk" * job.body.stream if job.chat else "text_completion"
        name = f"{'chatcmpl' if job.chat else 'cmpl'}-{uuid.uuid4().hex}"
        return {"id": name, "object": kind, "created": int(time.time()), "model": self.name}

    def whole_reply(self, job: Job, choices: list[Choice]) -> bytes:
        parts = [choice.take_part("message", True, role="assistant") for choice in choices]
        reply = self.head(job) | {"choices": parts, "usage": usage(choices, job.body.n)}
        return self.dumps(reply, job.chat).encode()

    async def events(self, job: Job, choices: list[Choice], held: ExitStack) -> AsyncIterator[str]:
        head = self.head(job) | ({"usage": None} if job.body.include_usage else {})

        def event(*parts: Json, **more: Json) -> str:
            return f"data: {self.dumps(head | {'choices': parts} | more, job.chat)}\n\n"

        for choice in choices if job.chat else ():
            yield event(choice.take_part("delta", role="assistant"))
        try:
            async for choice, is_last in progress(choices, held):
                yield event(choice.take_part("delta", is_last))
            if job.body.include_usage:
                yield event(usage=usage(choices, job.body.n))
        except ApiError as error:
            yield f"data: {error.json}\n\n"
        yield "data: [DONE]\n\n"

    def token_bytes(self, token: int) -> bytes:
        return self.vocabulary.token_bytes(token) if token < len(self.vocabulary) else b""

    def dumps(self, reply: Json, chat: bool) -> str:
        """Calls back for each report, which lets other threads have the GIL in between."""

        def entry(token: int, logprob: float) -> Json:
            data, logprob = self.token_bytes(token), max(LEAST_LOGPROB, logprob)
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

        def spell(report: td.Logprobs) -> Json:
            drawn = entry(report.token, report.logprob)
            top = list(map(entry, report.top_tokens, report.top_logprobs))
            if chat:
                return drawn | {"top_logprobs": top}
            # Of tokens with the same text, the drawn one counts, or else the likeliest.
            return {each["token"]: each["logprob"] for each in (*top[::-1], drawn)}

        return json.dumps(reply, default=spell)


def make_app(model: td.Backend, name: str, *, max_texts: int = 256, **options: Any) -> FastAPI:
    """`max_texts` may run or wait at once. The options are those of `tokendraw.Engine`."""
    if max_texts < 1:
        raise ValueError(f"max_texts must be 1 or more, got {max_texts}")
    app, server = FastAPI(), Server(model, name, td.Engine(model, **options), max_texts)
    card = {"id": name, "object": "model", "created": 0, "owned_by": "local"}
    app.add_route("/v1/completions", server, ["POST"])
    app.add_route("/v1/chat/completions", server, ["POST"])

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok", "texts": server.texts}

    @app.get("/v1/models")
    @app.get("/v1/models/{asked:path}")
    async def models(asked: str = "") -> Json:
        if asked not in (name, ""):
            raise ApiError(404, f"the only model is {name}", param="model", code="model_not_found")
        return card if asked else {"object": "list", "data": [card]}

    async def refuse(_: Request, error: Any) -> Response:
        headers = getattr(error, "headers", None)
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, error.detail)
        elif not isinstance(error, ApiError):
            error = ApiError(500, f"the server failed: {type(error).__name__}")
        return Response(error.json, error.status, headers, "application/json")

    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return app


if __name__ == "__main__":
    with_defaults = argparse.ArgumentDefaultsHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=with_defaults)
    add, smol = parser.add_argument, "HuggingFaceTB/SmolLM2-135M-Instruct"
    add("--model", default=smol, help="a hub name, a folder or a .gguf file")
    add("--host", default="127.0.0.1", help="the address to listen on")
    add("--port", type=int, default=8000, help="the port to listen on")
    add("--dtype", help="for transformers: the weights' type, if not float32")
    add("--device", help="for transformers: where the model runs, such as cuda")
    add("--draft-model", help="a smaller model with the same tokenizer, to draft tokens")
    add("--drafter", help="a file from Drafter.save or `tokendraw replay --save`, to draft from")
    add("--speculate", choices=("auto", "off"), default="auto", help="speculative decoding")
    add("--costs", type=json.loads, help="size drafts by this table, from `tokendraw bench`")
    add("--max-sequences", type=int, default=16, help="the most texts in one forward pass")
    add("--max-texts", type=int, default=256, help="the most texts that may run or wait")
    flags = parser.parse_args()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if flags.speculate == "off" and (flags.draft_model or flags.drafter):
        parser.error("--draft-model and --drafter have no use with --speculate off")
    if min(flags.max_sequences, flags.max_texts) < 1:
        parser.error("--max-sequences and --max-texts must be 1 or more")
    loading = {name: value for name in ("dtype", "device") if (value := getattr(flags, name))}
    options = {"max_texts": flags.max_texts, "max_sequences": flags.max_sequences}
    try:
        if flags.costs is not None:
            options["costs"] = {int(nodes): cost for nodes, cost in dict(flags.costs).items()}
        options["speculate"] = td.Drafter.load(flags.drafter) if flags.drafter else flags.speculate
        options["draft_model"] = (
            td.load(flags.draft_model, **loading) if flags.draft_model else None
        )
        app = make_app(td.load(flags.model, **loading), flags.model, **options)
    except (OSError, TypeError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    uvicorn.run(app, host=flags.host, port=flags.port)

"""An OpenAI-compatible server for one model, on tokendraw's public API.

It serves /v1/completions, /v1/chat/completions, /v1/models and /health. All requests run on one
engine and share its passes. Cached prefixes and drafts are shared only within an API key, which the
server does not check: there is no authentication.
"""

import argparse
import asyncio
import json
import logging
import os
import re
import sys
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
from tokendraw.hosts.openai import Reply

MAX_BODY_BYTES, MAX_CHOICES = 1 << 20, 128
# Over all choices, since each gets its own copy of the grammar, the stop strings and the settings.
MAX_OPTION_BYTES = 4 << 20
# What the parser gives a text that may fill the context, and what it gets where there is none.
NO_LIMIT, TOKENS_WITHOUT_CONTEXT = 1 << 24, 4096
# Clients shorten a chat when they see the code for this.
PROMPT_TOO_LONG = re.compile(r"\d+ tokens, and (a|the model's) context")
KEY_HEADERS = (b"authorization", b"api-key", b"x-api-key")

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


def parse(data: bytearray, scope: Scope, model: td.Backend, most_texts: int) -> td.ParsedRequest:
    """A request, read and checked. That can take long, so it is done off the event loop."""
    defaults = getattr(model, "sampling_defaults", None)
    request = td.parse_request(data, "tokendraw", tokenizer=model.tokenizer, defaults=defaults)
    is_chat = scope["path"].endswith("/chat/completions")
    needed, other = ("messages", "prompt") if is_chat else ("prompt", "messages")
    if (given := json.loads(data)).get(needed) is None:
        raise refusal(needed, f"is required here, and {other} is for the other route")
    # A field that nothing read is refused, so none can be dropped by oversight.
    if unread := request.unread or (["tools"] if given.get("tools") and not is_chat else []):
        also = f", and nor is {', '.join(unread[1:])}" if unread[1:] else ""
        raise refusal(unread[0], f"is not supported by this server{also}")
    if (count := len(request.prompts) * request.n) > most_texts:
        raise refusal("n", f"times the number of prompts may be {most_texts}, got {count}")
    if count * len(json.dumps(given | {needed: None})) > MAX_OPTION_BYTES:
        raise ApiError(400, f"all choices' options may be up to {MAX_OPTION_BYTES} bytes")
    return request


async def progress(reply: Reply, held: ExitStack) -> AsyncIterator[tuple[int, bool]]:
    """Each choice whenever it has more to send, and whether that is its end. Tasks read ahead, so
    a text ends and gives up its sequence however slow its client is."""
    news: asyncio.Queue[tuple[int, td.Chunk | Exception | None]] = asyncio.Queue()

    async def read(index: int, stream: td.Stream) -> None:
        try:
            async for chunk in stream:
                news.put_nowait((index, chunk))
            news.put_nowait((index, None))
        except Exception as error:
            news.put_nowait((index, error))

    for index, stream in enumerate(reply.streams):
        held.callback(asyncio.create_task(read(index, stream)).cancel)
    going = len(reply.streams)
    while going:
        index, item = await news.get()
        if isinstance(item, td.DeadEndError):
            raise ApiError(400, str(item))
        if isinstance(item, Exception):
            logging.getLogger("uvicorn.error").error("The model failed", exc_info=item)
            raise ApiError(500, f"the model failed: {type(item).__name__}: {item}")
        if item:
            reply.add(index, item)
        going -= item is None
        yield index, item is None
        await asyncio.sleep(0)  # Or a backlog would keep the event loop to itself.


async def events(reply: Reply, held: ExitStack) -> AsyncIterator[str]:
    for event in reply.first_events():
        yield f"data: {event}\n\n"
    try:
        async for index, is_last in progress(reply, held):
            yield f"data: {reply.event(index, is_last)}\n\n"
        ending = reply.last_events()
    except ApiError as error:
        ending = [error.json]
    yield "".join(f"data: {event}\n\n" for event in [*ending, "[DONE]"])


class Server:
    """Both completion routes. It is an ASGI app, so that one block spans a request's whole life."""

    def __init__(
        self,
        model: td.Backend,
        name: str,
        engine: td.Engine,
        max_texts: int,
        watermark: td.Watermark | None,
    ) -> None:
        self.model, self.name, self.engine, self.watermark = model, name, engine, watermark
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
            code = "context_length_exceeded" if PROMPT_TOO_LONG.search(str(error)) else None
            param = getattr(error, "param", None)
            raise ApiError(400, str(error), param=param, code=code) from None
        except td.QueueFull as error:
            raise busy(str(error)) from None
        finally:
            if not result.done():
                # The client has left, but its thread cannot be stopped, and keeps its room.
                self.texts += 1
                result.add_done_callback(self.free_room)

    def free_room(self, _: object) -> None:
        self.texts -= 1

    def start(self, request: td.ParsedRequest, scope: Scope) -> Reply:
        options = request.arguments | {"reasoning": "auto", "watermark": self.watermark}
        options.pop("prompt", None)
        if not self.model.context_length and options["max_tokens"] == NO_LIMIT:
            options["max_tokens"] = TOKENS_WITHOUT_CONTEXT
        options["cache_salt"] = cache_salt(scope, options.get("cache_salt"))
        prompts = [prompt for prompt in request.prompts for _ in range(request.n)]
        streams = self.engine.streams(prompts, seeds=options.pop("seed", None), **options)
        return Reply(request, streams, self.model, self.name)

    async def answer(self, data: bytearray, scope: Scope, send: Send) -> None:
        with ExitStack() as held:
            held.enter_context(self.room_for(1))
            most = min(MAX_CHOICES, self.max_texts)
            request = await self.checked(parse, data, scope, self.model, most)
            held.enter_context(self.room_for(len(request.prompts) * request.n - 1))
            reply = await self.checked(self.start, request, scope)
            for stream in reply.streams:
                held.enter_context(stream)
            is_marked = json.dumps(reply.streams[0].watermarked)
            headers = {"x-watermarked": is_marked} if self.watermark else {}
            if request.stream:
                response = StreamingResponse(events(reply, held), 200, headers, "text/event-stream")
                return await response.stream_response(send)
            async for _ in progress(reply, held):
                pass
            whole = await self.checked(reply.whole)
            await Response(whole, 200, headers, "application/json")(scope, None, send)


def make_app(
    model: td.Backend,
    name: str,
    *,
    max_texts: int = 256,
    watermark: td.Watermark | None = None,
    **options: Any,
) -> FastAPI:
    """`max_texts` may run or wait at once. The options are those of `tokendraw.Engine`."""
    if max_texts < 1:
        raise ValueError(f"max_texts must be 1 or more, got {max_texts}")
    app, server = FastAPI(), Server(model, name, td.Engine(model, **options), max_texts, watermark)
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
    add("--watermark-key-file", help="mark all text with this key, or else TOKENDRAW_WATERMARK_KEY")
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
        path = flags.watermark_key_file
        is_given = path is not None
        options["watermark"] = td.Watermark.from_file(path) if is_given else td.Watermark.from_env()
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

"""An OpenAI-compatible server for one model, on tokendraw's public API.

    python examples/server.py [--model NAME] [--host 127.0.0.1] [--port 8000]

It serves /v1/completions and /v1/chat/completions, one text at a time and in the order of arrival.
A request body may be up to 1 MB. There is no authentication, and all requests share one drafter.
"""

import argparse
import asyncio
import json
import threading
import time
import uuid
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import Any, Literal

import tokendraw as td
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse
from jinja2 import TemplateError
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

MAX_BODY_BYTES = 1 << 20
Json = dict[str, Any]


class Part(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: str
    content: str | list[Part]

    def plain(self) -> Json:
        if isinstance(self.content, str):
            return {"role": self.role, "content": self.content}
        return {"role": self.role, "content": "".join(part.text for part in self.content)}


class Schema(BaseModel):
    definition: Json = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class Body(BaseModel):
    """What the server itself reads. The sampling options go to `Settings.from_openai`."""

    model_config = ConfigDict(extra="allow")
    prompt: str | list[int] | None = None
    messages: list[Message] | None = Field(None, min_length=1)
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    seed: int | None = None
    stop: str | list[str] | None = None
    banned_strings: list[str] = []
    stream: bool = False
    stream_options: Json = {}
    logprobs: bool | int = False
    top_logprobs: int = Field(0, ge=0, le=20)
    response_format: ResponseFormat = ResponseFormat(type="text")
    # Options that this server lacks are refused, not ignored.
    n: Literal[1] = 1
    echo: Literal[False] = False
    suffix: None = None
    tools: list[Any] = Field([], max_length=0)

    def constraint(self) -> td.Constraint | None:
        kind, schema = self.response_format.type, self.response_format.json_schema
        if kind == "json_schema" and schema is None:
            raise ValueError("response_format of the type json_schema needs a json_schema")
        if kind == "text":
            return None
        return td.grammar.json_schema(schema.definition if schema else {"type": "object"})

    def top(self) -> int | None:
        if isinstance(self.logprobs, bool):
            return self.top_logprobs if self.logprobs else None
        if not 0 <= self.logprobs <= 20:
            raise ValueError(f"logprobs must be from 0 to 20, got {self.logprobs}")
        return self.logprobs


def error_body(message: str, kind: str = "invalid_request_error") -> Json:
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


async def read_body(request: Request) -> Body:
    data = b""
    async for part in request.stream():
        data += part
        if len(data) > MAX_BODY_BYTES:
            raise HTTPException(413, f"a request may be up to {MAX_BODY_BYTES} bytes")
    fields = json.loads(data)
    if not isinstance(fields, dict):
        raise ValueError("the body must be a JSON object")
    try:
        return Body.model_validate(
            {key: value for key, value in fields.items() if value is not None}
        )
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None


class Server:
    def __init__(self, model: td.Backend, name: str) -> None:
        self.model, self.name = model, name
        self.drafter = td.Drafter(model.vocab_size)
        self.vocabulary = td.Vocabulary.from_tokenizer(model.tokenizer)
        self.worker = ThreadPoolExecutor(1)

    def start(self, body: Body, chat: bool) -> tuple[td.Stream, int]:
        """Checks a request. Returns its stream, which has not run yet, and its prompt's length."""
        tokenizer: Any = self.model.tokenizer
        if (body.messages if chat else body.prompt) is None:
            raise ValueError(f"{'messages' if chat else 'prompt'} is required")
        prompt = body.prompt
        if chat:
            messages = [message.plain() for message in body.messages or ()]
            prompt = tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        ids = (
            tokenizer.encode(prompt, add_special_tokens=not chat)
            if isinstance(prompt, str)
            else prompt
        )
        limits = (
            body.max_completion_tokens,
            body.max_tokens,
            (self.model.context_length or 4096) if chat else 16,
        )
        settings, seed = td.Settings.from_openai(body), body.seed and body.seed % 2**64
        options = {"stop": body.stop, "constraint": body.constraint(), "logprobs": body.top()}
        options["banned_strings"] = body.banned_strings
        max_tokens = next(limit for limit in limits if limit is not None)
        stream = td.stream(self.model, ids, settings, seed, max_tokens, self.drafter, **options)
        return stream, len(ids)

    async def run(self, stream: td.Stream, request: Request) -> AsyncIterator[td.Chunk]:
        """The model never waits for a slow reader, and stops within a step of a hang-up."""
        queue: asyncio.Queue[td.Chunk | None] = asyncio.Queue()
        loop, gone = asyncio.get_running_loop(), threading.Event()

        def work() -> None:
            while not gone.is_set() and (chunk := next(stream, None)):
                loop.call_soon_threadsafe(queue.put_nowait, chunk)

        job = loop.run_in_executor(self.worker, work)
        job.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while (chunk := await queue.get()) and not await request.is_disconnected():
                yield chunk
        finally:
            gone.set()
        await job

    def logprobs(self, reports: list[td.Logprobs], chat: bool) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            data = self.vocabulary.token_bytes(token) if token < len(self.vocabulary) else b""
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

        entries = [
            entry(report.token, report.logprob)
            | {"top_logprobs": list(map(entry, report.top_tokens, report.top_logprobs))}
            for report in reports
        ]
        if chat or not reports:
            return {"content": entries} if reports else None
        return {
            "tokens": [found["token"] for found in entries],
            "token_logprobs": [found["logprob"] for found in entries],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in found["top_logprobs"][::-1]}
                for found in entries
            ],
        }

    def choices(self, chunks: list[td.Chunk], finish_reason: str | None, key: str) -> list[Json]:
        text, chat = "".join(chunk.text for chunk in chunks), key != "text"
        logprobs = self.logprobs([report for chunk in chunks for report in chunk.logprobs], chat)
        content = {"role": "assistant", "content": text} if chat else text
        return [{"index": 0, key: content, "logprobs": logprobs, "finish_reason": finish_reason}]

    async def complete(self, request: Request) -> Response:
        chat, body = request.url.path.endswith("/chat/completions"), await read_body(request)
        stream, prompt_tokens = await run_in_threadpool(self.start, body, chat)
        kind = "chat.completion" + ".chunk" * body.stream if chat else "text_completion"
        head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": self.name,
        }
        key = "text" if not chat else "delta" if body.stream else "message"

        def usage() -> Json:
            made = stream.stats.tokens
            return {
                "usage": {
                    "prompt_tokens": prompt_tokens,
                    "completion_tokens": made,
                    "total_tokens": prompt_tokens + made,
                }
            }

        async def events() -> AsyncIterator[str]:
            def event(data: Json) -> str:
                return f"data: {json.dumps(data)}\n\n"

            try:
                async with aclosing(self.run(stream, request)) as chunks:
                    async for chunk in chunks:
                        yield event(head | {"choices": self.choices([chunk], None, key)})
                yield event(head | {"choices": self.choices([], stream.finish_reason, key)})
                if body.stream_options.get("include_usage"):
                    yield event(head | {"choices": []} | usage())
            except ValueError as error:
                yield event(error_body(str(error)))
            yield "data: [DONE]\n\n"

        if body.stream:
            return StreamingResponse(events(), media_type="text/event-stream")
        chunks = [chunk async for chunk in self.run(stream, request)]
        return JSONResponse(
            head | {"choices": self.choices(chunks, stream.finish_reason, key)} | usage()
        )


def make_app(model: td.Backend, name: str) -> FastAPI:
    app, server = FastAPI(), Server(model, name)
    app.add_route("/v1/completions", server.complete, ["POST"])
    app.add_route("/v1/chat/completions", server.complete, ["POST"])
    listing = {
        "object": "list",
        "data": [{"id": name, "object": "model", "created": 0, "owned_by": "local"}],
    }
    app.add_route("/v1/models", lambda _: JSONResponse(listing))

    async def refuse(_: Request, error: Exception) -> Response:
        message = ascii(getattr(error, "detail", None) or str(error))[1:-1]
        return JSONResponse(error_body(message), getattr(error, "status_code", 400))

    for kind in (
        ValueError,
        TypeError,
        RecursionError,
        TemplateError,
        ClientDisconnect,
        HTTPException,
    ):
        app.add_exception_handler(kind, refuse)
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    uvicorn.run(
        make_app(td.load(arguments.model), arguments.model),
        host=arguments.host,
        port=arguments.port,
    )

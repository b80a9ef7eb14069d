"""An OpenAI-compatible server for one model, on tokendraw's public API.

It serves /v1/completions, /v1/chat/completions, /v1/models and /health. All requests run on one
engine and share its passes. Cached prefixes and drafts are shared only within an API key, which the
server does not check: there is no authentication.
"""

import argparse
import asyncio
import codecs
import dataclasses
import json
import logging
import os
import re
import sys
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Annotated, Any

import tokendraw as td
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field, StrictInt, ValidationError
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

MAX_BODY_BYTES, MAX_MESSAGES, MAX_CHOICES = 1 << 20, 8192, 128
# Over all choices, since each gets its own copy of the grammar, the stop strings and the settings.
MAX_OPTION_BYTES = 4 << 20
KEY_HEADERS = (b"authorization", b"api-key", b"x-api-key")
# JSON has no infinity, and this is OpenAI's stand-in.
LEAST_LOGPROB = -9999.0

Json = dict[str, Any]
FAIL_FAST = Field(fail_fast=True)  # An error for each of a list's items would take seconds.
Texts, Ids = Annotated[list[str], FAIL_FAST], Annotated[list[StrictInt], FAIL_FAST]
IdLists = Annotated[list[Ids], Field(fail_fast=True, max_length=MAX_CHOICES)]

# A field that is not in `Body` or in these tables is refused, so none can be dropped by oversight.
SETTINGS = [field.name for field in dataclasses.fields(td.Settings)]
DEFAULTS = td.Settings.from_openai({}, prompt_counts_for=("repeat", "dry"))
# `Settings.from_openai` reads these, and holds them to OpenAI's ranges.
PRESET = """temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty
    logit_bias min_tokens ignore_eos stop_token_ids thinking_token_budget repetition_detection
    best_of tfs tfs_z top_a smoothing_factor smoothing_curve"""
ALIASES = {
    "repeat_last_n": "penalty_window", "dry_penalty_last_n": "dry_window", "typ_p": "typical_p",
    "dry_sequence_breakers": "dry_breakers", "mirostat_mode": "mirostat", "n_cmpl": "n",
    "no_repeat_ngram_size": "no_repeat_ngram", "min_new_tokens": "min_tokens",
    "reasoning_budget_tokens": "reasoning_budget", "thinking_budget_tokens": "reasoning_budget",
    "reasoning_budget_start_tag": "reasoning_start", "reasoning_budget_end_tag": "reasoning_end",
    "reasoning_budget_message": "reasoning_message", "token_healing": "heal_prompt",
}  # fmt: skip
# Labels, and hints on how to compute or show an answer.
IGNORED = """model user metadata store service_tier safety_identifier prediction parallel_tool_calls
    prompt_cache_key prompt_cache_retention prompt_cache_options request_id session_id cache_prompt
    id_slot n_cache_reuse n_keep stream_interval stream_options.include_obfuscation
    skip_special_tokens spaces_between_special_tokens guided_decoding_backend mm_payload
    structured_outputs.disable_any_whitespace response_format.json_schema.name
    response_format.json_schema.description response_format.json_schema.strict"""
# Clients send these at the values that turn them off. Python counts False as 0, and True as 1.
OFF_AT: dict[str, list[Any]] = {
    """echo continue_final_message use_beam_search include_stop_str_in_output priority n_probs
    return_token_ids return_tokens_as_token_ids return_prompt_text return_tokens return_progress
    timings_per_token post_sampling_probs grammar_lazy n_indent n_discard penalty_alpha min_length
    watermarking stream_options.continuous_usage_stats structured_outputs.json_object
    structured_outputs.disable_additional_properties min_new_tokens mirostat_mode token_healing
    return_weight_versions return_token_offsets routed_experts_prompt_start""": [0],
    """add_generation_prompt include_reasoning length_penalty num_beams guidance_scale top_h
    encoder_repetition_penalty typ_p""": [1],
    "adaptive_target reasoning_budget_tokens thinking_budget_tokens t_max_predict_ms": [-1],
    """tools functions documents allowed_token_ids logits_processors lora grammar grammar_triggers
    preserved_tokens response_fields chat_template_kwargs vllm_xargs suffix""": [[], {}, ""],
    "tool_choice function_call verbosity modalities": ["none", "auto", "medium", ["text"]],
}
# The keys of these objects count as fields, under names such as "stream_options.include_usage".
NESTED = ("stream_options", "structured_outputs", "response_format", "response_format.json_schema")
GRAMMARS = """response_format.json_schema.schema response_format.schema json_schema grammar
    guided_json guided_regex guided_choice guided_grammar structured_outputs.json
    structured_outputs.regex structured_outputs.choice structured_outputs.grammar"""
# Chat templates know OpenAI's developer as the system.
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
# What client libraries keep on a message for their own use. The model is not meant to see it.
MESSAGE_LABELS = "name id type parsed annotations cache_control provider_specific_fields"


class Body(BaseModel):
    """The fields that are neither settings nor grammars. A description words the field's error."""

    prompt: str | Ids | Texts | IdLists = Field(
        "", description=f"a text, a list of token ids, or up to {MAX_CHOICES} of either in a list"
    )
    messages: list[Any] = Field(
        [], min_length=1, max_length=MAX_MESSAGES, description=f"1 to {MAX_MESSAGES} messages"
    )
    n: int = Field(1, ge=1, le=MAX_CHOICES, description=f"an integer from 1 to {MAX_CHOICES}")
    seed: int | None = Field(None, description="an integer")
    max_completion_tokens: int | None = Field(None, ge=0, description="an integer from 0 up")
    max_tokens: int | None = Field(None, ge=0, description="an integer from 0 up")
    n_predict: int | None = Field(None, ge=-1, description="an integer from -1 up")
    stream: bool = Field(False, description="true or false")
    has_usage: bool = Field(False, alias="stream_options.include_usage", description="a boolean")
    logprobs: bool | int = Field(False, ge=0, le=20, description="true, false or from 0 to 20")
    top_logprobs: int = Field(0, ge=0, le=20, description="an integer from 0 to 20")
    logprob_mode: str = Field("raw", description='"raw", "adjusted" or "final"')
    stop: str | Texts = Field([], description="a text or a list of texts")
    bad_words: Texts = Field([], max_length=1024, description="a list of up to 1024 texts")
    banned_strings: str | Texts = Field([], description="a text or a list of texts")
    banned_strings_ignore_case: bool = Field(False, description="true or false")
    heal_prompt: bool = Field(False, description="true or false")
    cache_salt: str | None = Field(None, description="a text")


class ApiError(Exception):
    def __init__(self, status: int, message: str, **details: str) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        error = {"message": message[:1000], "type": kind, "param": None, "code": None} | details
        self.status, self.json = status, json.dumps({"error": error})


def refusal(name: str, problem: str) -> ApiError:
    return ApiError(400, f"{name:.100} {problem}", param=name[:100])


def busy(message: str) -> ApiError:
    return ApiError(429, message, type="rate_limit_error", code="rate_limit_exceeded")


def read_fields(data: bytearray, chat: bool) -> Json:
    """The fields that ask for something, each under one name."""
    try:
        given = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the body cannot be read as JSON: {error}") from None
    if not isinstance(given, dict):
        raise ValueError("the body must be a JSON object")
    for name in NESTED:
        if not isinstance(inner := given.pop(name, None), dict | None):
            raise refusal(name, "must be an object")
        if name == "response_format.json_schema" and inner is not None:
            given[name] = True  # It may come with no schema.
        given |= {f"{name}.{key}": value for key, value in (inner or {}).items()}
    off = {name: values for names, values in OFF_AT.items() for name in names.split()}
    off["add_special_tokens"] = [not chat]
    fields, ignored = {}, set(IGNORED.split())
    for name, value in given.items():
        if value is not None and name not in ignored and value not in off.get(name, ()):
            if fields.get(ours := ALIASES.get(name, name), value) not in [value]:
                raise refusal(ours, "is given under two names, with different values")
            fields[ours] = value
    return fields


def take(fields: Json, names: Iterable[str]) -> Json:
    return {name: fields.pop(name) for name in names if name in fields}


def take_body(fields: Json) -> Body:
    rules = {field.alias or name: field for name, field in Body.model_fields.items()}
    try:
        return Body.model_validate(take(fields, rules))
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise refusal(name, f"must be {rules[name].description}") from None


def take_settings(fields: Json, body: Body, tokenizer: Any) -> td.Settings:
    """OpenAI's defaults and order, with each of our own fields that is given on top."""
    preset = td.Settings.from_openai(
        take(fields, PRESET.split()) | {"n": body.n},
        prompt_counts_for=DEFAULTS.prompt_counts_for,
        banned_sequences=td.Settings.from_vllm(
            {"bad_words": body.bad_words}, tokenizer=tokenizer
        ).banned_sequences,
    )
    if samplers := take(fields, ["samplers"]):
        preset = preset.replace(order=td.Settings.from_llamacpp(samplers).order)
    given = take(fields, SETTINGS)
    own = {name: value for name, value in given.items() if value != getattr(DEFAULTS, name)}
    settings = preset.replace(**own)
    for name in own:
        if getattr(preset, name) not in (getattr(DEFAULTS, name), getattr(settings, name)):
            raise refusal(name, "is given under two names, with different values")
    return settings


def take_grammar(fields: Json) -> td.Constraint | None:
    given, kind = take(fields, GRAMMARS.split()), fields.pop("response_format.type", "text")
    is_wrapped = fields.pop("response_format.json_schema", False)
    has_schema = any(name.startswith("response_format") for name in given)
    if kind not in ("text", "json_object", "json_schema") or (kind == "text" and has_schema):
        raise refusal("response_format.type", "must be json_schema, json_object or, alone, text")
    if kind == "json_schema" and not (is_wrapped or has_schema):
        raise refusal("response_format", "of the type json_schema needs a json_schema")
    if kind != "text" and not has_schema:
        given["response_format"] = {"type": "object"}
    given |= dict.fromkeys(take(fields, ["structured_outputs.json_object"]), '{"type": "object"}')
    if len(given) > 1:
        raise ValueError(f"a request may have one grammar, got {' and '.join(given)}")
    if not given and "grammar_after" in fields:
        raise refusal("grammar_after", "needs a grammar")
    if not given:
        return None
    [(name, source)] = given.items()
    is_gbnf = re.search(r"(?m)^[ \t]*root[ \t]*::=", str(source))
    makers = {"regex": td.grammar.regex, "choice": td.grammar.choice}
    makers["grammar"] = td.grammar.gbnf if is_gbnf else td.grammar.lark
    make = makers.get(re.split("[._]", name)[-1], td.grammar.json_schema)
    try:
        return make(source, after=fields.pop("grammar_after", None))
    except (TypeError, ValueError) as error:
        raise refusal(name, f"is not valid: {error}") from None


def read_message(where: str, message: Any) -> Json:
    """Only a known role and a text reach the template, and the engine keeps that text as text.
    A `name` stays behind, since a template may write it where the role goes."""
    if not isinstance(message, dict):
        raise refusal(where, "must be an object with a role and content")
    for key, value in message.items():
        if key not in ("role", "content", *MESSAGE_LABELS.split()) and value not in (None, [], ""):
            raise refusal(f"{where}.{key}", "is not supported by this server")
    role, content = message.get("role"), message.get("content")
    if not (isinstance(role, str) and role in ROLES):
        raise refusal(f"{where}.role", f"must be one of {', '.join(ROLES)}")
    if isinstance(content, list):
        texts = [isinstance(p, dict) and p.get("type") == "text" and p.get("text") for p in content]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str):
        raise refusal(f"{where}.content", "must be text, and not null, audio, an image or a file")
    return {"role": ROLES[role], "content": content}


def cache_salt(scope: Scope, own: str | None) -> bytes | None:
    """The client's API key and the body's salt. No header holds a NUL, so no two pairs meet."""
    keys = [value for name, value in scope["headers"] if name in KEY_HEADERS]
    parts = [b"\n".join(re.sub(b"(?i)^bearer +", b"", key) for key in keys)]
    return b"\0".join(parts if own is None else [*parts, own.encode()]) or None


class Job:
    """A request, read and checked. That can take long, so it is made off the event loop."""

    def __init__(self, data: bytearray, scope: Scope, model: td.Backend) -> None:
        chat = scope["path"].endswith("/chat/completions")
        fields = read_fields(data, chat)
        needed, other = ("messages", "prompt") if chat else ("prompt", "messages")
        if needed not in fields or other in fields:
            raise refusal(needed, f"is required here, and {other} is for the other route")
        self.option_bytes = len(json.dumps(fields | {needed: None}))
        self.chat, self.body = chat, (body := take_body(fields))
        self.settings = take_settings(fields, body, model.tokenizer)
        self.options = {"constraint": take_grammar(fields), "logprob_mode": body.logprob_mode}
        if fields:
            first, *others = fields
            also = f", and nor is {', '.join(others)}" if others else ""
            raise refusal(first, f"is not supported by this server{also}")
        for name in ("stop", "banned_strings", "banned_strings_ignore_case", "heal_prompt"):
            self.options[name] = getattr(body, name)
        self.options["cache_salt"] = cache_salt(scope, body.cache_salt)
        top = body.top_logprobs if body.logprobs is True else body.logprobs
        self.options["logprobs"] = None if top is False else top
        if body.top_logprobs not in (0, top):
            raise refusal("top_logprobs", "needs logprobs to be true")
        limits = body.max_completion_tokens, body.max_tokens, body.n_predict, -1 if chat else 16
        limit = next(limit for limit in limits if limit is not None)
        self.max_tokens = (model.context_length or 4096) if limit == -1 else limit
        messages = [read_message(f"messages[{i}]", each) for i, each in enumerate(body.messages)]
        is_several = (
            isinstance(body.prompt, list) and body.prompt and type(body.prompt[0]) is not int
        )
        self.prompts: Any = body.prompt if is_several else [messages or body.prompt]


class Choice:
    """One text of a request, and its part of the reply."""

    def __init__(self, server: "Server", job: Job, index: int, stream: td.Stream) -> None:
        prompt, tokenizer = job.prompts[index // job.body.n], server.model.tokenizer
        self.stream = stream
        self.index, self.chat, self.token_bytes = index, job.chat, server.token_bytes
        self.unsent: list[td.Chunk] = []
        self.decoder, self.characters = codecs.getincrementaldecoder("utf-8")("replace"), 0
        if not job.chat and job.options["logprobs"] is not None:
            self.characters = len(prompt if isinstance(prompt, str) else tokenizer.decode(prompt))
            ids = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
            # The output spells a healed token again. A lone one leaves the start token behind.
            if job.body.heal_prompt and (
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
            raise ApiError(400, str(error)) from None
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
        seed = None if job.body.seed is None else job.body.seed % 2**64
        streams = self.engine.streams(prompts, job.settings, seed, job.max_tokens, **job.options)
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
        head = self.head(job) | ({"usage": None} if job.body.has_usage else {})

        def event(*parts: Json, **more: Json) -> str:
            return f"data: {self.dumps(head | {'choices': parts} | more, job.chat)}\n\n"

        for choice in choices if job.chat else ():
            yield event(choice.take_part("delta", role="assistant"))
        try:
            async for choice, is_last in progress(choices, held):
                yield event(choice.take_part("delta", is_last))
            if job.body.has_usage:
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

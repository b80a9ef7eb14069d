"""`generate` on a file of prompts: one engine, and a JSONL record for each, in order."""

import argparse
import json
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from .. import Backend, Engine, Settings, Stream, _native
from .._engine.runner import Options
from . import decoding, display, models, options, presets, prompt, settings, tools
from .parser import UsageError
from .readers.bodies import flags_of, parse
from .readers.files import at_line, naming, text_field
from .readers.prompts import LAYOUTS, Entry, read_prompts

_SEQUENCES, _MOST_SEQUENCES = 16, 4096
# Prompts under way or waiting, for each sequence. One long answer must not leave the others idle.
_AHEAD = 8
# The meanings of the keys that a record may have for flags. Any other field may be the user's own.
_MEANINGS = """seed max_tokens stop banned_strings json_schema guided_json regex guided_regex
    guided_choice grammar guided_grammar tools tool_choice parallel_tool_calls tool_format
    chat_template_kwargs"""
_FLAG_KEYS = {key for key, meaning, _ in _native.request_keys() if meaning in _MEANINGS.split()}
_FLAG_KEYS |= {"response_format", "structured_outputs"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "a file of prompts", "They share forward passes, and each gets a JSONL record, in order."
    )
    group.add_argument(
        "--prompts",
        metavar="FILE",
        help='a prompt on each line, or JSONL with "prompt" or "messages"; - is standard input',
    )
    group.add_argument(
        "--layout",
        choices=LAYOUTS,
        metavar="NAME",
        help="lines, jsonl, or auto to tell by the name and the contents (default: auto)",
    )
    group.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="write the JSONL records here (default: standard output)",
    )
    group.add_argument(
        "--max-sequences",
        type=lambda given: options.whole_number(given, 1, _MOST_SEQUENCES),
        metavar="N",
        help=f"the batch size: how many prompts run at once (default: {_SEQUENCES})",
    )


def is_wanted(arguments: argparse.Namespace) -> bool:
    if arguments.prompts is None:
        if arguments.layout or arguments.max_sequences:
            raise UsageError("--layout and --max-sequences need --prompts")
    elif arguments.text is not None or arguments.prompt is not None:
        raise UsageError("give a PROMPT or --prompts, not both")
    return arguments.prompts is not None or arguments.output is not None


@dataclass
class _Job:
    """A prompt, with its record's fields sorted by what becomes of them."""

    entry: Entry
    settings: dict[str, Any]
    flags: dict[str, Any]
    extra: dict[str, Any]

    def own(self, arguments: argparse.Namespace) -> argparse.Namespace:
        return argparse.Namespace(**vars(arguments) | self.flags) if self.flags else arguments


def _flags(body: dict[str, Any], parsed: _native.Parsed) -> dict[str, Any]:
    """A key at its default is no argument of the request, and yet replaces the flag."""
    given = {key: body.get(key) for key in ("tool_choice", "parallel_tool_calls")}
    flags = {key: value for key, value in given.items() if value is not None}
    if body.get("response_format") == {"type": "text"}:
        flags["json_schema"] = None
    return flags | flags_of(parsed)[0]


def _batch_api_job(entry: Entry, body: dict[str, Any], arguments: argparse.Namespace) -> _Job:
    parsed = parse(body, "openai", None)
    if parsed.n > 1:
        raise ValueError(f"n must be 1, since a request gets one record, got {parsed.n}")
    preset = Settings._of(parsed.plan, parsed.fields)
    given = {meaning for _, meaning in parsed.sources if meaning in settings.FIELDS}
    fields = {name: getattr(preset, name) for name in given | parsed.fields.keys()}
    idle = {key: body[key] for key in presets.idle_keys(body, parsed, arguments)}
    # As a server would, it keeps the thinking apart if the template has the tags.
    flags = _flags(body, parsed) | {"reasoning": arguments.reasoning or "auto"}
    if isinstance(entry.prompt, str):
        flags |= {"no_chat_template": True, "system": None, "reasoning": arguments.reasoning}
    return _Job(entry, fields, flags, idle | entry.fields)


def _record_job(entry: Entry) -> _Job:
    requested = {key: value for key, value in entry.fields.items() if key in _FLAG_KEYS}
    job = _Job(
        entry, {}, _flags(requested, parse(requested, "vllm", None)) if requested else {}, {}
    )
    for key, value in entry.fields.items():
        if value is None:
            job.extra[key] = value
        elif key in settings.FIELDS:
            job.settings[key] = value
        elif key == "system":
            job.flags[key] = text_field(entry.line, '"system"', value)
        elif _native.turns_on_sampling(key, value):
            raise ValueError(
                f"{key} is a peer's parameter: a record takes the names of tokendraw.Settings, "
                "and a peer's go in --preset-params"
            )
        elif key not in requested:
            job.extra[key] = value
    # It may be the user's own column, so it is copied too. As a prediction it only changes speed.
    given = entry.fields.get("prediction")
    if isinstance(given, str) or (isinstance(given, dict) and given.get("type") == "content"):
        job.flags |= flags_of(parse({"prediction": given}, "openai", None))[0]
    return job


def _job(entry: Entry, arguments: argparse.Namespace, base: Settings) -> _Job:
    job = _record_job(entry) if entry.body is None else _batch_api_job(entry, entry.body, arguments)
    if not isinstance(entry.prompt, str):
        if arguments.no_chat_template:
            raise ValueError('"messages" need the chat template, and --no-chat-template is given')
        if "system" in job.flags and prompt.has_system(entry.prompt):
            raise ValueError('give "system" or a system message, not both')
    if job.settings:
        base.replace(**job.settings)
    if job.flags:
        prompt.check(job.own(arguments))
        decoding.request_options(job.own(arguments))
    return job


def _read_jobs(arguments: argparse.Namespace, base: Settings) -> list[_Job]:
    name = "standard input" if arguments.prompts == "-" else arguments.prompts
    if name is None:
        return [_Job(Entry(1, prompt.read(arguments), {}), {}, {}, {})]
    data = sys.stdin.buffer.read() if arguments.prompts == "-" else Path(name).read_bytes()
    jobs = []
    entries = read_prompts(name, data, arguments.layout or "auto")
    with naming(name):
        for entry in entries:
            with at_line(entry.line):
                jobs.append(_job(entry, arguments, base))
    if extra := dict.fromkeys(
        key for job in jobs for key in job.extra if not (key == "prediction" and key in job.flags)
    ):
        options.note(f'these fields have no effect, and go to "extra": {", ".join(extra):.300}')
    return jobs


@dataclass
class _Run:
    arguments: argparse.Namespace
    model: Backend
    engine: Engine
    settings: Settings
    keywords: Options

    def start(self, index: int, job: _Job) -> Stream | Exception:
        own, seed = job.own(self.arguments), self.arguments.seed
        try:
            return self.engine.stream(
                prompt.for_model(job.entry.prompt, own, self.model),
                self.settings.replace(**job.settings) if job.settings else self.settings,
                job.flags.get("seed", None if seed is None else _native.output_seed(seed, index)),
                decoding.max_tokens(own),
                **(decoding.request_options(own) if job.flags else self.keywords),
            )
        except (TypeError, ValueError) as error:
            return error


def _ahead(started: Iterable[Stream | Exception], count: int) -> Iterator[Stream | Exception]:
    """The same items, each taken `count` turns before it is given."""
    rest = iter(started)
    waiting = deque(islice(rest, count))
    while waiting:
        yield waiting.popleft()
        waiting.extend(islice(rest, 1))


def _record(index: int, job: _Job, started: Stream | Exception, has_key: bool) -> dict[str, Any]:
    given = job.entry.prompt
    record: dict[str, Any] = {"index": index, "line": job.entry.line}
    if job.entry.body is not None:
        record["custom_id"] = job.entry.custom_id
    record["prompt" if isinstance(given, str) else "messages"] = given
    error: BaseException | None
    if isinstance(started, Exception):
        error = started
        record |= {"text": "", "finish_reason": "error", "seed": None}
        record |= {"prompt_tokens": 0, "completion_tokens": 0}
    else:
        result = started._result()
        error = result.error
        record |= {"text": result.text, "finish_reason": result.finish_reason, "seed": result.seed}
        record |= tools.message_fields(result)
        record |= {"watermarked": result.watermarked} if has_key else {}
        record["prompt_tokens"] = result.stats.prompt_tokens
        record["completion_tokens"] = len(result.tokens)
    if error is not None:
        record["error"] = str(error) or type(error).__name__
    return record | {"extra": job.extra} if job.extra else record


def _write(records: Iterable[dict[str, Any]], total: int, path: Path | None) -> None:
    tokens, began = 0, time.perf_counter()
    failures = []
    # Records on a terminal would tear the bar, and show the progress themselves.
    hidden = path is None and sys.stdout.isatty()
    # The records hold prompts and answers, so a new file is its owner's alone.
    private = partial(os.open, mode=0o600)
    with (
        open(path, "w", encoding="utf-8", opener=private)
        if path
        else nullcontext(sys.stdout) as output,
        options.progress_bar(total, "prompt", hidden=hidden) as bar,
    ):
        for record in records:
            print(json.dumps(record), file=output, flush=True)
            tokens += record["completion_tokens"]
            if "error" in record:
                failures.append(f"line {record['line']}: {record['error']}")
            bar.update()
    rate = tokens / (time.perf_counter() - began)
    display.remark(
        f"{total} prompt{'s' * (total > 1)}, {tokens} tokens: {rate:.1f} tokens a second"
    )
    if failures:
        raise RuntimeError(f"{len(failures)} of {total} prompts failed, the first on {failures[0]}")


def run(
    arguments: argparse.Namespace,
    make_settings: Callable[[Backend | None], Settings],
    keywords: Options,
) -> None:
    prompt.check(arguments)
    inputs = arguments.prompts, arguments.preset_params, arguments.model, arguments.draft_model
    already_read = arguments.prediction_file, vars(arguments).get("tools_source")
    key_files = arguments.watermark_key_file, os.environ.get("TOKENDRAW_WATERMARK_KEY_FILE")
    options.check_output(arguments.output, *inputs, *already_read, *key_files, "/dev/stdin")
    jobs = _read_jobs(arguments, make_settings(None))

    model, draft_model = models.open_with_draft(arguments)
    prompt.check(arguments, model)
    sequences = arguments.max_sequences or _SEQUENCES
    engine = Engine(model, sequences, arguments.speculate, draft_model, costs=arguments.costs)
    work = _Run(arguments, model, engine, make_settings(model), keywords)
    # The output is opened only once the run is known to start.
    decoding.try_out(engine, work.settings, keywords)
    started = _ahead((work.start(*each) for each in enumerate(jobs)), _AHEAD * sequences)
    has_key = arguments.watermark is not None
    records = (_record(index, jobs[index], each, has_key) for index, each in enumerate(started))
    _write(records, len(jobs), arguments.output)

"""Stream a model's answer to a prompt, or answer a file of prompts as JSONL."""

import argparse

from .. import stream
from . import decoding, display, models, prompt, prompt_file, settings, tools

USAGE = "[PROMPT | --prompts FILE] [flags]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    prompt.add_arguments(parser)
    prompt_file.add_arguments(parser)
    models.add_arguments(parser)
    decoding.add_arguments(parser)
    tools.add_arguments(parser, has_tools=True)
    settings.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    make_settings = settings.read(arguments)
    keywords = decoding.read(arguments)
    if prompt_file.is_wanted(arguments):
        prompt_file.run(arguments, make_settings, keywords)
        return
    text = prompt.read(arguments)
    model, draft_model = models.open_with_draft(arguments)
    chunks = stream(
        model,
        prompt.for_model(text, arguments, model),
        make_settings(model),
        arguments.seed,
        decoding.max_tokens(arguments),
        arguments.speculate,
        draft_model,
        costs=arguments.costs,
        **keywords,
    )
    display.show(chunks, [])
    print(flush=True)
    stats = chunks.stats
    if chunks.finish_reason == "repetition":
        display.remark("the text was ended in a loop")
    if chunks.finish_reason == "length" and arguments.tools:
        display.remark("the text was cut, and its last call with it, if it had begun one")
    decoding.remark_on(chunks, keywords)
    display.remark(f"{stats.tokens} tokens, seed {chunks.seed}: {display.speed(stats)}")

"""Show what each stage of the sampler does to a prompt's next token."""

import argparse
import math

from .. import Sampler, Settings, logprobs
from .._engine.model import Model
from .._engine.request import RequestMaker, checked_prompt
from . import models, options, prompt, settings

USAGE = "[PROMPT] [flags]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    prompt.add_arguments(parser)
    group = parser.add_argument_group("report")
    group.add_argument(
        "--top", type=options.count, default=10, metavar="N", help="list the N likeliest tokens"
    )
    group.add_argument(
        "--token",
        action="append",
        type=options.text,
        default=[],
        metavar="TEXT|ID",
        help="list this token too; may be given again",
    )
    models.add_arguments(parser)
    settings.add_arguments(parser)


def _bar(share: float) -> str:
    return ("\N{FULL BLOCK}" * round(24 * share)).ljust(24, "\N{MIDDLE DOT}")


def run(arguments: argparse.Namespace) -> None:
    make_settings = settings.read(arguments)
    if "" in arguments.token:
        raise ValueError("--token must be one token of the model's, but it is empty")
    question = prompt.read(arguments)
    model = models.open_model(arguments)
    tokenizer = model.tokenizer
    fed = checked_prompt(model, prompt.for_model(question, arguments, model), model.context_length)
    assert tokenizer is not None
    asked: list[int] = []
    for text in arguments.token:
        ids = [int(text)] if text.isdecimal() else tokenizer.encode(text, add_special_tokens=False)
        if len(ids) != 1 or ids[0] >= model.vocab_size:
            raise ValueError(
                f"--token must be one token of the model's, but {text!r} gives the ids {ids}"
            )
        asked += ids
    chosen, maker = make_settings(model), RequestMaker(Model(model), None, has_text=False)
    sampler = maker.make(fed, chosen, arguments.seed, 1).take_sampler(chosen)
    model.truncate(0)
    row = model.forward(fed, range(-1, len(fed) - 1), [len(fed) - 1])[0]
    explanation, final = sampler.explain(row), sampler.distribution(row)

    print(f"{'stage':<14}{'tokens':>8}{'mass':>9}")
    for stage in explanation.stages:
        print(f"{stage.name:<14}{stage.tokens:>8}{stage.mass:>9.2%}  {_bar(stage.mass)}")
    likeliest = Sampler(Settings(), 0).sample_with_logprobs(row, arguments.top).top_tokens
    print(f"\n{'token':<22}{'id':>8}{'model':>9}{'final':>9}")
    for token in dict.fromkeys([*likeliest, *asked]):
        before, after = math.exp(logprobs([row], [token])[0]), final.prob(token)
        remover = explanation.removed_by(token)
        text, fate = tokenizer.decode([token]), f"removed by {remover}" if remover else _bar(after)
        print(f"{text!r:<22.22}{token:>8}{before:>9.2%}{after:>9.2%}  {fate}")

"""Show what each stage of the sampler does to a prompt's next token."""

import argparse
import math

from .. import Sampler, Settings, logprobs
from .._engine.request import filled_settings, make_sampler
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_prompt(parser)
    options.add_model(parser)
    parser.add_argument(
        "--top",
        type=options.count,
        default=10,
        help="how many tokens to list (default: %(default)s)",
    )
    parser.add_argument(
        "--token",
        action="append",
        default=[],
        help="list this token too, by text or id; may be given again",
    )
    options.add_settings(parser)


def _bar(share: float) -> str:
    return ("\N{FULL BLOCK}" * round(24 * share)).ljust(24, "\N{MIDDLE DOT}")


def run(arguments: argparse.Namespace) -> None:
    settings = options.read_settings(arguments)
    model = options.open_model(arguments, arguments.model)
    tokenizer, prompt = model.tokenizer, options.read_prompt(arguments, model)
    assert tokenizer is not None
    asked: list[int] = []
    for text in arguments.token:
        ids = [int(text)] if text.isdecimal() else tokenizer.encode(text, add_special_tokens=False)
        if len(ids) != 1 or ids[0] >= model.vocab_size:
            raise ValueError(
                f"--token must be one token of the model's, but {text!r} gives the ids {ids}"
            )
        asked += ids
    sampler = make_sampler(model, prompt, filled_settings(model, settings), arguments.seed)
    model.truncate(0)
    row = model.forward(prompt, range(-1, len(prompt) - 1), [len(prompt) - 1])[0]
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

"""Time the sampler on this machine and, given a model, what speculation and batching gain."""

import argparse

from ... import Settings, _native
from .. import models, options
from . import costs, gains, sampler

USAGE = "[--model NAME] [flags]"
_VOCAB_SIZE = 151_936
_WITH_A_MODEL = {"max_tokens": 48, "rounds": 2, "temperature": 0.7}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampler", "This part needs no model, and only NumPy.")
    group.add_argument(
        "--vocab-size",
        type=lambda given: options.whole_number(given, 2, _native.MAX_VOCABULARY),
        metavar="N",
        help=f"the length of the made-up rows, without --model (default: {_VOCAB_SIZE})",
    )
    group.add_argument(
        "--calls",
        type=options.positive,
        default=500,
        metavar="N",
        help="how many calls are timed for each figure",
    )
    group.add_argument(
        "--cold-mib",
        type=lambda given: options.whole_number(given, 1, 2**16),
        default=512,
        metavar="N",
        help="the MiB of rows that are read in turn, so that each has left the CPU's cache",
    )
    models.add_draft_model(models.add_arguments(parser, default=None))
    group = parser.add_argument_group("speculation and batching", "These need --model.")
    group.add_argument(
        "-n",
        "--max-tokens",
        type=models.token_count,
        metavar="N",
        help="the most tokens in each answer (default: {max_tokens})".format(**_WITH_A_MODEL),
    )
    group.add_argument(
        "--rounds",
        type=options.positive,
        metavar="N",
        help="how often each method answers each prompt (default: {rounds})".format(
            **_WITH_A_MODEL
        ),
    )
    group.add_argument(
        "--temperature",
        type=float,
        metavar="X",
        help="the answers' temperature; 0 is greedy (default: {temperature})".format(
            **_WITH_A_MODEL
        ),
    )


def _without_a_model(arguments: argparse.Namespace) -> None:
    names = [*_WITH_A_MODEL, "draft_model", "costs", "device", "dtype", "context_length"]
    given = [name for name in names if getattr(arguments, name) is not None]
    if given:
        raise ValueError(f"{options.flag(given[0])} needs a --model")
    rows = sampler.made_up_rows(arguments.vocab_size or _VOCAB_SIZE)
    sampler.report(rows, "made up: Zipf's law with noise, shuffled", arguments)
    print("\nGive --model for real logits, and for what speculation and batching gain.")


def run(arguments: argparse.Namespace) -> None:
    if arguments.model is None:
        _without_a_model(arguments)
        return
    if arguments.vocab_size:
        raise ValueError("--vocab-size is for made-up rows, and --model gives real ones")
    for name, default in _WITH_A_MODEL.items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, default)
    settings = Settings(temperature=arguments.temperature)
    model, draft_model = models.open_with_draft(arguments)
    trial = gains.Trial(model, draft_model, settings, arguments.max_tokens, arguments.costs)
    sampler.report(trial.real_rows(), f"real logits of {arguments.model}", arguments)
    print(flush=True)
    costs.report(model)
    trial.report(arguments.rounds)

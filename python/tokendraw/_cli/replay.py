"""Report the tokens a step that the drafter would get on a log of your traffic, with no model."""

import argparse
from pathlib import Path

from .. import Drafter
from .._speculation.replay import replay
from ..backends._load import load_tokenizer
from . import options
from .readers.logs import read_log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "log", type=Path, help='JSONL with "prompt" and "response", or with chat "messages"'
    )
    parser.add_argument(
        "--tokenizer",
        "-m",
        "--model",
        default=options.DEFAULT_MODEL,
        help="a hub name, a folder or a .gguf file (default: %(default)s)",
    )
    parser.add_argument(
        "--nodes", type=options.count, default=16, help="the size of a draft (default: %(default)s)"
    )
    parser.add_argument(
        "--chain", action="store_true", help="draft chains, for a runtime that has no trees"
    )
    parser.add_argument("--save", type=Path, metavar="FILE", help="save the warmed drafter")
    parser.add_argument("--load", type=Path, metavar="FILE", help="start from a saved drafter")
    parser.add_argument(
        "--max-bytes",
        type=options.positive,
        default=2**28,
        help="of a new drafter (default: %(default)s)",
    )
    parser.add_argument(
        "--vocab-size",
        type=options.positive,
        help="of a new drafter, if the model pads its tokenizer's",
    )


def run(arguments: argparse.Namespace) -> None:
    requests = read_log(arguments.log)
    options.check_output(arguments.save, arguments.log)
    drafter = Drafter.load(arguments.load) if arguments.load else None
    tokenizer = load_tokenizer(arguments.tokenizer)
    if drafter is None:
        drafter = Drafter(arguments.vocab_size or len(tokenizer), arguments.max_bytes)  # type: ignore[arg-type]
    tokens = steps = 0
    with options.progress_bar(len(requests), "request") as bar:
        for texts in requests:
            prompt, response = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
            steps += replay(drafter, prompt, response, arguments.nodes, not arguments.chain)
            tokens += len(response)
            bar.set_postfix_str(f"{tokens / max(steps, 1):.3f} tokens a step", refresh=False)
            bar.update()
    shape = "chain" if arguments.chain else "tree"
    print(
        f"{len(requests)} requests, {tokens} tokens in {steps} steps with a {shape} of "
        f"{arguments.nodes}: {tokens / max(steps, 1):.3f} tokens a step"
    )
    if arguments.save:
        drafter.save(arguments.save)

"""Report the tokens a step that the drafter would get on a log of your traffic, with no model."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from .. import Drafter
from .._speculation.replay import replay
from .._text.tokenizer import Tokenizer
from ..backends._load import load_tokenizer
from . import options
from .readers.logs import Chat, read_chats

# Each response indexes its prompt afresh, so a long chat's earlier turns need a bound.
_EARLIER_TOKENS = 2**14


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "log",
        type=Path,
        help='JSONL with "prompt" and "response", chat "messages" or "conversations"',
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


def _requests(chat: Chat, tokenizer: Tokenizer) -> Iterator[tuple[list[int], list[int]]]:
    """The ids of each prompt and response. Only what a prompt adds to the last is tokenised."""
    prompt: list[int] = []
    done = 0
    for turn in chat.responses:
        added = ("\n" if done else "") + "\n".join(chat.texts[done:turn])
        prompt = [*prompt[-_EARLIER_TOKENS:], *tokenizer.encode(added, add_special_tokens=False)]
        yield prompt, list(tokenizer.encode(chat.texts[turn], add_special_tokens=False))
        done = turn


def run(arguments: argparse.Namespace) -> None:
    chats = read_chats(arguments.log)
    requests = sum(len(chat.responses) for chat in chats)
    options.check_output(arguments.save, arguments.log)
    drafter = Drafter.load(arguments.load) if arguments.load else None
    tokenizer = load_tokenizer(arguments.tokenizer)
    if drafter is None:
        drafter = Drafter(arguments.vocab_size or len(tokenizer), arguments.max_bytes)  # type: ignore[arg-type]
    tokens = steps = 0
    with options.progress_bar(requests, "request") as bar:
        for prompt, response in (pair for chat in chats for pair in _requests(chat, tokenizer)):
            steps += replay(drafter, prompt, response, arguments.nodes, not arguments.chain)
            tokens += len(response)
            bar.set_postfix_str(f"{tokens / max(steps, 1):.3f} tokens a step", refresh=False)
            bar.update()
    shape = "chain" if arguments.chain else "tree"
    print(
        f"{requests} requests, {tokens} tokens in {steps} steps with a {shape} of "
        f"{arguments.nodes}: {tokens / max(steps, 1):.3f} tokens a step"
    )
    if arguments.save:
        drafter.save(arguments.save)

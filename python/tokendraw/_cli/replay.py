"""Report the tokens a step that the drafter would get on a log of your traffic, with no model."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from .. import Drafter
from .._speculation.replay import replay
from .._text.tokenizer import Tokenizer
from ..backends._load import load_tokenizer
from . import models, options
from .readers.logs import Chat, read_chats

USAGE = "LOG [flags]"
# Each response indexes its prompt afresh, so a long chat's earlier turns need a bound.
_EARLIER_TOKENS = 2**14
_MAX_BYTES = 2**28


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("traffic")
    group.add_argument(
        "log",
        type=Path,
        metavar="LOG",
        help='JSONL with "prompt" and "response", chat "messages" or "conversations"',
    )
    models.add_tokenizer(group)
    group = parser.add_argument_group("drafts")
    group.add_argument(
        "--nodes", type=options.count, default=16, metavar="N", help="the tokens in each draft"
    )
    group.add_argument(
        "--chain", action="store_true", help="draft chains, for a runtime that has no trees"
    )
    group = parser.add_argument_group("drafter")
    group.add_argument("--save", type=Path, metavar="FILE", help="save the warmed drafter")
    group.add_argument("--load", type=Path, metavar="FILE", help="start from a saved drafter")
    group.add_argument(
        "--cache-salt",
        type=options.text,
        metavar="TEXT",
        help="remember the responses for requests of this salt (default: those with none)",
    )
    group.add_argument(
        "--max-bytes",
        type=options.positive,
        metavar="N",
        help=f"the most memory that a new drafter takes (default: {_MAX_BYTES})",
    )
    group.add_argument(
        "--vocab-size",
        type=options.positive,
        metavar="N",
        help="a new drafter's vocabulary, if the model pads it (default: the tokenizer's)",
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
    max_bytes = arguments.max_bytes or _MAX_BYTES
    if drafter is None:
        # Checks the sizes before the tokenizer loads.
        Drafter(arguments.vocab_size or 1, max_bytes)
    elif arguments.max_bytes or arguments.vocab_size:
        options.note("--max-bytes and --vocab-size have no effect on a drafter from --load")
    tokenizer = load_tokenizer(arguments.tokenizer)
    if drafter is None:
        drafter = Drafter(arguments.vocab_size or len(tokenizer), max_bytes)  # type: ignore[arg-type]
    tokens = steps = 0
    with options.progress_bar(requests, "request") as bar:
        for prompt, response in (pair for chat in chats for pair in _requests(chat, tokenizer)):
            steps += replay(
                drafter,
                prompt,
                response,
                arguments.nodes,
                not arguments.chain,
                arguments.cache_salt,
            )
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

"""Chat with a model, at a terminal or from a pipe with a turn on each line."""

import argparse
import importlib
import sys
from collections.abc import Iterator
from contextlib import suppress

from .. import Backend, Engine, Sampler, Settings, Stream
from .._engine.model import Model
from .._engine.runner import Options
from .._native import output_seed
from . import decoding, display, models, options, prompt, settings, tools
from .readers.prompts import Messages

USAGE = "[flags]"
_KEYS = "Ctrl-C ends an answer, /clear starts a new chat, and Ctrl-D leaves."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    prompt.add_system(parser.add_argument_group("chat", _KEYS))
    models.add_arguments(parser)
    decoding.add_arguments(parser)
    tools.add_arguments(parser, has_tools=False)
    settings.add_arguments(parser)


class _Chat:
    """The turns so far. The engine keeps their KV cache."""

    def __init__(
        self,
        arguments: argparse.Namespace,
        model: Backend,
        draft_model: Backend | None,
        sampling: Settings,
        keywords: Options,
    ) -> None:
        self._model, self._settings, self._keywords = model, sampling, keywords
        self._engine = Engine(model, 1, arguments.speculate, draft_model, costs=arguments.costs)
        self._longest = Model(model).native.context_length
        self._max_tokens = decoding.max_tokens(arguments)
        self._seed = Sampler(Settings(), arguments.seed).seed
        system = arguments.system
        self._opening: Messages = [{"role": "system", "content": system}] if system else []
        self._turns: Messages = []
        # A template may refuse a system message, or that may fill the context alone.
        self._messages("")
        decoding.try_out(self._engine, sampling, keywords)

    def clear(self) -> None:
        self._turns = []

    def _messages(self, text: str) -> Messages:
        messages = [*self._opening, *self._turns, {"role": "user", "content": text}]
        ids = Model(self._model).prompt_ids(messages, template=self._keywords["template"])
        if len(ids) >= self._longest:
            raise ValueError(
                f"the context is full: with this turn the chat has {len(ids)} tokens, "
                f"and the model holds {self._longest}"
            )
        return messages

    def answer(self, text: str) -> bool:
        """Returns whether Ctrl-C ended the answer. After an error the chat is as it was."""
        seed = output_seed(self._seed, len(self._turns) // 2)
        pieces, is_interrupted = list[str](), False
        with self._engine.stream(
            self._messages(text), self._settings, seed, self._max_tokens, **self._keywords
        ) as chunks:
            try:
                display.show(chunks, pieces)
            except KeyboardInterrupt:
                is_interrupted = True
            finally:
                print(flush=True)
        self._turns += [
            {"role": "user", "content": text},
            {"role": "assistant", "content": "".join(pieces)},
        ]
        self._report(chunks, is_interrupted)
        return is_interrupted

    def _report(self, chunks: Stream, is_interrupted: bool) -> None:
        stats = chunks.stats
        if is_interrupted:
            display.remark("the answer was interrupted")
        elif chunks.finish_reason == "repetition":
            display.remark("the answer was ended in a loop")
        elif chunks.finish_reason == "length":
            is_full = stats.tokens < self._max_tokens
            display.remark(
                f"the answer was cut: {'the context is full' if is_full else 'see --max-tokens'}"
            )
        display.remark(
            f"{stats.tokens} tokens, {stats.cached_tokens} of {stats.prompt_tokens} prompt tokens "
            f"cached, seed {self._seed}: {display.speed(stats)}"
        )


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        # It gives `input` line editing and a history. Windows has none.
        importlib.import_module("readline")
    while True:
        try:
            if sys.stdout.isatty():
                line = input("> ")
            else:
                print("> ", end="", file=sys.stderr, flush=True)
                line = input()
        except EOFError:
            display.remark("")
            return
        except KeyboardInterrupt:
            display.remark("\nCtrl-D leaves.")
        else:
            yield line


def _at_terminal(chat: _Chat) -> None:
    display.remark(_KEYS)
    for line in _typed_lines():
        try:
            if line.strip() == "/clear":
                chat.clear()
            elif line.strip():
                chat.answer(line)
        except KeyboardInterrupt:
            display.remark("")
        except (RuntimeError, ValueError) as error:
            options.note(f"{error}. The chat is kept, less this turn; /clear starts a new one.")


def _from_pipe(chat: _Chat) -> None:
    was_interrupted = False
    for number, line in enumerate(iter(lambda: prompt.from_stdin(whole=False), ""), 1):
        if not line.strip():
            continue
        try:
            is_interrupted = chat.answer(line.rstrip("\r\n"))
        except ValueError as error:
            raise ValueError(f"line {number} was not answered: {error}") from None
        # With no Ctrl-D to press, there must be another way out of a long file.
        if is_interrupted and was_interrupted:
            raise KeyboardInterrupt
        was_interrupted = is_interrupted


def run(arguments: argparse.Namespace) -> None:
    make_settings = settings.read(arguments)
    keywords = decoding.read(arguments)
    model, draft_model = models.open_with_draft(arguments)
    if not models.has_template(model):
        raise ValueError(
            f"{arguments.model} has no chat template: take an instruction-tuned model, "
            "or continue a text with `tokendraw generate`"
        )
    chat = _Chat(arguments, model, draft_model, make_settings(model), keywords)
    (_at_terminal if sys.stdin.isatty() else _from_pipe)(chat)

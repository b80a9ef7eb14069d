"""argparse, with one-line errors, every default in the help, and suggestions for near misses."""

import argparse
import difflib
import re
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

# What other programs call our flags, commands and choices, where the spelling is not close.
_PEERS_NAMES = {
    "--temperature": "temp t",
    "--repeat-penalty": "repetition-penalty",
    "--penalty-window": "repeat-last-n",
    "--dry-window": "dry-penalty-last-n",
    "--dry-breakers": "dry-sequence-breaker dry-sequence-breakers",
    "--dynatemp-exponent": "dynatemp-exp",
    "--mirostat-eta": "mirostat-lr",
    "--mirostat-tau": "mirostat-ent",
    "--tail-free": "tfs tfs-z",
    "--order": "samplers sampler-seq sampling-seq",
    "--min-tokens": "min-new-tokens",
    "--max-tokens": "n-predict predict num-predict max-new-tokens max-completion-tokens max-length",
    "--stop": "reverse-prompt r stop-strings",
    "--ban": "bad-words banned-strings",
    "--gbnf": "grammar",
    "--json-schema": "json j schema guided-json",
    "--seed": "s",
    "--system": "system-prompt sys",
    "--no-chat-template": "raw ignore-chat-template",
    "--prompts": "file f input input-file i",
    "--output": "o",
    "--max-sequences": "parallel batch-size max-num-seqs",
    "--context-length": "ctx-size c n-ctx max-model-len",
    "--window": "ctx max-length",
    "--draft-model": "model-draft speculative-model assistant-model",
    "--watermark-key-file": "watermark watermark-key key key-file",
    "--dtype": "torch-dtype",
    "float32": "fp32 f32",
    "float16": "fp16 f16",
    "bfloat16": "bf16",
    "transformers": "hf huggingface",
    "off": "none",
    "generate": "run complete",
    "perplexity": "ppl",
}


class UsageError(Exception):
    """Bad usage that shows only after parsing."""


def _suggestion(word: str, known: Collection[str]) -> str:
    bare = word.lstrip("-").lower().replace("_", "-")
    names = {name.lstrip("-"): name for name in known}
    names |= {other: name for name in known for other in _PEERS_NAMES.get(name, "").split()}
    close = difflib.get_close_matches(bare, names, n=1, cutoff=0.7)
    return f": did you mean {names[close[0]]}?" if close else ""


class _Formatter(argparse.HelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=30)

    def _get_help_string(self, action: argparse.Action) -> str:
        text, default = action.help or "", action.default
        if not action.option_strings or default == argparse.SUPPRESS or "(default: " in text:
            return text
        shown = "off" if default is False else "none" if default in (None, []) else "%(default)s"
        return f"{text} (default: {shown})"


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=_Formatter, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            choices = list(action.choices)
            raise argparse.ArgumentError(
                action,
                f"{value!r} is not one of {', '.join(choices)}{_suggestion(value, choices)}",
            )


class CommandParser(Parser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # First, since an unknown flag's value would be taken for a prompt, and get the blame.
        self._check_flags(args)
        return super().parse_known_args(args, namespace)

    def _check_flags(self, words: Sequence[str]) -> None:
        known = [flag for action in self._actions for flag in action.option_strings]
        for word in words[: words.index("--")] if "--" in words else words:
            flag = word.partition("=")[0]
            # A short flag may have its value joined to it, as in -n8.
            is_known = flag in known or flag[:2] in known
            if not is_known and " " not in word and re.fullmatch(r"--?[A-Za-z][\w-]*", flag):
                self.error(f"unknown flag {flag}{_suggestion(flag, known)}")

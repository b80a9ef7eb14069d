"""A task, and the two ways of posing one. Both follow lm-eval, so that accuracies compare."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..files import LineError, text_field

MOST_TITLE_LINES = 5
# Each option repeats the context, so a small file could else be a great deal of text.
MOST_OPTIONS = 1024
BLANK = re.compile(r"(?<![^\W_])_+(?![^\W_])")
Skip = Callable[[int, str], None]


@dataclass(frozen=True)
class Task:
    line: int
    pairs: list[tuple[str, str]]
    answer: int | None
    # The characters in each option, where it is the custom to normalise by them.
    lengths: list[int] | None = None
    index: int = 0


def filled(line: int, name: str, value: Any) -> str:
    if not text_field(line, name, value).strip():
        raise LineError(line, f"{name} is empty")
    return str(value)


def texts(line: int, name: str, values: Any) -> list[str]:
    if not isinstance(values, list) or len(values) < 2:
        raise LineError(line, f"{name} must be a list of two or more, got {values!r:.60}")
    if len(values) > MOST_OPTIONS:
        raise LineError(line, f"{name} may hold {MOST_OPTIONS} options, got {len(values)}")
    numbers = (int, float)
    return [
        filled(line, f"one of {name}", str(value) if type(value) in numbers else value)
        for value in values
    ]


def answer_index(line: int, answer: Any, count: int, first: int, labels: Sequence[str] = ()) -> int:
    """Reads a label, a letter, or a number that counts from `first`."""
    text = "" if answer is None else str(answer).strip().upper()
    known = [str(label).upper() for label in labels]
    if text in known:
        return known.index(text)
    number = re.fullmatch(r"([0-9]{1,9})([.,]0*)?", text)
    index = int(number[1]) - first if number else ord(text) - ord("A") if len(text) == 1 else -1
    if known or not 0 <= index < count:
        expected = f"one of {list(labels)}" if known else f"from {first} to {first + count - 1}"
        raise LineError(
            line,
            f"the answer must be {expected}, got {answer!r}" if text else "the answer is missing",
        )
    return index


def choice_task(line: int, context: str, choices: list[str], answer: int) -> Task:
    """One context, and several ways to go on."""
    space = "" if context[-1].isspace() else " "
    pairs = [(context, ("" if choice[0].isspace() else space) + choice) for choice in choices]
    return Task(line, pairs, answer, [len(choice) for choice in choices])


def blank_task(line: int, sentence: Any, options: list[Any], answer: Any) -> Task:
    """WinoGrande: the text after the blank is scored, given the text before it and each option."""
    sentence = filled(line, "the sentence", sentence).strip()
    parts = BLANK.split(sentence) if BLANK.search(sentence) else re.split("_+", sentence)
    if len(parts) != 2:
        raise LineError(
            line,
            "the sentence has no blank (_)"
            if len(parts) == 1
            else f"the sentence has {len(parts) - 1} blanks (_), not one",
        )
    after = filled(line, "the text after the blank", parts[1]).strip()
    pairs = [
        (parts[0] + option.strip(), " " + after) for option in texts(line, "the options", options)
    ]
    return Task(line, pairs, answer_index(line, answer, len(options), first=1))

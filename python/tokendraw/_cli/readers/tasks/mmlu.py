"""MMLU as a table. With no header the columns are its authors': the question, four options and the
answer's letter."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from ..files import LineError
from .cells import (
    DELIMITERS,
    Row,
    declared_delimiter,
    filled_span,
    header_columns,
    quoted_rows,
    tab_rows,
)
from .table import BLANK_COLUMNS
from .task import MOST_TITLE_LINES, Skip, Task, answer_index, filled, texts

_LETTERS = "ABCD"
_COLUMNS = (
    "question|prompt|input",
    *(f"{letter}|(option|choice)({letter}|{number})" for number, letter in enumerate("abcd", 1)),
    "answer|label|target",
)


def _columns(cells: list[str]) -> list[int] | None:
    """Those that a header names, or those of a row that looks like a question."""
    span = filled_span(cells)
    has_index = len(span) == 7 and cells[span.start].isdecimal()
    fits = (len(span) == 6 or has_index) and re.fullmatch("[A-Da-d]", cells[span[-1]])
    return header_columns(cells, _COLUMNS) or (list(span[-6:]) if fits else None)


def _holds_questions(rows: Iterator[Row]) -> bool:
    opening = []
    with suppress(LineError):
        for _, cells in islice((row for row in rows if any(row[1])), MOST_TITLE_LINES + 10):
            # With a sixth column and lettered answers, WinoGrande's rows look the same.
            if header_columns(cells, BLANK_COLUMNS):
                return False
            if header_columns(cells, _COLUMNS):
                return True
            opening.append(_columns(cells) is not None)
    if True not in opening[: MOST_TITLE_LINES + 1]:
        return False
    after_titles = opening[opening.index(True) :]
    return 2 * sum(after_titles) >= len(after_titles)


def question_rows(text: str) -> Iterator[Row] | None:
    """The rows, if the text is such a table. A question may hold any delimiter, and many lines."""
    text, declared = declared_delimiter(text)
    for delimiter in declared or DELIMITERS:
        if _holds_questions(quoted_rows(text, delimiter)):
            with suppress(LineError):
                return iter(list(quoted_rows(text, delimiter)))
            return tab_rows(text) if delimiter == "\t" else quoted_rows(text, delimiter)
    return tab_rows(text) if _holds_questions(tab_rows(text)) else None


def _task(line: int, question: str, options: list[str], answer: str) -> Task:
    """As lm-eval poses it: the options are listed, and their letters are scored."""
    listed = zip(_LETTERS, texts(line, "the options", options), strict=True)
    lines = [filled(line, "the question", question), *map(". ".join, listed), "Answer:"]
    pairs = [("\n".join(lines), " " + letter) for letter in _LETTERS]
    return Task(line, pairs, answer_index(line, answer, len(_LETTERS), 0, _LETTERS))


def question_tasks(rows: Iterator[Row], skip: Skip) -> Iterator[Task]:
    columns: list[int] | None = None
    width = 0
    for line, cells in (row for row in rows if any(row[1])):
        span = filled_span(cells)
        if header := header_columns(cells, _COLUMNS):
            columns, width = header, span.stop
            continue
        if columns is None and (columns := _columns(cells)):
            width = span.stop
        if columns is None and len(span) < 4:
            skip(line, " ".join(cells))
            continue
        if columns is None or span.stop > width or len(cells) <= max(columns):
            raise LineError(
                line,
                "expected a question, four options and the answer's letter, "
                f"got {len(span)} cells that end with {cells[span[-1]]!r:.40}",
            )
        question, *options, answer = (cells[column] for column in columns)
        yield _task(line, question, options, answer)

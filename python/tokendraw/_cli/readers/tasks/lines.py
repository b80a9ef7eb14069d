"""llama.cpp's HellaSwag layout: six lines a task, for the context, the answer and four endings."""

import re
from collections.abc import Iterator

from ..files import LineError
from .task import MOST_TITLE_LINES, Skip, Task, answer_index, choice_task

Lines = list[tuple[int, str]]


def _is_number(text: str) -> bool:
    return re.fullmatch(r"\s*-?[0-9]+\s*", text) is not None


def is_line_layout(lines: Lines) -> bool:
    return any(_is_number(text) for _, text in lines[1 : MOST_TITLE_LINES + 8])


def line_tasks(lines: Lines, skip: Skip) -> Iterator[Task]:
    start = next(place for place, (_, text) in enumerate(lines[1:]) if _is_number(text))
    # Any more than this, and the first task may have lost its answer.
    start = start if start < MOST_TITLE_LINES else 0
    for title in lines[:start]:
        skip(*title)
    for first in range(start, len(lines), 6):
        (line, context), *rest = lines[first : first + 6]
        if len(rest) < 5:
            raise LineError(
                line,
                "a task needs a context, an answer and four endings, "
                f"but only {1 + len(rest)} lines are left",
            )
        if not _is_number(rest[0][1]):
            raise LineError(
                rest[0][0],
                f"expected the answer's number, got {rest[0][1]!r:.60}: a task has six lines",
            )
        answer = answer_index(*rest[0], count=4, first=0)
        yield choice_task(line, context.strip(), [ending.strip() for _, ending in rest[1:]], answer)

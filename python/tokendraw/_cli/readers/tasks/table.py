"""WinoGrande as a table. With no header the columns are llama.cpp's: an index, which may be left
out, the sentence, two options and the answer."""

import re
from collections.abc import Iterator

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
from .task import BLANK, MOST_TITLE_LINES, Skip, Task, blank_task

BLANK_COLUMNS = ("sentence|text", "(option|choice)(1|a)", "(option|choice)(2|b)", "answer|label")


def _delimiter(text: str) -> str:
    """The one that splits the most of the first lines into enough cells, with a short last one."""
    lines = text.split("\n", 60)[:60]

    def fit(delimiter: str) -> int:
        rows = ([cell for cell in line.split(delimiter) if cell.strip()] for line in lines)
        return sum(
            (len(cells) >= 4) + (len(cells) >= 4 and len(cells[-1].strip()) <= 8) for cells in rows
        )

    return max(DELIMITERS, key=fit)


def _is_title(cells: list[str]) -> bool:
    """Nothing about it says task: no blank, no index in front and no answer at the end."""
    used = filled_span(cells)
    ends_like_a_task = len(used) >= 3 and (
        cells[used[0]].isdecimal() or re.fullmatch(r"\w", cells[used[-1]])
    )
    return not ends_like_a_task and not any(BLANK.search(cell) for cell in cells)


def table_tasks(text: str, skip: Skip) -> Iterator[Task]:
    text, declared = declared_delimiter(text)
    delimiter = declared or _delimiter(text)
    rows = tab_rows(text) if delimiter == "\t" else quoted_rows(text, delimiter)
    columns: list[int] | None = None
    titles: list[Row] = []
    width = tasks = 0
    for line, cells in (row for row in rows if any(row[1])):
        if header := header_columns(cells, BLANK_COLUMNS):
            columns, width = header, filled_span(cells).stop
            continue
        if columns is None and _is_title(cells):
            titles.append((line, cells))
            if len(titles) > MOST_TITLE_LINES:
                raise LineError(
                    titles[0][0], "this is not a task in any known layout: see docs/scoring.md"
                )
            continue
        if columns is None:
            used = filled_span(cells)
            first = used.start + (len(used) >= 5 or cells[used.start].isdecimal())
            columns, width = list(range(first, first + 4)), first + 4
        if filled_span(cells).stop > width or len(cells) <= max(columns):
            hint = f": quote a cell that holds {delimiter!r}" if len(cells) > width else ""
            hint += "" if tasks else ". MMLU's columns, if in another order, need a header"
            raise LineError(
                line,
                f"expected {width} cells, with a sentence, two options and the answer, "
                f"got {filled_span(cells).stop}{hint}",
            )
        sentence, *options, answer = (cells[column] for column in columns)
        yield blank_task(line, sentence, list(options), answer)
        tasks += 1
    for line, cells in titles if tasks else ():
        skip(line, " ".join(cells))

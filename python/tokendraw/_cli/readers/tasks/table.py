"""WinoGrande as a table. With no header the columns are llama.cpp's: an index, which may be left
out, the sentence, two options and the answer."""

import csv
import io
import re
from collections.abc import Iterator

from ..files import LineError
from .task import BLANK, MOST_TITLE_LINES, Skip, Task, blank_task

Row = tuple[int, list[str]]
_COLUMNS = ("sentence|text", "(option|choice)(1|a)", "(option|choice)(2|b)", "answer|label")


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise LineError(
            line, f'the quotes do not match ({error}): inside a quoted cell, write " as ""'
        ) from None


def _tab_rows(text: str) -> Iterator[Row]:
    """Tab-separated files are often written with no quoting, so a quote may be just a quote."""
    for line, row in enumerate(text.split("\n"), 1):
        cells = [cell.strip() for cell in row.split("\t")]
        yield (
            line,
            [
                cell[1:-1].replace('""', '"').strip()
                if re.fullmatch('"([^"]|"")*"', cell)
                else cell
                for cell in cells
            ],
        )


def _delimiter(text: str) -> str:
    """The one that splits the most of the first lines into enough cells, with a short last one."""
    lines = text.split("\n", 60)[:60]

    def fit(delimiter: str) -> int:
        rows = ([cell for cell in line.split(delimiter) if cell.strip()] for line in lines)
        return sum(
            (len(cells) >= 4) + (len(cells) >= 4 and len(cells[-1].strip()) <= 8) for cells in rows
        )

    return max(",;\t|", key=fit)


def _header_columns(cells: list[str]) -> list[int] | None:
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    found = [
        [place for place, name in enumerate(names) if re.fullmatch(column, name)]
        for column in _COLUMNS
    ]
    return [places[0] for places in found] if all(len(places) == 1 for places in found) else None


def _used(cells: list[str]) -> range:
    places = [place for place, cell in enumerate(cells) if cell]
    return range(places[0], places[-1] + 1)


def _is_title(cells: list[str]) -> bool:
    """Nothing about it says task: no blank, no index in front and no answer at the end."""
    used = _used(cells)
    ends_like_a_task = len(used) >= 3 and (
        cells[used[0]].isdecimal() or re.fullmatch(r"\w", cells[used[-1]])
    )
    return not ends_like_a_task and not any(BLANK.search(cell) for cell in cells)


def table_tasks(text: str, skip: Skip) -> Iterator[Task]:
    declared = re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE)
    text, delimiter = (
        ("\n" + text[declared.end() :], declared[1]) if declared else (text, _delimiter(text))
    )
    rows = _tab_rows(text) if delimiter == "\t" else _rows(text, delimiter)
    columns: list[int] | None = None
    titles: list[Row] = []
    width = tasks = 0
    for line, cells in (row for row in rows if any(row[1])):
        if header := _header_columns(cells):
            columns, width = header, _used(cells).stop
            continue
        if columns is None and _is_title(cells):
            titles.append((line, cells))
            if len(titles) > MOST_TITLE_LINES:
                raise LineError(
                    titles[0][0], "this is not a task in any known layout: see docs/scoring.md"
                )
            continue
        if columns is None:
            used = _used(cells)
            first = used.start + (len(used) >= 5 or cells[used.start].isdecimal())
            columns, width = list(range(first, first + 4)), first + 4
        if _used(cells).stop > width or len(cells) <= max(columns):
            hint = f": quote a cell that holds {delimiter!r}" if len(cells) > width else ""
            raise LineError(
                line,
                f"expected {width} cells, with a sentence, two options and the answer, "
                f"got {_used(cells).stop}{hint}",
            )
        sentence, *options, answer = (cells[column] for column in columns)
        yield blank_task(line, sentence, list(options), answer)
        tasks += 1
    for line, cells in titles if tasks else ():
        skip(line, " ".join(cells))

"""A table's rows and columns, whatever tasks it holds."""

import csv
import io
import re
from collections.abc import Iterator, Sequence

from ..files import LineError

Row = tuple[int, list[str]]
DELIMITERS = ",;\t|"


def quoted_rows(text: str, delimiter: str) -> Iterator[Row]:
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


def tab_rows(text: str) -> Iterator[Row]:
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


def declared_delimiter(text: str) -> tuple[str, str | None]:
    """The text with a spreadsheet's "sep=" line left empty, and the delimiter that it names."""
    declared = re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE)
    return ("\n" + text[declared.end() :], declared[1]) if declared else (text, None)


def header_columns(cells: list[str], columns: Sequence[str]) -> list[int] | None:
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    found = [
        [place for place, name in enumerate(names) if re.fullmatch(column, name)]
        for column in columns
    ]
    return [places[0] for places in found] if all(len(places) == 1 for places in found) else None


def filled_span(cells: list[str]) -> range:
    places = [place for place, cell in enumerate(cells) if cell]
    return range(places[0], places[-1] + 1)

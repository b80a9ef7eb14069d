"""Reading text and JSON records as people save them, with errors that name the line."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Note = Callable[[str], object]
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")


class LineError(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


@contextmanager
def naming(path: Path | str) -> Iterator[None]:
    try:
        yield
    except LineError as error:
        raise ValueError(f"{path}, {error}") from None


@contextmanager
def at_line(line: int) -> Iterator[None]:
    """Puts the line on what other code finds wrong with a record."""
    try:
        yield
    except LineError:
        raise
    except (TypeError, ValueError) as error:
        raise LineError(line, str(error)) from None


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes())


def decode_text(data: bytes) -> str:
    """Reads UTF-8, UTF-16 or UTF-32, and gives \\n for line ends."""
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise LineError(line, "this is not UTF-8 text: save the file as UTF-8") from None
    if "\0" in text:
        raise LineError(
            text.count("\n", 0, text.index("\0")) + 1,
            "this is not UTF-8 text: save the file as UTF-8",
        )
    return re.sub("(?<!\r)\r++\n", "\n", text).replace("\r", "\n").removesuffix("\x1a")


def json_records(
    text: str, first_line: int = 1, *, keep_case: bool = False
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object of JSONL or of one JSON array, with its line. Keys come in lower case, unless
    `keep_case`."""
    decoder = json.JSONDecoder(
        object_pairs_hook=lambda pairs: {
            key if keep_case else key.lower(): value for key, value in pairs
        }
    )
    body = text.rstrip()
    is_array = body.lstrip().startswith("[") and body.endswith("]")
    place, end = (body.index("[") + 1, len(body) - 1) if is_array else (0, len(body))
    line, counted = first_line, 0
    while (gap := _BETWEEN_RECORDS.match(body, place)) and (place := gap.end()) < end:
        line, counted = line + body.count("\n", counted, place), place
        try:
            record, place = decoder.raw_decode(body, place)
        except (ValueError, RecursionError) as error:
            raise LineError(
                line, f"this is not valid JSON ({getattr(error, 'msg', error)})"
            ) from None
        if not isinstance(record, dict):
            raise LineError(line, f"expected a JSON object, got {type(record).__name__}")
        yield line, record


def text_field(line: int, name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise LineError(
            line,
            f"{name} is missing" if value is None else f"{name} must be text, got {value!r:.60}",
        )
    if re.search("[\ud800-\udfff]", value):
        raise LineError(line, f"{name} holds half of a character (a lone surrogate)")
    return value

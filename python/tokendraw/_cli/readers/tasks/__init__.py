"""Multiple-choice tasks from a file, whose layout is found from its contents."""

import dataclasses
import re
from pathlib import Path

from ..files import Note, json_records, naming, read_text
from .lines import is_line_layout, line_tasks
from .mmlu import question_rows, question_tasks
from .records import record_task
from .table import table_tasks
from .task import MOST_TITLE_LINES, Task

__all__ = ["Task", "read_tasks"]


def read_tasks(path: Path, note: Note) -> list[Task]:
    """Reads every task or raises. `note` hears of each line that is taken for a title."""

    def skip(line: int, text: str) -> None:
        note(f"{path}, line {line}: taking {text.strip()!r:.70} for a title")

    with naming(path):
        text = read_text(path)
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        opening = enumerate(lines[: MOST_TITLE_LINES + 1])
        # A line with a key in it is a record, even if it has lost its start.
        start = next(
            (
                place
                for place, (_, line) in opening
                if re.match(r'\s*(\{|\[\s*(\{|$))|.*"\w+": ?["\[\d]', line)
            ),
            None,
        )
        if rows := question_rows(text):
            tasks = list(question_tasks(rows, skip))
        elif start is not None:
            for title in lines[:start]:
                skip(*title)
            first = lines[start][0]
            tasks = [
                record_task(*record)
                for record in json_records(text.split("\n", first - 1)[-1], first)
            ]
        elif is_line_layout(lines):
            tasks = list(line_tasks(lines, skip))
        else:
            tasks = list(table_tasks(text, skip))
    if not tasks:
        raise ValueError(f"{path} holds no tasks in a known layout: see docs/scoring.md")
    return [dataclasses.replace(task, index=index) for index, task in enumerate(tasks)]

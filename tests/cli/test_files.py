"""Task files and logs, as people save them. The tasks here were written for these tests."""

import csv
import io
import json

import pytest
from tokendraw._cli.readers.logs import read_chats, read_log
from tokendraw._cli.readers.tasks import read_tasks

ROWS = [
    [0, 'Ann said "no, thanks" to Bea, as _ was full.', "Ann", "Bea", 1],
    [
        1,
        "The caf\N{LATIN SMALL LETTER E WITH ACUTE}; not the bar, was shut, so we left the _.",
        "bar",
        "inn",
        2,
    ],
]
BLANKS = [
    ([('Ann said "no, thanks" to Bea, as ' + name, " was full.") for name in ("Ann", "Bea")], 0),
    ([(ROWS[1][1][:-2] + place, " .") for place in ("bar", "inn")], 1),
]
HEADER = ["index", "sentence", "option1", "option2", "answer"]
QUESTION = [
    ([("Question: What is ice?\nAnswer:", " " + choice) for choice in ("steam", "water")], 1)
]
ENDINGS = ["runs.", "sits.", "5", "flies."]
STORY = [([("Pets: A dog barks. It", " " + ending) for ending in ENDINGS], 1)]
LINES = "\n".join(["Pets: A dog barks. It", "1", *ENDINGS]) + "\n"

EXAM = [
    ['Which holds?\n1\n{"a": 1}; or, "b"', "1, 2", "None", "3", "x_y", "C"],
    ["Ice is _.", "steam", "water", "rock", "air", "B"],
]
LETTERED = [
    (
        [(f"{q}\nA. {a}\nB. {b}\nC. {c}\nD. {d}\nAnswer:", " " + x) for x in "ABCD"],
        "ABCD".index(key),
    )
    for q, a, b, c, d, key in EXAM
]


def table(rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


LAYOUTS = [
    *(
        (table(header + ROWS, delimiter), BLANKS)
        for delimiter in ",;\t|"
        for header in ([], [HEADER], [[name.upper() for name in HEADER]])
    ),
    (table([row[1:] for row in ROWS]), BLANKS),
    (table([row[::-1] for row in [HEADER, *ROWS]], quoting=csv.QUOTE_ALL), BLANKS),
    (
        table(
            [
                ["winogrande_dev, part 1", "", "", "", ""],
                [""] * 5,
                *(["", *row, ""] for row in ROWS),
                [""] * 5,
            ]
        ),
        BLANKS,
    ),
    ("sep=;\n" + table(ROWS, ";"), BLANKS),
    (table([["split", *HEADER], *(["dev", *row[:4], " AB"[row[4]]] for row in ROWS)]), BLANKS),
    *((table(EXAM[1:] * 2, delimiter), LETTERED[1:] * 2) for delimiter in ",;\t|"),
    (table([["", "Question", *"ABCD", "Answer", "Subject"], [0, *EXAM[1], "ice"]]), LETTERED[1:]),
    (jsonl({"goal": "What is ice?", "sol1": "steam", "sol2": "water", "label": 1}), QUESTION),
    ("".join("\t".join(map(str, row)) + "\n" for row in ROWS), BLANKS),
    (jsonl(*(dict(zip(HEADER, map(str, row), strict=True)) for row in ROWS)), BLANKS),
    (
        json.dumps([dict(zip(map(str.title, HEADER), row, strict=True)) for row in ROWS], indent=1),
        BLANKS,
    ),
    (
        jsonl(
            *(
                {
                    "context_options": [pair[0] for pair in pairs],
                    "continuation": pairs[0][1][1:],
                    "gold": gold,
                }
                for pairs, gold in BLANKS
            )
        ),
        BLANKS,
    ),
    (
        jsonl({"query": "Question: What is ice?", "choices": ["steam", "water"], "gold": 1}),
        QUESTION,
    ),
    (
        jsonl(
            {
                "question": "What is ice?",
                "choices": {"text": ["steam", "water"], "label": ["1", "2"]},
                "answerKey": "2",
            }
        ),
        QUESTION,
    ),
    (
        jsonl(
            {
                "question": {
                    "stem": "What is ice?",
                    "choices": [{"text": "steam", "label": "A"}, {"text": "water", "label": "B"}],
                },
                "answerKey": "b",
            }
        ),
        QUESTION,
    ),
    (jsonl({"question": "What is ice?", "choices": ["steam", "water"], "answer": 1}), QUESTION),
    (jsonl({"pairs": QUESTION[0][0]}), [(QUESTION[0][0], None)]),
    (
        jsonl(
            {
                "activity_label": "Pets",
                "ctx_a": "[header] A dog barks.",
                "ctx_b": "it",
                "endings": ENDINGS,
                "label": "1",
            }
        ),
        STORY,
    ),
    (LINES * 2, STORY * 2),
]
SAVES = {
    "clean": lambda text: text.encode(),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "empty rows": lambda text: (text.replace("\n", "\n\n") + " \n").encode(),
    "title": lambda text: (
        text if text.startswith("sep=") else "My tasks, second try\n\n" + text
    ).encode(),
}


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize(("text", "expected"), LAYOUTS, ids=range(len(LAYOUTS)))
def test_every_layout_however_it_is_saved(text, expected, save, tmp_path):
    (tmp_path / "tasks").write_bytes(SAVES[save](text))
    notes = []
    assert [
        (task.pairs, task.answer) for task in read_tasks(tmp_path / "tasks", notes.append)
    ] == expected
    assert len(notes) == (save == "title" and "sep=" not in text) + ("_dev" in text)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table([*ROWS, [2, "No gap here.", "a", "b", 1]]), "line 3: the sentence has no blank"),
        (table([[2, "No gap here.", "a", "b", 1], *ROWS]), "line 1: the sentence has no blank"),
        (table([["No gap here.", "a", "b", 1], ROWS[0][1:]]), "line 1: the sentence has no blank"),
        (
            table([HEADER, [0, "A _ and a _ too.", "a", "b", 1]]),
            "line 2: the sentence has 2 blanks",
        ),
        (table([*ROWS, [2, "A _ here.", "a", "b", 3]]), "line 3: the answer must be from 1 to 2"),
        (table([[2, "A _ here.", "a", "b", 0]]), "line 1: the answer must be from 1 to 2"),
        (table([*ROWS, [2, "A _ here.", "a", "b", ""]]), "line 3: the answer is missing"),
        (table([*ROWS, [2, "A _ here.", "", "b", 1]]), "line 3: one of the options is empty"),
        (table(ROWS) + "2,Well, a _ here.,a,b,1\n", "line 3: expected 5 cells"),
        (table(ROWS) + "2,A _ here.\n", "line 3: expected 5 cells"),
        ('0,"A _ here.,a,b,1\n' + table(ROWS), "line 1: the quotes do not match"),
        (
            jsonl({"query": "Q", "choices": ["a", "b"], "gold": 2}),
            "line 1: the answer must be from 0 to 1",
        ),
        (LAYOUTS[-7][0] + '\n{"query": "Q", "cho', "line 3: this is not valid JSON"),
        (LAYOUTS[-7][0][9:] + LAYOUTS[-7][0], "line 1: "),
        (jsonl({"text": "Q"}), "line 1: no known layout"),
        (LINES + LINES[:-7], "line 7: a task needs"),
        (LINES.replace("sits.\n", "") + LINES * 2, "line 8: expected the answer's number"),
        (LINES.replace("\n1\n", "\n4\n"), "line 2: the answer must be from 0 to 3"),
        (table(ROWS).encode("cp1252"), "line 2: this is not UTF-8"),
        ("\n", "no tasks"),
        (table([*EXAM, [*EXAM[1][:5], "E"]]), "line 5: the answer must be one of"),
        (table([[*EXAM[1][:5], "E"], *EXAM]), "line 1: expected a question, four options"),
        (table([*EXAM, EXAM[1][1:]]), "line 5: expected a question, four options"),
        (table(EXAM) + 'Why,"a,b,c,d,A\n', "line 5: the quotes do not match"),
        (jsonl({"goal": "Q", "sol1": "a", "sol2": "b", "label": -1}), "line 1: the answer must be"),
        (jsonl({"query": "Q", "choices": ["a"] * 1025}), "line 1: choices may hold 1024"),
        ("a\n\N{LATIN CAPITAL LETTER C WITH DOT ABOVE}\nb".encode("utf-16")[:-1], "line 3: "),
    ],
)
def test_a_broken_task_is_named_by_its_line(content, message, tmp_path):
    (tmp_path / "tasks").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ValueError, match=message):
        read_tasks(tmp_path / "tasks", print)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_question_may_span_lines_that_look_like_other_layouts(delimiter, tmp_path):
    (tmp_path / "tasks").write_text(table(EXAM, delimiter))
    tasks = read_tasks(tmp_path / "tasks", print)
    assert [(task.pairs, task.answer) for task in tasks] == LETTERED
    assert [task.line for task in tasks] == [1, 4]


def test_long_runs_of_one_character_are_read(tmp_path):
    """A pattern that went back over them would take hours."""
    record = {"ctx": "[a] b " + "[" * 10**6, "endings": ["c", "d"], "label": 0}
    (tmp_path / "tasks").write_bytes(b"\r" * 10**6 + jsonl(record).encode())
    (task,) = read_tasks(tmp_path / "tasks", print)
    assert (task.line, task.pairs[0][0]) == (10**6 + 1, " b " + "[" * 10**6)


def test_sharegpt_and_calls_of_tools(tmp_path):
    turns = [("system", "s"), ("human", "a"), ("gpt", "b")]
    shared = [{"from": role, "value": text} for role, text in turns]
    call = {"name": "f", "arguments": '{"x": 1}'}
    replies = [
        {"content": None, "tool_calls": [{"type": "function", "function": call}]},
        {"function_call": call | {"arguments": {"x": 1}}},
        {"content": [{"type": "tool_use", "name": "f", "input": {"x": 1}}]},
        {"content": "So.", "tool_calls": [call, call]},
    ]
    records = [
        {"conversations": shared},
        {"conversations": shared[:2]},
        {"messages": [{"role": "assistant"} | reply for reply in replies]},
    ]
    (tmp_path / "log").write_text(json.dumps(records, indent=1))
    text = '{"name": "f", "arguments": {"x": 1}}'
    assert read_chats(tmp_path / "log") == [
        (["s", "a", "b"], [2]),
        (["s", "a"], []),
        ([text, text, text, f"So.\n{text}\n{text}"], [0, 1, 2, 3]),
    ]


@pytest.mark.parametrize("save", list(SAVES)[:-1])
def test_logs_of_prompts_and_of_chats(save, tmp_path):
    turns = [
        ("user", [{"type": "text", "text": "a"}, {"type": "image_url"}]),
        ("assistant", "b"),
        ("user", "c"),
        ("assistant", "d"),
    ]
    messages = [{"role": role, "content": content} for role, content in turns]
    log = jsonl(
        {"prompt": "p\N{LINE SEPARATOR}", "response": "r"},
        {"messages": messages},
        {"messages": messages[:3], "response": "e"},
    )
    (tmp_path / "log").write_bytes(SAVES[save](log))
    assert read_log(tmp_path / "log") == [
        ("p\N{LINE SEPARATOR}", "r"),
        ("a", "b"),
        ("a\nb\nc", "d"),
        ("a\nb\nc", "e"),
    ]


@pytest.mark.parametrize(
    "line",
    [
        "{",
        "[1]",
        '{"prompt": "p"}',
        '{"prompt": "p", "response": 5}',
        '{"messages": [{"role": "user", "content": "a"}]}',
        '{"messages": [1]}',
        '{"prompt": "\\ud800", "response": "r"}',
    ],
)
def test_a_bad_line_of_a_log_is_named(line, tmp_path):
    good = jsonl({"prompt": "p", "response": "r"})
    (tmp_path / "log").write_text(f"{good}\n{line}\n{good}")
    with pytest.raises(ValueError, match="line 3: "):
        read_log(tmp_path / "log")

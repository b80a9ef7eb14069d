"""Tasks as JSON objects."""

import re
from typing import Any

from ..files import LineError, text_field
from .task import Task, answer_index, blank_task, choice_task, filled, texts


def _first(record: dict[str, Any], names: str) -> Any:
    return next((record[name] for name in names.split() if name in record), None)


def _without_markup(text: str) -> str:
    """HellaSwag's WikiHow half has tags such as [title], which it is the custom to drop."""
    text = text.strip().replace(" [title]", ". ")
    # Matching an unclosed tag too, and putting it back, keeps this linear.
    return re.sub(r"\[[^]\n]*\]|(\[.*)", r"\1", text).replace("  ", " ")


def _hellaswag(line: int, record: dict[str, Any]) -> Task:
    if "ctx_a" in record:
        start = text_field(line, "ctx_b", record.get("ctx_b", "")).capitalize()
        context = f"{filled(line, 'ctx_a', record['ctx_a'])} {start}"
    else:
        context = filled(line, "ctx", record.get("ctx"))
    if "activity_label" in record:
        context = f"{text_field(line, 'activity_label', record['activity_label'])}: {context}"
    endings = texts(
        line,
        "endings",
        [_without_markup(ending) for ending in texts(line, "endings", record["endings"])],
    )
    answer = answer_index(line, _first(record, "label gold answer"), len(endings), first=0)
    context = filled(line, "the context", _without_markup(context))
    return Task(
        line,
        [(context, " " + ending) for ending in endings],
        answer,
        [len(ending) for ending in endings],
    )


def _question(line: int, record: dict[str, Any]) -> Task:
    question: Any = record.get("question")
    labels: Any = []
    choices: Any = record.get("choices")
    if isinstance(question, dict):
        question, choices = question.get("stem"), question.get("choices")
    if isinstance(choices, dict):
        choices, labels = choices.get("text"), choices.get("label", [])
    elif isinstance(choices, list) and all(isinstance(choice, dict) for choice in choices):
        choices, labels = (
            [choice.get("text") for choice in choices],
            [choice["label"] for choice in choices if "label" in choice],
        )
    choices = texts(line, "choices", choices)
    if not isinstance(labels, list) or len(labels) not in (0, len(choices)):
        raise LineError(
            line,
            f"there must be a label for each of the {len(choices)} choices, got {labels!r:.60}",
        )
    answer = answer_index(
        line, _first(record, "answerkey gold answer label"), len(choices), 0, labels
    )
    if "query" not in record:
        return choice_task(
            line, f"Question: {filled(line, 'question', question)}\nAnswer:", choices, answer
        )
    query = filled(line, "query", record["query"])
    is_bare_question = query.startswith("Question:") and not query.rstrip().endswith("Answer:")
    return choice_task(
        line, query.rstrip() + "\nAnswer:" if is_bare_question else query, choices, answer
    )


def _piqa(line: int, record: dict[str, Any]) -> Task:
    solutions = texts(line, "sol1 and sol2", [record.get("sol1"), record.get("sol2")])
    answer = answer_index(line, _first(record, "label gold answer"), 2, first=0)
    goal = filled(line, "goal", record["goal"])
    return choice_task(line, f"Question: {goal}\nAnswer:", solutions, answer)


def _pairs(line: int, record: dict[str, Any]) -> Task:
    pairs, answer = record["pairs"], _first(record, "gold answer label")
    if not (
        isinstance(pairs, list)
        and pairs
        and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)
    ):
        raise LineError(line, "pairs must be a list of [context, continuation]")
    checked = [
        (text_field(line, "a context", context), filled(line, "a continuation", rest))
        for context, rest in pairs
    ]
    return Task(
        line, checked, None if answer is None else answer_index(line, answer, len(pairs), first=0)
    )


def record_task(line: int, record: dict[str, Any]) -> Task:
    if "sentence" in record:
        return blank_task(
            line,
            record["sentence"],
            [record.get("option1"), record.get("option2")],
            record.get("answer"),
        )
    if "context_options" in record:
        contexts = texts(line, "context_options", record["context_options"])
        rest = " " + filled(line, "continuation", record.get("continuation")).strip()
        return Task(
            line,
            [(context, rest) for context in contexts],
            answer_index(line, record.get("gold"), len(contexts), first=0),
        )
    for key, read in (
        ("endings", _hellaswag),
        ("query", _question),
        ("question", _question),
        ("pairs", _pairs),
        ("goal", _piqa),
    ):
        if key in record:
            return read(line, record)
    raise LineError(
        line,
        f'no known layout has the keys {list(record)}: expected "sentence", "context_options", '
        '"endings", "query", "question", "goal" or "pairs"',
    )

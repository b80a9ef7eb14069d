"""The prompts of the benchmarks that run a model."""

import runpy
from collections import defaultdict
from pathlib import Path

from corpus import read_jsonl

# The demo's, which even the smallest model really makes.
CODE_EDIT = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "edit.py"))["CHAT"]


def chat(model, prompt):
    """The ids of a user's text, or of messages."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    text = model.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return model.tokenizer.encode(text, add_special_tokens=False)


def by_category(data):
    prompts = defaultdict(list)
    for entry in read_jsonl(data / "prompts" / "spec_bench.jsonl"):
        prompts[entry["category"]].append(entry["turns"][0])
    return prompts


def mixed(data, longest=400):
    """A prompt of at most that many characters from each category with one, and a code edit."""
    short = {
        category: next((text for text in texts if len(text) <= longest), None)
        for category, texts in by_category(data).items()
    }
    return {category: text for category, text in short.items() if text} | {"code edit": CODE_EDIT}


def two_dozen(data):
    """With their labels: the first prompt of each category, a code edit, and then second ones."""
    first, second = (
        [(name, texts[turn]) for name, texts in by_category(data).items()] for turn in (0, 1)
    )
    return [*first, ("code edit", CODE_EDIT), *second[1:]][:24]

"""The prompts of the benchmarks that run a model."""

from collections import defaultdict

from corpus import read_jsonl

CODE_EDIT = """\
Rename the variable `total` to `result` in this function, and show the whole function.

```python
def weighted_mean(values, weights):
    total = 0.0
    weight_sum = 0.0
    for value, weight in zip(values, weights):
        total += value * weight
        weight_sum += weight
    if weight_sum == 0:
        raise ValueError("the weights add up to zero")
    return total / weight_sum
```"""


def chat(model, text):
    messages = [{"role": "user", "content": text}]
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

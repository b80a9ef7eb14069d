"""Whole generations, each method beside the others in one run.

python benches/speculation.py peers --data FOLDER     beside transformers' own speculation
python benches/speculation.py parts --data FOLDER     Ouroboros with each part turned off
python benches/speculation.py plain --model NAME      "auto" and "pool" beside plain decoding
python benches/speculation.py steps --data FOLDER     tokens a step with 64 nodes, by category
"""

import argparse
import statistics
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import tokendraw as td
import torch
from corpus import MODEL, read_jsonl

GREEDY = td.Settings(temperature=0)
STORY = "Write a story about a lighthouse keeper who finds a message in a bottle."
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


def six_prompts(data):
    prompts = by_category(data)
    categories = ("writing", "coding", "math", "extraction", "qa")
    return {category: prompts[category][0] for category in categories} | {"code edit": CODE_EDIT}


def ours(model, tokens, settings=GREEDY, seed=0, **options):
    def run(prompt):
        stats = td.generate(model, prompt, settings, seed, tokens, **options).stats
        return stats.tokens, stats.steps

    return run


def theirs(model, tokens, **options):
    def run(prompt):
        ids = torch.tensor([prompt])
        output = model.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=tokens,
            **options,
        )
        return output.shape[1] - len(prompt), None

    return run


def race(model, prompts, methods, repeats):
    """Prints tokens a second, the prompt's time included, and tokens a step in brackets."""
    print(f"{'':12}" + "".join(f"{name:>22}" for name in methods), flush=True)
    speeds = defaultdict(list)
    for label, text in prompts.items():
        runs = defaultdict(list)
        for _ in range(repeats):
            for name, method in methods.items():
                start = time.perf_counter()
                tokens, steps = method(chat(model, text))
                runs[name].append(
                    (tokens / (time.perf_counter() - start), steps and tokens / steps)
                )
        cells = []
        for name, results in runs.items():
            speed, per_step = statistics.median_low(results)
            speeds[name].append(speed)
            cells.append(f"{speed:.2f}" + (f" ({per_step:.2f})" if per_step else ""))
        print(f"{label:12}" + "".join(f"{cell:>22}" for cell in cells), flush=True)
    print(
        f"{'geom. mean':12}"
        + "".join(f"{statistics.geometric_mean(found):22.2f}" for found in speeds.values())
    )


def peers(model, arguments):
    draft, tokens = td.load(arguments.draft_model, arguments.dtype), arguments.tokens
    methods = {
        "prompt lookup": theirs(model, tokens, prompt_lookup_num_tokens=10),
        "auto": ours(model, tokens),
        "assisted": theirs(model, tokens, assistant_model=draft.model),
        "ouroboros": ours(model, tokens, speculate="ouroboros", draft_model=draft),
    }
    race(model, six_prompts(arguments.data), methods, arguments.repeats)


def parts(model, arguments):
    """Counts, at a fixed width, since what one part gives is smaller than the clock's noise."""
    variants = {"all parts": td.Ouroboros()}
    for part in ("phrases", "jacobi", "branches", "harvest", "refine", "warm_start", "runners_up"):
        variants[f"no {part}"] = td.Ouroboros(**{part: 0})
    weights, prompts = td.load(arguments.draft_model, arguments.dtype), six_prompts(arguments.data)
    for name, speculate in (variants | {"draft model alone": "model"}).items():
        draft = td.backends.from_transformers(weights.model, weights.tokenizer)
        run = ours(model, arguments.tokens, speculate=speculate, draft_model=draft, width=18)
        with mock.patch.object(draft, "forward", wraps=draft.forward) as passes:
            results = [
                run(chat(model, prompts[label])) for label in ("coding", "math", "code edit")
            ]
        tokens, steps = map(sum, zip(*results, strict=True))
        print(
            f"{name:18} {tokens / steps:.2f} tokens a step,",
            f"{passes.call_count / tokens:.2f} draft passes a token",
            flush=True,
        )


def plain(_, arguments):
    """The modes take turns step by step, each on a backend of its own, so noise hits all alike."""
    sampled = td.Settings(temperature=0.8, top_p=0.95, min_tokens=arguments.tokens)
    for label, text, settings in (("story", STORY, sampled), ("code edit", CODE_EDIT, GREEDY)):
        models = {mode: warmed(arguments) for mode in arguments.modes}
        for seed in range(arguments.repeats):
            streams = {
                mode: td.stream(model, chat(model, text), settings, seed, arguments.tokens, mode)
                for mode, model in models.items()
            }
            while going := [stream for stream in streams.values() if not stream.finish_reason]:
                next(min(going, key=lambda stream: stream.stats.tokens))
            base = streams["off"].stats.tokens_per_second
            cells = (
                f"{mode} {stream.stats.tokens_per_second:.1f}/s, "
                f"{stream.stats.tokens_per_step:.2f}/step, "
                f"{stream.stats.tokens_per_second / base:.2f}x"
                for mode, stream in streams.items()
            )
            print(f"{label}, request {seed + 1}: {'; '.join(cells)}", flush=True)


def warmed(arguments):
    """A backend whose weights are in memory, and whose costs are still to be learnt."""
    model = td.load(arguments.model, arguments.dtype)
    td.score(model, [("Load the weights", " before the clock starts.")])
    return model


def steps(model, arguments):
    """One drafter serves all requests, as in a server. It starts empty."""
    drafter, totals = td.Drafter(model.vocab_size), defaultdict(lambda: [0, 0])
    run = ours(model, arguments.tokens, speculate=drafter, width=64)
    for turn in range(arguments.repeats):
        for category, prompts in by_category(arguments.data).items():
            tokens, steps = run(chat(model, prompts[turn]))
            for total in (totals[category], totals["all"]):
                total[:] = total[0] + tokens, total[1] + steps
    for category, (tokens, steps) in sorted(totals.items()):
        print(f"{category:16}{tokens:6} tokens{tokens / steps:7.2f} a step")


if __name__ == "__main__":
    runs = {run.__name__: run for run in (peers, parts, plain, steps)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("run", choices=runs)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft-model", default=MODEL)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--modes", nargs="+", default=["off", "auto"])
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    runs[arguments.run](warmed(arguments), arguments)

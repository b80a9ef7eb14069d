"""Whole generations, each method beside the others in one run.

python benches/speculation.py peers --data FOLDER     beside transformers' own speculation
python benches/speculation.py plain --model NAME      "auto" and "pool" beside plain decoding
python benches/speculation.py steps --data FOLDER     tokens a step with 64 nodes, by category
"""

import argparse
import statistics
import time
from collections import defaultdict
from pathlib import Path

import tokendraw as td
import torch
from corpus import MODEL
from prompts import CODE_EDIT, STORY, by_category, chat

GREEDY = td.Settings(temperature=0)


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
    runs = {run.__name__: run for run in (peers, plain, steps)}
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

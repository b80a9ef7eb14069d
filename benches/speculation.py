"""Whole generations beside plain decoding, prefill included. The methods take turns step by step.

python benches/speculation.py --data FOLDER                            SmolLM2-135M, on transformers
python benches/speculation.py --data FOLDER --model 360M-q8_0.gguf     or a folder for ONNX Runtime
python benches/speculation.py --data FOLDER --model NAME --draft-model NAME --prompts 4

"off" and "auto" each keep one engine, which starts with nothing learnt. "first" is "auto" on a new
engine for every prompt, and "measured" is "auto" with drafts sized by the clock. A draft model adds
the methods that use it, and transformers' own two.
"""

import argparse
import os
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import tokendraw as td
from corpus import MODEL
from prompts import chat, two_dozen
from tokendraw.backends._transformers import TransformersBackend

GREEDY, SAMPLED = {"temperature": 0}, {"temperature": 0.8, "top_p": 0.95}


class Result(NamedTuple):
    tokens: int
    seconds: float
    # Each with its draft nodes and its seconds.
    steps: list[tuple[int, float]]

    @property
    def speed(self):
        return self.tokens / self.seconds


def warmed(name):
    model = td.load(name)
    td.Engine(model).generate(["Load the weights before the clock starts."], max_tokens=2)
    return model


class Race:
    def __init__(self, arguments):
        self.tokens, self.peers = arguments.tokens, {}
        self.model = warmed(arguments.model)
        draft = arguments.draft_model and warmed(arguments.draft_model)
        is_transformers = isinstance(self.model, TransformersBackend)

        def engine(speculate, draft_model=None, is_kept=True, costs=None):
            # On llama.cpp a text would pay for the cells of the others, and ONNX holds only one.
            model = self.model if is_transformers else warmed(arguments.model)
            arguments_ = (model, 1, speculate, draft_model, False)
            kept = td.Engine(*arguments_, costs=costs)
            return lambda: kept if is_kept else td.Engine(*arguments_)

        self.engines = {"off": engine("off"), "auto": engine("auto")}
        if draft:
            self.engines["auto, draft model"] = engine("auto", draft)
            self.engines["ouroboros"] = engine("ouroboros", draft)
        else:
            self.engines["measured"] = engine("auto", costs="measure")
            self.engines["first"] = engine("auto", is_kept=False)
        if is_transformers:
            self.hf_model, self.peers = warmed(arguments.model).model, {"generate": {}}
            self.hf_model.generate(max_new_tokens=2)
            if draft:
                self.peers["prompt lookup"] = {"prompt_lookup_num_tokens": 10}
                self.peers["assisted"] = {"assistant_model": warmed(arguments.draft_model).model}

        if arguments.only:
            for methods in (self.engines, self.peers):
                for name in methods.keys() - {"off", *arguments.only}:
                    del methods[name]

    def run(self, text, fields, seed):
        """A `Result` for each method."""
        prompt, settings = chat(self.model, text), td.Settings(**fields)
        streams = {
            name: engine().stream(prompt, settings, seed, self.tokens)
            for name, engine in self.engines.items()
        }
        steps = {name: [] for name in streams}

        def advance(tokens):
            """Returns the length of the shortest text that has ended, if one has."""
            while True:
                stats = [(each.stats.tokens, name) for name, each in streams.items()]
                ends = [count for count, name in stats if streams[name].finish_reason]
                (count, name), end = min(stats), min(ends, default=None)
                if count >= min(tokens, end or tokens):
                    return end
                stream, own = streams[name], steps[name]
                nodes, start = stream.stats.drafted.total(), time.perf_counter()
                next(stream)
                if stream.stats.steps > len(own):
                    own.append((stream.stats.drafted.total() - nodes, time.perf_counter() - start))

        # Only one loop of transformers' can call ours between its steps. Any other runs afterwards.
        results = {
            name: Result(*self.theirs(prompt, fields, seed, options, advance), [])
            for name, options in self.peers.items()
        }
        advance(self.tokens)
        for name, stream in streams.items():
            results[name] = Result(stream.stats.tokens, sum(s for _, s in steps[name]), steps[name])
            stream.close()
        return results

    def theirs(self, prompt, fields, seed, options, advance):
        """Its text ends where ours does, since it draws other tokens."""
        import torch
        from transformers import StoppingCriteria

        paused = 0.0

        class Turn(StoppingCriteria):
            def __call__(self, ids, scores, **_):
                nonlocal paused
                start, count = time.perf_counter(), ids.shape[1] - len(prompt)
                end = advance(count)
                paused += time.perf_counter() - start
                return torch.tensor([end is not None and count >= end])

        torch.manual_seed(seed)
        sampling = {"do_sample": True, "top_k": 0, **fields} if fields is SAMPLED else {}
        ids, start = torch.tensor([prompt]), time.perf_counter()
        output = self.hf_model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=self.tokens,
            eos_token_id=[],
            stopping_criteria=[Turn()],
            **sampling,
            **options,
        )
        return output.shape[1] - len(prompt), time.perf_counter() - start - paused


def report_step_costs(races):
    samples = defaultdict(list)
    for race in races:
        plain = statistics.median(seconds for _, seconds in race["off"].steps)
        for nodes, seconds in race["auto"].steps[1:]:
            samples[nodes].append(seconds / plain)
    costs = (f"{nodes}: {statistics.median(samples[nodes]):.2f}" for nodes in sorted(samples))
    print("plain steps for a step of n nodes:", ", ".join(costs))


def report(label, races):
    print(f"{label}, {len(races)} prompts: geometric mean (worst, best)")
    mean = statistics.geometric_mean
    for name in races[0]:
        results, cells = [race[name] for race in races], []
        for base in (base for base in ("generate", "off") if base in races[0]):
            ratios = [race[name].speed / race[base].speed for race in races]
            cells.append(f"{mean(ratios):.2f} ({min(ratios):.2f}, {max(ratios):.2f}) over {base}")
        cells.append(f"{mean(each.speed for each in results):.1f} a second")
        if results[0].steps:
            cells.append(f"{mean(each.tokens / len(each.steps) for each in results):.2f} a step")
        print(f"  {name:18}{'; '.join(cells)}")


def main(arguments):
    race, races = Race(arguments), {"greedy": [], "sampled": []}
    for seed, (label, text) in enumerate(two_dozen(arguments.data)[: arguments.prompts]):
        kind, fields = ("sampled", SAMPLED) if seed % 2 else ("greedy", GREEDY)
        races[kind].append(results := race.run(text, fields, seed))
        cells = (f"{name} {each.speed:.1f}" for name, each in results.items())
        print(f"{label}, {kind}: {', '.join(cells)}", flush=True)
    for label, found in (*races.items(), ("all", races["greedy"] + races["sampled"])):
        if found:
            report(label, found)
    if not arguments.draft_model:
        report_step_costs(races["greedy"] + races["sampled"])


def read_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--draft-model")
    parser.add_argument("--only", nargs="+", help="the methods to run beside plain decoding")
    parser.add_argument("--prompts", type=int, default=24)
    parser.add_argument("--tokens", type=int, default=96)
    return parser.parse_args()


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    main(read_arguments())

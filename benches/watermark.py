"""How well a watermark is detected beside transformers' two, its false alarms, and its drafts."""

import argparse
import itertools
import json
import random
import re
from collections import defaultdict
from pathlib import Path

import corpus
import numpy as np
import tokendraw as td
import torch
import transformers
from scipy import stats

TEMPERATURE, FALSE_ALARMS, LENGTHS = 0.8, 0.001, (50, 100, 200)


def key(number):
    return td.Watermark(b"the benchmark's key %d" % number)


class Ours:
    def request(self, number):
        return {"settings": td.Settings(temperature=TEMPERATURE), "watermark": key(number)}

    def p_value(self, number, tokens):
        return key(number).detect(tokens).p_value


class Peer:
    """transformers runs its watermarks after the temperature, so the draw has none."""

    def __init__(self, vocab_size):
        self.vocab_size = vocab_size

    def request(self, number):
        processor = self.config(number).construct_processor(self.vocab_size, "cpu")

        def process(tokens, logits):
            scores = torch.tensor(logits)[None] / TEMPERATURE
            return processor(torch.tensor(tokens).long()[None], scores)[0].numpy()

        return {"processors": [process]}


class SynthId(Peer):
    """The paper's 30 layers and weighted mean. Its Bayesian detector would need training."""

    def config(self, number):
        keys = random.Random(number).sample(range(1000), 30)
        return transformers.SynthIDTextWatermarkingConfig(ngram_len=5, keys=keys)

    def p_value(self, number, tokens):
        processor = self.config(number).construct_processor(self.vocab_size, "cpu")
        ids, weights = torch.tensor([tokens]), np.linspace(10, 1, 30)
        is_new = processor.compute_context_repetition_mask(ids)[0]
        values = processor.compute_g_values(ids)[0][is_new].numpy()
        excess = ((values - processor.sampling_table.float().mean().item()) * weights).sum()
        return stats.norm.sf(excess / np.sqrt(len(values) * (weights**2).sum() / 4))


class GreenList(Peer):
    """`WatermarkingConfig` at its defaults, which change the distribution."""

    def config(self, number):
        return transformers.WatermarkingConfig(hashing_key=15485863 + 2 * number)

    def p_value(self, number, tokens):
        processor = self.config(number).construct_processor(self.vocab_size, "cpu")
        pairs = set(itertools.pairwise(tokens))
        green = sum(b in processor._get_greenlist_ids(torch.tensor([a])) for a, b in pairs)
        return stats.binom.sf(green - 1, len(pairs), 0.25)


def chats(data, every, wanted=lambda prompt: True):
    prompts = filter(wanted, corpus.read_jsonl(data / "prompts" / "spec_bench.jsonl"))
    return [[{"role": "user", "content": each["turns"][0]}] for each in prompts][::every]


def with_words_changed(text, words, dice):
    def change(match):
        return dice.choice(words) if dice.random() < 0.1 else match[0]

    return re.sub(r"\S+", change, text)


def write_answers(model, schemes, args):
    """Each prompt has its own key, so that the rates are means over keys."""
    prose = chats(args.data, args.every, lambda prompt: prompt["category"] != "coding")
    code = chats(args.data, 1, lambda prompt: prompt["category"] == "coding") * 2
    jobs = [("prose", chat) for chat in prose] + [("code", chat) for chat in code]
    engine, answers = td.Engine(model, speculate="off"), []
    for start in range(0, len(jobs), 16):
        streams = [
            (name, kind, n, engine.stream(chat, seed=n, max_tokens=210, **scheme.request(n)))
            for n, (kind, chat) in enumerate(jobs[start : start + 16], start)
            for name, scheme in schemes.items()
        ]
        answers += [(*job, "".join(chunk.text for chunk in stream)) for *job, stream in streams]
    return answers


def detection(args):
    model, dice = td.load(args.model, context_length=32_768), random.Random(0)
    peers = {"SynthID": SynthId, "WatermarkingConfig": GreenList}
    schemes = {"tokendraw": Ours()} | {name: peer(model.vocab_size) for name, peer in peers.items()}
    if not args.answers.exists():
        args.answers.write_text(json.dumps(write_answers(model, schemes, args)))
    answers, found = json.loads(args.answers.read_text()), defaultdict(lambda: defaultdict(list))
    words, tokenizer = [word for *_, text in answers for word in text.split()], model.tokenizer
    for name, kind, number, text in answers:
        tokens = tokenizer.encode(text, add_special_tokens=False)
        cases = {f"{kind}, {n} tokens": tokens[:n] for n in LENGTHS if len(tokens) >= n}
        if len(tokens) >= 200:
            changed = with_words_changed(tokenizer.decode(tokens[:200]), words, dice)
            cases[f"{kind}, 200 tokens, 10% of words changed"] = tokenizer.encode(
                changed, add_special_tokens=False
            )
        for case, shown in cases.items():
            found[case][name].append(schemes[name].p_value(number, shown))
    print(f"Detected at a false-alarm rate of {FALSE_ALARMS}, and the median p-value")
    for case, each in sorted(found.items()):
        cells = (
            f"{name} {sum(np.array(ps) < FALSE_ALARMS)} of {len(ps)} ({np.median(ps):.0e})"
            for name, ps in each.items()
        )
        print(f"{case:42}", "; ".join(cells))


def false_alarms(args):
    tokenizer = transformers.AutoTokenizer.from_pretrained(corpus.MODEL)
    for log in sorted((args.data / "replay").glob("*.jsonl")):
        texts = [tokenizer.encode(entry["response"]) for entry in corpus.read_jsonl(log)]
        # One key would tie together the verdicts on texts that share phrases.
        keys = map(key, range(args.trials))
        found = np.array(
            [mark.detect(texts[n % len(texts)]).p_value for n, mark in enumerate(keys)]
        )
        rates = (f"{(found < rate).mean():.5f} at {rate}" for rate in (0.01, 0.001, 0.0001))
        print(f"{log.name}, {len(texts)} answers:", ", ".join(rates))


def speculation(args):
    model, settings = td.load(args.model, context_length=8192), td.Settings(temperature=TEMPERATURE)
    prompts, counts = chats(args.data, args.every, lambda p: len(p["turns"][0]) < 1000), []
    for is_marked in (False, True):
        engine, marks = (
            td.Engine(model),
            [key(n) if is_marked else None for n in range(len(prompts))],
        )
        streams = [
            engine.stream(chat, settings, n, 128, width=4, watermark=marks[n])
            for n, chat in enumerate(prompts)
        ]
        counts.append([(sum(len(c.tokens) for c in each), each.stats.steps) for each in streams])
    counts = np.array(counts)

    def per_step(chosen):
        tokens, steps = counts[:, chosen].sum(1).T
        return tokens / steps

    resampled = np.random.default_rng(0).integers(len(prompts), size=(1000, len(prompts)))
    error = np.std([np.divide(*per_step(chosen)[::-1]) for chosen in resampled])
    plain, marked = per_step(slice(None))
    print(f"{len(prompts)} prompts: {plain:.3f} tokens a step, and {marked:.3f} with a watermark")
    print(f"a ratio of {marked / plain:.3f}, with a standard error of {error:.3f}")


if __name__ == "__main__":
    runs = {"detection": detection, "false-alarms": false_alarms, "speculation": speculation}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=runs)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="360M-q8_0.gguf", help="a .gguf file")
    parser.add_argument("--every", type=int, default=5, help="take one prompt in so many")
    parser.add_argument("--trials", type=int, default=200_000, help="keys for each log")
    parser.add_argument("--answers", type=Path, default="answers.json", help="made if it is absent")
    arguments = parser.parse_args()
    runs[arguments.run](arguments)

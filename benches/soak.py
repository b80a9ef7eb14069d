"""A soak: requests come and go on 8 threads, most through one engine and the rest through bare
samplers that share its drafter, with hang-ups, rewinds and bad rows mixed in. It fails if a seed's
text ever differs from plain decoding, and shows memory.

After that it measures 10,000 samplers with 1,000-token prompts and DRY on. It runs on Linux.
"""

import argparse
import pickle
import random
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import tokendraw as td

V, LENGTH, SEEDS = 2000, 250, 4000
TABLE = (np.random.default_rng(0).exponential(3, (V, V))).astype(np.float32)
BAD = np.full(V, np.nan, np.float32)
VOCABULARY = td.Vocabulary([str(token).encode() if token % 50 else b"\n" for token in range(V)])
SETTINGS = [
    td.Settings(temperature=0),
    td.Settings.from_llamacpp({"repeat_penalty": 1.1, "dry_multiplier": 0.5}),
    td.Settings(top_p=0.9, frequency_penalty=0.1, no_repeat_ngram=8),
    td.Settings(typical_p=0.9, xtc_probability=0.2),
    td.Settings(mirostat=2, mirostat_tau=2),
]


class Tokenizer:
    def token_bytes(self):
        return [VOCABULARY.token_bytes(token) for token in range(V)]

    def encode(self, text, add_special_tokens=False):
        return []

    def decode(self, tokens):
        return b"".join(map(VOCABULARY.token_bytes, tokens)).decode()


class Model(td.BatchBackend):
    """Its row goes by the last token. The one after the prompt [V - 1] * 3 is bad."""

    vocab_size, context_length, eos_tokens, supports = V, None, (), "tree"
    tokenizer, max_sequences, cache_tokens = Tokenizer(), 16, 3000

    def __init__(self):
        self.lengths = [0] * self.max_sequences

    def forward_batch(self, feeds):
        return [
            BAD if feed.tokens[:3] == [V - 1] * 3 else TABLE[feed.tokens[node]]
            for feed in feeds
            for node in feed.wanted
        ]

    def keep_path(self, sequence, path):
        return self.truncate_sequence(sequence, self.lengths[sequence] + len(path))

    def truncate_sequence(self, sequence, length):
        self.lengths[sequence] = length
        return length

    def copy_prefix(self, source, target, length):
        return self.truncate_sequence(target, length)


def megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def start(seed):
    return td.Sampler(SETTINGS[seed % len(SETTINGS)], seed, [seed % V, seed // V], VOCABULARY)


def plain_text(seed):
    sampler, token = start(seed), seed // V
    for _ in range(LENGTH):
        token = sampler.sample(TABLE[token])
    return sampler.history


def through(engine, seeds, dice):
    prompts = [[seed % V, seed // V] for seed in seeds]
    settings = [SETTINGS[seed % len(SETTINGS)] for seed in seeds]
    options = {"stop": "never", "width": dice.choice([None, 6])}
    if dice.random() < 0.2:
        with engine.stream(prompts[0], settings[0], max_tokens=10**6) as hung_up:
            next(hung_up)
        engine.generate([[V - 1] * 3], max_tokens=1)
    if len(seeds) > 1:
        texts = [one.tokens for one in engine.generate(prompts, settings, seeds, LENGTH, **options)]
    else:
        chunks = engine.stream(prompts[0], settings[0], seeds[0], LENGTH, **options)
        texts = [[token for chunk in chunks for token in chunk.tokens]]
    return [prompt + text for prompt, text in zip(prompts, texts, strict=True)]


def batched(seeds, dice):
    samplers = [start(seed) for seed in seeds]
    lasts = np.array([seed // V for seed in seeds])
    for _ in range(LENGTH):
        logits, row = TABLE[lasts], dice.randrange(50 * len(seeds))
        if row < len(seeds):
            logits[row] = BAD
        previous, lasts = lasts, td.sample_batch(samplers, logits, threads=2, on_error="skip")
        if row < len(seeds):
            lasts[row] = samplers[row].sample(TABLE[previous[row]])
    return [sampler.history for sampler in samplers]


def speculative(seed, dice, drafter, pool):
    sampler = start(seed)
    text = sampler.history
    request = drafter.start(text, pool=pool)
    while (room := LENGTH + 2 - len(text)) > 0:
        draft = request.propose(6, tree=True) if dice.random() < 0.7 else pool.propose(text[-6:], 6)
        rows, event = TABLE[[text[-1], *draft.tokens]], dice.random()
        if event < 0.02:
            try:
                sampler.verify([BAD, *rows[1:]], draft)
            except td.LogitsError:
                continue
        elif event < 0.06:
            sampler.rewind(len(sampler.verify(rows, draft).tokens))
        elif event < 0.062:
            sampler = pickle.loads(pickle.dumps(sampler))
        elif event < 0.3:
            request.observe(draft, rows)
        tokens = sampler.verify(rows, draft, max_tokens=room).tokens
        request.accept(tokens)
        text += tokens
    pool.observe(text)
    if dice.random() < 0.9:
        request.finish()
    return [sampler.history]


def soak(total):
    seed_count = min(SEEDS, total // LENGTH // 4)
    expected = [hash(tuple(plain_text(seed))) for seed in range(seed_count)]
    drafter, pool = td.Drafter(V, max_bytes=2**24), td.CandidatePool(V)
    engine = td.Engine(Model(), speculate=drafter)
    done, failed = [0] * 8, threading.Event()

    def work(thread):
        dice = random.Random(thread)
        while sum(done) < total and not failed.is_set():
            seeds = dice.sample(range(seed_count), dice.choice([1] * 7 + [8]))
            if dice.random() < 0.75:
                texts = through(engine, seeds, dice)
            elif len(seeds) > 1:
                texts = batched(seeds, dice)
            else:
                texts = speculative(seeds[0], dice, drafter, pool)
            if [hash(tuple(text)) for text in texts] != [expected[seed] for seed in seeds]:
                failed.set()
            done[thread] += LENGTH * len(seeds)

    began, shown = time.perf_counter(), 0
    with ThreadPoolExecutor(8) as threads:
        jobs = [threads.submit(work, thread) for thread in range(8)]
        while wait(jobs, 0.5).not_done:
            if sum(done) * 10 // total > shown:
                shown += 1
                print(
                    f"{sum(done):>10} tokens {megabytes():7.1f} MB",
                    flush=True,
                )
    for job in jobs:
        job.result()
    if failed.is_set():
        raise SystemExit("a seed gave another text")
    seconds = time.perf_counter() - began
    print(f"{sum(done)} tokens in {seconds:.0f} s, {megabytes():.1f} MB; every seed repeated")


def many_samplers(count):
    # Prompts with no repeats are the worst case for the penalties' counts.
    rng, before = np.random.default_rng(1), megabytes()
    settings = td.Settings(dry_multiplier=0.8, repeat_penalty=1.1)
    samplers = [
        td.Sampler(settings, seed, rng.integers(151_936, size=1000), VOCABULARY)
        for seed in range(count)
    ]
    td.sample_batch(samplers, np.broadcast_to(np.zeros(151_936, np.float32), (count, 151_936)))
    print(f"{count} samplers with DRY and a repeat penalty take {megabytes() - before:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=10_000_000)
    tokens = parser.parse_args().tokens
    soak(tokens)
    many_samplers(min(10_000, tokens // 100))

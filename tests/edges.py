"""An input at the edge of each size limit, and legal inputs that are hard on an algorithm.

Each is a function of a size. test_limits.py runs them under caps, and benches/limits.py times them.
"""

import functools
import itertools
import multiprocessing
import resource
import time
from pathlib import Path

import numpy as np
import tokendraw as td

V, A, B = 2**17, ord("a"), ord("b")
# The CPU seconds of each step so far.
step_times: list[float] = []


class Tokenizer:
    """A token for each byte, and then made-up words. The last is a long run of "a"."""

    def __len__(self):
        return V

    @functools.cached_property
    def pieces(self):
        words = (f" w{number}".encode() for number in range(V - 257))
        return [*(bytes([byte]) for byte in range(256)), *words, b"a" * 64]

    def token_bytes(self):
        return self.pieces

    def encode(self, text, add_special_tokens=True):
        return list(text.encode())

    def decode(self, tokens):
        return b"".join(self.pieces[token] for token in tokens).decode(errors="replace")

    def apply_chat_template(self, messages, **options):
        return "".join(message["content"] for message in messages)


@functools.cache
def batch():
    made = td.Batch(V, Tokenizer(), [0])
    made.cancel(made.add("a", td.Settings(dry_multiplier=1, reasoning_budget=1)))
    return made


def run(prompt=(A,), settings=None, says=(A,), steps=4, **options):
    """Steps one request, with no drafts, on a model that likes to repeat `says`."""
    logits = np.random.default_rng(0).normal(size=(1, V)).astype(np.float32)
    request = batch().add(prompt, td.Settings(**settings or {}), 0, 2**24, **options)
    for token in itertools.islice(itertools.cycle(says), steps):
        logits[0, token] += 1e4
        start = time.process_time()
        (output,) = batch().verify(batch().propose(), logits)
        step_times.append(time.process_time() - start)
        logits[0, token] -= 1e4
        assert output.error is None
        if output.finish_reason:
            return
    batch().cancel(request)


def coin_flips(size):
    return np.random.default_rng(0).integers(A, B + 1, size, np.int32)


def cut_up(size, longest):
    """Random strings of `size` bytes in all."""
    text = np.random.default_rng(0).integers(33, 127, size, np.uint8).tobytes().decode()
    return [text[start : start + longest] for start in range(0, size, longest)]


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), "")


def spread(size):
    """Ids that recur, and leave the bytes alone."""
    return (256 + np.arange(size) % (V - 256)).tolist()


def flat_model(tokenizer=None, **options):
    row = np.zeros(len(tokenizer) if tokenizer else V, np.float32)
    return td.backends.from_function(lambda _: row, len(row), tokenizer=tokenizer, **options)


def one_row(size):
    return np.zeros(size, np.float32)


def unchanged(tokens, logits):
    return logits


class Anything:
    def start(self, model, eos_tokens):
        return self

    def mask(self, ahead):
        return np.ones(V, bool)

    def forced(self):
        return []

    def accept(self, tokens):
        pass


def ban(sequences, prompt=(A,)):
    run(prompt, {"banned_sequences": sequences})


def bad_words(words):
    td.Settings.from_vllm({"bad_words": words}, tokenizer=Blind())


def long_loop(size):
    """No loop, though every length of block gets far before it fails."""
    settings = td.Settings(loop_repeats=2, loop_min_length=size // 4, loop_max_length=size // 2)
    sampler = td.Sampler(settings)
    sampler.accept([A] * (size - size // 8) + [B] + [A] * (size // 8))
    assert not any(sampler.looping for _ in range(100))


def fibonacci_word(size):
    """It repeats at every scale, and never loops."""
    shorter, word = [A], [A, B]
    while len(word) < size:
        shorter, word = word, word + shorter
    return word[:size]


@functools.cache
def real_tokenizer():
    from text.families import sentencepiece

    return sentencepiece()


def refused(call):
    """A text that is far too long for a context of 8,192."""
    model = flat_model(real_tokenizer(), context_length=8192)
    try:
        call(model)
    except ValueError as error:
        assert "too long" in str(error)
    else:
        raise AssertionError("it was accepted")


def byte_run(size):
    """With byte fallback, each of these tokens may yet be spoilt by the next."""
    line = real_tokenizer().convert_tokens_to_ids("<0x0A>")
    settings = td.Settings(logit_bias={line: 99})
    options = {"banned_strings": "\n" * 1023 + "a", "stop": "a", "speculate": "off"}
    result = td.generate(flat_model(real_tokenizer()), "a", settings, 0, size, **options)
    assert result.text == "\n" * size


class Blind:
    """Makes one token of any text."""

    def encode(self, text, add_special_tokens=True):
        return [1]

    def decode(self, tokens):
        return "a" * len(tokens)


def within(call, size, seconds, megabytes):
    """Calls `call(size)` in a fork of this process, under caps on CPU time and on added memory.

    Returns what it raised, if anything, and its seconds, megabytes and longest step.
    """

    def child():
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        most = pages * resource.getpagesize() + megabytes * 2**20
        for kind, cap in (("AS", most), ("CPU", seconds), ("CORE", 0)):
            resource.setrlimit(getattr(resource, f"RLIMIT_{kind}"), (cap, cap))
        peak, error = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, ""
        try:
            call(size)
        except Exception as caught:
            error = f"{type(caught).__name__}: {caught}"
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak
        writer.send((error, time.process_time(), peak // 1024, max(step_times, default=0)))

    batch(), real_tokenizer()
    reader, writer = multiprocessing.Pipe(duplex=False)
    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join()
    return reader.recv() if reader.poll() else (f"exit code {process.exitcode}", 0, 0, 0)


DRY, THINKS = {"dry_multiplier": 1e-9, "dry_base": 1}, {"reasoning_budget": 1}
# With these, every earlier place of the last token is searched.
SEARCHES = DRY | {"dry_allowed_length": 1, "no_repeat_ngram": 2}
USER = {"role": "user", "content": "a"}

# Each limit, and a use of that much.
LIMITS = {
    "vocabulary": (2**24, lambda n: td.Sampler(td.Settings(vocab_size=n)).sample(one_row(n))),
    "row": (2**24, lambda n: td.Sampler(td.Settings()).sample(one_row(n))),
    "sequence": (2**24, lambda n: td.Sampler(td.Settings(), 0, np.zeros(n, np.int8))),
    "prompt of ids": (2**21, lambda n: run(spread(n))),
    "prompt of text": (2**21, lambda n: run("a" * n)),
    "characters": (2**26, lambda n: td.Batch(2, Blind()).add("a" * n)),
    "messages": (2**16, lambda n: run([USER] * n)),
    "nesting": (128, lambda n: run([USER | {"more": nested(n - 2)}])),
    "rows": (2**20, lambda n: td.logprobs(np.zeros((n, 2), np.float32), np.zeros(n, np.int8))),
    "max_sequences": (2**12, lambda n: td.Engine(flat_model(), n).generate([[A]], max_tokens=2)),
    "draft": (2**16, lambda n: td.Sampler(td.Settings()).verify(np.zeros((n + 1, 1)), [0] * n)),
    "width": (2**10, lambda n: td.generate(flat_model(), [A] * 9, max_tokens=4, width=n)),
    "window": (2**10, lambda n: td.CandidatePool(9, window=n).insert(1, [1] * 6)),
    "phrase_length": (2**10, lambda n: td.CandidatePool(9, phrase_length=n).insert(1, [1] * n)),
    "max_bytes": (2**36, lambda n: td.Drafter(V, n).start([1]).finish()),
    "stop string": (2**16, lambda n: run(says=[V - 1], steps=1100, stop=["a" * (n - 1) + "b"])),
    "stop strings": (2**20, lambda n: run(stop=cut_up(n, 2**16))),
    "short stop strings": (2**20, lambda n: run(stop=cut_up(n, 1))),
    "banned string": (2**10, lambda n: run(steps=1100, banned_strings="a" * n)),
    "banned strings": (2**20, lambda n: run(banned_strings=cut_up(n, 8))),
    "processors": (64, lambda n: run(processors=[unchanged] * n)),
    "constraints": (64, lambda n: run(constraint=[Anything()] * n)),
    "reasoning tag": (2**10, lambda n: run("a" * V, THINKS | {"reasoning_start": "a" * n})),
    "message": (2**16, lambda n: run("<think>", THINKS | {"reasoning_message": "a" * n})),
    "loop_max_length": (2**16, lambda n: run(settings={"loop_repeats": 9, "loop_max_length": n})),
    "breakers": (2**10, lambda n: run(settings=DRY | {"dry_breakers": cut_up(n * 64, 64)})),
    "breaker of text": (64, lambda n: run("a" * V, DRY | {"dry_breakers": ["a" * (n - 1) + "b"]})),
    "breaker of ids": (64, lambda n: run("a" * V, DRY | {"dry_breakers": [[A] * (n - 1) + [B]]})),
    "logit_bias": (2**18, lambda n: td.Settings(logit_bias=dict.fromkeys(range(n), 1.0))),
    "eos_tokens": (2**18, lambda n: run(settings={"eos_tokens": spread(n), "min_tokens": 9})),
    "stop_tokens": (2**18, lambda n: run(settings={"stop_tokens": spread(n), "min_tokens": 9})),
    "banned sequences": (2**18, lambda n: ban([[token] for token in spread(n)])),
    "banned sequence": (2**18, lambda n: ban([[A] * n], "a" * n)),
    "banned ids": (2**20, lambda n: ban([spread(min(n - i, 999)) for i in range(0, n, 999)])),
    "names": (64, lambda n: td.Settings(prompt_counts_for=["dry"] * n)),
    "bad_words": (2**16, lambda n: bad_words(cut_up(3 * n, 3))),
    "text of bad_words": (2**20, lambda n: bad_words(cut_up(n, 99))),
}

# A large size, and an input of that size that is hard on a plain algorithm.
HARD = {
    "nested banned strings": (
        700,
        lambda n: run(
            says=[V - 1, B],
            banned_strings=["a" * k for k in range(1, n)]
            + [f"{i:03}" + "a" * 1021 for i in range(n)],
        ),
    ),
    "nested stop strings": (
        1400,
        lambda n: run(
            settings={"min_tokens": 99, "min_tokens_holds_stops": True},
            says=[V - 1],
            steps=50,
            stop=["a" * k for k in range(1, n)],
        ),
    ),
    "overlapping stop strings": (2**16, lambda n: run(stop=["a", "b" + "a" * (n - 1)])),
    "a stop and a ban both begun": (
        2**16,
        lambda n: run(
            says=[V - 1] * (n // 64) + [A] * 1100,
            steps=n // 64 + 1100,
            stop="a" * (n - 1) + "b",
            banned_strings="a" * 1023 + "b",
        ),
    ),
    "a run of byte tokens": (20_000, byte_run),
    "dry in a loop": (2**21, lambda n: run("ab" * (n // 2), SEARCHES, says=b"abba", steps=8)),
    "dry after a loop": (2**21, lambda n: run("a" * (n - 2) + "ba", SEARCHES, says=b"aab")),
    "dry on coin flips": (2**21, lambda n: run(coin_flips(n), SEARCHES, banned_strings="aa")),
    "dry on a Fibonacci word": (2**21, lambda n: run(fibonacci_word(n), DRY, says=b"aab")),
    "long n-grams": (2**21, lambda n: run(fibonacci_word(n), {"no_repeat_ngram": n // 2})),
    "every token penalised": (
        2**21,
        lambda n: run(spread(n), DRY | {"dry_allowed_length": 0, "repeat_penalty": 1.1}),
    ),
    "nested breakers": (
        V,
        lambda n: run(
            "a" * n,
            DRY | {"dry_breakers": [[A] * (1 + i % 63) + [i + 256] for i in range(1024)]},
            banned_strings="aa",
        ),
    ),
    "almost a loop": (V, long_loop),
    "every token a stop token": (
        V,
        lambda n: run(settings={"stop_tokens": range(n), "min_tokens": 9}, constraint=Anything()),
    ),
    "every logprob": (V, lambda n: run(logprobs=n, survivors=True)),
    "every token biased": (V, lambda n: run(settings={"logit_bias": dict.fromkeys(range(n), 1)})),
}

# A number of characters or ids, and a prompt of that many that a context of 8,192 cannot hold.
TOO_LONG = {
    "text": (2**26, lambda n: refused(lambda model: td.generate(model, "a b " * (n // 4)))),
    "one word": (2**26, lambda n: refused(lambda model: td.generate(model, "a" * n))),
    "ids": (2**24, lambda n: refused(lambda model: td.generate(model, np.ones(n, np.int8)))),
    "chat": (
        2**24,
        lambda n: refused(
            lambda model: td.generate(model, [USER | {"content": "</s>" * (n // 4)}])
        ),
    ),
    "context": (2**24, lambda n: refused(lambda model: td.score(model, [("a" * n, "b")]))),
    "continuation": (2**24, lambda n: refused(lambda model: td.score(model, [("a", "b" * n)]))),
}

"""A check for anyone's backend."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import _native
from ._engine.model import Model
from ._sampling.settings import Settings
from .backends._protocol import Backend, BatchBackend, Feed, check_backend_type, is_batched

__all__ = ["check_backend"]

# More leaves than a 64-bit mask, or llama.cpp's sequences, can tell apart.
_WIDE = 80


def check_backend(
    backend: Backend,
    reference: Callable[[list[int]], Any] | None = None,
    *,
    tolerance: float = 2e-3,
    rounds: int = 12,
    seed: int = 0,
    length: int = 300,
) -> None:
    """Raises an AssertionError that names the call if `backend` differs from uncached forwards.

    It runs seeded rounds of `forward` (on trees, if it supports them), `keep` and `truncate`, then
    a wide tree and a text of `length` tokens: raise that past the model's attention window. A
    `BatchBackend` also gets passes of several sequences, which are cut and copied in between, also
    after others have taken the cache's free room. `reference(tokens)` gives the right row after a
    text; by default that is the backend's own, fed the whole text afresh. `tolerance` bounds a
    logit's error, as a share of the row's range. Raise it for 16-bit and quantised models.
    """
    check_backend_type("backend", backend)
    if backend.supports not in ("tree", "chain", "append"):
        raise AssertionError(
            f'supports must be "tree", "chain" or "append", got {backend.supports!r}'
        )
    length = _native.checked_count("length", length)
    with Model(backend).taken_over():
        trial = _Trial(backend, random.Random(seed))
        try:
            trial.clear()
            trial.short_texts(rounds)
            trial.long_text(length)
            if is_batched(backend):
                batch = _BatchTrial(trial, backend)
                batch.run(rounds, length // 2)
                batch.idle_prefix(length)
            trial.clear()
        except Exception as failure:
            raise AssertionError(f"the backend failed on valid calls: {failure}") from failure
        for calls, text, row in trial.seen:
            expected = _copy(backend, reference(text) if reference else _uncached(backend, text))
            finite = np.isfinite(expected)
            error = np.abs(row[finite] - expected[finite]).max()
            if (np.isfinite(row) != finite).any() or error > tolerance * np.ptp(expected[finite]):
                raise AssertionError(
                    f"the row after {_brief(text)} is off by {error:.3g}. It came from: {calls}"
                )
        backend.truncate(0)


def _copy(backend: Backend, row: Any) -> Any:
    """A float32 copy, by the way that the sampler reads rows."""
    try:
        sampler = _native.Sampler(Settings(vocab_size=backend.vocab_size), 0)
        return sampler.process(row)[: backend.vocab_size]
    except (TypeError, ValueError) as error:
        raise AssertionError(f"the sampler cannot read a row: {error}") from error


def _uncached(backend: Backend, text: Sequence[int]) -> Any:
    backend.truncate(0)
    return backend.forward(text, list(range(-1, len(text) - 1)), [len(text) - 1])[0]


def _brief(value: Any) -> str:
    if isinstance(value, Feed):
        return f"Feed({', '.join(map(_brief, value))})"
    if not isinstance(value, list):
        return str(value)
    if len(value) > 16:
        return f"[{len(value)} items, ending {', '.join(map(_brief, value[-4:]))}]"
    return f"[{', '.join(map(_brief, value))}]"


def _paths(parents: Sequence[int]) -> list[list[int]]:
    paths: list[list[int]] = []
    for node, parent in enumerate(parents):
        paths.append([*(paths[parent] if parent >= 0 else []), node])
    return paths


class _Trial:
    """Makes valid calls of `Backend`, and records each row with the text that it should follow."""

    def __init__(self, backend: Backend, dice: random.Random) -> None:
        self.backend, self.dice = backend, dice
        cache = backend.cache_tokens if is_batched(backend) else None
        self._cache = cache or _native.MAX_HISTORY
        self.context = min(backend.context_length or self._cache, self._cache)
        self.seen: list[tuple[str, list[int], Any]] = []
        self._calls: list[str] = []
        self._text: list[int] = []

    def call(self, method: str, *arguments: Any) -> Any:
        self._calls.append(f"{method}({', '.join(map(_brief, arguments))})")
        return getattr(self.backend, method)(*arguments)

    def expect(self, holds: bool, complaint: str) -> None:
        if not holds:
            raise AssertionError(f"{self._calls[-1]} {complaint}")

    def reached(self, method: str, arguments: tuple[Any, ...], most: int) -> int:
        """Makes a call of `BatchBackend` that returns a sequence's length."""
        got = self.call(method, *arguments)
        self.expect(got in range(most + 1), f"returned {got!r}, not a length from 0 to {most}")
        return int(got)

    def record(self, rows: Any, fed: Sequence[tuple[list[int], Feed]]) -> None:
        texts = []
        for text, feed in fed:
            paths = _paths(feed.parents)
            texts += [text + [feed.tokens[above] for above in paths[node]] for node in feed.wanted]
        self.expect(len(rows) == len(texts), f"gave {len(rows)} rows, not one for each wanted node")
        calls = ", ".join(self._calls[-4:])
        for place, text in enumerate(texts):
            self.seen.append((calls, text, _copy(self.backend, rows[place])))

    def feed(self, sequence: int, count: int, reach: int, rows: int) -> Feed:
        """Random nodes, each of whose parents is at most `reach` nodes before it."""
        dice = self.dice
        tokens = [dice.randrange(self.backend.vocab_size) for _ in range(count)]
        parents = [dice.randint(max(node - reach, -1), node - 1) for node in range(count)]
        return Feed(sequence, tokens, parents, sorted(dice.sample(range(count), min(rows, count))))

    def clear(self) -> None:
        if is_batched(self.backend):
            for sequence in range(1, self.backend.max_sequences):
                self.backend.truncate_sequence(sequence, 0)
        self._truncate(0)

    def short_texts(self, rounds: int) -> None:
        dice, supports = self.dice, self.backend.supports
        for turn in range(rounds):
            if self._room < 9:
                self._truncate(0)
            elif turn % 4 == 3:
                self._truncate(dice.randrange(len(self._text) + 1) if supports != "append" else 0)
            count = min(dice.randint(5, 9) if turn % 3 != 2 else 1, self._room)
            reach = 3 if supports == "tree" and turn > 0 else 1
            feed = self.feed(0, count, reach, dice.choice([count, (count + 1) // 2]))
            self._step(feed, keep_last=supports == "append" or turn % 2 == 1)

    def long_text(self, length: int) -> None:
        """Grows a text by chunks, decodes after each, and goes back past any window."""
        self._truncate(0)
        length, supports = min(length, self.context), self.backend.supports
        for goal in (length // 4, length // 2, length - 8):
            if goal > len(self._text):
                self._step(self.feed(0, goal - len(self._text), 1, 2), keep_last=True)
            self._decode()
        if supports != "append":
            self._truncate(len(self._text) * 2 // 3)
            self._decode()
        if supports == "tree":
            # A root with many children, every fourth of which has a child.
            parents = [-1, *[0] * _WIDE, *range(1, _WIDE, 4)]
            for last in (_WIDE + 1, len(parents) - 1)[: self._room // 4]:
                if len(self._text) + len(parents) > self._cache:
                    break
                feed = self.feed(0, len(parents), 1, 3)
                wanted = sorted({*feed.wanted, _WIDE, last})
                self._forward(feed._replace(parents=parents, wanted=wanted), _paths(parents)[last])
                self._step(self.feed(0, 1, 1, 1), keep_last=True)

    @property
    def _room(self) -> int:
        return self.context - len(self._text)

    def _decode(self) -> None:
        for count in (1, 5, 1):
            if count <= self._room:
                reach = 3 if self.backend.supports == "tree" else 1
                self._step(self.feed(0, count, reach, 2), keep_last=True)

    def _truncate(self, length: int) -> None:
        if is_batched(self.backend):
            length = self.reached("truncate_sequence", (0, length), length)
        else:
            self.call("truncate", length)
        del self._text[length:]

    def _step(self, feed: Feed, keep_last: bool) -> None:
        paths = _paths(feed.parents)
        self._forward(feed, paths[-1] if keep_last else self.dice.choice([[], *paths]))

    def _forward(self, feed: Feed, path: list[int]) -> None:
        self.record(self.call("forward", *feed[1:]), [(self._text, feed)])
        self._text += [feed.tokens[node] for node in path]
        if is_batched(self.backend):
            del self._text[self.reached("keep_path", (0, path), len(self._text)) :]
        else:
            self.call("keep", path)


class _BatchTrial:
    """The same for `BatchBackend`, on its first sequences and its last."""

    def __init__(self, trial: _Trial, backend: BatchBackend) -> None:
        self._trial, self._backend, self._dice = trial, backend, trial.dice
        count = backend.max_sequences
        if not isinstance(count, int) or count < 1:
            raise AssertionError(f"max_sequences must be 1 or more, got {count!r}")
        sequences = sorted({*range(min(count, 3)), count - 1})
        # Each sequence stays within an equal share of the cache, which has room for a small tree.
        cache = backend.cache_tokens or _native.MAX_HISTORY
        self._texts: dict[int, list[int]] = {key: [] for key in sequences[: max(cache // 8, 1)]}
        self._limit = min(trial.context, cache // len(self._texts))

    def run(self, rounds: int, length: int) -> None:
        dice, sequences = self._dice, list(self._texts)
        self._trial.clear()
        for turn in range(rounds):
            chosen = dice.sample(sequences, dice.randint(min(2, len(sequences)), len(sequences)))
            counts = [dice.choice([1, 1, 4, 7]) for _ in chosen]
            counts[0] = max(length, 1) if turn == rounds // 2 else counts[0]
            self._pass(dict(zip(chosen, counts, strict=True)), abandon=turn % 4 == 2)
            source, target = chosen[0], chosen[-1]
            held = len(self._texts[source])
            if turn % 3 == 2:
                self._truncate(source, dice.randint(0, held))
            elif source != target:
                asked = held if turn % 3 else dice.randint(held // 2, held)
                got = self._trial.reached("copy_prefix", (source, target, asked), asked)
                self._texts[target] = self._texts[source][:got]
            # Whatever was done to one sequence, each of the others must still hold its own text.
            if turn % 2:
                self._pass(dict.fromkeys(sequences, 1), abandon=False)

    def idle_prefix(self, length: int) -> None:
        """Goes back to the start of a long text that lay idle while another sequence grew.

        A runtime may have given that one the long text's keys that had left an attention window.
        """
        cache = self._backend.cache_tokens or _native.MAX_HISTORY
        length = min(length, self._trial.context - 1, cache * 2 // 3 - 2)
        if len(self._texts) < 2 or length < 16:
            return
        self._trial.clear()
        self._texts, self._limit = {0: [], 1: []}, length + 1
        # The short text leaves a gap before the long one, which its successor outgrows.
        self._pass({0: 8}, abandon=False)
        self._pass({1: length}, abandon=False)
        self._truncate(0, 0)
        self._pass({0: length // 2}, abandon=False)
        got = self._trial.reached("copy_prefix", (1, 0, length // 4), length // 4)
        self._texts[0] = self._texts[1][:got]
        self._truncate(1, length // 2)
        self._pass({0: 4, 1: 4}, abandon=False)

    def _pass(self, counts: dict[int, int], abandon: bool) -> None:
        trial, dice, feeds = self._trial, self._dice, []
        for sequence, count in counts.items():
            if len(self._texts[sequence]) + min(count, 7) > self._limit:
                self._truncate(sequence, 0)
            count = min(count, self._limit - len(self._texts[sequence]))
            reach = dice.choice([1, 3]) if self._backend.can_branch and count < 8 else 1
            feeds.append(trial.feed(sequence, count, reach, dice.randint(count <= 4, 2)))
        rows = trial.call("forward_batch", feeds)
        trial.record(rows, [(self._texts[feed.sequence], feed) for feed in feeds])
        if abandon:
            sequence = feeds.pop().sequence
            self._truncate(sequence, len(self._texts[sequence]))
        for feed in feeds:
            text, paths = self._texts[feed.sequence], _paths(feed.parents)
            drops = self._backend.can_roll_back and len(paths) < 8 and dice.random() < 0.6
            path = dice.choice([[], *paths]) if drops else paths[-1]
            text += [feed.tokens[node] for node in path]
            got = self._trial.reached("keep_path", (feed.sequence, path), len(text))
            trial.expect(got == len(text) or len(path) < len(paths), f"went back to {got} tokens")
            del text[got:]

    def _truncate(self, sequence: int, length: int) -> None:
        del self._texts[sequence][
            self._trial.reached("truncate_sequence", (sequence, length), length) :
        ]

"""Models and grammars for the tests of the loop."""

import numpy as np
import tokendraw as td
from helpers import hashed_row, scripted_model


class Bytes:
    def encode(self, text, add_special_tokens=True):
        return list(text.encode())

    def decode(self, tokens):
        return bytes(tokens).decode(errors="replace")

    def __len__(self):
        return 256


def guessable_row(tokens, vocab_size=24):
    """It depends a little on all that was fed, so a wrong cache shows, and yet drafts can hit."""
    return hashed_row(tokens, vocab_size, context=1) + hashed_row(tokens, vocab_size, spread=0.7)


def saying(tokens, prompt_length, vocab_size, **options):
    """A model whose best tokens after any prompt of that length are `tokens`, and then the last."""
    return scripted_model(
        lambda text: tokens[min(len(text) - prompt_length, len(tokens) - 1)], vocab_size, **options
    )


class Strict(td.BatchBackend):
    """Hashes all it was fed, counts it, and refuses whatever the protocol does not allow.

    With `checkpoints` it can go back only to a multiple of that.
    """

    vocab_size, context_length, eos_tokens, tokenizer = 24, None, (0,), None

    def __init__(self, max_sequences=8, cache_tokens=None, supports="tree", checkpoints=1):
        self.max_sequences, self.cache_tokens, self.supports = max_sequences, cache_tokens, supports
        self.checkpoints, self.row = checkpoints, guessable_row
        self.texts = [[99] for _ in range(max_sequences)]
        self.nodes, self.passes = {}, []

    @property
    def fed(self):
        return sum(len(feed.tokens) for feeds in self.passes for feed in feeds)

    def _check_room(self, more=0):
        assert self.cache_tokens is None or sum(map(len, self.texts)) + more <= self.cache_tokens

    def forward_batch(self, feeds):
        assert not self.nodes and len({feed.sequence for feed in feeds}) == len(feeds)
        self._check_room(sum(len(feed.tokens) for feed in feeds))
        self.passes.append(feeds)
        rows = []
        for sequence, tokens, parents, wanted in feeds:
            assert tokens and (self.can_branch or list(parents) == list(range(-1, len(tokens) - 1)))
            texts = self.nodes[sequence] = []
            for token, parent in zip(tokens, parents, strict=True):
                texts.append([*(texts[parent] if parent >= 0 else self.texts[sequence]), token])
            rows += [self.row(texts[node]) for node in wanted]
        return rows

    def keep_path(self, sequence, path):
        texts = self.nodes.pop(sequence)
        assert self.can_roll_back or len(path) == len(texts)
        self.texts[sequence] = texts[path[-1]] if path else self.texts[sequence]
        length = len(self.texts[sequence])
        return length if len(path) == len(texts) else self._go_back(sequence, length)

    def _go_back(self, sequence, length):
        length = length - length % self.checkpoints if self.can_roll_back else 0
        self.texts[sequence] = self.texts[sequence][:length]
        return length

    def truncate_sequence(self, sequence, length):
        assert length <= len(self.texts[sequence])
        self.nodes.pop(sequence, None)
        return length if length == len(self.texts[sequence]) else self._go_back(sequence, length)

    def copy_prefix(self, source, target, length):
        assert source != target and not self.nodes
        self.texts[target] = self.texts[source]
        length = self.truncate_sequence(target, length)
        self._check_room()
        return length


class Single:
    """The same model behind the protocol for one sequence."""

    vocab_size, context_length, eos_tokens, tokenizer = 24, None, (0,), None

    def __init__(self, supports="tree"):
        self.supports, self.inner = supports, Strict(1, supports=supports)
        for name in ("forward", "keep", "truncate"):
            setattr(self, name, getattr(self.inner, name))


class NoRepeats:
    """A constraint: no token twice running, and every fifth is 7 or, after a 7, is 8."""

    def start(self, model, eos_tokens):
        return NoRepeatsState(model.vocab_size)


class NoRepeatsState:
    def __init__(self, vocab_size):
        self.vocab_size, self.text = vocab_size, []

    def _sure(self, text):
        return [7 + (text[-1] == 7)] if len(text) % 5 == 4 else []

    def mask(self, ahead):
        text, ids = [*self.text, *ahead], np.arange(self.vocab_size)
        return np.isin(ids, self._sure(text)) if self._sure(text) else ~np.isin(ids, text[-1:])

    def forced(self):
        return self._sure(self.text)

    def accept(self, tokens):
        self.text += tokens


SETTINGS = [
    td.Settings(temperature=0),
    td.Settings(temperature=0.5, eos_tokens=()),
    td.Settings(top_p=0.9, repeat_penalty=1.1, dry_multiplier=0.3, dry_breakers=[], min_tokens=9),
    td.Settings(mirostat=2, mirostat_tau=1, eos_tokens=()),
]


def random_request(dice, earlier, vocab_size=24, longest=40):
    """The arguments of one, whose prompt often starts as an earlier text does, or is that text."""
    start = dice.choice(earlier) if earlier and dice.random() < 0.7 else []
    prompt = start[: dice.choice([len(start), dice.randint(0, len(start))])][:longest]
    prompt += [dice.randrange(1, vocab_size) for _ in range(dice.choice([0, 1, 9]) or not prompt)]
    options = {"logprobs": dice.choice([None, 2]), "constraint": dice.choice([None, NoRepeats()])}
    return (prompt, dice.choice(SETTINGS), dice.randrange(4), dice.choice([0, 1, 7, 30])), options


def plainly(prompt, settings, seed, max_tokens, constraint=None, logprobs=None):
    """The loop by its definition, with no cache and no draft: the tokens, and their reports."""
    settings = settings.replace(eos_tokens=[0] if settings.eos_tokens is None else ())
    sampler, state = td.Sampler(settings, seed, prompt), NoRepeatsState(24)
    reports = []
    while len(reports) < max_tokens and not {*state.text[-1:]} & {*settings.eos_tokens}:
        mask = state.mask([]) if constraint else None
        reports.append(sampler.sample_with_logprobs(guessable_row(sampler.history), 2, mask=mask))
        state.accept([reports[-1].token])
    return state.text, reports if logprobs else []

"""A small language for the controls, and the loop that honours them all, by its definition."""

import codecs
import re

import numpy as np
import tokendraw as td
from engine.models import NoRepeatsState, Strict, guessable_row

# An end token, pieces that overlap, tags whole and in parts, and a character in two halves.
PIECES = [
    b"$", b"a", b"b", b"c", b"ab", b"ba", b"bc", b"abc", b" ", b" a", b"A", b"B", b"<t>", b"</t>",
    b"<", b"t>", b"/", b">", b">a", b"t", b"\xc3", b"\xa9", b"\xa9b", b"\xc3\x89",
]  # fmt: skip


class Toy:
    def __init__(self, pieces=PIECES):
        self.pieces = pieces

    def token_bytes(self):
        return self.pieces

    def encode(self, text, add_special_tokens=True):
        rest, tokens = text.encode(), []
        while rest:
            piece = max(filter(rest.startswith, [*self.pieces, rest[:1]]), key=len)
            tokens += [self.pieces.index(piece)] if piece in self.pieces else []
            rest = rest[len(piece) :]
        return tokens

    def decode(self, tokens):
        return b"".join(self.pieces[token] for token in tokens).decode(errors="replace")

    def __len__(self):
        return len(self.pieces)


TOY = Toy()


def toy_model(**options):
    model = Strict(**options)
    model.tokenizer = TOY
    return model


def preferring(choices, tokenizer=TOY, **options):
    """A model that ranks the pieces in `choices[text]` in that order, and has no others. After any
    other text it ends."""

    def row(tokens):
        logits = np.full(len(tokenizer), -np.inf, np.float32)
        for rank, piece in enumerate(choices.get(tokenizer.decode(tokens), ["$"])):
            logits[tokenizer.pieces.index(piece.encode() if type(piece) is str else piece)] = -rank
        return logits

    return td.backends.from_function(
        row, len(tokenizer), tokenizer=tokenizer, eos_tokens=[0], **options
    )


def favour_recent(tokens, logits):
    logits[tokens[-3:]] += 1.5
    return logits


def keep_three(tokens, logits):
    return np.where(logits >= np.sort(logits)[-3], logits, -np.inf)


def characters(tokens):
    """Their whole characters, the token in which each begins, and that of a cut one."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text, origins, cut = "", [], None
    for place, token in enumerate(tokens):
        for byte in PIECES[token]:
            for character in decoder.decode(bytes([byte])):
                text, origins, cut = text + character, [*origins, cut or [place]], None
            cut = (cut or [place]) if decoder.getstate()[0] else None
    return text, [place for (place,) in origins], cut or []


BLOCK = re.compile("((?:^ *)?<t>)(.*?)(</t> *|$)")


def outside_tags(text, prompt, hides_thinking, is_whole, is_cut_off):
    """The text under a budget as bans or stops see it, with a NUL for each skipped character.
    What may yet become a tag is left off its end."""
    last = [*BLOCK.finditer(prompt)][-1:]
    opening = "<t>" if last and not last[0][3] else ""
    text = opening + text
    blocks = list(BLOCK.finditer(text))
    tag = "</t>" if blocks and not blocks[-1][3] else "<t>"
    held = max(size for size in range(len(tag)) if text.endswith(tag[:size]))
    if not blocks and not text[: len(text) - held].strip(" "):
        held = len(text)
    if is_whole or (is_cut_off and not text[len(text) - held :].strip(" ")):
        held = 0

    def hidden(block):
        inner = "\0" * len(block[2]) if hides_thinking else block[2]
        return "\0" * len(block[1]) + inner + "\0" * len(block[3])

    return BLOCK.sub(hidden, text)[len(opening) : len(text) - held]


class Plainly:
    """One request, with no cache and no draft, and its whole text read afresh at each token."""

    def __init__(self, prompt, settings, seed, max_tokens, **options):
        self.options, self.max_tokens = options, max_tokens
        self.fold = str.lower if options.get("banned_strings_ignore_case") else str
        self.banned = list(map(self.fold, options.get("banned_strings", ())))
        self.dropped = PIECES[prompt[-1]] if options.get("heal_prompt") else b""
        self.prompt, self.prompt_text = prompt[:-1] if self.dropped else prompt, TOY.decode(prompt)
        settings = settings.replace(eos_tokens=[0] if settings.eos_tokens is None else ())
        self.sampler = td.Sampler(settings, seed, self.prompt, td.Vocabulary(PIECES, TOY.encode))
        self.reports, self.bans, self.shown, self.backtracks = [], {}, 0, 0
        self.finish_reason, self.text, self.survivors = None, "", []
        while not self.finish_reason:
            self.step()

    @property
    def tokens(self):
        return [report.token for report in self.reports]

    def as_banned_strings_see(self, text):
        has_tags = self.sampler.settings.reasoning_budget is not None
        return outside_tags(text, self.prompt_text, False, False, True) if has_tags else text

    def mask(self):
        """A constraint sees the rest of the token that ends the healing as a token of its own."""
        left, seen = self.dropped, []
        for token in self.tokens:
            rest = PIECES[token][len(left) :]
            seen += [PIECES.index(rest)] if rest in PIECES else []
            left = left[len(PIECES[token]) :]
        allowed = np.ones(24, bool)
        if self.options.get("constraint"):
            allowed = NoRepeatsState(24).mask(seen)

        def heals(piece):
            rest = piece[len(left) :]
            is_free = not rest or not self.options.get("constraint")
            fits = is_free or (rest in PIECES and allowed[PIECES.index(rest)])
            return fits and (piece.startswith(left) or left.startswith(piece))

        mask = np.array(list(map(heals, PIECES))) if left else allowed
        mask[list(self.bans.get((*self.tokens,), ()))] = False
        return mask

    def go_back(self, place):
        place, self.backtracks = max(place, self.shown), self.backtracks + 1
        if place == len(self.reports) or self.backtracks > 1024:
            return self.fail()
        self.bans.setdefault((*self.tokens[:place],), []).append(self.tokens[place])
        self.sampler.rewind(len(self.reports) - place)
        del self.reports[place:], self.survivors[place:]

    def fail(self):
        self.finish_reason = "error"
        del self.reports[self.shown :], self.survivors[self.shown :]

    def step(self):
        history = self.sampler.history
        row = raw = guessable_row(history)
        for processor in self.options.get("processors", ()):
            row = processor(np.array(history), row.copy())
        try:
            survivors = sorted(self.sampler.distribution(row, self.mask()).tokens.tolist())
            token = self.sampler.sample(row, self.mask())
        except td.LogitsError:
            is_dead_end = (*self.tokens,) in self.bans
            return self.go_back(len(self.reports) - 1) if is_dead_end else self.fail()
        self.reports.append(
            td.Sampler(td.Settings(logit_bias={token: 1e4})).sample_with_logprobs(raw, 2)
        )
        self.survivors.append(survivors if self.options["survivors"] else None)
        is_end = token in self.sampler.settings.eos_tokens
        text, origins, cut = characters(self.tokens[: -1 if is_end else None])
        self.text, origins = text[len(self.dropped) :], origins[len(self.dropped) :]
        free = answer = self.text
        if self.sampler.settings.reasoning_budget is not None:
            is_cut_off = self.sampler.looping or len(self.reports) == self.max_tokens
            free, answer = (
                outside_tags(self.text, self.prompt_text, hides_thinking, is_end, is_cut_off)
                for hides_thinking in (False, True)
            )
        folded = self.fold(free)
        if starts := [folded.find(string) for string in self.banned if string in folded]:
            return self.go_back(origins[min(starts)])
        if (stop := self.options.get("stop")) and stop in answer:
            self.text, is_end = self.text[: answer.find(stop)], True
        if is_end:
            self.finish_reason = "stop"
        elif self.sampler.looping:
            self.finish_reason = "repetition"
        elif len(self.reports) == self.max_tokens:
            self.finish_reason = "length"
        self.show(folded, origins, cut)

    def show(self, text, origins, cut):
        end = len(self.reports)
        if self.banned:
            may_begin = (any(s.startswith(text[i:]) for s in self.banned) for i in range(len(text)))
            beginnings = (place for place, may in zip(origins, may_begin, strict=False) if may)
            end = min([end, *cut, *beginnings, *origins[len(text) :]])
            end -= 16 if self.options.get("constraint") or self.options.get("processors") else 0
        if end > self.shown:
            self.shown, self.backtracks = end, 0

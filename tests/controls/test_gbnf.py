"""GBNF beside llama.cpp's own sampler, mask for mask."""

import ctypes
import random

import numpy as np
import pytest
import tokendraw as td
from controls.test_grammars import allows
from helpers import LLAMA_CPP_SOURCE

FILES = sorted((LLAMA_CPP_SOURCE / "grammars").glob("*.gbnf"))
ATOMS = [
    '"a"', '"ab"', '"b c"', '""', '"\\n"', '"\\x41\\u00e9"', '"\u732b"', '"the"', '"<|im_start|>"',
    "[a-c]", "[^a\\n]", "[a-z ]", "[\\]\\-x-]", "[\u3041-\u3093]", '[^"\\\\]', ".", "[0-9]",
    "<|im_start|>", "<[300]>", "!<|im_start|>", "<[260-270,5]>", '!<[0-40000]>', "[]",
]  # fmt: skip
REPEATS = ["", "", "", "", "*", "+", "?", "{2}", "{0,3}", "{ 1, }", "{0,20}"]


class Theirs:
    def __init__(self, tokenizer, rules):
        import llama_cpp

        self.api, self.size = llama_cpp, len(tokenizer)
        self.sampler = llama_cpp.llama_sampler_init_grammar(
            tokenizer.vocab, rules.encode(), b"root"
        )

    def mask(self):
        data = np.zeros(self.size, [("id", "i4"), ("logit", "f4"), ("p", "f4")])
        data["id"] = np.arange(self.size)
        pointer = data.ctypes.data_as(self.api.llama_token_data_p)
        array = self.api.llama_token_data_array(
            data=pointer, size=self.size, selected=-1, sorted=False
        )
        self.api.llama_sampler_apply(self.sampler, ctypes.byref(array))
        return np.isfinite(data["logit"])


def is_whole_text(piece):
    return piece.decode(errors="ignore").encode() == piece


def walk(model, rules, dice, steps):
    """Returns how many masks were compared."""
    theirs = Theirs(model.tokenizer, rules)
    if not theirs.sampler:
        return 0
    state = td.grammar.gbnf(rules, canonical=False).start(model, model.eos_tokens)
    pieces, text = model.tokenizer.token_bytes(), b""
    whole = np.array(list(map(is_whole_text, pieces)))
    for step in range(steps):
        ours = np.unpackbits(state.mask([]).view(np.uint8), bitorder="little")[: len(pieces)] > 0
        # llama.cpp passes some bytes that are no UTF-8, and stops some that begin a negated class.
        compared = whole if is_whole_text(text) else np.zeros_like(whole)
        wanted = theirs.mask()
        assert [pieces[token] for token in np.flatnonzero((ours != wanted) & compared)[:5]] == [], (
            rules,
            text,
        )
        ours[list(model.eos_tokens)] = False
        if not (shared := np.flatnonzero(ours & wanted & whole)).size:
            return step + 1
        # Short tokens get further through a grammar.
        token = int(
            min(
                dice.choices(shared, k=dice.choice([1, 9, 400])), key=lambda each: len(pieces[each])
            )
        )
        state.accept([token])
        theirs.api.llama_sampler_accept(theirs.sampler, token)
        text += pieces[token]
    return steps


def random_rules(dice):
    names = ["root", "item-1", "Other"]

    def sequence(depth):
        items = []
        for place in range(dice.randint(1, 3)):
            if depth < 2 and dice.random() < 0.25:
                item = f"( {choice(depth + 1)}\n)"
            elif dice.random() < 0.3:
                # Behind some text, so that it is not left-recursive.
                item = f'("{"({<"[place]}" {dice.choice(names)})'
            else:
                item = dice.choice(ATOMS)
            items.append(item + dice.choice(REPEATS[: 4 if item in ('""', "[]") else None]))
        return " ".join(items)

    def choice(depth):
        return " | ".join(sequence(depth) for _ in range(dice.randint(1, 3)))

    return "".join(f"{name} ::= {choice(0)} # note\r\n" for name in names)


@pytest.mark.parametrize("seed", range(4))
def test_random_grammars(gguf, seed):
    dice = random.Random(seed)
    assert sum(walk(gguf, random_rules(dice), dice, 5) for _ in range(12)) > 20


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_llama_cpps_own_grammars(gguf, file):
    dice = random.Random(1)
    assert sum(walk(gguf, file.read_text("utf-8"), dice, 25) for _ in range(3)) > 5


@pytest.mark.parametrize(
    ("rules", "good", "bad"),
    [
        ('root ::= ([0-9]+ gap "\\n")+\ngap ::= [ \\n]*', "1 \n\n2\n", "1 "),
        ('root ::= "(" root ")" | [a-z]+ "ing"', "((singing))", "((sin))"),
        ('root ::= t "+" root | t\nt ::= "(" root ")" | "1"', "(" * 60 + "1+1" + ")" * 60, "(1"),
        ('root ::= "a" | "b"\nroot ::= snake_case\nsnake_case ::= "c"', "c", "a"),
        ("\ufeffroot ::= [^\\x00-\\x7f]{2,3}", "\u732b\U0001f9a9", "\u732b"),
        ('root ::= "a"{0,3000} "b"', "a" * 3000 + "b", "a" * 3001 + "b"),
        ('root ::= ("a"?)* "b"', "aab", "aa"),
    ],
    ids=range(7),
)
def test_what_a_greedy_lexer_or_a_plain_stack_would_get_wrong(tiny, rules, good, bad):
    constraint = td.grammar.gbnf(rules)
    assert allows(tiny, constraint, good) and not allows(tiny, constraint, bad)


def test_requests_share_masks_only_where_their_states_are_the_same(tiny):
    """Each meets its calls in its own order, and some differ only in a caller further out."""
    rules = 'root ::= "(" item ")" | "[" item "]" | "{" root "}"\nitem ::= "a"+ | "<" item ">"'
    dice, tokens = random.Random(0), tiny.tokenizer.convert_tokens_to_ids(list("([{<a>}])"))
    for turn in range(30):
        # A comment makes it another grammar, which has no masks yet.
        texts = rules, f"{rules} # {turn}"
        shared, fresh = (td.grammar.gbnf(text).start(tiny, [2]) for text in texts)
        for _ in range(9):
            mask = fresh.mask([])
            assert (shared.mask([]) == mask).all()
            allowed = [token for token in tokens if mask[token // 32] >> token % 32 & 1]
            chosen = dice.sample(allowed, min(len(allowed), 1))
            shared.accept(chosen), fresh.accept(chosen)


def test_by_default_forced_text_has_the_tokenizers_tokens_and_special_tokens_match_no_text(tiny):
    def allowed(rules, **options):
        mask = td.grammar.gbnf(rules, **options).start(tiny, [2]).mask([])
        return set(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")))

    the, start = tiny.tokenizer.encode("The"), tiny.tokenizer.encode("<|im_start|>")
    assert (
        set(the) == allowed('root ::= "The end"') < allowed('root ::= "The end"', canonical=False)
    )
    assert set(start) <= allowed("root ::= .*", canonical=False) - allowed("root ::= .*")


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ('root ::= "a"\nb ::= c "x"\nc ::= "y"? b', "the rule [bc] is left-recursive"),
        ('root ::= "a" missing', "the rule missing is not defined"),
        ('root ::= "a"\nb ::= "\\q"', "unknown or unfinished escape in line 2"),
        ('root ::= "a', "closing quote"),
        ('root ::= "a"\n  | "b"', "a rule's name in line 2"),
        ('root ::= "a"{3,2}', "upper bound"),
        ('root ::= "a"{0,4000000}', "may hold 1048576"),
        ("root ::= <[5-2]>", "range of tokens"),
        ("root ::= <nothing>", "no token <nothing>"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_place(tiny, rules, words):
    with pytest.raises(ValueError, match=words):
        td.grammar.gbnf(rules).start(tiny, [2])

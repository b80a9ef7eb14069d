"""`export` and `restore`: a request gives the same wherever and whenever it is moved."""

import random
import zlib
from collections import Counter

import numpy as np
import pytest
import tokendraw as td
from engine.hosting import Host
from helpers import GREEDY, ROOT, hashed_row
from tools.scripted import ASK, TEMPLATES, Pieces
from tools.test_random_models import PIECES, STRINGS, TAGS, random_request

FIELDS = [
    {"mirostat": 2},
    {"mirostat": 1},
    {"adaptive_target": 0.3},
    {"dry_multiplier": 0.8, "dry_allowed_length": 1},
    {"repeat_penalty": 1.3, "frequency_penalty": 0.2, "penalty_window": 8},
    {"logit_bias": {97: -np.inf, 98: 2.5}, "banned_sequences": [[99, 100]]},
    {"top_p": 0.9, "xtc_probability": 0.5},
    {"loop_repeats": 3},
    {"min_tokens": 9, "stop_tokens": [10]},
    {"eos_tokens": []},
    {"reasoning_budget": 4, "reasoning_message": "!"},
]
GRAMMARS = [
    td.grammar.regex(r"[a-e ]{5,30}\."),
    td.grammar.json_schema({"type": "array", "items": {"type": "boolean"}, "minItems": 3}),
    td.grammar.gbnf('root ::= ("ab" [c-e])+ "."'),
    td.grammar.gbnf("root ::= [a-z]{9}", after="so", canonical=False),
    td.grammar.choice(["so so so", "ab ab", "\xe9\xe9"]),
    td.grammar.lark('start: "x" /[a-z]{4,9}/'),
]
SIZE = len(Pieces([*TAGS, *PIECES]))


class NoTokenTwice:
    """A constraint whose state only its host can make."""

    def __init__(self):
        self.last = []

    def start(self, model, end_tokens):
        return NoTokenTwice()

    def mask(self, ahead):
        return ~np.isin(np.arange(SIZE), [*self.last, *ahead][-1:])

    def forced(self):
        return []

    def accept(self, tokens):
        self.last += tokens


def tilt(tokens, logits):
    return logits + np.roll(np.linspace(0, 2, len(logits), dtype=np.float32), len(tokens))


def model_row(tokens):
    leaning = np.where(np.arange(SIZE) > 257, 4.0, 0).astype(np.float32)
    leaning[256:264] = [3, 0, *[5.5] * 6]
    return hashed_row(tokens, SIZE, 2, 1.5) + leaning


def any_request(dice):
    """Its arguments, its options, and those of them that are callbacks."""

    def sometimes(chance, **options):
        return options if dice.random() < chance else {}

    if dice.random() < 0.5:
        (prompt, settings, seed, _), options = random_request(dice)
    else:
        prompt, settings, seed = (
            dice.choice(["so a", "<think>a", ASK]),
            td.Settings(),
            dice.randrange(99),
        )
        options = sometimes(0.4, constraint=dice.choice(GRAMMARS)) | sometimes(0.3, reasoning=True)
        options |= sometimes(0.4, stop=["ab so", "None<"]) | sometimes(0.4, heal_prompt=True)
        options |= sometimes(0.5, banned_strings=[*dice.sample(STRINGS, 2), "so So", "ink> <t"])
        options |= sometimes(0.5, banned_strings_ignore_case=True)
    settings = settings.replace(**dice.choice(FIELDS))
    mode = dice.choice(["raw", "adjusted", "final"])
    options |= sometimes(0.6, logprobs=2, logprob_mode=mode, survivors=dice.random() < 0.3)
    options |= sometimes(0.3, cache_salt="key") | sometimes(0.3, prediction="so so ab</think>")
    callbacks = sometimes(0.2, processors=[tilt])
    if "constraint" not in options and "tools" not in options:
        callbacks |= sometimes(0.2, constraint=NoTokenTwice())
    return (prompt, settings, seed, dice.choice([12, 90])), options | callbacks, callbacks


def outcome(outputs):
    calls = {}
    for piece in (piece for output in outputs for piece in output.tool_calls):
        texts = calls.get(piece.index, ("", "", ""))
        new = piece.id, piece.name, piece.arguments
        calls[piece.index] = *map(str.__add__, texts, new), piece.complete
    reports = [report for output in outputs for report in output.logprobs]
    return (
        [token for output in outputs for token in output.tokens],
        [
            "".join(getattr(each, name) for each in outputs)
            for name in ("text", "reasoning", "content")
        ],
        [
            (each.logprob, each.top_tokens, each.top_logprobs, repr(each.survivors))
            for each in reports
        ],
        calls,
        (outputs[-1].finish_reason, outputs[-1].stop_string, repr(outputs[-1].error)),
    )


def random_draft(dice, coming):
    """A tree of the right tokens and of others, with siblings that may be alike."""
    tokens, parents, depths = [], [], [0]
    for node in range(dice.randrange(9)):
        parents.append(node - 1 if dice.random() < 0.6 else dice.randrange(-1, node))
        depths.append(depths[parents[-1] + 1] + 1)
        right = coming[depths[-1] - 1 :][:1] * (dice.random() < 0.8)
        tokens += right or [dice.randrange(SIZE)]
    probs = [dice.choice([0, 1, dice.random()]) for _ in tokens]
    return td.Draft(tokens, parents, dice.choice([None, probs]))


class DecodesOnly(Pieces):
    """Only its `decode` knows the text, since that tidies it."""

    def decode(self, tokens):
        return super().decode(tokens).replace("a", "A")


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "llama3", "mistral, with ids"])
def test_moved_requests_with_random_drafts_give_what_they_give_alone(name):
    dice, seen = random.Random(name), Counter()
    tokenizer = Pieces([*TAGS, *PIECES], TAGS[:3], TEMPLATES[name])
    for _ in range(25):
        host, jobs = Host(model_row, SIZE, tokenizer), {}
        for arguments, options, callbacks in (any_request(dice) for _ in range(4)):
            alone = Host(model_row, SIZE, tokenizer)
            original = alone.batch.add(*arguments, **options)
            alone.finish()
            jobs[host.batch.add(*arguments, **options)] = original, alone, callbacks, []
        while jobs:
            drafts = {
                request: random_draft(dice, job[0].tokens[len(request.tokens) :])
                for request, job in jobs.items()
                if dice.random() < 0.7
            }
            for output in host.step(dice.choice([0, 3, 20]), dice.random() < 0.5, drafts=drafts):
                original, alone, _, outputs = jobs[request := output.request]
                outputs.append(output)
                if output.finish_reason:
                    assert outcome(outputs) == outcome(alone.outputs[original])
                    assert request.tokens == original.tokens and request.seed == original.seed
                    stats = request.stats
                    assert stats.tokens == len(outcome(outputs)[0])
                    assert stats.reasoning_tokens == original.stats.reasoning_tokens
                    seen.update([output.finish_reason], host=stats.accepted["host"])
                    del jobs[request]
            if dice.random() < 0.4:
                old, host, moved = host.batch, Host(model_row, SIZE, tokenizer), {}
                for request, job in jobs.items():
                    new = host.batch.restore(state := old.export(request), **job[2])
                    assert (new.tokens, new.stats) == (request.tokens, request.stats)
                    assert host.batch.export(new) == state
                    stats = new.stats
                    seen["held"] += len(new.tokens) > stats.prompt_tokens + stats.tokens
                    moved[new] = job
                jobs = moved
    assert min(seen[key] for key in ("tool_calls", "stop", "length")) > 2
    assert seen["host"] > 200 and seen["held"] > 50


def begun(tokenizer=None, steps=5, **options):
    host = Host(model_row, SIZE, tokenizer)
    request = host.batch.add([97, 98], td.Settings(eos_tokens=[]), 1, 40, **options)
    for _ in range(steps):
        host.step()
    return host, request


def test_a_restored_request_feeds_everything_and_the_original_stays():
    host, request = begun()
    other = Host(model_row, SIZE)
    moved = other.batch.restore(host.batch.export(request))
    step = other.batch.propose()
    assert (step.keep, step.feed) == ([0], [request.tokens]) and len(request.tokens) == 7
    host.finish()
    other.finish(4)
    assert moved.tokens == request.tokens and len(moved.tokens) == 42
    with pytest.raises(ValueError, match="has finished"):
        host.batch.export(request)
    with pytest.raises(ValueError, match="of this batch"):
        host.batch.export(moved)


def test_a_tokenizer_that_only_decodes():
    tokenizer = DecodesOnly([*TAGS, *PIECES])
    (host, request), other = begun(tokenizer), Host(model_row, SIZE, tokenizer)
    moved = other.batch.restore(host.batch.export(request))
    host.finish()
    other.finish()
    assert outcome(other.outputs[moved]) == outcome(host.outputs[request][5:])


def test_the_end_tokens_and_the_salt_move_with_it_and_the_secret_does_not():
    first = td.Batch(8, eos_tokens=[3])
    state = first.export(first.add([1], GREEDY, cache_salt="a secret key"))
    assert b"secret" not in state
    drafter, script = td.Drafter(8), [1, 5, 6, 7, 4, 3]
    host = Host(lambda tokens: np.eye(8)[script[min(len(tokens), 5)]], 8, None, [5], drafter)
    moved = host.batch.restore(state)
    host.finish(4)
    assert moved.tokens == script
    assert drafter.start([5], cache_salt="a secret key").propose(1).tokens == [6]
    assert drafter.start([5]).propose(1).tokens != [6]


def test_a_state_that_does_not_fit_is_refused_by_name():
    tokenizer = Pieces([*TAGS, *PIECES])
    host, request = begun(tokenizer, processors=[tilt], constraint=[GRAMMARS[0], NoTokenTwice()])
    state, given = host.batch.export(request), {"processors": [tilt], "constraint": NoTokenTwice()}
    respelt = Pieces([*TAGS, *PIECES[::-1]])
    for batch, options, words in [
        (td.Batch(SIZE + 1, tokenizer), given, f"another vocabulary, of {SIZE} tokens"),
        (td.Batch(SIZE, respelt), given, "another vocabulary, whose tokens are spelt differently"),
        (td.Batch(SIZE), given, "it had a tokenizer"),
        (td.Batch(SIZE, tokenizer, context_length=7), given, "7 tokens do not fit the context"),
        (host.batch, given | {"processors": None}, "1 processors, which must be given again"),
        (host.batch, given | {"constraint": None}, "1 constraints"),
        (host.batch, given | {"constraint": GRAMMARS[1]}, "not made with the grammar"),
    ]:
        before = len(batch)
        with pytest.raises(ValueError, match=f"cannot be restored.*{words}"):
            batch.restore(state, **options)
        assert len(batch) == before
    again = host.batch.restore(state, constraint=[GRAMMARS[0], NoTokenTwice()], processors=[tilt])
    assert again.tokens == request.tokens
    with pytest.raises(TypeError, match="state must be bytes"):
        host.batch.restore(state.hex())


def test_a_damaged_state_is_refused_by_name():
    host, request = begun(Pieces([*TAGS, *PIECES]), banned_strings="so", logprobs=1)
    state, dice = host.batch.export(request), random.Random(0)
    for place in range(0, len(state), 7):
        flipped = state[:place] + bytes([state[place] ^ 4]) + state[place + 1 :]
        for damaged in (flipped, state[:place]):
            with pytest.raises(ValueError, match="damaged"):
                host.batch.restore(damaged)
    assert len(host.batch) == 1
    # With a right checksum, it is refused or it runs.
    for _ in range(500):
        forged = bytearray(state[:-4])
        forged[dice.randrange(8, len(forged))] = dice.choice([0, 1, 2, 255])
        try:
            host.batch.restore(forged + zlib.crc32(forged).to_bytes(4, "little"))
        except ValueError as error:
            assert "damaged" in str(error) or "restored" in str(error) or "version" in str(error)
    assert not any(isinstance(output.error, RuntimeError) for output in host.step(3))


def stored_request(host):
    """The fixture is this request after 14 steps."""
    options = random_request(random.Random(0))[1] | {"tool_choice": "required"}
    options |= {"banned_strings": ["so so"], "stop": ["None<"], "constraint": GRAMMARS[0]}
    options |= {"logprobs": 1, "cache_salt": "key", "prediction": "ab", "heal_prompt": True}
    settings = td.Settings(mirostat=2, logit_bias={122: -np.inf}, reasoning_budget=3)
    return host.batch.add(ASK, settings, 7, 120, **options)


def test_a_stored_request_of_version_1_goes_on():
    host = Host(model_row, SIZE, Pieces([*TAGS, *PIECES], TAGS[:3]))
    stored = host.batch.restore((ROOT / "tests/fixtures/request-v1.bin").read_bytes())
    assert stored.stats.steps == 14
    request = stored_request(host)
    host.finish()
    assert outcome(host.outputs[stored]) == outcome(host.outputs[request][14:])
    assert host.outputs[stored][-1].finish_reason == "tool_calls"

"""The controls in random combinations, against the loop by its definition."""

import random
from collections import Counter

import pytest
import tokendraw as td
from controls.toy import TOY, Plainly, favour_recent, keep_three, toy_model
from engine.models import NoRepeats
from engine.test_batch import Host

STAGES = [
    {"temperature": 0},
    {"temperature": 1.5},
    {"top_p": 0.9, "repeat_penalty": 1.1, "dry_multiplier": 0.3, "dry_breakers": []},
    {"mirostat": 2, "mirostat_tau": 2},
]
STRINGS = [
    "a",
    "ab",
    "bc",
    "cab",
    "b a",
    "aa",
    "B",
    "t>",
    "\xe9",
    "\xe9b",
    "\N{REPLACEMENT CHARACTER}",
]


def random_request(dice):
    def sometimes(value, odds=0.4):
        return value if dice.random() < odds else {}

    fields = dice.choice(STAGES) | sometimes({"eos_tokens": ()}, 0.7)
    options = {"logprobs": 2} | sometimes({"stop": dice.choice(["ca", "bb", "A "])}, 0.2)
    options |= sometimes({"banned_strings": dice.sample(STRINGS, dice.choice([1, 3, 7]))}, 0.8)
    options |= sometimes({"banned_strings_ignore_case": True})
    # It forces "abc". If that is banned, all the ways there are tried, which takes long.
    if not any(string.lower() in "abc" for string in options.get("banned_strings", ())):
        options |= sometimes({"constraint": NoRepeats()}, 0.5)
    options |= sometimes(
        {"processors": dice.sample([favour_recent, keep_three], dice.randint(1, 2))}, 0.3
    )
    options |= sometimes({"heal_prompt": True}, 0.3)
    prompt = [dice.randrange(1, 20) for _ in range(dice.randint(2, 6))]
    return (prompt, td.Settings(**fields), dice.randrange(1000), dice.choice([5, 30, 50])), options


def check(expected, tokens, text, reason, logprobs):
    assert (tokens, reason) == (expected.tokens, expected.finish_reason)
    assert logprobs == expected.reports
    assert reason == "error" or text == expected.text
    assert not any(string in expected.fold(text) for string in expected.banned)


def streamed(stream):
    chunks = []
    try:
        chunks.extend(stream)
    except td.LogitsError:
        assert stream.finish_reason == "error"
    assert all(len(chunk.tokens) == len(chunk.logprobs) for chunk in chunks)
    return (
        [token for chunk in chunks for token in chunk.tokens],
        "".join(chunk.text for chunk in chunks),
        stream.finish_reason,
        [report for chunk in chunks for report in chunk.logprobs],
    )


@pytest.mark.parametrize("seed", range(8))
def test_any_controls_give_one_text_however_it_is_run(seed):
    dice, seen = random.Random(seed), Counter()
    requests = [random_request(dice) for _ in range(20)]
    plain = [Plainly(*arguments, **options) for arguments, options in requests]

    # Alone, on each kind of backend and with each kind of draft.
    for (arguments, options), expected in zip(requests, plain, strict=True):
        model = toy_model(**dice.choice([{}, {"supports": "append"}, {"checkpoints": 4}]))
        for mode in ("off", dice.choice(["auto", "pool", "model", "ouroboros"])):
            stream = td.stream(model, *arguments, mode, toy_model(), width=5, **options)
            check(expected, *streamed(stream))
            seen["accepted"] += stream.stats.accepted.total()
        seen["banned"] += len(expected.bans)

    # Whole, and side by side in an engine.
    engine = td.Engine(toy_model(), 6)
    streams = [engine.stream(*arguments, width=3, **options) for arguments, options in requests]
    for ((prompt, *rest), options), expected in zip(requests[:4], plain, strict=False):
        (whole,) = engine.generate([prompt], *rest, **options)
        check(expected, whole.tokens, whole.text, whole.finish_reason, whole.logprobs)
    for stream, expected in zip(streams, plain, strict=True):
        check(expected, *streamed(stream))

    # In a host's batch.
    host = Host(td.Batch(24, TOY, [0], td.Drafter(24)))
    added = [host.batch.add(*arguments, **options) for arguments, options in requests]
    while len(host.batch):
        step = host.batch.propose(dice.choice([0, 20, 200]), dice.random() < 0.7)
        host.verify(step, threads=dice.choice([1, 2]))
    for request, expected in zip(added, plain, strict=True):
        text, reason = (
            "".join(host.joined(request, "text")),
            host.outputs[request][-1].finish_reason,
        )
        check(expected, host.joined(request), text, reason, host.joined(request, "logprobs"))
    assert seen["banned"] > 10 and seen["accepted"] > 50

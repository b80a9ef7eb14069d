"""The controls in random combinations, against the loop by its definition."""

import random
from collections import Counter

import numpy as np
import tokendraw as td
import torch
from controls.toy import TOY, Plainly, favour_recent, keep_three, toy_model
from engine.models import NoRepeats
from engine.test_batch import Host

STAGES = [
    {"temperature": 0},
    {"temperature": 1.5},
    {"top_p": 0.9, "repeat_penalty": 1.1, "dry_multiplier": 0.3, "dry_breakers": []},
    {"mirostat": 2, "mirostat_tau": 2},
    {"smoothing_factor": 0.2, "top_h": 0.9},
    {"temperature": 2, "tail_free": 0.95, "top_a": 0.1},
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
    budget = {"reasoning_budget": dice.choice([0, 2, 6]), "reasoning_start": "<t>"}
    closing = {"reasoning_end": "</t>", "reasoning_message": dice.choice(["", " /"])}
    fields |= sometimes(budget | closing, 0.6) | sometimes({"loop_repeats": dice.choice([2, 3])})
    options = {"logprobs": 2, "survivors": dice.random() < 0.3} | sometimes(
        {"stop": dice.choice(["ca", "bb", "A "])}, 0.2
    )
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
    # The loop by its definition has no way to hold the budget back while it heals.
    if options.get("heal_prompt") and "reasoning_budget" in fields:
        fields["reasoning_budget"] = 9
    prompt = [*prompt[:-1], *sometimes([12], 0.5), prompt[-1]]
    return (prompt, td.Settings(**fields), dice.randrange(1000), dice.choice([5, 30, 50])), options


def check(expected, tokens, text, reason, logprobs):
    assert (tokens, reason) == (expected.tokens, expected.finish_reason)
    for ours, theirs, survivors in zip(logprobs, expected.reports, expected.survivors, strict=True):
        assert (ours.top_tokens, ours.survivors) == (theirs.top_tokens, survivors)
        assert abs(ours.logprob - theirs.logprob) < 1e-4
    assert reason == "error" or text == expected.text
    free = expected.fold(expected.as_banned_strings_see(text))
    assert not any(string in free for string in expected.banned)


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


def test_any_controls_give_one_text_however_it_is_run():
    seen = sum(map(check_random_requests, range(8)), Counter())
    assert min(seen["banned"], seen["accepted"]) > 300
    assert min(seen[reason] for reason in ("stop", "length", "repetition", "error", "forced")) > 2


def check_random_requests(seed):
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
        seen[expected.finish_reason] += 1
        seen["forced"] += " /</t>" in expected.text

    # Whole, and side by side in an engine.
    engine = td.Engine(toy_model(), 6)
    streams = [engine.stream(*arguments, width=3, **options) for arguments, options in requests]
    for ((prompt, *rest), options), expected in zip(requests[:4], plain, strict=False):
        (whole,) = engine.generate([prompt], *rest, **options)
        check(expected, whole.tokens, whole.text, whole.finish_reason, whole.logprobs)
    for stream, expected in zip(streams, plain, strict=True):
        check(expected, *streamed(stream))

    # In a host's batch, whose rows are now and then on a device.
    host = Host(td.Batch(24, TOY, [0], td.Drafter(24)))
    added = [host.batch.add(*arguments, **options) for arguments, options in requests]
    while len(host.batch):
        step = host.batch.propose(dice.choice([0, 20, 200]), dice.random() < 0.7)
        rows = np.array(host.forward(step))
        rows = td.DeviceLogits(torch.from_numpy(rows)) if dice.random() < 0.3 else rows
        host.verify(step, rows, threads=dice.choice([1, 2]))
    for request, expected in zip(added, plain, strict=True):
        text, reason = (
            "".join(host.joined(request, "text")),
            host.outputs[request][-1].finish_reason,
        )
        check(expected, host.joined(request), text, reason, host.joined(request, "logprobs"))
    return seen

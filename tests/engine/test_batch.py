"""`Batch`, driven as a host drives it."""

import random
import threading
from collections import defaultdict

import numpy as np
import pytest
import tokendraw as td
from engine.models import Bytes, NoRepeats, guessable_row, plainly, random_request
from helpers import GREEDY


class Host:
    """Keeps each request's cache by the step's instructions alone."""

    def __init__(self, batch, row=guessable_row):
        self.batch, self.row = batch, row
        self.caches, self.outputs = defaultdict(list), defaultdict(list)

    def forward(self, step):
        rows = []
        for request, keep, feed, draft in zip(
            step.requests, step.keep, step.feed, step.drafts, strict=True
        ):
            assert keep <= len(self.caches[request])
            self.caches[request][keep:] = feed
            texts = [self.caches[request]]
            for token, parent in zip(draft.tokens, draft.parents, strict=True):
                texts.append([*texts[parent + 1], token])
            rows += map(self.row, texts)
        assert len(rows) == step.rows
        return rows

    def verify(self, step, rows=None, **options):
        outputs = self.batch.verify(step, self.forward(step) if rows is None else rows, **options)
        for output in outputs:
            draft = step.drafts[step.requests.index(output.request)]
            self.caches[output.request] += [draft.tokens[node] for node in output.path]
            self.outputs[output.request].append(output)
        return outputs

    def finish(self, *arguments):
        while len(self.batch):
            self.verify(self.batch.propose(*arguments))

    def joined(self, request, name="tokens"):
        return [item for output in self.outputs[request] for item in getattr(output, name)]


@pytest.mark.parametrize("seed", range(40))
def test_any_schedule_gives_each_request_its_own_text(seed):
    dice = random.Random(seed)
    batch = td.Batch(24, eos_tokens=[0], drafter=dice.choice([None, td.Drafter(24)]))
    host, expected, going, texts = Host(batch), {}, [], []
    while len(expected) < 14 or going:
        if len(expected) < 14 and dice.random() < 0.4:
            arguments, options = random_request(dice, texts)
            going.append(batch.add(*arguments, **options))
            expected[going[-1]] = plainly(*arguments, **options)
            texts.append(arguments[0] + expected[going[-1]][0])
        budget, tree = dice.choice([0, 3, 40]), dice.random() < 0.7
        some = dice.choice([None, dice.sample(going, len(going) // 2)])
        step = batch.propose(budget, tree, some)
        assert step.requests == (going if some is None else some)
        assert sum(map(len, step.drafts)) <= budget
        assert tree or all(
            draft == td.Draft(draft.tokens, None, draft.probs) for draft in step.drafts
        )
        rows = host.forward(step)
        if going and dice.random() < 0.05:
            batch.cancel(cancelled := going.pop(dice.randrange(len(going))))
            count = len(host.joined(cancelled))
            expected[cancelled] = [part[:count] for part in expected[cancelled]]
        if dice.random() < 0.9:
            rows = dice.choice([list, np.array])(rows) if rows else []
            times = dice.choice([None, 1 + len(rows) / 50])
            outputs = host.verify(step, rows, threads=dice.choice([1, 2]), seconds=times)
            going = [
                one
                for one in going
                if not any(o.request is one and o.finish_reason for o in outputs)
            ]
        assert len(batch) == len(going)
    for request, (tokens, reports) in expected.items():
        assert (host.joined(request), host.joined(request, "logprobs")) == (tokens, reports)


def test_one_budget_goes_to_the_likeliest_nodes_of_all():
    prompts = [[1, 2, 3, 4] * 3, [5, 6, 5, 7, 5, 6, 5], [9]]
    batch = td.Batch(24)
    for prompt in prompts:
        batch.add(prompt)
    alone = [td.Drafter(24).start(prompt).propose(20, tree=True) for prompt in prompts]
    drafts = batch.propose(20, tree=True).drafts
    assert drafts == [own.first(len(draft)) for own, draft in zip(alone, drafts, strict=True)]
    best = sorted(prob for draft in alone for prob in draft.probs)[-20:]
    assert sorted(prob for draft in drafts for prob in draft.probs) == best
    assert len(drafts[0]) > len(drafts[1]) > 0


def looping_host():
    host = Host(td.Batch(24), lambda text: 30.0 * (np.arange(24) == len(text) % 12))
    for _ in range(3):
        host.batch.add(list(range(12)) * 3, GREEDY, max_tokens=2000)
    return host


def test_given_costs_choose_the_budget():
    batch = looping_host().batch

    def nodes(cost):
        return batch.propose(30, costs=[cost(width) for width in range(31)]).rows - 3

    assert nodes(lambda width: 1) == 30 and nodes(lambda width: 3 + width) == 0
    assert nodes(lambda width: 1 if width <= 13 else 5) == 13


@pytest.mark.parametrize(("node_seconds", "least", "most"), [(0.001, 20, 30), (0.5, 0, 1)])
def test_reported_times_choose_the_budget(node_seconds, least, most):
    host, widths = looping_host(), []
    for _ in range(100):
        step = host.batch.propose(30)
        widths.append(step.rows - 3)
        host.verify(step, seconds=1 + node_seconds * widths[-1])
    assert least <= np.mean(widths[50:]) <= most


def test_text_and_stop_strings():
    said = "a\N{SNOWMAN}<e <end> z".encode()
    host = Host(
        td.Batch(256, Bytes(), [ord("z")]),
        lambda text: np.eye(256)[said[(len(text) - 1) % len(said)]],
    )
    add = host.batch.add
    requests = (
        add(">", GREEDY, stop=["<end>", "<ex"]),
        add(">", GREEDY),
        add(">", GREEDY, max_tokens=3),
    )
    host.finish(8)
    assert [
        ("".join(host.joined(request, "text")), last.finish_reason, last.stop_string)
        for request in requests
        for last in host.outputs[request][-1:]
    ] == [
        ("a\N{SNOWMAN}<e ", "stop", "<end>"),
        ("a\N{SNOWMAN}<e <end> ", "stop", None),
        ("a", "length", None),
    ]


@pytest.mark.parametrize("remembers", [True, False])
def test_only_a_given_drafter_carries_one_text_to_the_next(remembers):
    drafter = td.Drafter(24) if remembers else None
    host = Host(td.Batch(24, drafter=drafter), lambda text: np.eye(24)[len(text)])
    for budget in (0, 8):
        request = host.batch.add([0], GREEDY, max_tokens=20)
        host.finish(budget)
    assert (len(host.outputs[request]) < 8) == remembers
    host.batch.add([0], GREEDY)
    step = host.batch.propose()
    host.verify(step)
    host.batch.cancel(step.requests[0])
    assert not remembers or drafter.token_count == 40


class Failing(NoRepeats):
    def __init__(self, method, error=RuntimeError):
        self.method, self.error = method, error

    def start(self, model, eos_tokens):
        state = super().start(model, eos_tokens)
        working = getattr(state, self.method)

        def method(*arguments):
            if len(state.text) >= 3 and self.error:
                raise self.error("failed")
            return working(*arguments)

        setattr(state, self.method, method)
        return state


@pytest.mark.parametrize("threads", [1, 2])
def test_a_bad_row_or_a_callbacks_error_ends_its_own_request_only(threads):
    def row(text):
        return guessable_row(text) * (np.nan if text[0] == 9 and len(text) > 3 else 1)

    host, endless = Host(td.Batch(24), row), GREEDY.replace(eos_tokens=())
    good = host.batch.add([1], endless, 0, 12)
    bad = [host.batch.add([9], endless, 0, 12)]
    bad += [
        host.batch.add([1], endless, 0, 12, constraint=Failing(name))
        for name in ("mask", "forced", "accept")
    ]
    while len(host.batch):
        host.verify(host.batch.propose(4), threads=threads)
    assert host.joined(good) == plainly([1], endless, 0, 12)[0]
    lasts = [host.outputs[request][-1] for request in bad]
    assert [type(last.error) for last in lasts] == [td.LogitsError] + [RuntimeError] * 3
    assert {(last.finish_reason, len(last.tokens)) for last in lasts} == {("error", 0)}


def test_a_wrong_shape_or_an_interrupt_changes_nothing():
    host, endless = Host(td.Batch(24)), td.Settings(eos_tokens=())
    constraint = Failing("mask", KeyboardInterrupt)
    requests = [host.batch.add([1], endless, 0, 9, constraint=one) for one in (None, constraint)]
    for _ in range(3):
        host.verify(host.batch.propose())
    step = host.batch.propose(4)
    rows = np.array(host.forward(step))
    for error, logits in (
        (ValueError, rows[1:]),
        (ValueError, rows[:, 1:]),
        (ValueError, [*rows[:-1], rows[-1, 1:]]),
        (TypeError, rows.astype(int)),
        (KeyboardInterrupt, rows),
    ):
        with pytest.raises(error):
            host.batch.verify(step, logits)
    constraint.error = None
    host.verify(step, rows)
    host.finish()
    assert [host.joined(request) for request in requests] == [
        plainly([1], endless, 0, 9, one)[0] for one in (None, constraint)
    ]


def test_misuse_is_named():
    batch, other = td.Batch(24), td.Batch(24)
    request, foreign, gone = batch.add([1]), other.add([1]), batch.add([1])
    batch.cancel(gone)
    batch.cancel(gone)
    stale, step, row = batch.propose(), batch.propose(), np.zeros((1, 24))
    batch.verify(step, row)
    for error, message, call in (
        (ValueError, "verified", lambda: batch.verify(step, row)),
        (ValueError, "out of date", lambda: batch.verify(stale, row)),
        (ValueError, "another", lambda: batch.verify(other.propose(), row)),
        (ValueError, "another", lambda: batch.cancel(foreign)),
        (ValueError, "differ", lambda: batch.propose(requests=[request] * 2)),
        (ValueError, "cancelled", lambda: batch.propose(requests=[gone])),
        (ValueError, "max_nodes", lambda: batch.propose(2**16 + 1)),
        (ValueError, "costs", lambda: batch.propose(2, costs=[1, 1])),
        (ValueError, "seconds", lambda: batch.verify(batch.propose(), row, seconds=-1)),
        (TypeError, "'width'", lambda: batch.add([1], width=3)),
        (ValueError, "tokenizer", lambda: batch.add("text")),
        (ValueError, "prompt.*24", lambda: batch.add([24])),
        (ValueError, "vocab_size", lambda: td.Batch(0)),
        (ValueError, "eos_tokens", lambda: td.Batch(24, eos_tokens=[24])),
        (ValueError, "vocab_size", lambda: td.Batch(24, drafter=td.Drafter(23))),
    ):
        with pytest.raises(error, match=message):
            call()
    assert len(batch) == 1 and batch.propose().keep == [1]


def test_only_rows_that_pay_are_read_and_past_a_few_the_gil_is_released():
    class Lazy:
        def __len__(self):
            return step.rows

        def __getitem__(self, row):
            read.append(row)
            return np.eye(24)[23]

    batch, read = looping_host().batch, []
    step = batch.propose(30)
    batch.verify(step, Lazy())
    assert step.rows == 33 and read == [0, 11, 22]

    batch = td.Batch(2**20)
    for _ in range(64):
        batch.add([1], td.Settings(typical_p=0.9))
    step, rows = batch.propose(), np.broadcast_to(np.zeros(2**20, np.float32), (64, 2**20))
    thread = threading.Thread(target=batch.verify, args=(step, rows))
    thread.start()
    with pytest.raises(RuntimeError, match="in use"):
        while thread.is_alive():
            len(batch)
    thread.join()


@pytest.mark.parametrize(
    ("tokenizer", "arguments", "advice"),
    [
        (None, {"prompt": "a"}, "^there is no tokenizer, so prompt must be token ids"),
        (None, {"stop": "a"}, "^there is no tokenizer, so a request cannot have stop strings"),
        (None, {"constraint": td.grammar.regex("a")}, "^there is no tokenizer, .* a grammar"),
        (None, {"settings": td.Settings(dry_multiplier=0.8)}, "give a Batch .* a tokenizer"),
        (Bytes(), {"constraint": td.grammar.regex("a")}, "^a grammar needs an end token"),
    ],
)
def test_an_error_names_what_the_batch_lacks(tokenizer, arguments, advice):
    batch = td.Batch(256, tokenizer)
    with pytest.raises(ValueError, match=advice):
        batch.add(**{"prompt": [1]} | arguments)
    assert len(batch) == 0


def test_a_step_cannot_be_edited():
    batch = looping_host().batch
    step = batch.propose(9)
    for items in (step.requests, step.keep, step.feed, step.drafts, step.feed[0]):
        before = list(items)
        for edit in (
            lambda items: items.__setitem__(0, items[1]),
            lambda items: items.__delitem__(0),
            lambda items: items.append(0),
            lambda items: items.reverse(),
        ):
            with pytest.raises(TypeError, match="cannot be edited"):
                edit(items)
        longer = items
        longer += [0]
        assert items == before and longer == [*before, 0] and type(items[:]) is list


def test_the_end_token_is_the_tokenizers_unless_others_are_given():
    tokenizer = Bytes()
    tokenizer.eos_token_id = 3

    def reason(**options):
        batch = td.Batch(24, tokenizer, **options)
        batch.add([1], max_tokens=1)
        return batch.verify(batch.propose(), 99 * np.eye(24)[[3]])[0].finish_reason

    assert [reason(), reason(eos_tokens=[]), reason(eos_tokens=[4])] == ["stop", "length", "length"]

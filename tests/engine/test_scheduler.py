"""Who runs when: shares of the batch and of the prefill, and the bound on the queue."""

import asyncio

import numpy as np
import pytest
import tokendraw as td
from engine.models import Strict, guessable_row, plainly

ENDLESS = td.Settings(temperature=0.5, eos_tokens=())


def tokens_of(chunks):
    return [token for chunk in chunks for token in chunk.tokens]


@pytest.mark.parametrize("cache_tokens", [None, 700])
@pytest.mark.parametrize("salts", [(None, None), ("a", "b")])
def test_a_short_request_does_not_wait_for_a_call_of_many(salts, cache_tokens):
    model = Strict(4, cache_tokens)
    engine = td.Engine(model, 4, "off")
    many = engine.streams([[1]] * 128, ENDLESS, range(128), 300, cache_salt=salts[0])
    first = [next(many[0]) for _ in range(5)]
    before = len(model.passes)
    [short] = engine.generate([[2]], ENDLESS, 0, 3, cache_salt=salts[1])
    assert len(model.passes) - before == 3 and short.tokens == plainly([2], ENDLESS, 0, 3)[0]
    texts = [tokens_of([*first, *many[0]]), *map(tokens_of, many[1:5])]
    assert texts == [plainly([1], ENDLESS, seed, 300)[0] for seed in range(5)]


def test_a_salt_with_many_calls_gets_no_more_places_than_one_with_few():
    model = Strict(4)
    engine = td.Engine(model, 4, "off")
    flood = [engine.stream([1, seed % 24], ENDLESS, seed, 99, cache_salt="a") for seed in range(50)]
    next(flood[0])
    results = engine.generate([[2], [3], [4], [5]], ENDLESS, 0, 5, cache_salt="b")
    assert len(model.passes) == 1 + 2 * 5 and [len(each.tokens) for each in results] == [5] * 4


def test_a_call_of_many_is_not_starved_by_a_flood_of_streams():
    model = Strict(2)
    engine = td.Engine(model, 2, "off")
    flood = [engine.stream([1, seed % 24], ENDLESS, seed, 4) for seed in range(6)]
    many = engine.streams([[2], [3]], ENDLESS, 0, 4)
    flood += [engine.stream([4, seed % 24], ENDLESS, seed, 4) for seed in range(20)]
    assert len(tokens_of(many[0])) == 4 and len(model.passes) == 4 * 4


def test_calls_share_the_prefill():
    model = Strict()
    model.row = lambda text: guessable_row(text[-3:])
    engine = td.Engine(model, speculate="off")
    long = engine.stream([1] * 100_000, ENDLESS)
    for prompt in ([2] * 30, [3] * 600):
        engine.generate([prompt], ENDLESS, 0, 1)
    assert [[len(feed.tokens) for feed in feeds] for feeds in model.passes] == [
        [482, 30],
        [256, 256],
        [256, 256],
        [424, 88],
    ]
    long.close()


def test_past_max_waiting_a_stream_is_refused_until_there_is_room():
    engine = td.Engine(Strict(), 1, max_waiting=3)
    streams = [engine.stream([token], ENDLESS, 0, 9) for token in (1, 2, 3)]
    with pytest.raises(td.QueueFull, match="max_waiting of 3"):
        engine.stream([4])
    first = next(streams[0])
    with pytest.raises(td.QueueFull):
        engine.streams([[4], [5]])
    streams.pop().close()
    streams += engine.streams([[4], [5]], ENDLESS, [0, 0], 9)
    results = engine.generate([[6]] * 20, ENDLESS, [0] * 20, 9)
    texts = [tokens_of([first, *streams[0]]), *map(tokens_of, streams[1:]), results[-1].tokens]
    assert texts == [plainly([token], ENDLESS, 0, 9)[0] for token in (1, 2, 4, 5, 6)]


@pytest.mark.parametrize("bad", [0, -1, 1.5])
def test_a_bad_max_waiting_is_refused(bad):
    with pytest.raises((TypeError, ValueError), match="max_waiting"):
        td.Engine(Strict(), max_waiting=bad)


def test_a_pass_wakes_only_the_tasks_that_have_output(monkeypatch):
    engine, waits, wrap = td.Engine(Strict(), 2, "off"), [], asyncio.wrap_future
    monkeypatch.setattr(asyncio, "wrap_future", lambda future: waits.append(0) or wrap(future))

    async def read(seed):
        return tokens_of([chunk async for chunk in engine.stream([1], ENDLESS, seed, 5)])

    async def main():
        return await asyncio.gather(*map(read, range(100)))

    assert asyncio.run(main()) == [plainly([1], ENDLESS, seed, 5)[0] for seed in range(100)]
    assert len(waits) <= 100 * 5


def test_a_task_wakes_when_another_closes_its_waiting_stream():
    engine = td.Engine(Strict(), 1, "off")
    running, waiting = (engine.stream([token], ENDLESS, 0, 10**6) for token in (1, 2))

    async def main():
        read = asyncio.ensure_future(anext(waiting, "closed"))
        await anext(running)
        waiting.close()
        return await read

    assert asyncio.run(main()) == "closed"


def test_each_prompt_can_have_its_own_constraint():
    class Only:
        def __init__(self, *tokens):
            self.allowed = [token in tokens for token in range(24)]

        def start(self, model, eos_tokens):
            return self

        def mask(self, ahead):
            return np.array(self.allowed)

        def forced(self):
            return []

        def accept(self, tokens):
            pass

    engine, prompts = td.Engine(Strict()), [[1], [2], [3]]
    each = [Only(4), [Only(5, 6), Only(6, 7)], None]
    results = engine.generate(prompts, ENDLESS, 0, 9, constraints=each, constraint=Only(4, 6, 8))
    assert [set(result.tokens) for result in results[:2]] == [{4}, {6}]
    assert set(results[2].tokens) <= {4, 6, 8}
    for error, message, options in (
        (ValueError, "unclear", {"constraint": [Only(4), Only(5), Only(6)]}),
        (ValueError, "constraints.*3 prompts", {"constraints": [Only(4)]}),
        (TypeError, "one item for each", {"constraints": Only(4)}),
    ):
        with pytest.raises(error, match=message):
            engine.generate(prompts, **options)

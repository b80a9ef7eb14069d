"""A host's own drafts, and predicted outputs."""

import gc
import random
import weakref

import numpy as np
import pytest
import tokendraw as td
from engine.hosting import Host
from helpers import GREEDY, hashed_row, scripted_model

V = 3000
NOVEL = random.Random(0).sample(range(1, V), 2000)


def reciting(text, **options):
    def row(tokens):
        logits = np.zeros(V, np.float32)
        logits[text[min(len(tokens), len(text) - 1)]] = 30
        return logits

    return Host(row, V, **options)


def recite(host, text, head, nodes=8, **options):
    request = host.batch.add(text[:1], GREEDY, 0, len(text) - 1, **options)
    while len(host.batch):
        host.step(nodes, True, drafts={request: head(len(request.tokens))})
    assert request.tokens == text
    return request.stats


def test_a_right_head_is_followed_and_counted():
    stats = recite(reciting(NOVEL), NOVEL[:401], lambda place: NOVEL[place : place + 3])
    assert (stats.steps, stats.tokens, stats.prompt_tokens) == (100, 400, 1)
    assert stats.accepted == {"host": 300} and stats.drafted["host"] == 300


def test_our_sources_go_on_where_the_head_ends():
    batch = td.Batch(V)
    request = batch.add([*NOVEL[:30], *NOVEL[:30], 0])
    (draft,) = batch.propose(5, drafts={request: NOVEL[10:12]}).drafts
    assert draft.tokens == NOVEL[10:15] and draft._sources == ["host"] * 2 + ["request"] * 3
    assert draft.probs == sorted(draft.probs, reverse=True)


def test_a_useless_head_loses_its_nodes_however_sure_it_is():
    def head(place):
        return td.Draft([0, 0, 0], None, [0.99, 0.98, 0.97])

    host = reciting(text := NOVEL[:40] * 20)
    alone = recite(host, text, lambda _: [], 3).steps
    assert recite(host, text, head, 3).steps < 1.05 * alone


@pytest.mark.parametrize("is_honest", [True, False])
def test_the_batch_learns_what_probs_mean_for_each_salt(is_honest):
    def head(place):
        is_right = place % 3 > 0
        return td.Draft([NOVEL[place] * is_right], None, [0.8 if is_right == is_honest else 0.3])

    host = reciting(NOVEL)
    recite(host, NOVEL[:1500], head, 1)

    def chance(claim, **options):
        request = host.batch.add([0], **options)
        drafts = {request: td.Draft([7], None, [claim])}
        (draft,) = host.batch.propose(2, True, [request], drafts=drafts).drafts
        return draft.probs[draft.tokens.index(7)]

    high, low = (chance(claim) for claim in (0.8, 0.3)[:: 1 if is_honest else -1])
    assert high > 0.7 and low < 0.3
    assert chance(0.8, cache_salt="other") == pytest.approx(0.8, abs=0.1)


def test_heads_share_one_budget_and_a_chain_takes_the_best_branch():
    batch = td.Batch(V)
    sure, unsure = batch.add([1]), batch.add([2])
    drafts = {
        sure: td.Draft([5, 6, 7, 6, 8], [-1, -1, 1, -1, 2], [0.05, 0.9, 0.8, 0.9, 0.7]),
        unsure: td.Draft([9, 10], None, [0.2, 0.1]),
    }
    for tree in (False, True):
        step = batch.propose(3, tree, drafts=drafts)
        assert [(draft.tokens, draft.parents) for draft in step.drafts] == [
            ([6, 7, 8], [-1, 0, 1]),
            ([], []),
        ]


def test_a_malformed_draft_is_an_error_that_changes_nothing():
    batch, other = td.Batch(V), td.Batch(V)
    request, absent, gone = (batch.add([1, 2, 1]) for _ in range(3))
    batch.cancel(gone)
    before = batch.export(request), batch.propose(4, requests=[request]).drafts
    for drafts, error, words in [
        ({request: [V]}, ValueError, "ids below 3000"),
        ({request: [-1]}, ValueError, "token id"),
        ({request: [1] * 1025}, ValueError, "1024 nodes"),
        ({request: "ab"}, TypeError, "draft"),
        ({request: None}, TypeError, "draft"),
        ({absent: [1]}, ValueError, "not in this step"),
        ({gone: [1]}, ValueError, "not in this step"),
        ({other.add([1]): [1]}, ValueError, "of this batch"),
        ({0: [1]}, TypeError, "key of drafts"),
        ([td.Draft([1])], TypeError, "dict"),
    ]:
        with pytest.raises(error, match=words):
            batch.propose(4, requests=[request], drafts=drafts)
    assert (batch.export(request), batch.propose(4, requests=[request]).drafts) == before


def test_a_head_that_draws_with_the_requests_sampler_agrees_far_more_often():
    def accepted(sampler_of):
        host = Host(lambda tokens: hashed_row(tokens, V, spread=1), V)
        request = host.batch.add([0], td.Settings(repeat_penalty=1.2), 5, 200)
        while len(host.batch):
            row = host.row(request.tokens) + hashed_row([*request.tokens, 1], V, spread=0.2)
            host.step(1, drafts={request: [sampler_of(request).sample(row)]})
        return request.tokens, request.stats.accepted["host"]

    own, other = accepted(td.Request.sampler), accepted(lambda each: each.sampler().fork(1))
    assert own[0] == other[0] and own[1] > 70 and other[1] < 5


def test_a_request_outlasts_its_batch_and_does_not_keep_it():
    batch = td.Batch(V)
    request, native = batch.add([4, 5], td.Settings(top_k=3), 9), weakref.ref(batch._native)
    sampler = request.sampler()
    assert (sampler.settings.top_k, sampler.seed, sampler.position) == (3, 9, 2)
    gc.disable()
    del batch
    gc.enable()
    assert native() is None and request.tokens == [4, 5] and request.stats.steps == 0
    with pytest.raises(ValueError, match="no sampler"):
        request.sampler()


FILE = [token % 40 + 1 for token in NOVEL[:600]]
EDITS = {
    "none": FILE,
    "an insertion": FILE[:200] + NOVEL[700:720] + FILE[200:],
    "a deletion": FILE[:200] + FILE[207:],
    "a long deletion": FILE[:100] + FILE[500:],
    "a change": FILE[:200] + NOVEL[700:703] + FILE[203:],
    "a moved block": FILE[300:] + FILE[:300],
    "words before it": NOVEL[700:710] + FILE,
}


@pytest.mark.parametrize("tree", [True, False])
@pytest.mark.parametrize("edit", EDITS)
def test_a_prediction_finds_its_place_again(edit, tree):
    host, answer = reciting([0, *EDITS[edit]]), EDITS[edit]
    request = host.batch.add([0], GREEDY, 0, len(answer), prediction=FILE)
    host.finish(9, tree)
    new, stats = len(set(answer) - set(FILE)), request.stats
    assert request.tokens[1:] == answer and stats.steps <= (len(answer) - new) / 10 + new + 9
    assert stats.accepted["prediction"] > 0.8 * len(answer)


def test_only_its_own_request_drafts_from_a_prediction():
    host = reciting(NOVEL, drafter=td.Drafter(V))
    requests = [
        host.batch.add(NOVEL[:1], GREEDY, 0, 1 + n, prediction=NOVEL[1:50] * n) for n in (1, 0)
    ]
    host.finish(8)
    later = host.batch.add(NOVEL[:1], GREEDY, 0, 40)
    host.finish(8)
    assert [each.stats.drafted["prediction"] for each in (*requests, later)] == [1, 0, 0]
    assert later.stats.steps > 35


@pytest.mark.parametrize("mode", ["auto", "pool", "model", "ouroboros"])
def test_every_mode_drafts_from_a_prediction(mode):
    model = scripted_model(lambda tokens: NOVEL[len(tokens)], V)
    draft = scripted_model(lambda _: 0, V)
    options = {"prediction": np.array(NOVEL[1:200]), "costs": [1, 1.01]}
    result = td.generate(model, [0], GREEDY, 0, 199, mode, draft, **options)
    assert result.tokens == NOVEL[1:200] and result.stats.steps < 20


def test_an_engine_takes_a_prediction_for_each_prompt():
    engine = td.Engine(scripted_model(lambda tokens: NOVEL[len(tokens)], V), costs=[1, 1.01])
    for given, expected in ((NOVEL[1:30], [True, True]), ([None, NOVEL[1:30]], [False, True])):
        results = engine.generate([[1], [2]], GREEDY, 0, 29, prediction=given)
        assert [each.stats.accepted["prediction"] > 20 for each in results] == expected
    with pytest.raises(ValueError, match="one for each of the 2 prompts"):
        engine.generate([[1], [2]], prediction=[[1]])


def test_predictions_in_bodies_and_bad_ones():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    for given, read in [
        ({"type": "content", "content": "ab"}, "ab"),
        ({"type": "content", "content": parts}, "ab"),
        ("ab", "ab"),
        ([1, 2], [1, 2]),
    ]:
        parsed = td.parse_request({"prediction": given}, "openai")
        assert parsed.arguments["prediction"] == read and not parsed.unread
    for bad in ({"type": "diff", "content": "a"}, {"type": "content"}, 3, [{}], [1, "a"]):
        with pytest.raises(td.RequestError, match="prediction") as caught:
            td.parse_request({"prediction": bad}, "openai")
        assert caught.value.param == "prediction"
    batch = td.Batch(V)
    for bad, words in (([V], "below 3000"), ("a", "no tokenizer"), ([1] * (2**20 + 1), "may hold")):
        with pytest.raises(ValueError, match=words):
            batch.add([1], prediction=bad)
    assert not len(batch)

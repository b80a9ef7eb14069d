"""Mirostat and the adaptive target, step by step beside llama.cpp itself."""

import ctypes

import llama_cpp
import numpy as np
import pytest
import tokendraw as td
from helpers import hashed_row, probs, sampler

V = 400
PEERS = {
    "mirostat 1": (
        {"mirostat": 1, "mirostat_tau": 3},
        lambda: llama_cpp.llama_sampler_init_mirostat(V, 1, 3, 0.1, 100),
    ),
    "mirostat 2": (
        {"mirostat": 2, "mirostat_tau": 3},
        lambda: llama_cpp.llama_sampler_init_mirostat_v2(1, 3, 0.1),
    ),
    "adaptive": (
        {"adaptive_target": 0.3},
        lambda: llama_cpp.llama_sampler_init_adaptive_p(0.3, 0.9, 1),
    ),
}


@pytest.mark.parametrize("name", PEERS)
def test_the_distribution_follows_llamacpp(name):
    settings, make_peer = PEERS[name]
    ours, peer = sampler(**settings), make_peer()
    for step in range(300):
        logits = hashed_row([step], V, spread=2.5)
        data = np.zeros(V, [("id", "i4"), ("logit", "f4"), ("p", "f4")])
        data["id"], data["logit"] = np.arange(V), logits
        array = llama_cpp.llama_token_data_array(
            data.ctypes.data_as(llama_cpp.llama_token_data_p), V, -1, False
        )
        llama_cpp.llama_sampler_apply(peer, ctypes.byref(array))
        theirs, token = data[: array.size], int(data["id"][array.selected])
        llama_cpp.llama_sampler_accept(peer, token)
        assert probs(ours.distribution(logits)) == pytest.approx(
            dict(zip(theirs["id"].tolist(), theirs["p"].tolist(), strict=True)), abs=2e-5
        )
        # A token that its draft thought so unlikely is always accepted, and moves the state by p.
        unlikely = td.Distribution([token, V], [1e-15, 1])
        assert ours.verify([logits] * 2, [token], [unlikely], max_tokens=1).tokens == [token]
    llama_cpp.llama_sampler_free(peer)


@pytest.mark.parametrize("name", PEERS)
def test_only_a_drawn_token_moves_the_state(name):
    subject, logits = sampler(**PEERS[name][0]), hashed_row([0], V)
    before = subject.distribution(logits)
    subject.accept([1, 2, 3])
    assert subject.distribution(logits) == before
    for _ in range(20):
        subject.sample(logits)
    assert subject.distribution(logits) != before
    subject.rewind(20)
    assert subject.distribution(logits) == before


@pytest.mark.parametrize("rule", ["rejection", "block"])
@pytest.mark.parametrize("name", PEERS)
def test_a_resampled_token_moves_the_state_by_p(name, rule):
    logits, wrong = hashed_row([0], V, spread=1), td.Distribution([V], [1])
    rejecting, accepting = sampler(**PEERS[name][0]), sampler(**PEERS[name][0])
    for _ in range(30):
        (token,) = rejecting.verify([logits] * 2, [V], [wrong], rule).tokens
        accepting.verify(
            [logits] * 2, [token], [td.Distribution([token, V], [1e-15, 1])], max_tokens=1
        )
        assert rejecting.distribution(logits) == accepting.distribution(logits)

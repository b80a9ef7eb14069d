"""Several sequences in one backend, and `check_backend` against backends with a planted fault."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import tiny_models
import tokendraw as td
import torch
from helpers import hashed_row, hashing_model
from tokendraw.backends._function import FunctionBackend
from tokendraw.backends._protocol import Feed, is_batched
from tokendraw.testing import check_backend
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


def chain(sequence, tokens, wanted=None):
    wanted = [len(tokens) - 1] if wanted is None else wanted
    return Feed(sequence, list(tokens), list(range(-1, len(tokens) - 1)), wanted)


def fill(backend, texts):
    for sequence in range(backend.max_sequences):
        backend.truncate_sequence(sequence, 0)
    backend.forward_batch([chain(sequence, text, []) for sequence, text in texts.items()])
    for sequence, text in texts.items():
        assert backend.keep_path(sequence, range(len(text))) == len(text)


def assert_holds(backend, texts, reference):
    rows = backend.forward_batch([chain(sequence, [9]) for sequence in texts])
    expected = [torch.as_tensor(reference([*text, 9])).detach() for text in texts.values()]
    np.testing.assert_allclose(np.array(rows), np.array(expected), atol=5e-3)


@pytest.fixture(params=["function", "transformers", "gguf"])
def pair(request):
    """A backend of its own, and its reference."""
    if request.param == "function":
        return hashing_model(), hashed_row
    if request.param == "gguf":
        backend = td.load(request.getfixturevalue("gguf_path"), check=False)
        return backend, tiny_models.uncached(request.getfixturevalue("tiny").model)
    model = tiny_models.build("llama")
    return td.backends.from_transformers(model), tiny_models.uncached(model)


def test_all_64_sequences_run_in_one_pass(pair):
    backend, reference = pair
    assert is_batched(backend) and backend.max_sequences == 64
    texts = {sequence: [sequence % 24] * (1 + sequence // 24) for sequence in range(63, -1, -1)}
    fill(backend, texts)
    assert_holds(backend, texts, reference)


def test_misuse_changes_no_sequence(pair):
    backend, reference = pair
    texts = {0: [3, 4], 5: [6, 7, 8]}
    fill(backend, texts)
    for message, bad in {
        "one or more": lambda: backend.forward_batch([]),
        "each once": lambda: backend.forward_batch([chain(5, [1]), chain(5, [2])]),
        "from 0 to 63, got 64": lambda: backend.forward_batch([chain(0, [1]), chain(64, [1])]),
        "ids below": lambda: backend.forward_batch([chain(5, [1]), chain(0, [10**6])]),
        "lead down": lambda: backend.keep_path(5, [0]),
        "got -1": lambda: backend.truncate_sequence(-1, 0),
        "the 3 cached tokens": lambda: backend.copy_prefix(5, 0, 4),
        "two sequences": lambda: backend.copy_prefix(5, 5, 1),
    }.items():
        with pytest.raises(ValueError, match=message):
            bad()
    assert_holds(backend, texts, reference)


def test_wide_trees_on_several_sequences_with_rows_in_any_order(pair):
    backend, reference = pair
    texts = {sequence: [3, sequence] for sequence in range(4)}
    fill(backend, texts)
    tokens = [node % 23 for node in range(70)]
    widths = dict(enumerate([40, 70, 40, 2]))
    feeds = [Feed(key, tokens[:n], [-1] * n, [n - 1, 0, n - 1]) for key, n in widths.items()]
    rows = np.array(backend.forward_batch(feeds))
    wanted = [[*texts[feed.sequence], tokens[node]] for feed in feeds for node in feed.wanted]
    expected = [torch.as_tensor(reference(text)).detach() for text in wanted]
    np.testing.assert_allclose(rows, np.array(expected), atol=5e-3)
    for sequence, width in widths.items():
        backend.keep_path(sequence, [width // 2])
        texts[sequence].append(tokens[width // 2])
    assert_holds(backend, texts, reference)


def test_a_model_that_cannot_roll_back_says_how_far_it_got():
    model = tiny_models.build("mamba")
    function = hashing_model()
    function.supports = "append"
    for backend, reference in (
        (td.backends.from_transformers(model), tiny_models.uncached(model)),
        (function, hashed_row),
    ):
        assert not backend.can_branch and not backend.can_roll_back
        fill(backend, {0: [3, 4, 5], 1: [6], 3: [7, 8]})
        with pytest.raises(ValueError, match="cannot roll back"):
            backend.truncate(2)
        assert [backend.copy_prefix(0, 1, 2), backend.copy_prefix(0, 2, 3)] == [0, 3]
        assert backend.truncate_sequence(3, 1) == 0
        assert_holds(backend, {0: [3, 4, 5], 1: [], 2: [3, 4, 5], 3: []}, reference)


def test_the_function_backend_pickles_and_copies_with_all_its_sequences():
    backend, texts = td.backends.from_function(hashed_row, 24), {0: [1], 7: [2, 3]}
    fill(backend, texts)
    for twin in (pickle.loads(pickle.dumps(backend)), copy.deepcopy(backend)):
        assert_holds(twin, texts, hashed_row)
        twin.truncate_sequence(7, 0)
    assert_holds(backend, texts, hashed_row)


def watched(model):
    calls = []
    model.register_forward_pre_hook(
        lambda _, __, inputs: calls.append(inputs["input_ids"].shape), with_kwargs=True
    )
    return calls


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2"])
def test_transformers_packs_a_pass_in_one_row_and_leaves_the_model_alone(kind):
    model = tiny_models.build(kind)
    config, calls = model.config.to_dict(), watched(model)
    fill(td.backends.from_transformers(model), {0: [3, 4, 5], 1: [6], 2: [7, 8]})
    assert calls == [(1, 6)]
    assert model.config.to_dict() == config and model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("quirk", ["reads its mask", "changes its keys", "attends twice"])
def test_a_model_that_cannot_be_packed_takes_a_call_for_each_sequence(quirk, monkeypatch):
    usual = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def attention(module, query, key, value, mask, **options):
        if module.layer_idx == 1 and quirk == "reads its mask" and mask is not None:
            mask = mask.clone()
        if module.layer_idx == 1 and quirk == "changes its keys":
            key = key * 2
        if module.layer_idx == 1 and quirk == "attends twice":
            query = usual(module, query, key, value, mask, **options)[0].transpose(1, 2)
        return usual(module, query, key, value, mask, **options)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", attention)
    model, texts = tiny_models.build("llama"), {0: [3, 4, 5], 1: [6]}
    backend = td.backends.from_transformers(model)
    fill(backend, texts)
    assert_holds(backend, texts, tiny_models.uncached(model))
    calls = watched(model)
    fill(backend, texts)
    assert calls == [(1, 3), (1, 1)]


def test_an_interrupted_transformers_pass_leaves_other_sequences_intact():
    model = tiny_models.build("llama")
    backend = td.backends.from_transformers(model)
    fill(backend, {0: [3, 4], 1: [5], 2: [6, 7]})

    def interrupt(*_):
        hook.remove()
        raise KeyboardInterrupt

    hook = model.model.layers[1].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        backend.forward_batch([chain(0, [8]), chain(1, [8])])
    assert [backend.truncate_sequence(0, 0), backend.truncate_sequence(1, 1)] == [0, 1]
    assert_holds(backend, {0: [], 1: [5], 2: [6, 7]}, tiny_models.uncached(model))


def test_truncating_to_0_frees_a_transformers_cache_at_once():
    backend = td.backends.from_transformers(tiny_models.build("llama"))
    gc.disable()
    try:
        fill(backend, {0: [3, 4], 1: [5]})
        keys = weakref.ref(backend._caches[1]._short.layers[1].buffers[0])
        backend.truncate_sequence(1, 0)
        assert keys() is None
    finally:
        gc.enable()


def test_a_gguf_cache_is_shared_up_to_its_size(gguf_path, tiny):
    with pytest.raises(ValueError, match="cache_tokens must be at least"):
        td.load(gguf_path, context_length=64, cache_tokens=63, check=False)
    assert td.load(gguf_path, context_length=64, check=False).cache_tokens == 64
    backend = td.load(gguf_path, context_length=400, cache_tokens=1200, check=False)
    texts = {sequence: list(range(sequence, sequence + 399)) for sequence in range(3)}
    fill(backend, texts)
    with pytest.raises(ValueError, match="1201 tokens do not fit the cache of 1200"):
        backend.forward_batch([chain(3, [1, 2, 3, 4])])
    assert_holds(backend, texts, tiny_models.uncached(tiny.model))


def test_a_failed_decode_leaves_other_sequences_intact(gguf_path, tiny):
    backend = td.load(gguf_path, context_length=256, check=False)
    fill(backend, {0: [3, 4, 5], 1: [6, 7]})
    backend.copy_prefix(0, 2, 2)
    # With the check of room out of the way, llama.cpp runs out of cells in its second call.
    backend.cache_tokens, failing = None, range(2, 8)
    with pytest.raises(RuntimeError, match="KV cache is full"):
        backend.forward_batch([chain(sequence, range(200)) for sequence in failing])
    for sequence in failing:
        backend.truncate_sequence(sequence, 0)
    assert_holds(backend, {0: [3, 4, 5], 1: [6, 7], 2: []}, tiny_models.uncached(tiny.model))


class SortsFeeds(FunctionBackend):
    def forward_batch(self, feeds):
        return super().forward_batch(sorted(feeds))


class LeaksBetweenFeeds(FunctionBackend):
    def _run(self, feeds):
        first = self._texts[feeds[0].sequence].tokens
        for feed in feeds[1:]:
            self._texts[feed.sequence].tokens[:1] = first[:1]
        return super()._run(feeds)


class CopiesByReference(FunctionBackend):
    def copy_prefix(self, source, target, length):
        super().copy_prefix(source, target, length)
        if length == len(self._texts[source].tokens):
            self._texts[target].tokens = self._texts[source].tokens
        return length


class CopiesOntoTheTarget(FunctionBackend):
    def copy_prefix(self, source, target, length):
        self._texts[target].tokens[:length] = self._texts[source].tokens[:length]
        return length


class OverstatesACopy(FunctionBackend):
    def copy_prefix(self, source, target, length):
        super().copy_prefix(source, target, length // 2)
        return length


class OverstatesACut(FunctionBackend):
    def truncate_sequence(self, sequence, length):
        super().truncate_sequence(sequence, 0 if sequence else length)
        return length


class CutsEverySequence(FunctionBackend):
    def _cut(self, sequence, length):
        for text in self._texts.values():
            del text.tokens[length:]


class ReturnsNoLength(FunctionBackend):
    def keep_path(self, sequence, path):
        super().keep_path(sequence, path)


class HasFewerSequences(FunctionBackend):
    def _text_of(self, sequence):
        return super()._text_of(min(sequence, 31))


class WrongPast128(FunctionBackend):
    def _row(self, text, node):
        return super()._row(text, node) * (1 + (len(text.tokens) > 128))


class WrongTreesPastAWindow(FunctionBackend):
    def _row(self, text, node):
        branches = text.depths[-1] < len(text.nodes) - 1
        return super()._row(text, node) * (1 + (branches and len(text.tokens) > 64))


class WrongPast64Leaves(FunctionBackend):
    def _row(self, text, node):
        return super()._row(text, node % 64 if text.depths[-1] < 8 else node)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "kind",
    [
        SortsFeeds,
        LeaksBetweenFeeds,
        CopiesByReference,
        CopiesOntoTheTarget,
        OverstatesACopy,
        OverstatesACut,
        CutsEverySequence,
        ReturnsNoLength,
        HasFewerSequences,
        WrongPast128,
        WrongTreesPastAWindow,
        WrongPast64Leaves,
    ],
)
def test_check_backend_finds_a_planted_fault(kind, seed):
    with pytest.raises(AssertionError):
        check_backend(kind(hashed_row, 24, [], None, None), seed=seed)


class Checkpoints(FunctionBackend):
    """Goes back only to multiples of four, and says so."""

    def keep_path(self, sequence, path):
        drops = len(path) < len(self._texts[sequence].nodes)
        length = super().keep_path(sequence, path)
        return self.truncate_sequence(sequence, length) if drops else length

    def truncate_sequence(self, sequence, length):
        return super().truncate_sequence(sequence, length - length % 4 if sequence else length)

    def copy_prefix(self, source, target, length):
        return super().copy_prefix(source, target, length - length % 4)


@pytest.mark.parametrize("supports", ["tree", "chain", "append"])
@pytest.mark.parametrize("context", [None, 1, 2, 5, 12, 90])
def test_check_backend_passes_right_backends_of_any_shape(supports, context):
    for kind, sequences in ((FunctionBackend, 1), (FunctionBackend, 2), (Checkpoints, 64)):
        backend = kind(hashed_row, 24, [], None, context)
        backend.supports, backend.max_sequences, backend.cache_tokens = supports, sequences, context
        check_backend(backend, hashed_row, tolerance=0)
        assert not any(text.tokens for text in backend._texts.values())

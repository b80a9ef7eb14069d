"""The pool and the drafter, and their files."""

import os
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokendraw as td
from helpers import GREEDY
from tokendraw._speculation.replay import replay


def remember(drafter, response, prompt=(0,)):
    request = drafter.start(prompt)
    request.accept(response)
    request.finish()


def random_text(seed, length, vocab_size=5000):
    return np.random.default_rng(seed).integers(vocab_size, size=length).tolist()


def test_the_pools_windows():
    pool = td.CandidatePool(10, window=2, phrase_length=2)
    pool.observe([1, 2, 3, 1, 4, 5, 1, 6, 7])
    assert pool.candidates(1) == [[6, 7], [4, 5]]
    assert (pool.capacity, pool.windows_used, pool.windows_full, pool.phrase_count) == (20, 5, 1, 6)
    assert pool.propose([3, 1], 4).tokens == [4, 5, 1, 6]
    assert pool.propose([3, 1], 6, tree=True) == td.Draft([4, 5, 1, 6, 6, 7], [-1, 0, 1, 2, -1, 4])
    for bad in (
        lambda: pool.insert(10, [1, 2]),
        lambda: pool.insert(1, [1]),
        lambda: pool.observe([1, 2, 2, 10]),
        lambda: pool.harvest([1], []),
    ):
        with pytest.raises(ValueError):
            bad()
    assert pool.phrase_count == 6


def test_each_source_drafts():
    drafter, pool = td.Drafter(100), td.CandidatePool(100, phrase_length=2)
    remember(drafter, [10, 11, 12, 13], prompt=[20, 21, 22])
    pool.insert(30, [31, 32])
    recycling = drafter.start([40])
    recycling.observe(td.Draft([50]), 9 * np.eye(100)[[41, 51]])
    recycling.accept([50])
    for request, token, source in (
        (drafter.start([1, 2, 3, 1, 2]), 3, "request"),
        (drafter.start([10, 11]), 12, "memory"),
        (drafter.start([30], pool=pool), 31, "pool"),
        (recycling, 51, "recycled"),
    ):
        draft = request.propose(1)
        assert (draft.tokens, draft._sources) == ([token], [source])
    assert 22 not in drafter.start([20, 21]).propose(64, tree=True).tokens


@pytest.mark.parametrize("changed", [1, 2])
def test_a_copy_is_taken_up_again_right_after_an_edit(changed):
    text = random_text(0, 60)
    request = td.Drafter(5000).start([*text, *text[:30], *range(changed)])
    assert request.propose(4).tokens == text[30 + changed :][:4]


@pytest.mark.parametrize("is_given", [True, False])
def test_samples_of_one_prompt_draft_from_each_other_and_no_others_do(is_given):
    drafter = td.Drafter(100) if is_given else None
    batch = td.Batch(100, drafter=drafter)
    ahead, behind, stranger = (batch.add(prompt, GREEDY) for prompt in ([1, 2], [1, 2], [3, 2]))
    batch.propose(9)
    for token in range(10, 16):
        batch.verify(batch.propose(0, requests=[ahead]), 9 * np.eye(100)[[token]])
    batch.propose(1, requests=[ahead])
    drafts = [batch.propose(4, requests=[each]).drafts[0].tokens for each in (behind, stranger)]
    assert (drafts[0] == [10, 11, 12, 13]) == is_given and 10 not in drafts[1]


def test_a_tree_grows_best_first():
    text = random_text(0, 500, 6)
    request = td.Drafter(6).start(text)
    tree = request.propose(40, tree=True)
    assert len(set(zip(tree.parents, tree.tokens, strict=True))) == 40 and tree.probs == sorted(
        tree.probs, reverse=True
    )
    assert tree.first(7) == request.propose(7, tree=True) and len(request.propose(0)) == 0
    assert request.propose(4).parents == [-1, 0, 1, 2]


def test_the_probabilities_are_calibrated():
    rng, drafter, forecasts = np.random.default_rng(0), td.Drafter(50), []
    table = rng.dirichlet(np.full(50, 0.03), 50)
    for turn in range(200):
        text = [0]
        request = drafter.start(text)
        for _ in range(300):
            draft = request.propose(6, tree=True)
            text.append(int(rng.choice(50, p=table[text[-1]])))
            nodes = zip(draft.tokens, draft.parents, draft.probs, strict=True)
            forecasts += [
                (prob, token == text[-1])
                for token, parent, prob in nodes
                if parent == -1 and turn >= 100
            ]
            request.accept(text[-1:])
        request.finish()
    probs, hits = np.array(forecasts).T
    for low, high in ((0, 0.2), (0.2, 0.4), (0.4, 0.7), (0.7, 1)):
        band = (low < probs) & (probs <= high)
        assert hits[band].mean() == pytest.approx(probs[band].mean(), abs=0.04)


def saved_bytes(store, path):
    store.save(path)
    return path.read_bytes()


def test_a_request_that_is_dropped_or_not_remembered_leaves_no_trace(tmp_path):
    drafter = td.Drafter(100)
    before = saved_bytes(drafter, tmp_path / "d")
    dropped, forgotten = drafter.start([1]), drafter.start([1])
    for request in (dropped, forgotten):
        request.observe([], np.zeros((1, 100)))
        request.accept([2, 3, 2, 3])
    forgotten.finish(remember=False)
    del dropped, request
    assert saved_bytes(drafter, tmp_path / "d") == before
    with pytest.raises(ValueError, match="finished"):
        forgotten.propose(1)
    for bad in (
        lambda: drafter.start([100]),
        lambda: drafter.start([1]).accept([100]),
        lambda: drafter.start([1]).observe([1], np.zeros((1, 100))),
    ):
        with pytest.raises(ValueError):
            bad()


@pytest.mark.parametrize("max_bytes", [2**16, 2**20])
@pytest.mark.parametrize("vocab_size", [2, 5000])
def test_ten_times_max_bytes_stays_within_it(max_bytes, vocab_size, tmp_path):
    drafter, rows = (
        td.Drafter(5000, max_bytes),
        np.random.default_rng(0).normal(size=(21, 5000)).astype(np.float32),
    )
    texts = [random_text(seed, max_bytes // 32, vocab_size) for seed in range(80)]
    for text in texts:
        request = drafter.start(text[:3])
        request.observe(text[:20], rows)
        request.accept(text)
        request.finish()
        assert drafter.nbytes <= max_bytes
    assert len(saved_bytes(drafter, tmp_path / "d")) <= max_bytes
    loaded = td.Drafter.load(tmp_path / "d")
    assert loaded.token_count == drafter.token_count
    for text in (texts[0], texts[-1]):
        assert loaded.start(text[:-4]).propose(16, tree=True) == drafter.start(text[:-4]).propose(
            16, tree=True
        )
    if vocab_size > 2:
        newest, oldest = (
            [
                drafter.start(text[end - 8 : end]).propose(2).tokens == text[end : end + 2]
                for end in range(-24, -3, 4)
            ]
            for text in (texts[-1], texts[0])
        )
        # No context spans two generations, and the newer may begin in any one of these places.
        assert newest.count(False) <= 1 and not any(oldest)


def test_a_long_response_is_remembered_across_its_parts():
    drafter, text = td.Drafter(5000), random_text(0, 9000)
    remember(drafter, text)
    assert drafter.token_count == 9000
    assert drafter.start(text[2030:2045]).propose(9).tokens == text[2045:2054]


def test_threads_share_a_drafter_and_a_pool():
    drafter, pool = td.Drafter(5000), td.CandidatePool(5000)

    def work(seed):
        pool.observe(random_text(seed, 200))
        return replay(drafter, [0], random_text(seed, 200), 8, True)

    with ThreadPoolExecutor(8) as threads:
        first, again = (list(threads.map(work, range(24))) for _ in range(2))
    assert drafter.token_count == 2 * 24 * 200 and max(again) < min(first) / 3


@pytest.fixture(params=["pool", "drafter"])
def store(request):
    if request.param == "pool":
        made = td.CandidatePool(50, 3, 2)
        made.observe(random_text(0, 100, 50))
    else:
        made = td.Drafter(50)
        remember(made, random_text(0, 100, 50))
    return made


def test_a_file_reads_back_whole(store, tmp_path):
    data = saved_bytes(store, tmp_path / "a")
    assert saved_bytes(type(store).load(str(tmp_path / "a")), tmp_path / "b") == data


def test_a_cut_or_altered_file_is_refused(store, tmp_path):
    path = tmp_path / "file"
    data = saved_bytes(store, path)
    places = [*range(60), *range(60, len(data), 211), len(data) - 1]
    damaged = [data[:place] for place in places] + [
        data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :] for place in places
    ]
    for content in [*damaged, data + b"\0", b"some text"]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"file: .*damaged"):
            type(store).load(path)
    newer = data[:8] + struct.pack("<I", 99) + data[12:-4]
    path.write_bytes(newer + struct.pack("<I", zlib.crc32(newer)))
    with pytest.raises(ValueError, match="version 99"):
        type(store).load(path)
    with pytest.raises(FileNotFoundError):
        type(store).load(tmp_path / "missing")


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file size")
def test_a_failed_save_leaves_the_old_file_whole(store, tmp_path):
    import resource

    path = tmp_path / "file"
    path.write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError):
            store.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"

"""Pickles of results, and saving onto something other than a plain file."""

import errno
import os
import pickle
import stat
import sys

import pytest
import tokendraw as td
from helpers import hashing_model, run_python, sampler

each_kind = pytest.mark.parametrize("kind", [td.Drafter, td.CandidatePool])
on_unix = pytest.mark.skipif(sys.platform == "win32", reason="needs links, FIFOs and limits")


def test_results_can_be_pickled():
    for value in (
        td.generate(hashing_model(), [1], max_tokens=3, logprobs=2),
        sampler(temperature=0).verify([[0.0, 1.0]] * 2, [1], logprobs=2),
    ):
        assert value.logprobs and pickle.loads(pickle.dumps(value)) == value


def test_a_pickled_vocabulary_keeps_its_tokenizer(smol):
    settings = td.Settings(dry_multiplier=1, dry_breakers=["e unbeknownst, antidisestablishment"])
    for tokenizer in (smol.tokenizer, smol.tokenizer.backend_tokenizer):
        vocabulary = td.Vocabulary.from_tokenizer(tokenizer)
        copy = pickle.loads(pickle.dumps(vocabulary))
        no_encode = td.Vocabulary([copy.token_bytes(token) for token in range(len(copy))])
        first, second, third = (
            pickle.dumps(td.Sampler(settings, 1, [], each))
            for each in (vocabulary, copy, no_encode)
        )
        assert type(copy) is td.Vocabulary and first == second != third


@on_unix
@each_kind
def test_a_save_writes_through_links_and_never_replaces_a_fifo(kind, tmp_path):
    link, loop, fifo = (tmp_path / name for name in ("link", "loop", "fifo"))
    link.symlink_to("middle")
    (tmp_path / "middle").symlink_to("target")
    for size in (9, 10):
        kind(size).save(link)
        assert link.is_symlink() and kind.load(tmp_path / "target").vocab_size == size
    loop.symlink_to("loop")
    os.mkfifo(fifo)
    for path, number in (
        (fifo, errno.EINVAL),
        (loop, errno.ELOOP),
        (tmp_path / "no" / "folder", errno.ENOENT),
        (tmp_path, errno.EISDIR),
    ):
        with pytest.raises(OSError) as caught:
            kind(9).save(path)
        assert (caught.value.errno, caught.value.filename) == (number, str(path))
    assert stat.S_ISFIFO(fifo.stat().st_mode) and loop.is_symlink()


@on_unix
def test_a_failed_write_has_its_number_and_leaves_nothing(tmp_path):
    code = f"""
import resource, tokendraw as td
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
try:
    td.Drafter(9).save({str(tmp_path / "drafter")!r})
except OSError as error:
    print(error.errno)
"""
    assert run_python(code) == str(errno.EFBIG) and not list(tmp_path.iterdir())


@on_unix
@pytest.mark.parametrize("kind", [td.Drafter, td.CandidatePool, td.Engine])
def test_a_new_file_is_private_and_an_old_one_keeps_its_mode(kind, tmp_path):
    saved, path = kind(hashing_model() if kind is td.Engine else 9), tmp_path / "saved"
    umask = os.umask(0)
    try:
        saved.save(path)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.chmod(0o640)
    saved.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_a_failed_save_has_an_errno_on_every_system(tmp_path):
    path = tmp_path / "no" / "folder"
    with pytest.raises(FileNotFoundError) as caught:
        td.Drafter(9).save(path)
    assert (caught.value.errno, caught.value.filename) == (errno.ENOENT, str(path))

"""Checks every causal architecture of transformers, at a tiny size, against uncached forwards.

    PYTHONPATH=tests python tests/backends/architectures.py           # all, in about ten minutes
    PYTHONPATH=tests python tests/backends/architectures.py llama phi3
    PYTHONPATH=tests python tests/backends/architectures.py --slice 0/4

Each runs in a process of its own, on one core, under a time and a memory cap. It ends as:

    right     plain, speculative, batched and scored results all agree, as do packed weights
    refused   `from_transformers` raises a ValueError that names the architecture
    untried   transformers itself cannot build or run it at this size
    WRONG     anything else, which makes the exit status 1
"""

import argparse
import collections
import multiprocessing
import resource
import sys
import warnings

import numpy as np
import tiny_models
import tokendraw as td
import torch
import transformers
from tokendraw.backends._transformers.linear import pack, unpack
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

SECONDS, BYTES = 60, 12 << 30
PROMPT = [5, 6, 7, 8] * 3


def check(model, backend, **options):
    """Raises an AssertionError unless all four uses of the backend agree with uncached forwards."""
    reference = torch.no_grad()(tiny_models.uncached(model))
    td.testing.check_backend(backend, reference, **{"rounds": 6, "length": 80} | options)
    settings, version = td.Settings(temperature=0, eos_tokens=[]), backend.weights_version
    draft_model = td.backends.from_transformers(model)
    for mode in ("off", "pool", "model"):
        tokens = td.generate(backend, PROMPT, settings, 0, 10, mode, draft_model).tokens
        assert len(tokens) == 10, f"{mode} stopped after {len(tokens)} tokens"
        for place, token in enumerate(tokens):
            row = reference(PROMPT + tokens[:place]).numpy()
            # Random weights give near ties.
            assert row.max() - row[token] <= 1e-4 * np.ptp(row), f"{mode} differs at token {place}"
    pairs = [(PROMPT, [9, 10, 11]), (PROMPT, [9, 12]), (PROMPT[:5], [13]), ([14], PROMPT + PROMPT)]
    expected = [
        sum(
            reference(context + rest[:place]).log_softmax(-1)[token].item()
            for place, token in enumerate(rest)
        )
        for context, rest in pairs
    ]
    np.testing.assert_allclose(td.score(backend, pairs), expected, rtol=2e-3, err_msg="scores")
    assert backend.weights_version == version, "its own passes look like a change of weights"


def check_packed_weights(kind):
    """The logits are the same with the weights that `load` packs, and unpacking restores them."""
    model, twin, ids = tiny_models.shrunk(kind), tiny_models.shrunk(kind), torch.tensor([PROMPT])
    twin.load_state_dict(model.state_dict())
    pack(twin)
    with torch.inference_mode():
        for count in (1, len(PROMPT)):
            ours, theirs = (each(ids[:, :count], use_cache=False).logits for each in (twin, model))
            assert (ours - theirs).abs().max() <= 1e-3 * theirs.abs().max(), "packed logits differ"
    unpack(twin)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


def outcome(kind):
    try:
        model = tiny_models.shrunk(kind)
        assert tiny_models.uncached(model)(PROMPT).isfinite().all(), "its logits are not finite"
    except Exception as error:
        return "untried", repr(error)
    try:
        try:
            backend = td.backends.from_transformers(model)
        except ValueError as error:
            return "refused" if type(model).__name__ in str(error) else "WRONG", str(error)
        check(model, backend)
        check_packed_weights(kind)
    except Exception as error:
        return "WRONG", repr(error)
    return "right", backend.supports + (", packed" if backend._passes.packs else "")


def _report(kind, pipe):
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    pipe.send(outcome(kind))


def isolated(kind):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(kind, theirs))
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(SECONDS) else ("WRONG", f"it ran past {SECONDS} s")
    except EOFError:
        return "WRONG", "its process died"
    finally:
        process.kill()
        process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--slice", default="0/1", help="I/N takes every Nth architecture from I")
    options = parser.parse_args()
    first, step = map(int, options.slice.split("/"))
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    # This imports what every model needs once, before the forks.
    td.backends.from_transformers(tiny_models.build("llama"))
    counts = collections.Counter()
    for kind in options.kinds[first::step]:
        result, detail = isolated(kind)
        counts[result] += 1
        print(f"{result:8} {kind:28} {detail[:200]}", flush=True)
    print(", ".join(f"{count} {result}" for result, count in counts.most_common()))
    return int("WRONG" in counts)


if __name__ == "__main__":
    sys.exit(main())

"""One token from a row that is out of the CPU's cache, as is the sampler's own code and state."""

import corpus
import numpy as np
import pytest
from peers import LlamaCppFromLogits
from test_sampling import CHAINS, HISTORY, NumpyMax, Tokendraw, V, in_turns

WHO = {"tokendraw": Tokendraw, "llama.cpp": LlamaCppFromLogits, "numpy max": NumpyMax}


@pytest.fixture(scope="module")
def evict():
    """Reads 256 MB, as a forward pass reads its weights."""
    return np.ones(2**26, np.float32).max


@in_turns(*WHO)
@pytest.mark.parametrize("chain", CHAINS)
def test_cold_row(measure, data, evict, chain, who):
    rows, params = corpus.resized_rows(data, V), CHAINS[chain]
    text = corpus.shuffled_ids(V)[corpus.long_text(data, HISTORY + 3000)]
    subject = WHO[who](params, V, text[:HISTORY] if "repeat_penalty" in params else ())

    def prepare(step):
        if "repeat_penalty" in params:
            subject.accept(text[HISTORY + step])
        arguments = subject.prepare(rows[step % len(rows)])
        evict()
        return arguments

    measure(f"cold: {chain}", who, subject.run, prepare, len(rows))

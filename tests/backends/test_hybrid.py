"""Recurrent and hybrid models, which go back by undoing tokens or from a checkpoint."""

import functools

import numpy as np
import pytest
import tiny_models
import tokendraw as td
import torch
from helpers import hashed_row
from tokendraw.backends._checkpoints import MOST_CHECKPOINTS, CheckpointedBackend

KINDS = ["qwen3_next", "qwen3_5_text", "lfm2", "falcon_h1"]
ENDLESS = td.Settings(temperature=0, eos_tokens=[])
PROMPT = [5, 6, 7, 8] * 3
needs_recording = pytest.mark.skipif(
    not tiny_models.RECORDS_STATES,
    reason="this transformers cannot record recurrent states",
)


class Counted:
    """A state that is its whole text, and counts what it is fed."""

    def __init__(self, backend):
        self.backend, self.most_undone, self.text = backend, backend.most_undone, []

    def feed(self, tokens, past, wanted, undo):
        assert past == len(self.text) and undo <= self.most_undone
        self.backend.calls.append(len(tokens))
        self.text, self.undoable = self.text + list(tokens), undo
        if self.backend.fails:
            raise OSError("the runtime failed")
        return [self.backend.row(self.text[: past + node + 1]) for node in wanted]

    def undo(self, count, length):
        assert count <= self.undoable
        self.text, self.undoable = self.text[:length], 0
        return True

    def save(self):
        return list(self.text)

    def restore(self, checkpoint, length, source):
        self.text, self.undoable = list(checkpoint or ()), 0
        assert len(self.text) == length


class Recurrent(CheckpointedBackend):
    vocab_size, context_length, eos_tokens, tokenizer, fails = 24, None, (), None, False

    def __init__(self, most_undone, row=hashed_row):
        super().__init__()
        self.most_undone, self.row, self.calls = most_undone, row, []

    def _new_state(self):
        return Counted(self)


@pytest.fixture(scope="module")
def opened(tiny, tmp_path_factory):
    """A backend, its uncached forward, and a list that grows with each call of the runtime."""

    @functools.cache
    def open_(name):
        kind, _, is_gguf = name.partition(".")
        calls = []
        if not is_gguf:
            model = tiny_models.shrunk(kind)
            backend = td.backends.from_transformers(model)
            model.register_forward_pre_hook(lambda *_: calls.append(1))
        else:
            make = tiny_models.build if kind == "mamba" else tiny_models.shrunk
            model, path = (
                make(kind, vocab_size=tiny.vocab_size),
                tmp_path_factory.mktemp(kind) / name,
            )
            getattr(tiny_models, f"write_{kind}_gguf")(model, tiny.tokenizer, path)
            backend = td.load(path, threads=1, check=False)
            decode = backend._context.decode
            backend._context.decode = lambda tokens: calls.append(1) or decode(tokens)
        return backend, torch.no_grad()(tiny_models.uncached(model)), calls

    return open_


each_model = pytest.mark.parametrize(
    "name",
    [*(pytest.param(kind, marks=needs_recording) for kind in KINDS), "lfm2.gguf", "mamba.gguf"],
)


def greedy(reference, prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(int(reference(text).argmax()))
    return text


@each_model
def test_a_model_passes_the_check(opened, name):
    backend, reference, _ = opened(name)
    td.testing.check_backend(backend, reference, tolerance=1e-3, rounds=8, length=60)


@each_model
def test_a_draft_is_rejected_at_each_index(opened, name):
    backend, reference, calls = opened(name)
    width = 4
    # The draft of step i is right for i tokens, and the last one is right throughout.
    lengths = np.cumsum([len(PROMPT), *range(1, width + 2)]).tolist()
    text = greedy(reference, PROMPT, lengths[-1] + width - len(PROMPT))
    wrong = {start + index for index, start in enumerate(lengths[:width])}

    def drafted(tokens):
        row = np.zeros(backend.vocab_size, np.float32)
        row[(text[len(tokens)] + (len(tokens) in wrong)) % backend.vocab_size] = 30
        return row

    draft_model = td.backends.from_function(drafted, backend.vocab_size)
    calls.clear()
    count = lengths[-1] - len(PROMPT)
    result = td.generate(backend, PROMPT, ENDLESS, 0, count, "model", draft_model, width=width)
    assert PROMPT + result.tokens == text[: lengths[-1]] and result.stats.reason is None
    assert result.stats.steps == width + 1 and result.stats.accepted["model"] == sum(
        range(width + 1)
    )
    # The prompt takes a call more, for its checkpoint. llama.cpp has no snapshots of a batch as
    # long as the first, and none of Mamba, so there a rejection takes a call too.
    fed_again = {"lfm2.gguf": 1, "mamba.gguf": width}.get(name, 0)
    assert len(calls) == result.stats.steps + 1 + fed_again


@each_model
@pytest.mark.parametrize("mode", ["auto", "pool"])
def test_drafts_leave_the_text_as_it_is(opened, name, mode):
    backend, reference, _ = opened(name)
    result = td.generate(backend, PROMPT, ENDLESS, 0, 12, mode, width=20)
    assert PROMPT + result.tokens == greedy(reference, PROMPT, 12)
    assert result.stats.drafted.total() > 0


@each_model
def test_a_chat_reuses_its_earlier_turns(opened, name):
    backend, reference, _ = opened(name)
    engine, first = td.Engine(backend), list(range(4, 44))
    (answer,) = engine.generate([first], ENDLESS, max_tokens=4)
    # The next turn goes on from the answer. The one after drops the end of that turn's prompt, as a
    # template does that hides earlier reasoning.
    second = first + answer.tokens + list(range(20, 40))
    third = second[:-3] + list(range(9, 19))
    for prompt, least in ((second, len(first) + 3), (third, len(second) - 8)):
        (result,) = engine.generate([prompt], ENDLESS, max_tokens=3)
        assert prompt + result.tokens == greedy(reference, prompt, 3)
        assert result.stats.cached_tokens >= least


@needs_recording
def test_a_hybrid_drafts_for_another(opened):
    backend, reference, _ = opened("lfm2")
    result = td.generate(backend, PROMPT, ENDLESS, 0, 16, "model", opened("qwen3_next")[0], width=3)
    assert PROMPT + result.tokens == greedy(reference, PROMPT, 16)
    assert result.stats.drafted["model"] > 16


@needs_recording
def test_a_hybrids_logits_may_stay_on_their_device(opened):
    plain, _, _ = opened("lfm2")
    backend = td.backends.from_transformers(plain.model, device_logits=True)
    prompts = [PROMPT, PROMPT[1:] + [9] * 20]
    ours, expected = (
        td.Engine(each).generate(prompts, ENDLESS, max_tokens=8, width=3)
        for each in (backend, plain)
    )
    assert [result.tokens for result in ours] == [result.tokens for result in expected]
    pairs = [(PROMPT, [9, 10]), (PROMPT, [11] * 20)]
    assert td.score(backend, pairs) == pytest.approx(td.score(plain, pairs))


def test_a_model_that_can_do_neither_says_why():
    backend = td.backends.from_transformers(tiny_models.build("mamba"))
    assert "several tokens at once" in td.generate(backend, PROMPT, max_tokens=2).stats.reason


@pytest.mark.parametrize("most_undone", [0, 2, 16])
def test_checkpoints_pass_the_check(most_undone):
    class OneSequence:
        def __init__(self, inner):
            vars(self).update({name: getattr(inner, name) for name in members})

    members = [*td.Backend.__annotations__, "forward", "keep", "truncate"]
    for seed in range(6):
        for backend in (Recurrent(most_undone), OneSequence(Recurrent(most_undone))):
            td.testing.check_backend(backend, hashed_row, rounds=40, seed=seed, length=700)


def test_a_shared_prefix_gets_a_checkpoint_where_texts_part():
    backend, system = Recurrent(0), [1, 2, 3] * 20
    engine = td.Engine(backend, speculate="off")
    results = [engine.generate([system + [4 + i] * 30], max_tokens=1)[0] for i in range(4)]
    assert [result.stats.cached_tokens for result in results] == [0, 0, 60, 60]


def test_options_are_scored_on_one_copy_of_their_context():
    backend, context = Recurrent(0), [1, 2, 3] * 40
    pairs = [(context, [4 + i] * 5) for i in range(4)]
    plain = td.backends.from_function(hashed_row, 24)
    assert td.score(backend, pairs) == pytest.approx(td.score(plain, pairs))
    assert sum(backend.calls) < 1.25 * len(context)


def test_checkpoints_are_bounded_and_spread_over_the_text():
    backend = Recurrent(0)
    for _ in range(60):
        backend.forward([1] * 50, range(-1, 49), [49])
        backend.keep(range(50))
    assert len(backend._sequences[0].checkpoints) == MOST_CHECKPOINTS
    assert backend.truncate_sequence(0, 2995) == 2992 and backend.truncate_sequence(0, 1500) > 500


def test_a_text_survives_a_failed_pass():
    backend = Recurrent(2)
    backend.forward(PROMPT, range(-1, 11), [11])
    backend.keep(range(12))
    backend.fails = True
    with pytest.raises(OSError):
        backend.forward([1, 2], [-1, 0], [1])
    backend.fails = False
    assert np.array_equal(backend.forward([3], [-1], [0])[0], hashed_row([*PROMPT, 3]))


@pytest.mark.parametrize(("context", "most"), [(2, 0.5), (None, 1.05)])
def test_feeding_again_is_charged_to_the_draft(context, most):
    """On a clock of calls and tokens: a text that repeats itself, and one that does not."""
    times = {}
    for mode in ("off", "auto"):
        backend = Recurrent(0, lambda tokens: hashed_row(tokens, context=context))

        def clock(calls=backend.calls):
            return 0.02 * len(calls) + 0.002 * sum(calls)

        td.generate(backend, PROMPT, ENDLESS, 0, 400, mode, clock=clock)
        times[mode] = clock()
    assert times["auto"] <= most * times["off"]

"""DRY's breaker table, as a process that serves many requests meets it."""

import pickle
import random
import sys
import threading

import numpy as np
import tokendraw as td


def test_many_long_breakers_make_a_small_sampler(smol):
    vocabulary = td.Vocabulary.from_tokenizer(smol.tokenizer)
    breakers = [f"e{number:04} " + "word " * 11 for number in range(1024)]
    settings = td.Settings(dry_multiplier=9, dry_breakers=breakers)
    phrase = smol.tokenizer.encode(" the") + smol.tokenizer.encode(breakers[77][1:])
    flat = np.zeros(smol.vocab_size, np.float32)
    for text, is_broken in ((phrase, True), (phrase[1:], False)):
        state = pickle.dumps(td.Sampler(settings, 1, [*text, 9, *text], vocabulary))
        assert len(state) < 2**20
        assert (pickle.loads(state).process(flat)[9] == 0) == is_broken


def test_other_threads_run_while_a_table_is_built():
    vocabulary = td.Vocabulary([str(number) for number in range(300_000)])
    settings = td.Settings(dry_multiplier=1, dry_breakers=[f"{n:04}" for n in range(1024)])
    events, interval = [], sys.getswitchinterval()

    def build():
        td.Sampler(settings, vocabulary=vocabulary)
        events.append("built")

    # With no forced switch, this thread goes on only if the builder gives up the GIL.
    sys.setswitchinterval(1000)
    try:
        (builder := threading.Thread(target=build)).start()
        events.append("went on")
    finally:
        sys.setswitchinterval(interval)
    builder.join()
    assert events == ["went on", "built"]


def test_the_latest_breaker_follows_every_change_of_the_history():
    dice = random.Random(0)

    def ids(least, most):
        return dice.choices(range(3), k=dice.randint(least, most))

    for _ in range(300):
        fields = {"dry_breakers": [ids(2, 6) for _ in range(3)], "dry_allowed_length": 1}
        settings = td.Settings(dry_multiplier=1, dry_window=dice.choice([None, 9]), **fields)
        sampler, added = td.Sampler(settings, 0, ids(0, 20)), 0
        for _ in range(20):
            sampler.accept(tokens := ids(1, 4))
            sampler.rewind(undone := dice.choice([0, dice.randint(0, added + len(tokens))]))
            added += len(tokens) - undone
            afresh = td.Sampler(settings, 0, sampler.history)
            assert sampler.distribution(np.zeros(3)) == afresh.distribution(np.zeros(3))

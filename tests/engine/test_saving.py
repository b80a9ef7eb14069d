"""What an engine has learnt, in a file."""

import struct
import zlib

import pytest
import tokendraw as td
from helpers import GREEDY, scripted_model
from speculation.test_sizing import Clock, V, flat, looping, novel, timed


class Rig:
    """A new engine on a clock that only its models move."""

    def __init__(self, next_token=looping, cost=flat, speculate="auto", draft_cost=None):
        self.clock, model = Clock(), scripted_model(next_token, V)
        self.widths, draft = timed(model, self.clock, cost), None
        if draft_cost:
            draft = scripted_model(next_token, V)
            self.draft_widths = timed(draft, self.clock, draft_cost)
        self.engine = td.Engine(model, 1, speculate, draft, reuse_prefix=False)

    def run(self, prompt=(0,), tokens=100):
        self.widths.clear()
        return self.engine.generate([list(prompt)], GREEDY, 0, tokens, clock=self.clock)[0]


def saved(rig, path):
    rig.engine.save(path)
    return path.read_bytes()


@pytest.mark.parametrize("unit", [1, 0.01, 50])
def test_a_loaded_engine_drafts_at_once_also_on_another_machine(unit, tmp_path):
    old, new = Rig(), Rig(cost=lambda rows: unit * flat(rows))
    first = old.run()
    old.run()
    old.engine.save(tmp_path / "engine")
    new.engine.load(str(tmp_path / "engine"))
    again = new.run()
    assert again.tokens == first.tokens and again.stats.accepted["memory"] > 10
    assert new.widths[0] >= 15 and again.stats.steps < first.stats.steps / 3


def test_a_loaded_engine_knows_that_nodes_are_dear(tmp_path):
    old, new, untaught = (Rig(cost=lambda rows: rows**1.5) for _ in range(3))
    old.run(tokens=300)
    old.engine.save(tmp_path / "engine")
    new.engine.load(tmp_path / "engine")
    for rig in (new, untaught):
        rig.run(list(range(5)) * 2, 40)
    assert sum(new.widths[1:]) < sum(untaught.widths[1:])


@pytest.mark.parametrize("mode", ["off", "pool", "auto", "model", "ouroboros"])
def test_every_mode_reads_back_whole(mode, tmp_path):
    old, new = (Rig(novel, speculate=mode, draft_cost=lambda rows: 0.1) for _ in range(2))
    tokens = old.run(range(20)).tokens
    data = saved(old, tmp_path / "a")
    assert saved(new, tmp_path / "b") != data
    new.engine.load(tmp_path / "a")
    assert saved(new, tmp_path / "b") == data and new.run(range(20)).tokens == tokens


def test_a_stream_goes_on_across_a_load_into_the_callers_drafter(tmp_path):
    drafter = td.Drafter(V)
    old, new = Rig(), Rig(speculate=drafter)
    expected = old.run(tokens=60).tokens
    old.engine.save(tmp_path / "engine")
    stream = new.engine.stream([0], GREEDY, 0, 60, clock=new.clock)
    tokens = next(stream).tokens
    new.engine.load(tmp_path / "engine")
    assert drafter.token_count == 60
    assert tokens + [token for chunk in stream for token in chunk.tokens] == expected


def test_a_wrong_file_is_refused_and_changes_nothing(tmp_path):
    rig, path = Rig(), tmp_path / "file"
    rig.run()
    data = saved(rig, path)

    def with_first_pass(texts, rows, seconds):
        body = data[:20] + struct.pack("<Qdd", texts, rows, seconds) + data[44:-4]
        return body + struct.pack("<I", zlib.crc32(body))

    td.Drafter(V).save(path)
    wrong = [
        ("not a saved tokendraw engine", path.read_bytes()),
        ("checksum", data[:-9]),
        ("NaN for a time", with_first_pass(1, 1, float("nan"))),
        ("in 0 seconds", with_first_pass(1, 1, 0)),
        ("3 texts in 2 rows", with_first_pass(3, 2, 1)),
        ("had no speculation, but this one has a drafter", saved(Rig(speculate="off"), path)),
        ("and a draft model, but", saved(Rig(draft_cost=flat), path)),
        ("max_bytes 65536, but", saved(Rig(speculate=td.Drafter(V, 2**16)), path)),
    ]
    td.Engine(scripted_model(looping, 30)).save(path)
    for message, content in [*wrong, ("vocab_size 30 .* vocab_size 5000", path.read_bytes())]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            rig.engine.load(path)
    with pytest.raises(FileNotFoundError):
        rig.engine.load(tmp_path / "missing")
    assert saved(rig, path) == data

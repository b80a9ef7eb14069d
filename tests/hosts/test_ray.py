"""Ray Data and `tokendraw eval` on a cluster of this machine."""

import json
import os
import signal
import sys

import numpy as np
import pandas
import pyarrow
import pytest
import ray
import tokendraw as td
from helpers import hashing_model, output_seeds
from ray.data.block import BlockAccessor
from test_platforms import Bytes
from tokendraw._cli import cluster, main
from tokendraw.hosts.ray import Generate, Score, local_cluster

SETTINGS = td.Settings(temperature=0.8, dry_multiplier=0.5)
PROMPTS = [f"Count from {number}: one two one two" for number in range(11)]
ROWS = [
    {"id": place, "prompt": text, "context": text, "continuation": f" {place} three"}
    for place, text in enumerate(PROMPTS)
]


@pytest.fixture(scope="module")
def on_ray():
    home = os.environ.get("HOME")
    with local_cluster(cpus=3):
        ray.data.DataContext.get_current().enable_progress_bars = False
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        assert ray.get(ray.remote(lambda: os.environ.get("HOME")).remote()) == home
        yield
    assert os.environ.get("HOME") == home and not ray.is_initialized()


def dying_once(path, marker, passes):
    """Opens the model. The first process to get that far is killed in the middle of a pass."""

    def open_model():
        backend, count = td.load(path, threads=1, check=False), iter(range(10**9))
        run = backend._run

        def run_or_die(feeds):
            if marker and next(count) == passes and not os.path.exists(marker):
                open(marker, "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            return run(feeds)

        backend._run = run_or_die
        return backend

    return open_model


@pytest.mark.parametrize(
    ("actors", "blocks", "batch_size", "is_killed"),
    [(1, 1, 11, False), (2, 4, 3, True)],
)
def test_texts_and_scores_do_not_depend_on_the_sharding(
    on_ray, gguf_path, tmp_path, actors, blocks, batch_size, is_killed
):
    options = {"compute": ray.data.ActorPoolStrategy(size=actors), "batch_size": batch_size}
    rows = ray.data.from_items(ROWS, override_num_blocks=blocks)
    plain, results = td.load(gguf_path, threads=1, check=False), []
    for kind, arguments, passes in ((Generate, (SETTINGS, 7, 12), 5), (Score, (), 1)):
        marker = str(tmp_path / kind.__name__) if is_killed else None
        arguments = (dying_once(gguf_path, marker, passes), *arguments)
        found = rows.map_batches(kind, fn_constructor_args=arguments, **options).take_all()
        results.append(sorted(found, key=lambda row: row["id"]))
        assert not is_killed or os.path.exists(marker)
    seeds = Generate(lambda: plain, seed=7, max_tokens=0)({"prompt": PROMPTS})["generated_seed"]
    for row, seed, generated, scored in zip(ROWS, seeds, *results, strict=True):
        alone = td.generate(plain, row["prompt"], SETTINGS, seed, 12, "off")
        assert generated == row | {
            "generated_text": alone.text,
            "generated_tokens": alone.tokens,
            "generated_seed": seed,
            "finish_reason": "length",
            "error": "",
        }
        (logprob,) = td.score(plain, [(row["context"], row["continuation"])])
        assert scored == row | {"logprob": logprob, "score_error": ""}


def test_chats_and_lists_of_options_survive_rays_tables(on_ray, gguf_path, gguf):
    chats = [[{"role": "user", "content": text}] * count for text, count in (("Hi", 1), ("Ho", 2))]
    rows = ray.data.from_items(
        [{"chat": chat, "ends": [" a", " b c"], "n": 5} for chat in chats], override_num_blocks=1
    )
    model, one = dying_once(gguf_path, None, 0), {"compute": ray.data.ActorPoolStrategy(size=1)}
    columns = {"prompt_column": "chat", "seed_column": "n", "max_tokens": 3, "seed": 2}
    rows = rows.map_batches(Generate, fn_constructor_kwargs={"model": model, **columns}, **one)
    columns = {"context_column": "chat", "options_column": "ends"}
    rows = rows.map_batches(Score, fn_constructor_kwargs={"model": model, **columns}, **one)
    seed = output_seeds(2, 2)[1] + 5
    for chat, row in zip(chats, rows.take_all(), strict=True):
        assert list(row["generated_tokens"]) == td.generate(gguf, chat, None, seed, 3).tokens
        expected = td.score(gguf, [(chat, " a"), (chat, " b c")])
        assert list(row["logprobs"]) == pytest.approx(expected, abs=1e-4)


@pytest.fixture
def evaluate(gguf_path, tmp_path, capsys):
    tasks = tmp_path / "tasks.csv"
    tasks.write_text("".join(f'{n},"Of {n} cups the _ broke.",first,last,1\n' for n in range(140)))

    def run(*flags):
        output = tmp_path / "scores.jsonl"
        status = main(["eval", str(tasks), "-m", str(gguf_path), "--output", str(output), *flags])
        printed = capsys.readouterr()
        return (printed.out, output.read_text()) if status == 0 else printed.err

    return run


def test_eval_gives_the_same_file_on_any_number_of_actors(on_ray, evaluate, tmp_path, monkeypatch):
    summary, lines = evaluate()
    assert [json.loads(line)["index"] for line in lines.splitlines()] == list(range(140))
    assert evaluate("--actors", "1") == (summary, lines)
    marker = str(tmp_path / "killed")

    class Dying(cluster._Actor):
        def run(self, work, item):
            if work.func.__name__ == "_score_group" and not os.path.exists(marker):
                open(marker, "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().run(work, item)

    monkeypatch.setattr(cluster, "_Actor", Dying)
    assert evaluate("--actors", "2") == (summary, lines) and os.path.exists(marker)


def test_eval_reports_an_actors_error_in_one_line(on_ray, evaluate, tmp_path):
    assert evaluate("--actors", "1", "--context-length", "4") == evaluate("--context-length", "4")
    missing = ("-m", str(tmp_path / "missing.gguf"))
    assert "no such model" in evaluate(*missing) == evaluate("--actors", "1", *missing)
    assert "need --actors" in evaluate("--actor-cpus", "2")


def test_a_rows_seed_comes_from_the_row():
    generate = Generate(hashing_model, seed=3, max_tokens=8)
    first, second = (generate({"prompt": rows}) for rows in ([[1], [2]], [[2], [1], [1]]))
    assert second["generated_tokens"] == [first["generated_tokens"][row] for row in (1, 0, 0)]
    assert len(set(first["generated_seed"])) == 2
    other = Generate(hashing_model, seed=4, max_tokens=8)({"prompt": [[1]]})
    assert other["generated_seed"][0] != first["generated_seed"][0]

    def numbered(seed):
        generate = Generate(hashing_model, seed=seed, max_tokens=8, seed_column="n")
        return generate({"prompt": [[1]] * 3, "n": np.array([9, 0, 1])})["generated_seed"].tolist()

    assert numbered(0) == [9, 0, 1] and len({*numbered(0), *numbered(1), *numbered(2)}) == 9


def test_a_bad_row_gets_its_error_and_the_others_their_results():
    def model():
        return hashing_model(context_length=6)

    rows = {"prompt": [[1], [1] * 7, None, [99], [1]], "n": [1, 1, 1, 1, 0.5]}
    found = Generate(model, seed_column="n")(rows)
    assert found["finish_reason"] == ["length"] + ["error"] * 4
    assert (
        found["error"][0] == "" and "7 tokens" in found["error"][1] and "0.5" in found["error"][4]
    )
    rows = {"context": [[1], [1] * 7, [1], [1]], "continuation": [[2], [2], [99], [3]]}
    for share_passes in (False, True):
        found = Score(model, share_passes=share_passes)(rows)
        assert found["logprob"][::3] == td.score(model(), [([1], [2]), ([1], [3])])
        assert np.isnan(found["logprob"][1:3]).all() and "too long" in found["score_error"][1]


def as_batch(rows, block=pyarrow.Table.from_pylist):
    return BlockAccessor.for_block(block(rows)).to_batch_format("numpy")


def message(content, **fields):
    return {"role": "user", "content": content, **fields}


# A good value, and others of the same type that hold a null.
TEXTS = "Hi", [None]
IDS = [5, 6], [None, [None], [5, None]]
CHATS = [message("Hi")], [None, [None], [message(None)], [message("Hi", role=None)]]
PARTS = [message([{"type": "text", "text": "Hi"}])], [[message([None])], [message(None)]]
ENCODED = {"input_ids": [5, 6]}, [None, {"input_ids": None}, {"input_ids": [None]}]


@pytest.mark.parametrize("block", [pyarrow.Table.from_pylist, pandas.DataFrame])
@pytest.mark.parametrize(
    ("stage", "column", "good", "bad"),
    [
        *(("generate", "prompt", *kind) for kind in (TEXTS, IDS, CHATS, PARTS, ENCODED)),
        ("generate", "n", 2**53 - 1, [None]),
        *(("score", "context", *kind) for kind in (TEXTS, IDS, CHATS, PARTS, ENCODED)),
        *(("score", "continuation", *kind) for kind in (TEXTS, IDS)),
        ("options", "ends", [" a", " b"], [None, [None], [" a", None]]),
        ("options", "ends", [[5], [6, 7]], [None, [None], [[5], [None]]]),
    ],
)
def test_a_null_fails_its_own_row_only(gguf, block, stage, column, good, bad):
    # Sequences that other tests left would move the last digits, whenever they are collected.
    td.Engine(gguf).clear_cache()
    work, result, error = {
        "generate": (
            Generate(lambda: gguf, None, 0, 3, seed_column="n"),
            "generated_tokens",
            "error",
        ),
        "score": (Score(lambda: gguf), "logprob", "score_error"),
        "options": (Score(lambda: gguf, options_column="ends"), "logprobs", "score_error"),
    }[stage]
    row = {"prompt": "Hi", "n": 1, "context": "Hi", "continuation": " a", column: good}
    (alone,) = work({name: [value] for name, value in row.items()})[result]
    for value in bad:
        found = work(as_batch([row, row | {column: value}, row], block))
        assert list(map(bool, found[error])) == [False, True, False], value
        assert found[result][::2] == [alone] * 2
        assert all(work(as_batch([row | {column: value}], block))[error])


def test_nulls_pass_through_a_pipeline(on_ray):
    rows = [{"id": 0, "prompt": [1, 2], "n": 4}, {"id": 1, "prompt": [1, None], "n": None}]
    rows = ray.data.from_items(rows, override_num_blocks=1)
    one = {"compute": ray.data.ActorPoolStrategy(size=1)}

    def model():
        return td.backends.from_function(lambda tokens: np.cos(np.arange(9.0) + tokens[-1]), 9)

    columns = {"seed_column": "n", "max_tokens": 3}
    rows = rows.map_batches(Generate, fn_constructor_kwargs={"model": model, **columns}, **one)
    columns = {"context_column": "prompt", "continuation_column": "generated_tokens"}
    rows = rows.map_batches(Score, fn_constructor_kwargs={"model": model, **columns}, **one)
    good, bad = sorted(rows.take_all(), key=lambda row: row["id"])
    tokens = td.generate(model(), [1, 2], None, int(good["generated_seed"]), 3).tokens
    assert [good["logprob"]] == td.score(model(), [([1, 2], tokens)])
    assert bad["error"] and bad["score_error"]


def test_a_seed_that_a_null_has_rounded_is_refused():
    rows = as_batch([{"prompt": [1], "n": number} for number in (2**53 + 1, None, 5)])
    errors = Generate(hashing_model, max_tokens=1, seed_column="n")(rows)["error"]
    assert "2**53" in errors[0] and "None" in errors[1] and not errors[2]


def test_another_rows_field_does_not_reach_the_template():
    class Tokenizer(Bytes):
        def apply_chat_template(self, messages, **_):
            return json.dumps(messages)

    generate = Generate(lambda: hashing_model(256, tokenizer=Tokenizer()), max_tokens=3)
    chats = [[message("Hi")], [message("Hi", name="Jo", weight=1.0)]]
    found = generate(as_batch([{"prompt": chat} for chat in chats]))["generated_tokens"]
    assert found == [
        generate({"prompt": [json.dumps(chat)]})["generated_tokens"][0] for chat in chats
    ]


def test_a_prompt_that_cannot_be_healed_fails_its_own_row_only():
    class Tokenizer(Bytes):
        def token_bytes(self):
            return [*super().token_bytes()[:-1], b"ab"]

    generate = Generate(
        lambda: hashing_model(256, tokenizer=Tokenizer()), None, 0, 1, heal_prompt=True
    )
    errors = generate({"prompt": ["a", "ba"]})["error"]
    assert "heal_prompt" in errors[0] and not errors[1]


def test_bad_arguments_and_columns_are_errors(monkeypatch):
    for make, complaint in [
        (lambda: Generate(hashing_model(), max_tokens=1), "a function that opens"),
        (lambda: Generate(hashing_model, seed=None), "a retry"),
        (lambda: Generate(hashing_model, {"top_k": 1}), "settings"),
        (lambda: Generate(hashing_model, max_token=1), "max_token"),
        (lambda: Generate(hashing_model, logprobs=1), "no column for logprobs"),
        (lambda: Generate(hashing_model, rule="block"), "match"),
        (lambda: Generate(hashing_model)({"prompt": "Hi"}), "use map_batches"),
        (lambda: Generate(hashing_model)({"text": []}), "no column 'prompt'"),
        (lambda: Generate(hashing_model)({"prompt": [], "generated_text": []}), "would replace"),
        (lambda: Score(hashing_model, batch_tokens=0), "batch_tokens"),
        (lambda: Score(hashing_model, continuation_column="a", options_column="b"), "not both"),
    ]:
        with pytest.raises((TypeError, ValueError), match=complaint):
            make()
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"tokendraw\[ray\]"), local_cluster():
        pass

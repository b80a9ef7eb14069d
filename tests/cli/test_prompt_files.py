"""`generate` on a pipe and on a file of prompts."""

import json
from pathlib import Path

import pytest
import tokendraw as td
from cli.test_files import jsonl
from helpers import output_seeds, scripted_model, watch_passes
from tokendraw._cli.readers.prompts import read_prompts


def user(text):
    return [{"role": "user", "content": text}]


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def prompts(text, name="prompts.txt", layout="auto"):
    return [entry.prompt for entry in read_prompts(name, text.encode(), layout)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_both_layouts_however_they_are_saved(encoding, end):
    texts = ["{name} is a café, ", "  two\u2028parts", "[1, 2]", '{"a": 1}']
    as_jsonl = [json.dumps({"Prompt": text}, ensure_ascii=False) for text in texts]
    for lines in (texts, as_jsonl):
        data = (end * 2).join(lines).encode(encoding)
        assert [entry[:2] for entry in read_prompts("prompts", data)] == [
            (2 * place + 1, text) for place, text in enumerate(texts)
        ]


def test_a_role_in_any_letter_case():
    assert prompts('{"Messages": [{"Role": " User ", "Content": "Hi"}]}') == [user("Hi")]


def test_a_doubtful_layout_is_never_guessed():
    for text in ('{"prompt": "a"}\nplain', '{"prompt": "a"', '{"text": "a"}', "{'prompt': 'a'}"):
        with pytest.raises(ValueError, match=r"prompts.txt, line \d.*--layout lines"):
            prompts(text)
        assert prompts(text, layout="lines") == text.split("\n")
    with pytest.raises(ValueError, match="line 1: this is not valid JSON"):
        prompts("plain", "prompts.jsonl")
    with pytest.raises(ValueError, match="is a table"):
        prompts("id,prompt\n1,Hi", "prompts.csv")
    assert prompts('[\n {"prompt": "a"},\n {"prompt": "b"}\n]') == ["a", "b"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": 5}, "must be text"),
        ({"prompt": "a", "Prompt": "b"}, "twice"),
        ({"prompt": "a", "messages": user("b")}, "not both"),
        ({"messages": []}, "one message or more"),
        ({"messages": ["a"]}, "role"),
        ({"messages": [{"role": "user.", "content": "a"}]}, "role such as"),
        ({"prompt": None}, "missing or null"),
        ({"messages": user([{"type": "image_url"}])}, "not text"),
        ({"messages": [{"role": "system", "content": "a"}], "system": "b"}, "not both"),
        ({"prompt": "a", "top_p": 2}, "top_p"),
        ({"prompt": "a", "max_tokens": "4"}, "max_tokens"),
        ({"prompt": "a", "stop": [""]}, "stop"),
        ({"prompt": "a", "regex": "("}, "cannot be used"),
        ({"prompt": "a", "repetition_penalty": 1.2}, "a peer's parameter"),
    ],
)
def test_a_bad_record_is_named_before_the_load(record, message, without_loading):
    Path("in").write_text(jsonl({"prompt": "fine"}, record))
    status, _, err = without_loading("generate", "--prompts", "in")
    assert status == 1 and "in, line 2: " in err and message in err


def test_a_pipe_is_the_prompt(run, use, tiny):
    use(tiny)
    expected = td.generate(tiny, user("One\ntwo\n"), seed=1, max_tokens=4).text + "\n"
    for dash in ([], ["-"]):
        assert run("generate", *dash, "-n", 4, "--seed", 1, stdin="One\ntwo\n")[:2] == (0, expected)
    assert "not UTF-8" in run("generate", stdin=b"caf\xe9")[2]


def test_each_prompt_gets_its_own_seeds_text_in_order(run, use, tiny):
    use(tiny)
    texts = [f"Count to {number}." for number in range(20)]
    flags = "--prompts", "-", "--seed", 7, "-n", 3, "--max-sequences", 2
    status, out, err = run("generate", *flags, stdin="\n".join(texts))
    assert status == 0 and err.startswith("20 prompts, 60 tokens") and err.count("\n") == 1
    for index, (record, text) in enumerate(zip(records(out), texts, strict=True)):
        alone = td.generate(tiny, user(text), seed=output_seeds(7, 20)[index], max_tokens=3)
        assert record == {
            "index": index,
            "line": index + 1,
            "prompt": text,
            "text": alone.text,
            "finish_reason": "length",
            "seed": output_seeds(7, 20)[index],
            "prompt_tokens": alone.stats.prompt_tokens,
            "completion_tokens": 3,
        }


def test_the_prompts_share_passes(run, use, tiny, monkeypatch):
    sizes, forward = [], use(tiny)._run
    monkeypatch.setattr(tiny, "_run", lambda feeds: sizes.append(len(feeds)) or forward(feeds))
    run("generate", "--prompts", "-", "-n", 4, "--max-sequences", 3, stdin="a\nb\nc\nd\n")
    assert max(sizes) == 3


def test_fields_are_honoured_or_carried(run, use, tiny):
    use(tiny)
    extra = {"requestId": {"Key": "é"}, "text": "theirs"}
    given = jsonl(
        {"prompt": "Hi", "seed": 5, "max_tokens": 2, "top_k": 3, "system": "Own", **extra},
        {"messages": user("Hi"), "guided_choice": ["yes"]},
        {"messages": user("Hi")},
    )
    flags = "--prompts", "-", "--system", "All", "-n", 5, "--seed", 0
    status, out, err = run("generate", *flags, stdin=given)
    first, second, third = records(out)
    own, shared = ([{"role": "system", "content": text}, *user("Hi")] for text in ("Own", "All"))
    assert first["text"] == td.generate(tiny, own, td.Settings(top_k=3), 5, 2).text
    assert first["extra"] == extra and "requestId, text" in err
    assert second["text"] == "yes" and second["messages"] == user("Hi")
    seed = output_seeds(0, 3)[2]
    assert status == 0 and third["text"] == td.generate(tiny, shared, None, seed, 5).text


def test_a_failed_prompt_gets_a_record_and_the_rest_go_on(run, use, smol, tmp_path):
    [bad] = smol.tokenizer.encode("bad")

    def next_token(tokens):
        if tokens[0] == bad:
            raise RuntimeError("the model broke")
        return 100

    use(scripted_model(next_token, smol.vocab_size, tokenizer=smol.tokenizer, context_length=16))
    flags = "--prompts", "-", "--no-chat-template", "-n", 2, "--output", tmp_path / "out"
    status, out, err = run("generate", *flags, stdin=f"good\n{'long ' * 20}\nbad\ngood")
    found = records((tmp_path / "out").read_text())
    assert [each["finish_reason"] for each in found] == ["length", "error", "error", "length"]
    assert "holds 16" in found[1]["error"] and found[2]["error"] == "the model broke"
    assert (status, out) == (1, "") and "2 of 4 prompts failed, the first on line 2" in err


def test_results_are_written_as_they_come(run, use, smol, tmp_path):
    output, [last] = tmp_path / "out", smol.tokenizer.encode("last")
    seen = []

    def next_token(tokens):
        if tokens[0] == last and len(tokens) > 4:
            seen.append(output.read_text())
            raise KeyboardInterrupt
        return 100 + len(tokens)

    use(scripted_model(next_token, smol.vocab_size, tokenizer=smol.tokenizer))
    given = jsonl({"prompt": "first", "max_tokens": 1}, {"prompt": "last"})
    flags = "--prompts", "-", "--no-chat-template", "--speculate", "off", "--output", output
    assert run("generate", *flags, stdin=given)[0] == 130
    assert seen == [output.read_text()] and records(seen[0])[0]["prompt"] == "first"


@pytest.mark.parametrize("flags", [["--logit-bias", '{"99999": 1}'], ["-m", "."]])
def test_a_run_that_fails_at_the_start_keeps_the_old_output(flags, run, use, tiny, tmp_path):
    use(tiny)
    (output := tmp_path / "out").write_text("kept")
    assert run("generate", "--prompts", "-", "--output", output, *flags, stdin="Hi")[0] == 1
    assert output.read_text() == "kept"
    assert run("generate", "Hi", "-n", 1, "--output", output)[0] == 0
    assert [record["prompt"] for record in records(output.read_text())] == ["Hi"]


def test_a_file_for_openais_batch_api(run, use, tiny):
    use(tiny)
    chat = {"messages": [{"role": "developer", "content": "Own"}, *user("Hi")], "model": "theirs"}
    fields = {"temperature": 1, "top_p": 0.9, "frequency_penalty": 1, "seed": 4, "max_tokens": 6}
    request = {"method": "POST", "url": "/v1/chat/completions"}
    given = jsonl(
        {"custom_id": "a", **request, "body": chat | fields},
        {"custom_id": "b", **request, "body": {"messages": user("Ho")}},
    )
    status, out, err = run("generate", "--prompts", "-", "--temperature", 0, "-n", 3, stdin=given)
    first, second = records(out)
    messages = [{"role": "system", "content": "Own"}, *user("Hi")]
    assert (status, first["custom_id"], second["custom_id"]) == (0, "a", "b")
    assert first["text"] == td.generate(tiny, messages, td.Settings.from_openai(fields), 4, 6).text
    assert first["extra"] == {"model": "theirs"}
    assert second["text"] == td.generate(tiny, user("Ho"), td.Settings(temperature=0), 0, 3).text

    for changes, cause in [
        ({"url": "/v1/embeddings"}, "must be a POST for a completion"),
        ({"body": chat | {"n": 2}}, "n must be 1"),
        ({"body": chat | {"top_p": 2}}, "top_p must be"),
    ]:
        given = jsonl({"custom_id": "a", **request, "body": chat} | changes)
        status, out, err = run("generate", "--prompts", "-", stdin=given)
        assert status != 0 and cause in err and "line 1" in err


def test_a_completion_of_the_batch_api_gets_no_template(run, use, tiny):
    use(tiny)
    body = {"prompt": "Once upon", "temperature": 0, "response_format": {"type": "text"}}
    given = jsonl({"custom_id": "a", "url": "/v1/completions", "body": body})
    flags = "-n", 5, "--system", "Be brief.", "--json-schema", '{"type": "null"}'
    (record,) = records(run("generate", "--prompts", "-", *flags, stdin=given)[1])
    assert record["text"] == td.generate(tiny, "Once upon", td.Settings(temperature=0), 0, 5).text


@pytest.mark.parametrize("way", ["flag", "file", "record", "body"])
def test_a_prediction_reaches_the_model(way, run, use, smol, tmp_path):
    expected = "One two three, four five six; seven eight nine."
    ids, rows = [0, *smol.tokenizer.encode(expected)], []

    def next_token(tokens):
        return ids[min(len(tokens), len(ids) - 1)]

    model = use(scripted_model(next_token, smol.vocab_size, tokenizer=smol.tokenizer))
    model.costs = [1, 1.01]
    watch_passes(model, rows.append)
    (file := tmp_path / "old.txt").write_text(expected, "utf-16")
    record = json.dumps({"prompt": "a", "prediction": expected})
    flags = {
        "flag": ["a", "--prediction", expected],
        "file": ["a", "--prediction-file", file],
        "record": ["--prompts", "-"],
        "body": [
            "a",
            "--preset",
            "openai",
            "--preset-params",
            json.dumps({"prediction": expected}),
        ],
    }
    common = "generate", "--no-chat-template", "-n", len(ids) - 1
    status, out, err = run(*common, *flags[way], stdin=record if way == "record" else None)
    assert status == 0 and expected in out and len(rows) < 7 and "no effect" not in err

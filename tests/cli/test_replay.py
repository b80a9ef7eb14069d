"""How much work `tokendraw replay` makes of a long chat."""

from types import SimpleNamespace

from cli.test_files import jsonl
from tokendraw._cli import main, replay


def test_the_work_is_linear_in_the_turns(tmp_path, monkeypatch):
    encoded, prompts = [], []
    tokenizer = SimpleNamespace(
        encode=lambda text, **_: encoded.append(text) or list(text.encode())
    )
    monkeypatch.setattr(replay, "load_tokenizer", lambda name: tokenizer)
    monkeypatch.setattr(replay, "replay", lambda _, prompt, *rest: prompts.append(prompt) or 1)
    texts = [f"{turn:.<500}" for turn in range(400)]
    roles = ["user", "assistant"] * 200
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    (tmp_path / "log").write_text(jsonl({"messages": messages}))
    assert main(["replay", str(tmp_path / "log"), "--vocab-size", "256"]) == 0
    whole = ["\n".join(texts[:turn]).encode() for turn in range(1, 400, 2)]
    assert [bytes(prompt) for prompt in prompts] == [text[-(2**14 + 1002) :] for text in whole]
    assert sum(map(len, encoded)) < 2 * len(whole[-1])

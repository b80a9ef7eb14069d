"""A tokenizer of any pieces, a model that says its lines, and a chat template for each format."""

import json

import numpy as np
import tokendraw as td
from helpers import GREEDY

END, TURN = "<|end|>", "<|turn|>"
ASK = [{"role": "user", "content": "Go."}]
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "unit": {"enum": ["celsius", "fahrenheit"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city"],
}


def tool(name, parameters=None):
    function = {"name": name, "description": "It helps."}
    return {
        "type": "function",
        "function": function | ({"parameters": parameters} if parameters else {}),
    }


TOOLS = [tool("weather", WEATHER), tool("time")]


def template(calls, turn=""):
    return (
        "{% if tools %}<|turn|>system\n{{ tools | tojson }}<|end|>{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n" + turn + "{% endif %}"
    )


def each_call(text, between=""):
    joint = "{% if not loop.first %}{{ " + json.dumps(between) + " }}{% endif %}"
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + joint + text + "{% endfor %}"


JSON_CALL = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'
XML_CALL = (
    "<tool_call>\n<function={{ f.name }}>\n"
    "{% for k, v in f.arguments | items %}<parameter={{ k }}>\n"
    "{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>"
)
HERMES_CALLS = each_call("<tool_call>\n" + JSON_CALL + "}\n</tool_call>", "\n")
TEMPLATES = {
    "hermes": template(HERMES_CALLS),
    "hermes, on one line": template(each_call("<tool_call>" + JSON_CALL + "}</tool_call>")),
    "qwen-xml": template(each_call(XML_CALL, "\n")),
    "llama3": template(each_call(JSON_CALL.replace('"arguments"', '"parameters"') + "}")),
    "mistral": template(each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")),
    "mistral, with ids": template(
        each_call("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}")
    ),
    "mistral, as a list": template(
        "[TOOL_CALLS] [" + each_call(JSON_CALL + ', "id": "{{ c.id }}"}', ", ") + "]"
    ),
}


class Pieces:
    """Every byte, and then the special tokens and the pieces. Id 256 ends the text."""

    eos_token_id = 256

    def __init__(self, pieces=(), specials=(), chat_template=TEMPLATES["hermes"]):
        special = [text.encode() for text in (END, TURN, *specials)]
        more = (piece.encode() if isinstance(piece, str) else piece for piece in pieces)
        self.pieces = list(dict.fromkeys([*(bytes([n]) for n in range(256)), *special, *more]))
        self.specials = dict(enumerate((END, TURN, *specials), 256))
        self.chat_template = chat_template

    def __len__(self):
        return len(self.pieces)

    def token_bytes(self):
        return self.pieces

    def special_token_texts(self):
        return self.specials

    def encode(self, text, add_special_tokens=True, split_special_tokens=False):
        wide = self.pieces[256 + split_special_tokens * len(self.specials) :]
        rest, tokens = text.encode(), []
        while rest:
            piece = max(filter(rest.startswith, wide), key=len, default=rest[:1])
            tokens.append(self.pieces.index(piece))
            rest = rest[len(piece) :]
        return tokens

    def decode(self, tokens):
        return b"".join(self.pieces[token] for token in tokens).decode(errors="replace")

    def apply_chat_template(self, messages, tokenize=True, **arguments):
        from transformers.utils.chat_template_utils import render_jinja_template

        own = {"chat_template": self.chat_template, "bos_token": "", "eos_token": END}
        (text,), _ = render_jinja_template([messages], **own, **arguments)
        return self.encode(text) if tokenize else text


def actor(tokenizer, script):
    """It wants to say these tokens or this text, and then end. `.prompts` has what it saw."""
    tokens = tokenizer.encode(script, add_special_tokens=False) if type(script) is str else script
    tokens, prompts = [*tokens, tokenizer.eos_token_id], []
    floor = np.linspace(0, -1, len(tokenizer), dtype=np.float32)
    floor[tokenizer.eos_token_id] = 1

    def row(history):
        prompts[:] = prompts or [list(history)]
        logits = floor.copy()
        logits[tokens[min(len(history) - len(prompts[0]), len(tokens) - 1)]] = 30
        return logits

    ends = [tokenizer.eos_token_id]
    model = td.backends.from_function(row, len(tokenizer), tokenizer=tokenizer, eos_tokens=ends)
    model.prompts = prompts
    return model


def say(script, prompt=ASK, settings=GREEDY, tokenizer=None, max_tokens=400, **options):
    model = actor(tokenizer or Pieces(), script)
    return td.generate(model, prompt, settings, 1, max_tokens, **{"speculate": "off"} | options)


def calls_of(result):
    assert all(call.complete for call in result.tool_calls)
    return [(call.name, json.loads(call.arguments)) for call in result.tool_calls]


def hermes(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def cut(dice, text):
    """Its bytes in pieces, which may end inside a character or run across a tag."""
    data, pieces = text.encode(), []
    while data:
        size = dice.choice([1, 1, 2, 3, 5, 8, 13, 30])
        pieces, data = [*pieces, data[:size]], data[size:]
    return pieces

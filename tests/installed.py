"""What an installed package must do with NumPy alone: a grammar, a tool call and a watermark."""

import json
import sys
import sysconfig

import numpy as np
import tokendraw as td

END = 256
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}


class Bytes:
    def token_bytes(self):
        return [*(bytes([byte]) for byte in range(END)), b""]

    def encode(self, text, *, add_special_tokens=True):
        return list(text.encode())

    def decode(self, tokens):
        return bytes(token for token in tokens if token < END).decode(errors="replace")


def outputs(settings=None, **options):
    """Those of one request, on a model that knows nothing, and ends where it may."""
    batch, row = td.Batch(END + 1, Bytes(), [END]), np.append(np.zeros(END), 20)
    batch.add("Hello", settings, 1, **options)
    while len(batch):
        step = batch.propose(8)
        yield from batch.verify(step, [row] * step.rows)


text = "".join(each.text for each in outputs(constraint=td.grammar.json_schema(CITY)))
assert json.loads(text)["city"] in ("Oslo", "Lima"), text

tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
asked = outputs(tools=tools, tool_choice="required", tool_format="hermes")
pieces = [piece for each in asked for piece in each.tool_calls]
assert pieces[0].name == "weather" and pieces[-1].complete, pieces
assert json.loads("".join(piece.arguments for piece in pieces))["city"] in ("Oslo", "Lima")

mark = td.Watermark(b"a key for the tests")
marked = outputs(td.Settings(min_tokens=50), watermark=mark)
assert mark.detect([token for each in marked for token in each.tokens]).p_value < 1e-9

assert not (sysconfig.get_config_var("Py_GIL_DISABLED") and sys._is_gil_enabled())
print(f"tokendraw {td.__version__} works on Python {sys.version.split()[0]}")

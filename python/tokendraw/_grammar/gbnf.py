"""From llama.cpp's GBNF to Lark, by llguidance's converter, mended where it would change the
language."""

import re

from .._extras import require
from .limits import LARK_ATOM

_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U(00[01][0-9a-fA-F]{5})|.)", re.DOTALL)


def _spelt(escape: re.Match[str]) -> str:
    """The converter drops the leading zeros of a code point."""
    if not (digits := escape[1] or escape[2]):
        return escape[0]
    code = int(digits, 16)
    return f"\\x{code:02x}" if code < 128 else chr(code)


def _mended(atom: re.Match[str]) -> str:
    if atom[0].startswith('"'):
        # llguidance 1.7 reads only JSON's escapes in a string.
        return _ESCAPE.sub(lambda escape: escape[0].replace("\\x", "\\u00"), atom[0])
    # In GBNF a dot matches a newline.
    return "/(?s:.)/" if atom[0] == "/./" else atom[0]


def as_lark(grammar: str) -> str:
    convert = require("llguidance.gbnf_to_lark", "grammar").gbnf_to_lark
    try:
        lark: str = convert(_ESCAPE.sub(_spelt, grammar) + "\n")
    except RecursionError:
        raise ValueError("the grammar cannot be used: it is nested too deeply") from None
    except Exception as error:
        # It raises the bare base class too.
        raise ValueError(f"the grammar cannot be used: {error}") from None
    lark = LARK_ATOM.sub(_mended, lark)
    # The lexer never gives a character back, so `[a-z]+ "ing"` would have no end. As one terminal,
    # which it can be if no rule leads back to itself, the grammar is matched exactly.
    if re.findall(r"\b[a-z]\w*", LARK_ATOM.sub(" ", lark)) == ["llguidance", "start"]:
        return re.sub("(?m)^start:", "start: WHOLE__\nWHOLE__:", lark)
    return lark

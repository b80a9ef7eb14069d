"""Reading another system's parameters, key by key."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, cast

from ... import _native
from ..._text.adapters import adapted
from ..._text.tokenizer import Tokenizer
from .. import sizes
from .refused import ADVICE, SYNONYMS, does_nothing

Fields = dict[str, Any]


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _as_mapping(params: Any) -> Any:
    # The class comes first: a body's own keys may show as attributes, and may have any name.
    for owner in (type(params), params):
        if isinstance(names := getattr(owner, "__struct_fields__", None), tuple | list):
            return {name: getattr(params, name) for name in names}
        for export in ("to_dict", "model_dump"):
            if callable(getattr(owner, export, None)):
                return getattr(owner, export)(*[params] if owner is not params else [])
        if isinstance(params, Mapping):
            break
    return params


class Params:
    """A request body whose keys are taken one by one. A null counts as absent."""

    def __init__(self, system: str, params: Any) -> None:
        params = _as_mapping(params)
        if not isinstance(params, Mapping):
            raise TypeError(f"params must be a dict, got {type(params).__name__}")
        self.system = system
        self._left = {key: value for key, value in params.items() if value is not None}
        self._taken: Fields = {}

    def has(self, name: str) -> bool:
        return name in self._left

    def take(self, names: str, default: Any = None) -> Any:
        """The value under the first of several spellings that is present."""
        found = {name: self._left.pop(name) for name in names.split() if name in self._left}
        value = next(iter(found.values()), default)
        self._taken |= dict.fromkeys(found, value)
        return value

    def number(
        self, names: str, default: float, low: float = -math.inf, high: float = math.inf
    ) -> float:
        value, name = self.take(names, default), names.split()[0]
        if not _is_number(value):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
        if not low <= value <= high:
            raise ValueError(f"{name} must be from {low} to {high} for {self.system}, got {value}")
        return cast(float, value)

    def integer(self, names: str, default: int, low: float = -math.inf) -> int:
        value = self.number(names, default, low)
        if value % 1 != 0:
            raise TypeError(f"{names.split()[0]} must be an integer, got {value}")
        return int(value)

    def flag(self, name: str) -> bool:
        value = self.take(name, False)
        if value not in (True, False):
            raise TypeError(f"{name} must be true or false, got {value!r:.60}")
        return bool(value)

    def cannot(self, option: str, advice: str = "") -> ValueError:
        return ValueError(
            f"the {self.system} preset cannot honour {option}{advice and ': '}{advice}"
        )

    def encode(self, option: str, tokenizer: Tokenizer | None, text: str) -> list[int]:
        if tokenizer is None:
            raise self.cannot(
                f"the text {text!r:.60} in {option}", "pass tokenizer=, or give token ids"
            )
        return list(adapted(tokenizer).encode(text, add_special_tokens=False))

    def finish(self, fields: Fields) -> Fields:
        for name, value in self._left.items():
            # Front ends send one setting under every server's name for it.
            read = [self._taken[other] for other in SYNONYMS.get(name, ()) if other in self._taken]
            if not does_nothing(name, value) and not (_is_number(value) and value in read):
                raise self.cannot(f"{name}={value!r}"[:200], ADVICE.get(name, ""))
        return fields


def check_texts(option: str, texts: list[str]) -> None:
    """Refuses too much to tokenise, before any of it is."""
    for unit, count, most in (
        ("texts", len(texts), sizes.MOST_TEXTS),
        ("characters", sum(map(len, texts)), sizes.MOST_CHARACTERS),
    ):
        if count > most:
            raise ValueError(f"{option} may hold {most} {unit}, got {count}")


def bias_pairs(name: str, value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        pairs = sizes.at_most(
            name, value.items() if isinstance(value, Mapping) else value, sizes.MOST_IDS
        )
        with suppress(TypeError, ValueError):
            return [(key, bias) for key, bias in pairs]
    raise TypeError(f"{name} must map tokens to biases, or be a list of such pairs")


def is_id_text(key: Any) -> bool:
    return isinstance(key, str) and key.strip().removeprefix("-").isdecimal()


def summed_bias(biases: Any) -> dict[int, float]:
    """Biases by id, from a mapping or pairs. JSON's keys are texts; repeated ids add up."""
    summed: dict[int, float] = {}
    for key, bias in bias_pairs("logit_bias", biases):
        if isinstance(key, str) and not is_id_text(key):
            raise ValueError(f"logit_bias must have token ids for keys, got {key!r}")
        if not _is_number(bias):
            raise TypeError(f"logit_bias must have numbers for values, got {bias!r}")
        (token,) = _native.checked_ids("logit_bias", [int(key) if isinstance(key, str) else key])
        if abs(bias) > 1e308 and isinstance(bias, Integral):
            raise ValueError("logit_bias holds a number that is too large for a float")
        summed[token] = summed.get(token, 0.0) + float(bias)
    return summed


def clamp(value: float, low: float = 0.0, high: float = 1.0) -> float:
    return min(max(value, low), high)


def listed(name: str, value: Any, most: int = sizes.MOST_IDS) -> list[Any]:
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list, got {type(value).__name__}")
    return sizes.at_most(name, value, most)

"""A flag for each field of `Settings`, on top of a preset."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

from .. import Backend, Settings, _native
from . import options, presets

FIELDS = {name: default for name, *_, default in _native.setting_fields()}
# For each kind of field: what reads its flag, and how the help shows that.
_READERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "Integer": (int, "N"),
    "Number": (float, "X"),
    "Text": (options.text, "TEXT"),
    "Flag": (options.json_value, "true|false"),
    "Names": (options.names, "NAME,..."),
    "Json": (options.json_value, "JSON"),
}


def _add_field(
    group: argparse._ArgumentGroup, name: str, meaning: str, kind: str, default: Any
) -> None:
    if kind == "Names":
        meaning += f" (default: {', '.join(default)})"
    elif default is not None:
        is_empty = not default and not isinstance(default, int | float)
        meaning += f" (default: {'none' if is_empty else json.dumps(default)})"
    # The flag's own default stays None, so that one that is not given leaves the preset's value.
    reader, shape = _READERS[kind]
    group.add_argument(options.flag(name), type=reader, metavar=shape, help=meaning)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "sampling",
        "The groups below are the fields of tokendraw.Settings. Their defaults sample the model's "
        "own distribution. A preset changes the defaults, and flags come last.",
    )
    group.add_argument(
        "--seed",
        type=options.seed,
        metavar="N",
        help="the same seed gives the same text (default: a random one)",
    )
    presets.add_arguments(group)
    for family, fields in groupby(_native.setting_fields(), lambda field: field[1]):
        group = parser.add_argument_group(family)
        for name, _, meaning, kind, default in fields:
            _add_field(group, name, meaning, kind, default)


def read(arguments: argparse.Namespace) -> Callable[[Backend | None], Settings]:
    """Checks all that needs no model, and returns what makes the settings for a model.

    A preset's seed, stop strings and the like fill in the flags that were not given.
    """
    fields = {name: value for name in FIELDS if (value := getattr(arguments, name)) is not None}
    make = partial(presets.make_settings, arguments.preset, presets.read(arguments), fields)
    make(None)
    return make

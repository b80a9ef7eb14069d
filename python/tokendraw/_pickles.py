"""A pickle names a class or function by its module, so a released module's name must still lead
to it."""

import sys

from ._engine.results import Chunk, Generation, Stats
from ._sampling import settings
from ._speculation.ouroboros import Ouroboros
from ._text.vocabulary import Vocabulary

# Each of these held public names, which the package itself still has.
_MOVED = (
    "_constraint", "_generate", "_load", "_ouroboros", "_results", "_score", "_tokenizer",
    "_vocabulary",
)  # fmt: skip


def keep_released_names() -> None:
    for name in _MOVED:
        sys.modules[f"tokendraw.{name}"] = sys.modules["tokendraw"]
    sys.modules["tokendraw._settings"] = settings
    # New pickles name no module that is free to move.
    for kind in (settings.Settings, Chunk, Generation, Stats, Ouroboros, Vocabulary):
        kind.__module__ = "tokendraw"
    settings._Bias.__module__ = "tokendraw._settings"

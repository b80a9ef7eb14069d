"""Noticing that a model's weights have changed, quickly enough to look before every pass."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import chain
from typing import Any


class WeightWatch(ABC):
    """Walking a model is slow, so this keeps live views of the containers that hold its parts."""

    def __init__(self, model: Any) -> None:
        self._model, self._version = model, 0
        self._scan()

    @abstractmethod
    def _containers(self) -> list[Iterable[Any]]:
        """Each shows the tensors or the modules that some part of the model now has."""

    def _scan(self) -> None:
        self._views = self._containers()
        # While these are held, no new object can have one of their ids.
        self._members = list(chain.from_iterable(self._views))
        self._ids = list(map(id, self._members))

    def _has_changed(self) -> bool:
        return list(map(id, chain.from_iterable(self._views))) != self._ids

    def version(self) -> int:
        """A number that grows when the model is not as it was at the last call."""
        if self._has_changed():
            self._version += 1
            self._scan()
        return self._version

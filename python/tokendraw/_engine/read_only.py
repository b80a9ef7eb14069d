"""The lists of a `Step`."""

from typing import Any, NoReturn


class ReadOnlyList(list[Any]):
    """Compares, slices and adds as a list does. `+=` and `*=` make a new list, as with a tuple."""

    __slots__ = ()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a Step cannot be edited, since verify checks what propose gave: copy it")

    __setitem__ = __delitem__ = append = extend = insert = _refuse
    pop = remove = clear = sort = reverse = _refuse

    def __iadd__(self, other: Any) -> list[Any]:  # type: ignore[override, misc]
        return [*self, *other]

    def __imul__(self, count: Any) -> list[Any]:  # type: ignore[override, misc]
        return self * int(count)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)

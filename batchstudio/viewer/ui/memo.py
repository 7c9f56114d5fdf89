"""`Memo`, with which a panel computes what it shows only when its inputs change."""

from collections.abc import Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Memo(Generic[_T]):
    """Keeps one value, and the key that it was computed for."""

    def __init__(self) -> None:
        self._kept: tuple[object, _T] | None = None

    def get(self, key: object, compute: Callable[[], _T]) -> _T:
        """Returns the value. `key` is compared with `==`, and must have all that it depends on."""
        if self._kept is None or self._kept[0] != key:
            self._kept = key, compute()
        return self._kept[1]

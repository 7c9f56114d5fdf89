"""Keeps what has been worked out from a fixed history, since several checks need it."""

import functools
import weakref
from collections.abc import Callable
from typing import TypeVar

from batchstudio.history.base_history import BaseHistory
from batchstudio.history.store import Store

_T = TypeVar("_T")


def once_per_history(function: Callable[[BaseHistory], _T]) -> Callable[[BaseHistory], _T]:
    """Keeps a result that several checks need. It must not refer to the history or its store."""
    results: weakref.WeakKeyDictionary[Store, _T] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def cached(history: BaseHistory) -> _T:
        if not history.store.rows_immutable:
            return function(history)
        if history.store not in results:
            results[history.store] = function(history)
        return results[history.store]

    return cached

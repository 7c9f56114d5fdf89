"""Keeps the results of forward passes, up to a limit on their memory."""

import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchstudio.history.forward import Quantities
from batchstudio.history.store import Store

MAX_BYTES = 256 << 20


class _Batch(NamedTuple):
    """The results of one pass, and the ascending keys of its rows."""

    keys: np.ndarray
    quantities: Quantities

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + sum(each.nbytes for each in self.quantities.values())


class Cache:
    """The results for one revision of a store's rows.

    A pass gives all quantities at once. When there is no more room, the cache first drops the
    quantities that have gone unread for longest, and then the oldest batches.
    """

    def __init__(self, store: Store) -> None:
        self.revision = store.revision
        self._envs_per_step = int(store.env_ids[-1]) + 1
        self._batches: list[_Batch] = []
        self._bytes = 0
        # The quantities that have been read, the most recent last.
        self._read: dict[str, None] = {}
        self._lock = threading.Lock()

    def keys(self, steps: np.ndarray, envs: np.ndarray) -> np.ndarray:
        return steps.astype(np.int64) * self._envs_per_step + envs

    def find(self, quantity: str, keys: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields places among some ascending keys, and the values that it has for them."""
        with self._lock:
            self._read.pop(quantity, None)
            self._read[quantity] = None
            batches = [
                (b.keys, b.quantities[quantity]) for b in self._batches if quantity in b.quantities
            ]
        for own, values in batches:
            start, stop = np.searchsorted(keys, [own[0], own[-1] + 1]).tolist()
            if start < stop:
                rows = np.searchsorted(own, keys[start:stop])
                is_kept = own[rows] == keys[start:stop]
                yield start + np.flatnonzero(is_kept), values[rows[is_kept]]

    def add(self, keys: np.ndarray, quantities: Quantities) -> None:
        with self._lock:
            self._batches.append(_Batch(keys, dict(quantities)))
            self._bytes += self._batches[-1].nbytes
            by_age = [*(name for name in quantities if name not in self._read), *self._read]
            for name in by_age[:-1]:
                for batch in self._batches if self._bytes > MAX_BYTES else ():
                    if name in batch.quantities:
                        self._bytes -= batch.quantities.pop(name).nbytes
            while self._bytes > MAX_BYTES:
                self._bytes -= self._batches.pop(0).nbytes

    def drop_before(self, step: int) -> None:
        """Drops the batches whose steps have all left the ring."""
        with self._lock:
            kept = [each for each in self._batches if each.keys[-1] >= step * self._envs_per_step]
            if len(kept) < len(self._batches):
                self._batches, self._bytes = kept, sum(each.nbytes for each in kept)


_caches: weakref.WeakKeyDictionary[Store, Cache] = weakref.WeakKeyDictionary()


def of(store: Store) -> Cache:
    """Returns the cache for a store's rows. Call it inside `store.one_moment()`."""
    cache = _caches.get(store)
    if cache is None or cache.revision != store.revision:
        cache = _caches[store] = Cache(store)
    if not store.rows_immutable:
        cache.drop_before(store.steps.start)
    return cache


def share(source: Store, copy: Store) -> None:
    """Lets a fixed copy of some rows use their source's cache."""
    _caches[copy] = of(source)
    copy.revision = source.revision

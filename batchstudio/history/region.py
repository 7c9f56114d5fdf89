"""`Region`: some steps of some envs, which are read a block at a time."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchstudio.base import long_jobs
from batchstudio.history.store import Store, blocks


class Region(NamedTuple):
    """Consecutive steps of the envs at ascending positions. The steps must stay in the store."""

    store: Store
    steps: range
    positions: np.ndarray

    @property
    def envs(self) -> np.ndarray:
        return self.store.env_ids[self.positions]

    def blocks(self, *channels: str) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """Yields some of the steps at a time, with those channels as `[steps, envs, ...]`."""
        width = sum(math.prod(self.store.layout.fields[name].shape) for name in channels)
        for steps in blocks(np.asarray(self.steps), width * len(self.positions)):
            long_jobs.raise_if_stopped()
            asked = {name: self.store.request(steps, self.positions, name) for name in channels}
            yield steps, {name: request.result() for name, request in asked.items()}

    def at(self, steps: np.ndarray) -> np.ndarray:
        """Returns one row of each env, given a step for each."""
        rows = np.empty(len(steps), self.store.layout.record)
        asked = {
            step: self.store.request(np.array([step]), self.positions[steps == step])
            for step in np.unique(steps).tolist()
        }
        for step, request in asked.items():
            rows[steps == step] = request.result()[0]
        return rows


@contextlib.contextmanager
def everything(store: Store, among: np.ndarray | None = None) -> Iterator[Region]:
    """Yields all steps of all envs, or of some. They stay in the store until the block ends."""
    with contextlib.nullcontext() if store.rows_immutable else store.one_moment():
        store.refresh()
        yield Region(store, store.steps, np.arange(len(store.env_ids)) if among is None else among)

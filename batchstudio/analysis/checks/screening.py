"""Chooses the envs of a large batch that the checks look at closely: suspects, and a sample."""

import dataclasses
from typing import NamedTuple

import numpy as np

from batchstudio.history.forward import MujocoPass
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.region import Region

# A running source waits while its rows are copied.
_MAX_COPIED_BYTES = 128 << 20
_MIN_ENVS = 6
# Of 4,096 normally distributed values, the farthest has a score of about 4.5.
_MIN_SCORE = 5.0


class ChosenEnvs(NamedTuple):
    """Some envs of a store over its newest steps.

    Attributes:
        rows: The steps, and the positions of all of them.
        suspects: The positions of those that were chosen because they stand out.
        sample: The positions of those that stand for the batch, or None if no env is left out.
    """

    rows: Region
    suspects: np.ndarray
    sample: np.ndarray | None

    def copied(self) -> MemoryStore:
        """Returns a fixed copy, whose derived channels compile no physics."""
        store, steps, positions = self.rows
        origin = dataclasses.replace(store.origin.at(steps[-1]), forward=MujocoPass())
        if self.sample is not None:
            origin = dataclasses.replace(origin, sample=tuple(store.env_ids[self.sample].tolist()))
        rows = store.request(np.asarray(steps), positions).result()
        return MemoryStore(origin, store.layout, self.rows.envs, steps.start, rows)


def choose(whole: Region, asked: np.ndarray, max_rows: float = np.inf) -> ChosenEnvs:
    """Returns all envs if they fit. Otherwise it screens them all, and keeps those `asked` for."""
    store = whole.store
    most_rows = _MAX_COPIED_BYTES // store.layout.row_bytes
    steps = whole.steps[-max(most_rows // min(_MIN_ENVS, len(whole.positions)), 1) :]
    count = max(int(min(most_rows, max_rows)) // len(steps), _MIN_ENVS)
    rows = whole._replace(steps=steps, positions=np.union1d(whole.positions, asked))
    if count >= len(whole.positions):
        return ChosenEnvs(rows, np.zeros(0, int), None)
    suspects = np.zeros(0, int)
    # The window's clip of a running trainer has only some of the envs.
    if len(whole.positions) == len(store.env_ids):
        suspects = _by_suspicion(store.outliers(steps).result())[: count // 3]
    typical = np.intersect1d(store.typical, whole.positions)
    sample = np.sort(np.random.default_rng(0).permutation(typical)[: count - len(suspects)])
    positions = np.unique(np.concatenate([suspects, sample, asked]))
    return ChosenEnvs(rows._replace(positions=positions), suspects, sample)


def _by_suspicion(outliers: np.ndarray) -> np.ndarray:
    """Returns the positions of the envs that stand out, the most suspect first.

    Each test of each channel has its turn before any has a second. Otherwise the envs that have
    fallen would take every place, since they stand out in so many columns.
    """
    turns: dict[tuple[int, int], list[int]] = {}
    ranked = []
    for position, score, channel, test in outliers[np.argsort(-outliers["score"])].tolist():
        earlier = turns.setdefault((channel, test), [])
        if score >= _MIN_SCORE and position not in earlier:
            ranked.append((len(earlier), -score, position))
            earlier.append(position)
    return np.array(list(dict.fromkeys(position for *_, position in sorted(ranked))), int)

"""Chooses the rows that `explain` looks at, and collects its findings."""

from collections.abc import Iterator

import numpy as np

from batchstudio import errors
from batchstudio.analysis.checks import chatter, dropped, groups, limits, not_finite, penetration
from batchstudio.analysis.checks.registry import Finding, counted
from batchstudio.history import derived, region
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.region import Region
from batchstudio.history.store import Query, Store

# A running source waits while its rows are copied. Of a larger ring, only some envs are taken.
_MAX_COPIED_BYTES = 128 << 20
# The forward passes take seconds on any device.
_MAX_PASSES = 256
_MIN_STEPS = 32


class Examination:
    """One call of `explain`. Creating it reads what it needs from a running source.

    Attributes:
        steps: The steps that are examined.
        gravest: The findings about bad numbers and dropped contacts, which take no time.
        left_out: Sentences that say which rows have not been examined so far, and for what.
    """

    def __init__(self, store: Store, env: int | None, among: np.ndarray | None = None) -> None:
        """Takes the env that is asked about, if any, and the positions that can be read."""
        self.left_out: list[str] = []
        asked = region.positions_of(store, [] if env is None else [env])
        self._env = None if env is None else int(env)
        store.warm("health", Query.ROWS)
        with region.everything(store, among) as whole:
            if not whole.steps:
                raise errors.Error("The history has no rows yet.")
            self.steps = whole.steps
            self.gravest = [
                *not_finite.findings(whole, self._env),
                *dropped.findings(_only(whole, self._env)),
            ]
            self._rows = whole if store.rows_immutable else self._copied(whole, asked)

    def findings(self) -> Iterator[Finding]:
        """Yields the findings, the gravest first. The later ones may take seconds."""
        yield from self.gravest
        own = _only(self._rows, self._env)
        some, steps = self._for_forward_pass(own)
        yield from limits.saturation(some, steps)
        yield from limits.joint_limit(own)
        yield from penetration.findings(some, steps)
        yield from chatter.findings(own)
        yield from groups.termination(own)
        if 1 < len(self._rows.positions) < groups.MIN_ENVS:
            self.left_out.append(
                f"To say what sets the worst envs apart takes {groups.MIN_ENVS} envs or more."
            )
        yield from groups.findings(self._rows, self._env)

    def _copied(self, whole: Region, asked: np.ndarray) -> Region:
        store, positions = whole.store, whole.positions
        fitting = max(_MAX_COPIED_BYTES // (len(whole.steps) * store.layout.row_bytes), 1)
        if fitting < len(positions):
            positions = np.union1d(_spread(positions, fitting), asked)
            self.left_out.append(
                f"All envs were examined for bad numbers and dropped contacts, and "
                f"{len(positions):,} of {len(whole.positions):,} for the rest."
            )
        rows = store.request(np.asarray(whole.steps), positions).result()
        ids = store.env_ids[positions]
        copy = MemoryStore(store.origin, store.layout, ids, whole.steps.start, rows)
        derived.share_cache(store, copy)
        return Region(copy, whole.steps, np.arange(len(ids)))

    def _for_forward_pass(self, rows: Region) -> tuple[Region, np.ndarray]:
        """Returns the envs and the steps whose derived channels are computed."""
        origin = rows.store.origin
        limit = _MAX_PASSES * origin.forward.batch_size(origin.models)
        steps = _spread(np.asarray(rows.steps), max(limit // len(rows.positions), _MIN_STEPS))
        positions = _spread(rows.positions, max(limit // len(steps), 1))
        if len(steps) * len(positions) < len(rows.steps) * len(rows.positions):
            self.left_out.append(
                f"Saturation and penetration were computed for {len(steps):,} of "
                f"{len(rows.steps):,} steps, in {counted(len(positions), 'env')}."
            )
        return rows._replace(positions=positions), steps


def _only(rows: Region, env: int | None) -> Region:
    return rows if env is None else rows._replace(positions=region.positions_of(rows.store, [env]))


def _spread(values: np.ndarray, count: int) -> np.ndarray:
    """Returns at most `count` of some values, evenly spaced, in their order."""
    return values[np.linspace(0, len(values) - 1, min(count, len(values))).round().astype(int)]

"""The sums of a ring's scalar channels from which a run's curves are made, in any library.

The steps are summed in bins of `BIN_STEPS`. That is the only pass over the ring's rows, and all the
other sums are taken from its result.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchstudio.history import measures
from batchstudio.history.ring.packing import Blocks, library_of
from batchstudio.history.schema import channels
from batchstudio.history.schema.arrays import Array, cast
from batchstudio.history.schema.row import Layout

BIN_STEPS = 8
"""The steps in one bin. Step `k` is in bin `k // BIN_STEPS`."""

EPISODE_LENGTH, EPISODE_REWARD = "episodes/length", "episodes/reward"
"""The curves of the episodes that have ended. Their values exist only in an episode's last row."""

CURVE, REASON, EVENT = "curve", "reason", "event"

_NO_CURVE = ("time", "health")
# Neighbouring columns are summed as they lie if there are this many. Fewer are faster one by one.
_MIN_WIDE = 4


class Column(NamedTuple):
    """A quantity that is summed: a `CURVE`, a `REASON` for which episodes end, or an `EVENT`."""

    kind: str
    name: str


REWARD, FAILED, BEGUN = Column(CURVE, "reward"), Column(EVENT, "failed"), Column(EVENT, "begun")


class Totals(NamedTuple):
    """The sums of some steps. Along each axis of 2 are the finite values' sum and their number.

    Attributes:
        by_env: `[2, envs]` for each column.
        by_bin: `[2, bins]` for each column.
        rewards: `[2, bins, envs]`. It is 0 if there is no reward.
        failures: `[bins, envs]`.
    """

    by_env: dict[Column, np.ndarray]
    by_bin: dict[Column, np.ndarray]
    rewards: np.ndarray
    failures: np.ndarray


class Summing(NamedTuple):
    """The static argument of `sum_bins`."""

    layout: Layout
    bins: int


def sum_bins(about: Summing, blocks: Blocks, asked: Array) -> Array:
    """Returns the arrays of `Totals` for one device, flattened into one. `decoded` undoes that.

    `asked` has the slot of the first bin's first step, and the range of the steps from there that
    count.
    """
    library = library_of(blocks)
    xp = library.xp
    first_slot, start, stop = library.numbers(asked)[:3]
    capacity, size = len(next(iter(blocks.values()))), about.bins * BIN_STEPS  # pyright: ignore[reportArgumentType]
    steps = library.arange(size)
    is_partial = (start > 0) | (stop < size)
    names, pairs = [], []
    for columns, values in _quantities(about.layout, blocks, (steps + first_slot) % capacity):

        def masked(values: Array = values) -> Array:
            is_wanted = ((steps >= start) & (steps < stop))[:, None]
            return xp.where(is_wanted, cast(values, "float32"), xp.nan)

        wanted = library.switch(is_partial, [functools.partial(cast, values, "float32"), masked])
        names += columns
        pairs.append(
            library.finite_sums(xp.reshape(wanted, (len(columns), about.bins, BIN_STEPS, -1)))
        )
    # Its axes are the sum or the number, the columns, the bins and the envs.
    sums = xp.concat([half for halves in zip(*pairs, strict=True) for half in halves])
    sums = xp.reshape(sums, (2, len(names), *sums.shape[1:]))
    failed = names.index(FAILED)
    reward = names.index(REWARD) if REWARD in names else failed
    parts = xp.sum(sums, axis=2), xp.sum(sums, axis=3), sums[:, reward], sums[0, failed]
    return xp.concat([xp.reshape(part, (-1,)) for part in parts])


def decoded(layout: Layout, envs: int, found: Sequence[Sequence[np.ndarray]], bins: int) -> Totals:
    """Joins results of `sum_bins`: for consecutive groups of bins, that of each device.

    `envs` is the number on one device. Any bins after the first `bins` are padding.
    """
    columns = _columns(layout)
    count = len(columns)
    by_env = np.zeros((2, count, len(found[0]), envs))
    by_bin, of_envs = [], []
    for group in found:
        size = (len(group[0]) - by_env[:, :, 0].size) // (2 * count + 3 * envs)
        parts = [np.split(each, np.cumsum([envs, size]) * 2 * count) for each in group]
        for device, part in enumerate(parts):
            by_env[:, :, device] += part[0].reshape(2, count, envs)
        by_bin.append(np.sum([part[1].reshape(2, count, size) for part in parts], 0, float))
        of_envs.append(np.concatenate([part[2].reshape(3, size, envs) for part in parts], axis=2))
    in_bins = np.concatenate(by_bin, axis=2)[:, :, :bins]
    each_env = np.concatenate(of_envs, axis=1)[:, :bins]
    totals = Totals({}, {}, each_env[:2] * (REWARD in columns), each_env[2])
    for index, column in enumerate(columns):
        totals.by_env[column] = by_env[:, index].reshape(2, -1)
        totals.by_bin[column] = in_bins[:, index]
    return totals


def means(totals: np.ndarray) -> np.ndarray:
    """Returns `[...]` for `[2, ...]`, with NaN where no value was finite."""
    with np.errstate(all="ignore"):
        return totals[0] / totals[1]


@functools.lru_cache(maxsize=16)
def _columns(layout: Layout) -> list[Column]:
    blocks = {dtype: np.zeros((1, 1, width), dtype) for dtype, width in layout.widths.items()}
    groups = _quantities(layout, blocks, np.zeros(1, int))
    return [column for columns, _ in groups for column in columns]


def _quantities(layout: Layout, blocks: Blocks, slots: Array) -> list[tuple[list[Column], Array]]:
    """Returns groups of columns, each with its values as `[columns, slots, envs]`."""
    library = library_of(blocks)
    xp, fields = library.xp, layout.fields
    groups, single = [], {}
    for run in _neighbours(layout, (name for name in fields if not fields[name].shape)):
        first, last = fields[run[0]], fields[run[-1]]
        rows = library.take_rows(blocks[first.block][:, :, first.start : last.start + 1], slots)
        values = xp.permute_dims(rows, (2, 0, 1))
        single |= {name: values[index] for index, name in enumerate(run)}
        if len(run) >= _MIN_WIDE and first.dtype.kind == "f" and set(run).isdisjoint(_NO_CURVE):
            groups.append(([Column(CURVE, name) for name in run], values))

    def read(name: str) -> Array:
        if name in single:
            return single[name]
        return library.take_rows(blocks[fields[name].block][:, :, fields[name].columns], slots)

    wide = {column.name for columns, _ in groups for column in columns}
    found = {Column(CURVE, n): single[n] for n in single if n not in wide and n not in _NO_CURVE}
    for name, channel in ((EPISODE_LENGTH, "episode_step"), (EPISODE_REWARD, "episode_reward")):
        if channel in single:
            found[Column(CURVE, name)] = xp.where(
                read("done"), cast(read(channel), "float32"), xp.nan
            )
    needed = [name for name in channels.ending_channels(fields) if math.prod(fields[name].shape)]
    for (reason, _), where in channels.endings_by_reason({n: read(n) for n in needed}).items():
        # A task may have a termination with the name of one of our own reasons.
        column = Column(REASON, reason)
        found[column] = where | found[column] if column in found else where
    found[FAILED] = measures.combined(measures.FAILED, read, layout.record) & read("done")
    found[BEGUN] = read("episode_step") == 1
    for dtype in dict.fromkeys(values.dtype for values in found.values()):
        columns = [column for column, values in found.items() if values.dtype == dtype]
        groups.append((columns, xp.stack([found[column] for column in columns])))
    return groups


def _neighbours(layout: Layout, names: Iterable[str]) -> Iterator[list[str]]:
    """Yields the runs of scalar channels that lie side by side in a block."""
    places = sorted((layout.fields[name].block, layout.fields[name].start, name) for name in names)
    for _, run in itertools.groupby(enumerate(places), lambda e: (e[1][0], e[1][1] - e[0])):
        yield [name for _, (_, _, name) in run]

"""The sums of a ring's scalar channels from which a run's curves are made, in any library.

The steps are summed in bins of `BIN_STEPS`. That is the only pass over the ring's rows, and all the
other sums are taken from its result.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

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
    """The static argument of `sum_bins`. `are_whole` says that every step of the bins counts."""

    layout: Layout
    bins: int
    are_whole: bool = False


class _Group(NamedTuple):
    """Some columns, and their values as `[slots, columns, envs]`, or with the envs before them."""

    columns: list[Column]
    values: Any
    has_envs_last: bool = True


def sum_bins(about: Summing, blocks: Blocks, asked: Array) -> Array:
    """Returns the sums of `Totals` for one device, flattened into one array for `decoded`.

    `asked` has the slot of the first bin's first step, and the range of the steps from there that
    count.
    """
    library = library_of(blocks)
    xp = library.xp
    first_slot, start, stop = library.numbers(asked)[:3]
    capacity = next(iter(blocks.values())).shape[0]
    steps = library.arange(about.bins * BIN_STEPS)

    def in_bins(values: Any, blank: float) -> Any:
        if not about.are_whole:
            values = xp.where(((steps >= start) & (steps < stop))[:, None, None], values, blank)
        return xp.reshape(values, (about.bins, BIN_STEPS, -1))

    def by_column(sums: Any, group: _Group) -> Array:
        sums = xp.reshape(sums, (about.bins, *group.values.shape[1:]))
        return sums if group.has_envs_last else xp.permute_dims(sums, (0, 2, 1))

    *numbers, flags = _groups(about.layout, blocks, (steps + first_slot) % capacity)
    sums, counts = [], []
    for group in numbers:
        total, count = library.finite_sums(in_bins(group.values, math.nan))
        sums.append(by_column(total, group))
        counts.append(by_column(count, group))
    # A flag is always finite, so it needs no count, and its sum over a bin fits in a byte.
    how_often = xp.sum(in_bins(library.view(flags.values, "uint8"), 0), axis=1, dtype=xp.uint8)
    every = xp.concat([*sums, cast(by_column(how_often, flags), "float32"), *counts], axis=1)
    of_envs = [every[:, row] for row in _rows(about.layout).of_envs]
    parts = xp.sum(every, axis=0), xp.sum(every, axis=2), *of_envs
    return xp.concat([xp.reshape(part, (-1,)) for part in parts])


def decoded(
    layout: Layout, envs: int, steps: range, found: Sequence[Sequence[np.ndarray]]
) -> Totals:
    """Joins results of `sum_bins`: for consecutive groups of bins, that of each device.

    `envs` is the number on one device. The last group may have more bins than the steps need.
    """
    rows = _rows(layout)
    by_env = np.zeros((rows.size, len(found[0]), envs), np.float32)
    by_bin, of_envs = [], []
    for group in found:
        bins = (len(group[0]) - rows.size * envs) // (rows.size + 3 * envs)
        parts = [np.split(each, np.cumsum([envs, bins]) * rows.size) for each in group]
        for device, part in enumerate(parts):
            by_env[:, device] += part[0].reshape(rows.size, envs)
        by_bin.append(np.sum([part[1].reshape(bins, rows.size) for part in parts], 0, float))
        of_envs.append(np.concatenate([part[2].reshape(3, bins, envs) for part in parts], axis=2))
    lengths = np.unique(np.asarray(steps) // BIN_STEPS, return_counts=True)[1]
    each_env, each_bin = by_env.reshape(rows.size, -1), np.concatenate(by_bin)[: len(lengths)].T
    # The flags' counts are in one more row.
    each_env = np.vstack([each_env, np.full(each_env.shape[1], len(steps))])
    each_bin = np.vstack([each_bin, lengths * each_env.shape[1]])
    each_of_both = np.concatenate(of_envs, axis=1)[:, : len(lengths)]
    return Totals(
        {column: each_env[pair] for column, pair in rows.pairs.items()},
        {column: each_bin[pair] for column, pair in rows.pairs.items()},
        each_of_both[:2] * (REWARD in rows.pairs),
        each_of_both[2],
    )


def means(totals: np.ndarray) -> np.ndarray:
    """Returns `[...]` for `[2, ...]`, with NaN where no value was finite."""
    with np.errstate(all="ignore"):
        return totals[0] / totals[1]


class _Rows(NamedTuple):
    """Where the columns are among the `size` rows that `sum_bins` sums.

    Attributes:
        pairs: The rows of each column's sum and of its count, which for a flag is `size`.
        of_envs: The rows for `Totals.rewards` and `Totals.failures`.
    """

    size: int
    pairs: dict[Column, list[int]]
    of_envs: list[int]


@functools.lru_cache(maxsize=16)
def _rows(layout: Layout) -> _Rows:
    blocks = {dtype: np.zeros((1, 1, width), dtype) for dtype, width in layout.widths.items()}
    *numbers, flags = _groups(layout, blocks, np.zeros(1, int))
    columns = [column for group in (*numbers, flags) for column in group.columns]
    size = 2 * len(columns) - len(flags.columns)
    pairs = {column: [row, min(len(columns) + row, size)] for row, column in enumerate(columns)}
    failed, _ = pairs[FAILED]
    return _Rows(size, pairs, [*pairs.get(REWARD, [failed, failed]), failed])


def _groups(layout: Layout, blocks: Blocks, slots: Array) -> list[_Group]:
    """Returns the values of all columns, as float32. The last group has the flags, as booleans."""
    library = library_of(blocks)
    xp, fields = library.xp, layout.fields
    groups, single = [], {}
    for run in _neighbours(layout, (n for n in fields if not fields[n].shape and n != "time")):
        first, last = fields[run[0]], fields[run[-1]]
        rows = library.take_rows(blocks[first.block][:, :, first.start : last.start + 1], slots)
        columns = xp.unstack(rows, axis=2)
        if len(run) >= _MIN_WIDE and first.dtype.kind == "f":
            groups.append(_Group([Column(CURVE, n) for n in run], cast(rows, "float32"), False))
        elif len(run) > 1:
            # What follows is many times faster on values that lie together.
            columns = xp.unstack(xp.stack(columns))
        single |= zip(run, columns, strict=True)

    def read(name: str) -> Any:
        if name in single:
            return single[name]
        return library.take_rows(blocks[fields[name].block][:, :, fields[name].columns], slots)

    left_out = {"health", *(column.name for group in groups for column in group.columns)}
    found = {Column(CURVE, name): single[name] for name in single if name not in left_out}
    flags = {column: values for column, values in found.items() if values.dtype == xp.bool}
    numbers = {c: cast(values, "float32") for c, values in found.items() if c not in flags}
    for name, channel in ((EPISODE_LENGTH, "episode_step"), (EPISODE_REWARD, "episode_reward")):
        if channel in single:
            so_far = numbers.get(Column(CURVE, channel), single[channel])
            numbers[Column(CURVE, name)] = xp.where(read("done"), cast(so_far, "float32"), math.nan)
    needed = [name for name in channels.ending_channels(fields) if math.prod(fields[name].shape)]
    for (reason, _), where in channels.endings_by_reason({n: read(n) for n in needed}).items():
        # A task may have a termination with the name of one of our own reasons.
        column = Column(REASON, reason)
        flags[column] = where | flags[column] if column in flags else where
    flags[FAILED] = measures.combined(measures.FAILED, read, layout.record) & read("done")
    flags[BEGUN] = read("episode_step") == 1
    narrow = (
        _Group(list(each), xp.stack(list(each.values()), axis=1)) for each in (numbers, flags)
    )
    return [*groups, *narrow]


def _neighbours(layout: Layout, names: Iterable[str]) -> Iterator[list[str]]:
    """Yields the runs of scalar channels that lie side by side in a block."""
    places = sorted((layout.fields[name].block, layout.fields[name].start, name) for name in names)
    for _, run in itertools.groupby(enumerate(places), lambda e: (e[1][0], e[1][1] - e[0])):
        yield [name for _, (_, _, name) in run]

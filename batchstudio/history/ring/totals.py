"""Sums a ring's scalar channels over some steps and over the envs, for the curves of a run."""

import functools
import math
from typing import NamedTuple

import numpy as np

from batchstudio.history.ring.packing import Blocks, library_of
from batchstudio.history.schema import endings
from batchstudio.history.schema.arrays import Array, cast
from batchstudio.history.schema.layout import Layout

EPISODE_LENGTH, EPISODE_REWARD = "episodes/length", "episodes/reward"
"""The curves of the episodes that have ended. Their values exist only in an episode's last row."""

_NO_CURVE = ("time", "health")


class Columns(NamedTuple):
    """Where each quantity is along the last axis of `Totals`.

    Attributes:
        curves: The column of each scalar channel, and of the episodes' length and reward.
        reasons: For each reason, the column that is 1 where an episode has ended for it.
        squared_length: The column with the square of an episode's length.
    """

    curves: dict[str, int]
    reasons: dict[str, int]
    squared_length: int


class Totals(NamedTuple):
    """Sums of finite values, at index 0 of the middle axis, and how many there were, at index 1.

    Attributes:
        by_env: `[envs, 2, columns]`, over the steps.
        by_step: `[steps, 2, columns]`, over the envs.
    """

    by_env: np.ndarray
    by_step: np.ndarray


def means(totals: np.ndarray) -> np.ndarray:
    """Returns `[..., columns]` for `[..., 2, columns]`, with NaN where no value was finite."""
    with np.errstate(all="ignore"):
        return totals[..., 0, :] / totals[..., 1, :]


@functools.lru_cache(maxsize=16)
def columns(layout: Layout) -> Columns:
    blocks = {dtype: np.zeros((1, 1, width), dtype) for dtype, width in layout.widths.items()}
    curves, reasons, _ = _quantities(layout, blocks, np.zeros(1, int))
    return Columns(
        {name: index for index, name in enumerate(curves)},
        {name: index for index, name in enumerate(reasons, len(curves))},
        len(curves) + len(reasons),
    )


def of_slots(layout: Layout, blocks: Blocks, slots: Array, count: Array) -> Array:
    """Returns both arrays of `Totals` as one. Only the first `count` of the slots are summed."""
    library = library_of(blocks)
    xp = library.xp
    curves, reasons, squared_length = _quantities(layout, blocks, library.convert(slots))
    values = xp.stack([*curves.values(), *reasons.values(), squared_length], axis=-1)
    is_wanted = library.arange(slots.shape[0]) < library.numbers(count)
    counts = xp.isfinite(values) & is_wanted[:, None, None]
    both = xp.where(counts, values, 0), cast(counts, "float32")
    sums = [xp.stack([xp.sum(each, axis=axis) for each in both], axis=1) for axis in (0, 1)]
    return xp.concat(sums)


def _quantities(
    layout: Layout, blocks: Blocks, slots: Array
) -> tuple[dict[str, Array], dict[str, Array], Array]:
    """Returns what `Columns` describes, each as `[slots, envs]` of float32."""
    xp = library_of(blocks).xp

    @functools.cache
    def read(name: str) -> Array:
        field = layout.fields[name]
        return blocks[field.block][slots, :, field.columns if field.shape else field.start]

    fields = layout.fields
    scalars = [name for name in fields if not fields[name].shape and name not in _NO_CURVE]
    curves = {name: cast(read(name), "float32") for name in scalars}
    for name, channel in ((EPISODE_LENGTH, "episode_step"), (EPISODE_REWARD, "episode_reward")):
        if channel in curves:
            curves[name] = xp.where(read("done"), curves[channel], xp.nan)
    needed = [name for name in endings.needed_channels(fields) if math.prod(fields[name].shape)]
    ended = endings.by_reason({name: read(name) for name in needed})
    reasons: dict[str, Array] = {}
    # A task may have a termination with the name of one of our own reasons.
    for (reason, _), where in ended.items():
        reasons[reason] = cast(where, "float32") + reasons.get(reason, 0)
    return curves, reasons, curves[EPISODE_LENGTH] * curves[EPISODE_LENGTH]

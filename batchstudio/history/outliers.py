"""Screens every env: finds the env that lies farthest from the batch in each number of a row.

It is written once for NumPy, PyTorch and JAX, so a ring is screened on its own device. Only a few
numbers for each column of a row leave that.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from batchstudio.history.schema.arrays import cast, namespace
from batchstudio.history.schema.row import Layout

OUTLIER = np.dtype([("position", "<i8"), ("score", "<f8"), ("channel", "<i8"), ("test", "<i8")])
"""An env that is the highest or the lowest in one statistic of one column.

`score` is its distance from the batch's mean, in mean absolute deviations. `channel` counts the
layout's fields, and `test` counts the statistics and their two ends.
"""

# Sums of such values over a batch still fit in a float32.
_LARGEST = 1e30


class Profile(NamedTuple):
    """Each env's statistics over some rows, as `[envs, columns]`.

    Attributes:
        total: The sum, which shows a value that stays high or low.
        peak: The largest absolute value, which shows a spike.
        travel: The sum of the absolute changes, which shows a value that shakes or is frozen.
        last: The newest row.
    """

    total: Any
    peak: Any
    travel: Any
    last: Any

    @classmethod
    def of(cls, row: Any) -> "Profile":
        """Takes the first row, from `columns`."""
        xp = namespace(row)
        return cls(row, xp.abs(row), xp.zeros_like(row), row)

    def after(self, row: Any) -> "Profile":
        xp = namespace(row)
        peak, travel = xp.maximum(self.peak, xp.abs(row)), self.travel + xp.abs(row - self.last)
        return Profile(self.total + row, peak, travel, row)

    def extremes(self) -> Any:
        """Returns the positions and the scores as `[2, tests, columns]`, for `decoded`."""
        xp = namespace(self.total)
        positions, scores = [], []
        for statistic in self[:3]:
            values = xp.clip(xp.nan_to_num(statistic, nan=_LARGEST), -_LARGEST, _LARGEST)
            # Where all envs are equal, the rounding of their mean must not set them apart.
            values = values - values[:1]
            distances = values - xp.mean(values, axis=0)
            usual = xp.mean(xp.abs(distances), axis=0) + 1 / _LARGEST
            for signed in (distances, -distances):
                positions.append(cast(xp.argmax(signed, axis=0), "float32"))
                scores.append(xp.max(signed, axis=0) / usual)
        return xp.stack([xp.stack(positions), xp.stack(scores)])


def columns(layout: Layout, row: Mapping[str, Any]) -> Any:
    """Returns one row of each env as `[envs, columns]`, given `[envs, width]` for each block."""
    parts = [cast(row[dtype][:, :width], "float32") for dtype, width in layout.widths.items()]
    return namespace(parts[0]).concat(parts, axis=1)


def columns_of_records(layout: Layout, row: np.ndarray) -> np.ndarray:
    """Returns the same, given `[envs]` of `layout.record`."""
    blocks = np.dtype([(dtype, dtype, (width,)) for dtype, width in layout.widths.items()])
    packed = np.ascontiguousarray(row).view(blocks)
    return columns(layout, {dtype: packed[dtype] for dtype in layout.widths})


def decoded(layout: Layout, extremes: np.ndarray) -> np.ndarray:
    """Returns a list of `OUTLIER`, given the result of `Profile.extremes`."""
    channel_of = {dtype: np.zeros(width, int) for dtype, width in layout.widths.items()}
    for index, field in enumerate(layout.fields.values()):
        if field.block in channel_of:
            channel_of[field.block][field.columns] = index
    channels = np.concatenate(list(channel_of.values()))
    positions, scores = extremes.reshape(2, -1, len(channels))
    found = np.empty(scores.shape, OUTLIER)
    found["position"], found["score"] = positions, scores
    found["channel"], found["test"] = channels, np.arange(len(scores))[:, None]
    return found.ravel()

"""One number for each row, and ranks and percentiles of it with NumPy.

`ring_measures` does the same on the device.
"""

import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.history.schema import labels, state
from batchstudio.history.schema.layout import Layout

REDUCES = ("min", "max", "mean", "sum", "last")

RANKED = np.dtype([("position", "<i8"), ("step", "<i8"), ("value", "<f8"), ("finite", "?")])
"""One env's place in a ranking. `finite` is whether all of its values were."""


class Measure(NamedTuple):
    """A scalar channel, one component of a vector, or else its norm.

    Attributes:
        component: An index into the flattened channel.
        absolute: Whether the sign is dropped. A norm has none.
        derived: Whether `channel` is no channel, but one of the measures below.
    """

    channel: str
    component: int | None = None
    absolute: bool = False
    derived: bool = False


ENDED_EARLY = Measure("ended_early", derived=True)
"""1 where the task ended an episode."""

FAILED = Measure("failed", derived=True)
"""1 there, and where the state has diverged."""


def checked(layout: Layout, channel: Any, component: Any = None) -> Measure:
    """Returns the measure of a channel. A component may be negative, or one index for each axis."""
    if not isinstance(channel, str) or channel not in layout.fields:
        raise errors.unknown("channel", channel, layout.fields)
    shape = layout.fields[channel].shape
    if not math.prod(shape):
        raise errors.Error(f"The channel {channel} is empty in this model. Choose another.")
    if component is None:
        return Measure(channel, None, bool(shape))
    index = tuple(component) if isinstance(component, tuple | list) else (component,)
    sizes = shape if len(index) > 1 else (math.prod(shape),)
    if len(index) != len(sizes) or not all(
        isinstance(i, numbers.Integral) and -n <= int(i) < n
        for i, n in zip(index, sizes, strict=True)
    ):
        has = f"its components are 0 to {math.prod(shape) - 1}" if shape else "it is a scalar"
        raise errors.Error(f"The channel {channel} has no component {component!r}: {has}.")
    return Measure(channel, int(np.ravel_multi_index(index, sizes, "wrap")))


def derive(measure: Measure, read: Callable[[str], Any]) -> Any:
    """Returns a derived measure as booleans, with NumPy or JAX, given how to read a channel."""
    early = (read("done") != 0) & (read("truncated") == 0)
    return early if measure == ENDED_EARLY else early | (read("health") & state.DIVERGED != 0)


def values(measure: Measure, read: Callable[[str], np.ndarray]) -> np.ndarray:
    """Returns `[steps, envs]`, given how to read a channel as `[steps, envs, ...]`."""
    if measure.derived:
        return derive(measure, read).astype(float)
    array = read(measure.channel)
    flat = array.reshape(*array.shape[:2], math.prod(array.shape[2:]))
    with np.errstate(all="ignore"):
        if measure.component is None and flat.shape[2] > 1:
            return np.hypot.reduce(flat, axis=2, dtype=float)
        one = flat[..., measure.component or 0].astype(float)
    return np.abs(one) if measure.absolute else one


def reduced(runs: Iterable[tuple[np.ndarray, np.ndarray]], reduce: str) -> np.ndarray:
    """Returns `RANKED` for every env, from runs of ascending steps and their values."""
    found, count = np.zeros(0, RANKED), 0
    for steps, run in runs:
        envs, bad = np.arange(run.shape[1]), ~np.isfinite(run)
        clean, at = np.where(bad, 0.0, run), np.full(len(envs), len(run) - 1)
        if reduce in ("min", "max"):
            at = clean.argmin(axis=0) if reduce == "min" else clean.argmax(axis=0)
        at = np.where(bad.any(axis=0), bad.argmax(axis=0), at)
        new = np.zeros(len(envs), RANKED)
        new["position"], new["step"], new["finite"] = envs, steps[at], ~bad.any(axis=0)
        new["value"] = run[at, envs]
        if reduce in ("sum", "mean"):
            total = clean.sum(axis=0) + (
                np.where(found["finite"], found["value"], 0) if count else 0
            )
            new["value"] = np.where(new["finite"], total, new["value"])
        if count:
            beats = {"min": np.less, "max": np.greater}.get(reduce)
            better = beats(new["value"], found["value"]) if beats else True
            new = np.where(found["finite"] & (better | ~new["finite"]), new, found)
        found, count = new, count + len(run)
    if reduce == "mean":
        found["value"] /= count
    return found


def first(ranked: np.ndarray, count: int, highest: bool) -> np.ndarray:
    """Returns the head of a ranking: what is not finite, then by value, then by env."""
    key = np.where(ranked["finite"], -ranked["value"] if highest else ranked["value"], 0.0)
    return ranked[np.lexsort((ranked["position"], key, ranked["finite"]))[:count]]


def percentiles(run: np.ndarray, percents: Sequence[float]) -> np.ndarray:
    """Returns `[steps, percents]` over each step's finite values, or NaN where there are none."""
    finite = np.isfinite(run)
    if finite.all():
        return np.percentile(run, percents, axis=1).T
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanpercentile(np.where(finite, run, np.nan), percents, axis=1).T


def named(layout: Layout, model: Any, channel: Any, component: Any) -> Measure:
    """Returns a measure whose component may be given by name. `model` is called only then."""
    if isinstance(component, str):
        names = labels.components(
            model(), channel, layout.fields[checked(layout, channel)[0]].shape
        )
        if component not in names:
            raise errors.unknown(f"component of {channel}:", component, names)
        component = names.index(component)
    return checked(layout, channel, component)

"""Measures, which give one number for each row, and their rankings and percentiles.

The ranking here is for rows that are read in blocks, as from a disk. `ring.queries` ranks a ring.
"""

import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.history.schema import channels, labels, signals, state
from batchstudio.history.schema.arrays import ArrayT, namespace
from batchstudio.history.schema.row import Layout

REDUCTIONS = ("min", "max", "mean", "sum", "last")

RANKED = np.dtype([("position", "<i8"), ("step", "<i8"), ("value", "<f8"), ("finite", "?")])
"""One env's place in a ranking. `finite` is whether all of its values were finite."""

Component = int | str | Sequence[int] | None
"""One number of a channel: a flat index, a name, or one index for each axis. None is the norm."""


class Measure(NamedTuple):
    """A way to get one number from a row: a scalar channel, or a vector's component or norm.

    Attributes:
        channel: The channel's name.
        component: An index into the flattened channel. For a vector, None means its norm.
        absolute: Whether the sign is dropped. It is true for a norm.
        composite: Whether this is `ENDED_EARLY` or `FAILED`, which combine several channels.
        size: How many numbers from `component` on are taken. Several give their norm.
    """

    channel: str
    component: int | None = None
    absolute: bool = False
    composite: bool = False
    size: int = 1

    def columns(self, width: int) -> slice:
        """Returns the numbers that it takes of a flattened channel with `width` of them."""
        start = self.component
        return slice(0, width) if start is None else slice(start, start + self.size)


ENDED_EARLY = Measure("ended_early", composite=True)
"""1 where the task ended an episode."""

FAILED = Measure("failed", composite=True)
"""1 where the task ended an episode that was no success, or a number has gone bad."""


def checked(layout: Layout, channel: str, component: Component = None) -> Measure:
    """Checks a channel and a component against a layout, and returns their measure.

    The component may be negative, or may have one index for each axis.
    """
    if not isinstance(channel, str) or channel not in layout.fields:
        raise errors.unknown("channel", channel, layout.fields)
    shape = layout.fields[channel].shape
    if not math.prod(shape):
        raise errors.Error(f"The channel {channel} is empty in this model. Choose another.")
    if component is None:
        return Measure(channel, component=None, absolute=bool(shape))
    # The user may have given anything here. It is checked below.
    index: tuple[Any, ...] = (
        tuple(component) if isinstance(component, tuple | list) else (component,)
    )
    sizes = shape if len(index) > 1 else (math.prod(shape),)
    if len(index) != len(sizes) or not all(
        isinstance(i, numbers.Integral) and -n <= int(i) < n
        for i, n in zip(index, sizes, strict=True)
    ):
        has = f"its components are 0 to {math.prod(shape) - 1}" if shape else "it is a scalar"
        raise errors.Error(f"The channel {channel} has no component {component!r}: {has}.")
    return Measure(channel, int(np.ravel_multi_index(index, sizes, "wrap")))


def combined(measure: Measure, read: Callable[[str], Any], record: np.dtype | None) -> Any:
    """Returns a composite measure as booleans, in any library, given how to read a channel.

    `record` is the type of a row. Only `FAILED` needs it, to find the flags of success.
    """
    early = (read("done") != 0) & (read("truncated") == 0)
    if measure == ENDED_EARLY:
        return early
    assert record is not None
    for flag in channels.success_flags(record):
        early = early & (read(flag) != 1)
    return early | (read("health") & state.BAD_NUMBER != 0)


def values(
    measure: Measure, read: Callable[[str], np.ndarray], record: np.dtype | None = None
) -> np.ndarray:
    """Returns `[steps, envs]`, given how to read a channel as `[steps, envs, ...]`."""
    if measure.composite:
        return combined(measure, read, record).astype(float)
    return of_array(measure, read(measure.channel))


def of_array(measure: Measure, array: np.ndarray) -> np.ndarray:
    """Returns `[steps, envs]`, given the measure's channel as `[steps, envs, ...]`."""
    width = math.prod(array.shape[2:])
    taken = array.reshape(*array.shape[:2], width)[..., measure.columns(width)]
    with np.errstate(all="ignore"):
        if taken.shape[2] > 1:
            return np.hypot.reduce(taken, axis=2, dtype=float)
        one = taken[..., 0].astype(float)
    return np.abs(one) if measure.absolute else one


def reduced(runs: Iterable[tuple[np.ndarray, np.ndarray]], reduce: str) -> np.ndarray:
    """Reduces each env's values over the steps, and returns `RANKED` for every env, unsorted.

    An env with a value that is not finite gets the first such value and its step.

    Args:
        runs: Blocks of ascending steps, each with its `[steps, envs]` values.
        reduce: One of `REDUCTIONS`.
    """
    so_far = np.zeros(0, RANKED)
    num_steps = 0
    for steps, run in runs:
        envs = np.arange(run.shape[1])
        not_finite = ~np.isfinite(run)
        clean = np.where(not_finite, 0.0, run)

        # Choose the row that represents each env in this block.
        row = np.full(len(envs), len(run) - 1)
        if reduce in ("min", "max"):
            row = clean.argmin(axis=0) if reduce == "min" else clean.argmax(axis=0)
        row = np.where(not_finite.any(axis=0), not_finite.argmax(axis=0), row)
        new = np.zeros(len(envs), RANKED)
        new["position"] = envs
        new["step"] = steps[row]
        new["finite"] = ~not_finite.any(axis=0)
        new["value"] = run[row, envs]

        # Combine it with the earlier blocks.
        if reduce in ("sum", "mean"):
            earlier = np.where(so_far["finite"], so_far["value"], 0) if num_steps else 0
            total = clean.sum(axis=0) + earlier
            new["value"] = np.where(new["finite"], total, new["value"])
        if num_steps:
            beats = {"min": np.less, "max": np.greater}.get(reduce)
            better = beats(new["value"], so_far["value"]) if beats else True
            new = np.where(so_far["finite"] & (better | ~new["finite"]), new, so_far)
        so_far = new
        num_steps += len(run)
    if reduce == "mean":
        so_far["value"] /= num_steps
    return so_far


def first(ranked: np.ndarray, count: int, highest: bool) -> np.ndarray:
    """Returns the first `count` of `RANKED`: values that are not finite, then by value and env."""
    key = np.where(ranked["finite"], -ranked["value"] if highest else ranked["value"], 0.0)
    return ranked[np.lexsort((ranked["position"], key, ranked["finite"]))[:count]]


def failures_first(ranked: np.ndarray, failures: np.ndarray) -> np.ndarray:
    """Moves the envs that have failed to the front of a ranking, each with its failure's step.

    `failures` is a ranking of the same envs by the maximum of `FAILED`.
    """
    failures = failures[failures["value"] > 0]
    steps = dict(zip(failures["position"].tolist(), failures["step"].tolist(), strict=True))
    has_failed = np.isin(ranked["position"], failures["position"]) & ranked["finite"]
    failed = ranked[has_failed]
    failed["step"] = [steps[position] for position in failed["position"].tolist()]
    not_finite, others = (
        ranked[each] for each in (~ranked["finite"], ranked["finite"] & ~has_failed)
    )
    return np.concatenate([not_finite, failed, others])


def percentiles(values: ArrayT, percents: ArrayT) -> ArrayT:
    """Returns `[steps, percents]` over each step's finite values, or NaN where there are none.

    It takes `[steps, envs]` values of NumPy, PyTorch or JAX.
    """
    xp = namespace(values)
    finite = xp.isfinite(values)
    last = xp.sum(finite, axis=1, keepdims=True) - 1
    ordered = xp.sort(xp.where(finite, values, xp.inf), axis=1, stable=False)
    # A step with no finite value is given zeros here, so that NumPy has nothing to warn about.
    ordered = xp.where(last >= 0, ordered, 0)
    index = xp.astype(percents, values.dtype) * xp.astype(xp.abs(last), values.dtype) / 100
    index = xp.where(last >= 0, index, 0)
    low, high = (
        xp.take_along_axis(ordered, xp.astype(rounded(index), last.dtype), axis=1)
        for rounded in (xp.floor, xp.ceil)
    )
    interpolated = xp.where(low == high, low, low * (1 - index % 1) + high * (index % 1))
    return xp.where(last >= 0, interpolated, xp.nan)


def named(
    layout: Layout, namer: labels.Namer | None, channel: str, component: Component
) -> Measure:
    """Like `checked`, but a component may be a name. Only then is `namer` called and needed.

    The name `torso` stands for `torso.x`, `torso.y` and `torso.z` together.
    """
    # An observation's index stays valid once it has a name, and needs no search for the names.
    is_observed = signals.kind_of(channel) == signals.OBS if isinstance(channel, str) else False
    if is_observed and isinstance(component, str) and component.isdecimal():
        component = int(component)
    if isinstance(component, str):
        assert namer is not None
        names = namer(channel, layout.fields[checked(layout, channel).channel].shape)
        if component not in names:
            parts = [i for i, name in enumerate(names) if name.rpartition(".")[0] == component]
            if not component or not parts or parts[-1] - parts[0] >= len(parts):
                raise errors.unknown(f"component of {channel}:", component, names)
            return Measure(channel, parts[0], absolute=True, size=len(parts))
        component = names.index(component)
    return checked(layout, channel, component)

"""A row: how it is completed from what a source gives, and how its arrays are packed.

The functions take arrays of NumPy, PyTorch or JAX. An array has any batch axes first: none for one
env, `[envs]` for a trainer's row, and `[steps, envs]` for a whole rollout.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, Protocol

import array_api_compat
import numpy as np
import numpy.typing as npt

from batchstudio.history.schema import signals, state
from batchstudio.history.schema.arrays import Array, ArrayT, cast, namespace, reshaped

# `episode_step` is an int32. In a task whose episodes never end, it stops at this value.
_MAX_EPISODE_STEPS = 2**31 - 1


class Shaped(Protocol):
    """An array, or a description of one such as `jax.ShapeDtypeStruct`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> npt.DTypeLike: ...


@dataclasses.dataclass(frozen=True)
class Field:
    """One array of a row.

    Attributes:
        shape: Its shape for one env and step.
        dtype: Its type, which is never converted.
        start: Its first column among the fields of that type.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    start: int

    @functools.cached_property
    def block(self) -> str:
        """The name of its block, which is that of its type."""
        return self.dtype.name

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))


class Layout:
    """Packs a row's arrays side by side, into one block for each type.

    With this packing, a step costs the device one write per type, however many channels there
    are, and no byte is spent on padding.

    Attributes:
        fields: Each array by its name.
        widths: The number of columns in each block that has any, by the name of its type.
        record: The bytes of the blocks, in the order of `widths`, as a NumPy structured type.
    """

    def __init__(self, arrays: Mapping[str, Shaped]) -> None:
        """Lays out `arrays`, each of which has the shape and type of one env's values."""
        self.fields: dict[str, Field] = {}
        widths: dict[np.dtype, int] = {}
        for name, array in arrays.items():
            dtype = np.dtype(array.dtype)
            self.fields[name] = Field(tuple(array.shape), dtype, widths.get(dtype, 0))
            widths[dtype] = self.fields[name].columns.stop
        self.widths = {dtype.name: width for dtype, width in widths.items() if width}

        block_starts, size = {}, 0
        for dtype, width in widths.items():
            block_starts[dtype] = size
            size += width * dtype.itemsize
        fields = self.fields.values()
        self.record = np.dtype(
            {
                "names": list(self.fields),
                "formats": [(field.dtype, field.shape) for field in fields],
                "offsets": [block_starts[f.dtype] + f.start * f.dtype.itemsize for f in fields],
                "itemsize": size,
            }
        )
        self._hash = hash(self.record)

    def __eq__(self, other: object) -> bool:
        """Compares by value, so that rings with the same channels share their compiled queries."""
        return isinstance(other, Layout) and self.record == other.record

    def __hash__(self) -> int:
        return self._hash

    @property
    def row_bytes(self) -> int:
        return self.record.itemsize


class EpisodeTotals(NamedTuple, Generic[ArrayT]):
    """The length and the summed reward of each env's episode so far."""

    steps: ArrayT
    reward: ArrayT

    def after_step(self, reward: ArrayT | None) -> "EpisodeTotals[ArrayT]":
        """Returns the totals with one more step. `reward` is None for a task that has none."""
        steps = self.steps + (self.steps < _MAX_EPISODE_STEPS)
        return EpisodeTotals(steps, self.reward if reward is None else self.reward + reward)

    def restarted(self, done: ArrayT) -> "EpisodeTotals[ArrayT]":
        """Returns the totals from which the next step counts, which are 0 where `done` is set."""
        xp = namespace(done)
        return EpisodeTotals(xp.where(done, 0, self.steps), xp.where(done, 0, self.reward))

    def before_each_step(self, done: ArrayT, rewards: ArrayT | None) -> "EpisodeTotals[ArrayT]":
        """Returns the totals before each of some steps that follow, as `[steps * envs]`.

        `rewards` is `[steps, envs]`, and `done` lacks the last step. It is not for JAX, which takes
        one step at a time.
        """
        xp = namespace(done)
        episodes = xp.cumulative_sum(done, axis=0, include_initial=True)
        goes_on = episodes == 0
        sum_up = _sums_in_numpy if isinstance(episodes, np.ndarray) else _sums_at_once
        counts, paid = sum_up(episodes, rewards)
        steps = (xp.where(goes_on, self.steps, 0) + counts).clip(max=_MAX_EPISODE_STEPS)
        reward = xp.where(goes_on, self.reward, 0)
        if paid is not None:
            reward = reward + paid
        return EpisodeTotals(xp.reshape(cast(steps, "int32"), (-1,)), xp.reshape(reward, (-1,)))


def _sums_at_once(episodes: Any, rewards: Any) -> tuple[Any, Any]:
    """Returns the number and the reward of the earlier steps of each row's episode in a block.

    The number of operations does not depend on that of the steps, but the work is its square.
    """
    xp = namespace(episodes)
    order = xp.arange(len(episodes), device=array_api_compat.device(episodes))
    # `[steps, steps, envs]`: whether the second step is an earlier one of the first's episode.
    # A difference of running sums would carry a NaN into the next episode.
    counts = (episodes[:, None] == episodes) & (order[:, None] > order)[:, :, None]
    return counts.sum(1), None if rewards is None else xp.where(counts, rewards, 0).sum(1)


def _sums_in_numpy(episodes: Any, rewards: Any) -> tuple[Any, Any]:
    """Like `_sums_at_once`, for blocks of hundreds of steps. Each pass doubles a sum's reach."""
    order = np.arange(len(episodes))[:, None]
    begins = np.diff(episodes, axis=0, prepend=-1) != 0
    counts = order - np.maximum.accumulate(np.where(begins, order, 0))
    if rewards is None:
        return counts, None
    sums = np.where(begins, 0, np.roll(rewards, 1, axis=0))
    for reach in (1 << each for each in range(int(counts.max()).bit_length())):
        sums[reach:] += np.where(counts[reach:] >= reach, sums[:-reach], 0)
    return counts, sums


def episode_ends(given: Mapping[str, ArrayT], like: ArrayT) -> dict[str, ArrayT]:
    """Returns the channels `done` and `truncated` as booleans. A truncated episode is done too.

    `like` is any array with only the batch axes.
    """
    xp = namespace(like)
    done, truncated = (
        cast(given[name], "bool") if name in given else xp.zeros_like(like, dtype=xp.bool)
        for name in ("done", "truncated")
    )
    return {"done": done | truncated, "truncated": truncated}


def complete(
    given: Mapping[str, ArrayT],
    totals: EpisodeTotals[ArrayT],
    at_rest: Mapping[str, Array],
    other_health: ArrayT | int = 0,
) -> dict[str, ArrayT]:
    """Returns the `given` channels, and those that every history has.

    Args:
        given: The channels that the source has. Only `qpos` is required.
        totals: The episode's totals, with this row's step. A given channel takes their place.
        at_rest: One env's value for each part of the state that may be missing.
        other_health: The bits of `health` that the given channels do not show.
    """
    xp = namespace(totals.steps)
    batch = tuple(totals.steps.shape)
    row = dict(given)
    for part, value in at_rest.items():
        shape = (*batch, *value.shape)
        row[part] = reshaped(row[part], shape) if part in row else xp.broadcast_to(value, shape)
    row |= episode_ends(given, totals.steps)
    row["episode_step"] = cast(row.get("episode_step", totals.steps), "int32")
    if "reward" in row:
        row.setdefault("episode_reward", totals.reward)
    health = state.divergence(row, len(batch)) | signals.health(signals.among(row), len(batch))
    row["health"] = cast(health | other_health, "uint8")
    return row

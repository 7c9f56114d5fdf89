"""Completes a row from what a simulation, a trainer or a rollout gives.

The functions take NumPy or JAX arrays, with `xp` as their module. An array has any batch axes
first: none for one env, `[envs]` for a trainer's row, and `[steps, envs]` for a whole rollout.
"""

import types
from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

from batchstudio.history.schema import state
from batchstudio.history.schema.layout import Numeric

_Array = TypeVar("_Array", bound=Numeric)


class EpisodeTotals(NamedTuple, Generic[_Array]):
    """The length and the summed reward of each env's episode so far."""

    steps: _Array
    reward: _Array

    def after_step(self, reward: _Array | None) -> "EpisodeTotals[_Array]":
        """Returns the totals with one more step. `reward` is None for a task that has none."""
        return EpisodeTotals(
            self.steps + 1, self.reward if reward is None else self.reward + reward
        )

    def restarted(self, done: _Array, xp: types.ModuleType) -> "EpisodeTotals[_Array]":
        """Returns the totals from which the next step counts, which are 0 where `done` is set."""
        return EpisodeTotals(xp.where(done, 0, self.steps), xp.where(done, 0, self.reward))


def episode_ends(given: Mapping[str, _Array], xp: types.ModuleType) -> dict[str, _Array]:
    """Returns the channels `done` and `truncated` as booleans. A truncated episode is done too."""
    never = xp.zeros(given["qpos"].shape[:-1], bool)
    truncated = given.get("truncated", never).astype(bool)
    return {"done": given.get("done", never).astype(bool) | truncated, "truncated": truncated}


def complete(
    given: Mapping[str, _Array],
    totals: EpisodeTotals[_Array],
    at_rest: Mapping[str, Numeric],
    xp: types.ModuleType,
    engine_health: _Array | int = 0,
) -> dict[str, _Array]:
    """Returns the `given` channels, and those that every history has.

    Args:
        given: The channels that the source has. Only `qpos` is required.
        totals: The episode's totals, with this row's step. A given channel takes their place.
        at_rest: One env's value for each part of the state that may be missing.
        xp: The array module, `numpy` or `jax.numpy`.
        engine_health: The bits of `health` that only the engine knows.
    """
    batch = given["qpos"].shape[:-1]
    row = dict(given)
    for part, value in at_rest.items():
        shape = (*batch, *value.shape)
        row[part] = row[part].reshape(shape) if part in row else xp.broadcast_to(value, shape)
    row |= episode_ends(given, xp)
    row["episode_step"] = row.get("episode_step", totals.steps).astype(xp.int32)
    if "reward" in row:
        row.setdefault("episode_reward", totals.reward)
    row["health"] = (state.divergence(row, xp, len(batch)) | engine_health).astype(xp.uint8)
    return row

"""Completes a row from what a simulation, a trainer or a rollout gives.

The functions take arrays of NumPy, PyTorch or JAX. An array has any batch axes first: none for one
env, `[envs]` for a trainer's row, and `[steps, envs]` for a whole rollout.
"""

from collections.abc import Mapping
from typing import Generic, NamedTuple

from batchstudio.history.schema import signals, state
from batchstudio.history.schema.arrays import Array, ArrayT, cast, namespace, reshaped

# `episode_step` is an int32. In a task whose episodes never end, it stops at this value.
_MAX_EPISODE_STEPS = 2**31 - 1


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


def episode_ends(given: Mapping[str, ArrayT], like: ArrayT) -> dict[str, ArrayT]:
    """Returns the channels `done` and `truncated` as booleans. A truncated episode is done too.

    `like` is any array with only the batch axes.
    """
    xp = namespace(like)
    never = xp.zeros_like(like, dtype=xp.bool)
    truncated = cast(given.get("truncated", never), "bool")
    return {"done": cast(given.get("done", never), "bool") | truncated, "truncated": truncated}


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

"""The reasons why an episode has ended, for rows in NumPy, PyTorch or JAX."""

from collections.abc import Iterable, Mapping

import numpy as np

from batchstudio.history.schema import channels, state
from batchstudio.history.schema.arrays import ArrayT, cast, namespace, reshaped

OUT_OF_STEPS, DIVERGED, BY_THE_TASK = "out of steps", "diverged", "ended by the task"
_SUCCESS_WORDS = ("success", "succeeded", "successful", "solved")
# As in `not_solved` and `steps_since_last_success`.
_OTHER_MEANINGS = frozenset({"no", "not", "since"})


def needed_channels(names: Iterable[str]) -> list[str]:
    """Returns those of a history's channels that `by_reason` reads."""
    named = [name for name in names if name.startswith(channels.TERMINATIONS)]
    return ["done", "truncated", "health", *named]


def by_reason(arrays: Mapping[str, ArrayT]) -> dict[tuple[str, str], ArrayT]:
    """Returns the rows that end an episode, as `[steps, envs]` for each reason and its channel."""
    done = unexplained = cast(arrays["done"], "bool")
    xp = namespace(done)
    found = {}
    for name, values in arrays.items():
        if name.startswith(channels.TERMINATIONS):
            is_set = done & xp.any(reshaped(cast(values, "bool"), (*done.shape, -1)), axis=2)
            found[name.removeprefix(channels.TERMINATIONS), name] = is_set
            unexplained = unexplained & ~is_set
    out_of_steps = unexplained & cast(arrays["truncated"], "bool")
    diverged = unexplained & ~out_of_steps & (arrays["health"] & state.DIVERGED != 0)
    return found | {
        (OUT_OF_STEPS, "truncated"): out_of_steps,
        (DIVERGED, "done"): diverged,
        (BY_THE_TASK, "done"): unexplained & ~out_of_steps & ~diverged,
    }


def success_flags(record: np.dtype) -> list[str]:
    """Returns a row's scalars with a name such as `is_success` or `metrics/lift_success`."""
    others = channels.REWARD_TERMS, channels.GHOST, channels.DIFFERENCE
    scalars = (name for name in record.names or () if not record[name].shape)
    return [name for name in scalars if not name.startswith(others) and _means_success(name)]


def _means_success(name: str) -> bool:
    words = name.lower().replace("/", "_").split("_")
    return words[-1] in _SUCCESS_WORDS and _OTHER_MEANINGS.isdisjoint(words)

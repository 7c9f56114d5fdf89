"""The episodes that have ended, as the `done` channel shows them."""

from typing import NamedTuple

import numpy as np

from batchstudio.history.store import Store


class Episode(NamedTuple):
    """An episode that has ended.

    Attributes:
        env: The env's index in the whole batch.
        steps: All of its steps. The first ones may no longer be in the history.
        total_reward: The sum over all of them, or None for a task with no reward.
        truncated: Whether it ran out of steps rather than being ended by the task.
    """

    env: int
    steps: range
    total_reward: float | None
    truncated: bool


def ended(store: Store, steps: range) -> list[Episode]:
    """Returns the episodes whose last step is among `steps`, sorted by that step and then by env.

    The steps must be in the store, and the caller must be inside `store.one_moment()`.
    """
    rows = np.asarray(steps)
    done = store.request(rows, np.arange(len(store.env_ids)), "done").result()
    positions = np.flatnonzero(done.any(axis=0))
    last_rows, columns = np.nonzero(done[:, positions])

    def at_last_steps(channel: str) -> list:
        if channel not in store.layout.fields:
            return [None] * len(last_rows)
        return store.request(rows, positions, channel).result()[last_rows, columns].tolist()

    envs = store.env_ids[positions[columns]].tolist()
    stops = (rows[last_rows] + 1).tolist()
    lengths, totals, truncated = map(at_last_steps, ("episode_step", "episode_reward", "truncated"))
    return [
        Episode(env, range(stop - length, stop), total, was_truncated)
        for env, stop, length, total, was_truncated in zip(
            envs, stops, lengths, totals, truncated, strict=True
        )
    ]


def step_before_end(store: Store, last_step: int, length: int) -> int:
    """Returns the step a second before an episode's last one, or its earliest step in the store."""
    wanted = last_step - max(round(1 / store.origin.dt), 1)
    return min(max(wanted, last_step - length + 1, store.steps.start), last_step)

"""The episodes that have ended: each one, and their counts by reason and by success."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from batchstudio.history.region import Region
from batchstudio.history.schema import channels
from batchstudio.history.schema.row import Layout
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


class Success(NamedTuple):
    """In how many of the ended episodes a flag was set: in their last row, and in any row."""

    at_end: int
    at_any_step: int


@dataclasses.dataclass
class EndingCounts:
    """The counts for one region.

    Attributes:
        ended: The number of episodes that have ended.
        reasons: The number for each reason. An episode may have several.
        successes: The counts of each channel that is a success flag.
    """

    ended: int = 0
    reasons: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    successes: dict[str, Success] = dataclasses.field(default_factory=dict)


def reasons_text(reasons: Mapping[str, int]) -> str:
    return ", ".join(
        f"{count:,} {name}" for name, count in collections.Counter(reasons).most_common()
    )


def success_text(at_end: float, at_any_step: float) -> str:
    """Describes the two shares of the ended episodes in which a success flag was set."""
    if at_end == at_any_step:
        return f"{at_end:.0%}"
    return f"{at_end:.0%} at the end, {at_any_step:.0%} at any step"


def ending_channels(layout: Layout) -> list[str]:
    """Returns the channels that `count_endings` reads."""
    flags = channels.success_flags(layout.record)
    return list(dict.fromkeys([*channels.ending_channels(layout.fields), *flags]))


def count_endings(region: Region) -> EndingCounts:
    """Counts the episodes that have ended: by their reason, and by whether they were a success."""
    counts, layout = EndingCounts(), region.store.layout
    flags = {
        name: _FlagCounter(len(region.positions)) for name in channels.success_flags(layout.record)
    }
    for _, arrays in region.blocks(*ending_channels(layout)):
        done = arrays["done"] != 0
        counts.ended += int(done.sum())
        for (reason, _), where in channels.endings_by_reason(arrays).items():
            if (count := int(where.sum())) > 0:
                counts.reasons[reason] += count
        for name, counter in flags.items():
            counter.add(arrays[name], done)
    counted = {name: each for name, each in flags.items() if each.is_flag and counts.ended}
    counts.successes = {name: each.counts for name, each in counted.items()}
    return counts


class _FlagCounter:
    """Counts one success flag. A channel with values other than 0 and 1 turns out not to be one."""

    def __init__(self, envs: int) -> None:
        self.is_flag = True
        self.counts = Success(0, 0)
        self._was_set = np.zeros(envs, bool)

    def add(self, values: np.ndarray, done: np.ndarray) -> None:
        is_set = values == 1
        self.is_flag &= bool((is_set | (values == 0) | np.isnan(values)).all())
        at_any_step = 0
        for set_now, ends in zip(is_set, done, strict=True):
            self._was_set |= set_now
            at_any_step += int((self._was_set & ends).sum())
            self._was_set &= ~ends
        at_end = int((is_set & done).sum())
        self.counts = Success(self.counts.at_end + at_end, self.counts.at_any_step + at_any_step)

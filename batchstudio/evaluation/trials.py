"""Fills a driver's batch with groups of envs that share their seeds, and says how each env did."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from batchstudio.analysis.history import History
from batchstudio.analysis.measures import boundaries
from batchstudio.evaluation.driver import Driver, Trial
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.model.models import Models
from batchstudio.history.schema import channels, state
from batchstudio.history.store import Store

# A batch is divided into about so many groups, each with so many seeds.
_GROUPS, _MIN_SEEDS, _MAX_SEEDS = 8, 4, 64

Setup = Callable[[Trial, np.ndarray], None]
"""Fills in what some envs of a trial are to meet, given their positions."""


class Outcomes(NamedTuple):
    """How each env's first episode of a trial went, as `[envs]`.

    Attributes:
        length: Its steps, as far as the trial goes.
        has_ended: Whether it ended within the trial.
        failed: Whether the task ended it without a success, or it had a bad number.
        succeeded: Whether a flag of success was ever set. It is None if the task has no such flag.
        total: Its summed reward. It is None if the task has no reward.
        settled: Its mean reward in the second half of those steps. It is None likewise, and after a
            trial's first rows.
    """

    length: np.ndarray
    has_ended: np.ndarray
    failed: np.ndarray
    succeeded: np.ndarray | None
    total: np.ndarray | None
    settled: np.ndarray | None

    @classmethod
    def of(cls, history: History, before: "Outcomes | None" = None) -> "Outcomes":
        """Takes a trial's first rows, or later ones with the outcomes `before` them."""
        ends = boundaries.of(history)
        is_bad = history.read("health") & state.BAD_NUMBER != 0
        is_last = ends.done | is_bad
        counts = np.cumsum(is_last, axis=0) - is_last == 0
        if before is not None:
            counts &= ~before.has_ended
        flags = [history.read(n) == 1 for n in channels.success_flags(history.store.layout.record)]
        length, total, settled = counts.sum(axis=0), None, None
        if "reward" in history.channels:
            rewards = np.where(counts & ~is_bad, history.read("reward"), 0).astype(float)
            is_late = counts & (np.arange(len(counts))[:, None] >= length // 2)
            total = rewards.sum(axis=0)
            settled = (rewards * is_late).sum(axis=0) / np.maximum(is_late.sum(axis=0), 1)
        own = cls(
            length,
            (is_last & counts).any(axis=0),
            ((ends.failed | is_bad) & counts).any(axis=0),
            (np.any(flags, axis=0) & counts).any(axis=0) if flags else None,
            total,
            settled,
        )
        if before is None:
            return own
        pairs = zip(own._replace(settled=None), before, strict=True)
        return cls._make(None if new is None else new + old for new, old in pairs)

    def where(self, envs: np.ndarray | slice) -> "Outcomes":
        return self._make(None if each is None else each[envs] for each in self)

    @property
    def mean_reward(self) -> np.ndarray | None:
        """The reward of an average step."""
        return None if self.total is None else self.total / self.length


class Group(NamedTuple):
    """The envs of a trial that have met the same, one for each seed."""

    outcomes: Outcomes
    envs: np.ndarray
    trial: Trial
    history: History

    def clip(self, seed: int, tags: Mapping[str, str | float]) -> History:
        """Returns the first episode of one of them."""
        env, length = self.envs[seed : seed + 1], self.outcomes.length[seed]
        return excerpt(self.history, self.trial, env, range(length), {}, tags)


def num_seeds(driver: Driver) -> int:
    return min(int(np.clip(driver.num_envs // _GROUPS, _MIN_SEEDS, _MAX_SEEDS)), driver.num_envs)


def in_groups(driver: Driver, title: str, steps: int, setups: Sequence[Setup]) -> Iterator[Group]:
    """Yields a group for each setup. It runs as few trials as can hold them."""
    seeds = num_seeds(driver)
    places = np.arange(driver.num_envs // seeds * seeds).reshape(-1, seeds)
    firsts = range(0, len(setups), len(places))
    for number, first in enumerate(firsts, 1):
        name = f"{title} ({number} of {len(firsts)})"
        trial = driver.trial(name, steps, np.arange(driver.num_envs) % seeds)
        own = list(zip(setups[first:], places, strict=False))
        for setup, envs in own:
            setup(trial, envs)
        history = _joined(list(driver.roll(trial)))
        outcomes = Outcomes.of(history)
        yield from (Group(outcomes.where(envs), envs, trial, history) for _, envs in own)


def excerpt(
    history: History,
    trial: Trial,
    envs: np.ndarray,
    rows: range,
    replaced: Mapping[str, np.ndarray],
    tags: Mapping[str, str | float],
) -> History:
    """Returns some rows of one episode of a trial, with their envs and steps numbered from 0.

    `replaced` has channels that are added, or that take the place of the history's own.
    """
    store = history.store
    steps = np.asarray(rows) + store.steps.start
    found = store.request(steps, envs).result()
    arrays = {name: found[name] for name in found.dtype.names or ()}
    if (push := trial.cues.push[rows.start : rows.stop, envs]).any():
        arrays[channels.PUSH] = arrays.get(channels.PUSH, 0) + push
    return _history_of(arrays | dict(replaced), store, envs, steps[0], tags)


def _joined(parts: Sequence[History]) -> History:
    """Returns the consecutive parts of a trial as one history."""
    if len(parts) == 1:
        return parts[0]
    store = parts[0].store
    arrays = {name: np.concatenate([p.read(name) for p in parts]) for name in store.layout.fields}
    return _history_of(arrays, store, np.arange(parts[0].num_envs), store.steps.start, {})


def _history_of(
    arrays: Mapping[str, np.ndarray],
    store: Store,
    envs: np.ndarray,
    step: int,
    tags: Mapping[str, str | float],
) -> History:
    """Returns rows with the models that some envs of a store have at a step."""
    nominal, fields = store.origin.models.nominal, store.origin.models.fields_of(envs, step)
    origin = dataclasses.replace(
        store.origin,
        models=Models(lambda: nominal, lambda: fields, np.arange(len(envs))),
        tags={**store.origin.tags, **tags},
    )
    return History(MemoryStore.of_channels(origin, arrays))

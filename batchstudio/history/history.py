"""`History`: the past of a batch, wherever its rows are."""

import math
import numbers
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.history.frame import Frame
from batchstudio.history.recording import writer
from batchstudio.history.store import HostStore, Store

_BLOCK_VALUES = 1 << 21

Indices = int | Iterable[int] | None


class Episode(NamedTuple):
    """An episode that has ended.

    Attributes:
        env: The env's index in the whole batch.
        steps: All of its steps. The first ones may no longer be held.
        total_reward: The sum over all of them, or None for a task with no reward.
        truncated: Whether it ran out of steps rather than being ended by the task.
    """

    env: int
    steps: range
    total_reward: float | None
    truncated: bool


class History:
    """The rows that are held for a batch. Get one from `Simulation.history` or `open`.

    Each call sees one moment, even while another thread steps.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    @property
    def num_envs(self) -> int:
        """How many envs are held."""
        return len(self._store.env_ids)

    @property
    def env_ids(self) -> list[int]:
        """The held envs' indices in the whole batch."""
        return self._store.env_ids.tolist()

    @property
    def dt(self) -> float:
        """Simulated seconds per step."""
        return self._store.origin.dt

    @property
    def channels(self) -> dict[str, tuple[int, ...]]:
        """Each channel's shape for one env and step."""
        return {name: field.shape for name, field in self._store.layout.fields.items()}

    @property
    def steps(self) -> range:
        """The steps held now."""
        self._store.refresh()
        return self._store.steps

    def read(self, channel: str, envs: Indices = None, steps: Indices = None) -> np.ndarray:
        """Returns one channel as `[steps, envs, ...]`, in the order asked for. None means all."""
        if channel not in self._store.layout.fields:
            raise errors.unknown("channel", channel, self.channels)
        with self._store.lock:
            field, positions = self._store.layout.fields[channel], self._positions(envs)
            held = self._steps(
                steps, len(positions) * math.prod(field.shape) * field.dtype.itemsize
            )
            request = self._store.request(held, positions, channel)
        return request.result()

    def frame(self, env: int, step: int = -1) -> Frame:
        """Returns one env at one step. A negative step counts from the newest, which is -1."""
        with self._store.lock:
            self._store.refresh()
            step = held_step(self._store, step)
            request = self._store.request(np.array([step]), self._positions([env]))
        return Frame(self, int(env), step, request.result()[0, 0, ...])

    def snapshot(self, envs: Indices = None, steps: range | None = None) -> "History":
        """Returns a copy on the host that no longer moves. Envs and steps keep their indices."""
        with self._store.lock:
            positions = np.unique(self._positions(envs))
            run = self._run(steps, positions, len(positions) * self._store.layout.row_bytes)
            return History(HostStore.copied(self._store, run, positions))

    def save(
        self,
        path: str | os.PathLike[str],
        envs: Indices = None,
        steps: range | None = None,
        *,
        force: bool = False,
    ) -> None:
        """Writes a recording. `force` lets it replace one. A simulation waits meanwhile."""
        with self._store.lock:
            positions = np.unique(self._positions(envs))
            writer.save(self._store, path, self._run(steps, positions, 0), positions, force)

    def episodes(self) -> list[Episode]:
        """Returns the episodes that ended within `steps`, by their last step and then by env."""
        with self._store.lock:
            return [
                each for steps in blocks(self.steps, self.num_envs) for each in self._ended(steps)
            ]

    def _ended(self, steps: range) -> list[Episode]:
        done = self.read("done", steps=steps)
        envs = self._store.env_ids[done.any(axis=0)]
        ends = np.nonzero(done[:, done.any(axis=0)])
        lengths = self.read("episode_step", envs, steps)[ends].tolist()
        truncated = self.read("truncated", envs, steps)[ends].tolist()
        totals = [None] * len(lengths)
        if "episode_reward" in self.channels:
            totals = self.read("episode_reward", envs, steps)[ends].tolist()
        stops = (steps.start + ends[0] + 1).tolist()
        rows = zip(envs[ends[1]].tolist(), stops, lengths, totals, truncated, strict=True)
        return [
            Episode(env, range(stop - length, stop), total, cut)
            for env, stop, length, total, cut in rows
        ]

    def __repr__(self) -> str:
        envs, steps = span(self._store.env_ids), span(self.steps)
        return f"<History of {self._store.origin.task}: envs {envs}, steps {steps}>"

    def _steps(self, steps: Indices, step_bytes: int) -> np.ndarray:
        """Returns steps that are held, if the host has room for so many bytes of each."""
        held = self.steps
        wanted = _within("step", held if steps is None else steps, held)
        errors.check_room("Those rows", len(wanted) * (step_bytes + 8), "Ask for fewer at a time.")
        return (
            np.arange(wanted.start, wanted.stop, wanted.step)
            if isinstance(wanted, range)
            else wanted
        )

    def _run(self, steps: Indices, positions: np.ndarray, step_bytes: int) -> range:
        held = self._steps(steps, step_bytes)
        if not len(held) or not len(positions) or (np.diff(held) != 1).any():
            raise errors.Error(
                f"Give at least one env and an unbroken run of steps, such as steps={self.steps}."
            )
        return range(held[0], held[-1] + 1)

    def _positions(self, envs: Indices) -> np.ndarray:
        """Returns where the envs are in `env_ids`."""
        ids = self._store.env_ids
        if envs is None:
            return np.arange(len(ids))
        wanted = np.array(_within("env", envs, ids), np.int64)
        positions = np.searchsorted(ids, wanted)
        missing = wanted[ids[positions] != wanted]
        if len(missing):
            raise _not_held("env", missing[0], ids)
        return positions


def store_of(history: History) -> Store:
    """Returns the store behind a history, for parts of this package that must not wait on it."""
    return history._store


def blocks(steps: range, values_per_step: int) -> Iterator[range]:
    """Cuts steps into runs that are small enough to read at once, and that suit chunks on disk."""
    count = 1 << max((_BLOCK_VALUES // max(values_per_step, 1)).bit_length() - 1, 0)
    return (steps[start : start + count] for start in range(0, len(steps), count))


def held_step(store: Store, step: int) -> int:
    """Returns a step that is held, counting a negative one from the newest."""
    if isinstance(step, numbers.Integral) and -len(store.steps) <= int(step) < 0:
        return store.steps[step]
    return int(_within("step", [step], store.steps)[0])


def _within(kind: str, wanted: Any, held: range | np.ndarray) -> Any:
    """Returns indices as a range or an array, if they lie between the ends of `held`."""
    if isinstance(wanted, range):
        values, checked = wanted, list[Any]((*wanted[:1], *wanted[-1:]))
    else:
        listed = wanted.tolist() if hasattr(wanted, "tolist") else wanted
        values = checked = list(listed) if isinstance(listed, Iterable) else [listed]
    low, high = int(held[0]), int(held[-1])
    for value in checked:
        value = value.tolist() if hasattr(value, "tolist") else value
        if type(value) is not int:
            raise errors.Error(f"Give each {kind} as a whole number, not as {value!r}.")
        if not low <= value <= high:
            raise _not_held(kind, value, held)
    return values if isinstance(values, range) else np.array(values, np.int64)


def _not_held(kind: str, value: int, held: range | np.ndarray) -> errors.NotHeldError:
    return errors.NotHeldError(
        f"{kind.capitalize()} {value} is not held. This history holds {kind}s {span(held)}."
    )


def span(held: range | np.ndarray) -> str:
    if held[-1] - held[0] == len(held) - 1:
        return f"{held[0]} to {held[-1]}"
    return ", ".join(map(str, held[:12])) + (", ..." if len(held) > 12 else "")

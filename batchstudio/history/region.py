"""Chooses steps and envs of a store, checks a user's choice, and reads it a block at a time."""

import contextlib
import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.base import long_jobs, validation
from batchstudio.history.store import Store, blocks

Indices = int | Iterable[int] | None
"""Steps or envs as a user gives them. None means all."""


class Region(NamedTuple):
    """Consecutive steps of the envs at ascending positions. The steps must stay in the store."""

    store: Store
    steps: range
    positions: np.ndarray

    @classmethod
    def of(cls, store: Store, env: int | None = None) -> "Region":
        """Returns all steps of one env, given its index in the whole batch, or of all envs."""
        return cls(store, store.steps, positions_of(store, env))

    @classmethod
    def typical(cls, store: Store) -> "Region":
        """Returns all steps of the envs on which a claim about the batch may rest."""
        return cls(store, store.steps, store.typical)

    @property
    def envs(self) -> np.ndarray:
        return self.store.env_ids[self.positions]

    def blocks(self, *channels: str) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """Yields some of the steps at a time, with those channels as `[steps, envs, ...]`."""
        width = sum(math.prod(self.store.layout.fields[name].shape) for name in channels)
        for steps in blocks(np.asarray(self.steps), width * len(self.positions)):
            long_jobs.raise_if_stopped()
            asked = {name: self.store.request(steps, self.positions, name) for name in channels}
            yield steps, {name: request.result() for name, request in asked.items()}

    def at(self, steps: np.ndarray) -> np.ndarray:
        """Returns one row of each env, given a step for each."""
        rows = np.empty(len(steps), self.store.layout.record)
        asked = {
            step: self.store.request(np.array([step]), self.positions[steps == step])
            for step in np.unique(steps).tolist()
        }
        for step, request in asked.items():
            rows[steps == step] = request.result()[0]
        return rows


@contextlib.contextmanager
def everything(store: Store, among: np.ndarray | None = None) -> Iterator[Region]:
    """Yields all steps of all envs, or of some. They stay in the store until the block ends."""
    with contextlib.nullcontext() if store.rows_immutable else store.one_moment():
        store.refresh()
        yield Region.of(store) if among is None else Region(store, store.steps, among)


def positions_of(store: Store, envs: Indices) -> np.ndarray:
    """Returns the envs' positions in `env_ids`, given their indices in the whole batch."""
    ids = store.env_ids
    if envs is None:
        return np.arange(len(ids))
    wanted = np.array(_within("env", envs, ids), np.int64)
    found = np.searchsorted(ids, wanted)
    missing = wanted[ids[found] != wanted]
    if len(missing):
        raise _missing("env", missing[0], ids)
    return found


def checked_steps(store: Store, steps: Indices, step_bytes: int = 0) -> np.ndarray:
    """Checks the steps that a user asked for, and returns them as an array.

    It also checks that there is enough free CPU memory for `step_bytes` for each step.
    """
    store.refresh()
    present = store.steps
    wanted = _within("step", present if steps is None else steps, present)
    validation.check_room("Those rows", len(wanted) * (step_bytes + 8), "Ask for fewer at a time.")
    if isinstance(wanted, range):
        return np.arange(wanted.start, wanted.stop, wanted.step)
    return wanted


def checked_step(store: Store, step: int) -> int:
    """Returns the step if the store has it. A negative step counts back from the newest."""
    if isinstance(step, numbers.Integral) and -len(store.steps) <= int(step) < 0:
        return store.steps[step]
    return int(_within("step", [step], store.steps)[0])


def _within(
    kind: str, wanted: int | Iterable[int], present: range | np.ndarray
) -> range | np.ndarray:
    """Checks that indices are whole numbers between the first and the last of `present`.

    Args:
        kind: `step` or `env`, for the error message.
        wanted: The indices that the user gave.
        present: The indices that the history has, ascending.

    Returns:
        `wanted` itself if it is a range, and otherwise an array of its indices.
    """
    if isinstance(wanted, range):
        values = wanted
        # A range may be very long, and it is enough to check its two ends.
        checked = [*wanted[:1], *wanted[-1:]]
    else:
        listed = _as_python(wanted)
        several = isinstance(listed, Iterable) and not isinstance(listed, str)
        values = checked = list(listed) if several else [listed]
    low, high = (int(present[0]), int(present[-1])) if len(present) else (0, -1)
    for value in checked:
        value = _as_python(value)
        if type(value) is not int:
            raise errors.Error(f"Give each {kind} as a whole number, not as {value!r}.")
        if not low <= value <= high:
            raise _missing(kind, value, present)
    return values if isinstance(values, range) else np.array(values, np.int64)


def _as_python(value: Any) -> Any:
    """Converts a NumPy or JAX value to a Python number or list, and leaves others as they are."""
    return value.tolist() if hasattr(value, "tolist") else value


def _missing(kind: str, value: int, present: range | np.ndarray) -> errors.NotInHistoryError:
    """Returns the error for a step or an env that is not in the history."""
    return errors.NotInHistoryError(
        f"{kind.capitalize()} {value} is not in this history, which has {kind}s {span(present)}."
    )


def span(present: range | np.ndarray) -> str:
    """Describes ascending indices in a few words, such as `0 to 99` or `2, 5, 7`."""
    if not len(present):
        return "none"
    if present[-1] - present[0] == len(present) - 1:
        return f"{present[0]} to {present[-1]}"
    return ", ".join(map(str, present[:12])) + (", ..." if len(present) > 12 else "")

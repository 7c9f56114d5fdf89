"""Reads from the ring what has gone wrong in the envs that a tape has marked."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchstudio.analysis.checks import not_finite
from batchstudio.history.origin import IncidentMark
from batchstudio.history.schema import signals, state
from batchstudio.history.schema.state import BAD_NUMBER, Health
from batchstudio.history.store import Store
from batchstudio.probe import tape

_MAX_ENVS = 8
# Of the envs that go bad in one step with the same `health`, only so many are read.
_MAX_READ_ENVS = 32
_STEPS_IN_ONE_READ = 16


class Kind(NamedTuple):
    """What an event has in common with its repeats.

    Attributes:
        marks: The bits of `tape.marks_of` that are new in it.
        channel: The signal or the input that went bad first, or None for the physics.
        component: The index in that channel.
        is_contained: Whether the env was reset before a bad number could reach the learner.
        is_widespread: Whether nearly all envs went bad in that step.
    """

    marks: int
    channel: str | None = None
    component: str | int | None = None
    is_contained: bool = False
    is_widespread: bool = False

    @property
    def is_bad_number(self) -> bool:
        return bool(self.marks & BAD_NUMBER)


class Event(NamedTuple):
    """Something that has begun in one step, in one env or in several with one origin.

    Attributes:
        positions: The envs that an incident would keep.
        row: For a bad number, the first of those envs' row.
    """

    kind: Kind
    mark: IncidentMark
    positions: np.ndarray
    row: np.void | None = None

    def text(self, store: Store) -> str:
        if self.row is not None:
            what = f"turned unhealthy ({signals.first_bad(self.row, store.origin.given_names)})"
        elif self.kind.marks == tape.CONDITION:
            what = "met the condition"
        else:
            names = (str(bit.name) for bit in Health(self.kind.marks & ~tape.CONDITION))
            what = f"turned unhealthy ({', '.join(names).lower().replace('_', ' ')})"
        step, count, _ = self.mark
        more = f" {count} envs went bad in that step." if count > 1 else ""
        return f"Env {store.env_ids[self.positions[0]]} {what} at step {step}.{more}"


def find(store: Store, positions: np.ndarray, since: int, num_other_finite: int) -> list[Event]:
    """Returns the events of some envs from the step `since` on, the earliest first.

    The number of reads hardly grows with the number of events, since each waits for the device.
    `num_other_finite` is how many of the other envs have no bad number.
    """
    steps = np.arange(max(since - 1, store.steps.start), store.steps.stop)
    names = [name for name in ("done", *tape.MARKED_BY) if name in store.layout.fields]
    read = {name: store.request(steps, positions, name).result() for name in names}
    if steps[0] >= since:
        # Nothing was wrong before the first row.
        read = {name: np.pad(values, [(1, 0), (0, 0)]) for name, values in read.items()}
    marks = np.asarray(tape.marks_of(read, positions == 0))
    steps = steps[steps >= since]
    others = marks[1:] & ~marks[:-1] & ~BAD_NUMBER
    found = []
    for row, column in zip(*np.nonzero(others), strict=True):
        mark = IncidentMark(int(steps[row]), 1, len(store.env_ids))
        found.append(Event(Kind(int(others[row, column])), mark, positions[[column]]))
    became_bad, was_clear = signals.origins(marks, read["done"])
    finite_before = was_clear.sum(axis=1) + num_other_finite
    bad_rows = np.flatnonzero(became_bad.any(axis=1))
    for start in range(0, len(bad_rows), _STEPS_IN_ONE_READ):
        rows = bad_rows[start : start + _STEPS_IN_ONE_READ]
        bits = np.where(became_bad[rows], marks[1:][rows], 0)
        found += _bad_numbers(store, steps[rows], positions, bits, finite_before[rows])
    return sorted(found, key=lambda event: event.mark.step)


def _bad_numbers(
    store: Store, steps: np.ndarray, positions: np.ndarray, bits: np.ndarray, finite: np.ndarray
) -> Iterator[Event]:
    """Yields an event for each step and kind of signal. `bits` are those of the new bad numbers."""
    # An env that is read stands for some of those that are not.
    weights = np.zeros(bits.shape)
    for value in np.unique(bits[bits != 0]):
        is_alike = bits == value
        is_read = is_alike & (is_alike.cumsum(axis=1) <= _MAX_READ_ENVS)
        weights += is_read * np.maximum(is_alike.sum(axis=1, keepdims=True) / _MAX_READ_ENVS, 1)
    is_needed = weights.any(axis=0)
    positions, weights = positions[is_needed], weights[:, is_needed]
    rows = store.request(steps, positions).result()
    sources = np.full(weights.shape, -1)
    sources[weights > 0] = signals.first_bad_kinds(rows[weights > 0])
    for index, step in enumerate(steps.tolist()):
        for source in sorted(set(sources[index].tolist()) - {-1}):
            columns = np.flatnonzero(sources[index] == source)
            # An env that goes on with its bad number matters more than one that is reset at once.
            columns = columns[np.argsort(rows["done"][index, columns], kind="stable")]
            mark = IncidentMark(step, round(weights[index, columns].sum()), int(finite[index]))
            row = rows[index, columns[0]].copy()
            yield Event(_kind_of(row, mark), mark, positions[columns[:_MAX_ENVS]], row)


def _kind_of(row: np.void, mark: IncidentMark) -> Kind:
    bad = signals.first_bad(row)
    # The physics may diverge for many reasons, but a signal has its one line of code.
    is_signal = bad is not None and (bad.kind != signals.STATE or bad.channel in state.INPUTS)
    return Kind(
        int(row["health"]) & BAD_NUMBER,
        *((bad.channel, bad.component) if bad and is_signal else (None, None)),
        bool(signals.is_contained(row["health"], row["done"])),
        not_finite.is_nearly_all(mark.turned, mark.finite_before),
    )

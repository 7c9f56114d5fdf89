"""Examines the envs in which a number went bad in one and the same step."""

from typing import NamedTuple

import numpy as np

from batchstudio.history.schema import signals, state
from batchstudio.history.schema.signals import BadValue
from batchstudio.history.store import Store

MAX_OF_ONE_SIGNAL = 4
"""A signal that keeps turning has one cause. So many examples leave room for other faults."""

_MAX_EXAMINED = 64
# A few envs of a large batch may have had a fault of their own in the same step.
_NEARLY_ALL = 0.9

Row = dict[str, np.ndarray]


class Onset(NamedTuple):
    """The envs that were finite in one step, and not in the next.

    Attributes:
        step: The first step with a bad number.
        envs: Those of the envs that the store has. The first is the one that `bad` is of.
        bad: The number that was computed first.
        row: The first env's row.
        before: Its row of the step before, if the store has that.
        turned: How many envs have turned, including those that an incident has left out.
        finite_before: How many envs were finite in the step before.
        in_every_action: Whether it began in the action of nearly all of those.
    """

    step: int
    envs: list[int]
    bad: BadValue
    row: Row
    before: Row | None
    turned: int
    finite_before: int
    in_every_action: bool


def examine(store: Store, step: int, positions: np.ndarray, finite_before: int) -> Onset:
    """Reads the rows of envs that turned at a step. Call it inside `store.one_moment()`."""
    origin = store.origin
    steps = np.arange(max(step - 1, store.steps.start), step + 1)
    rows = store.request(steps, positions[:_MAX_EXAMINED]).result()
    # A row's `health` may be all that is wrong with it, if the user has made the recording.
    unknown = BadValue(signals.STATE, "health", None, np.nan)
    kinds = [(signals.first_bad(as_row(each)) or unknown).kind for each in rows[-1]]
    first = min(range(len(kinds)), key=lambda index: signals.ORDER.index(kinds[index]))
    envs = store.env_ids[positions].tolist()
    envs.insert(0, envs.pop(first))
    row = as_row(rows[-1, first])
    turned = len(envs)
    if origin.incident is not None and origin.incident.step == step:
        _, turned, finite_before = origin.incident
    with_bad_action = turned * kinds.count("action") / len(kinds)
    return Onset(
        step,
        envs,
        signals.first_bad(row, origin.component_names) or unknown,
        row,
        as_row(rows[0, first]) if len(steps) > 1 else None,
        turned,
        finite_before,
        with_bad_action >= max(_NEARLY_ALL * finite_before, 2),
    )


def count_finite(store: Store, step: int) -> int:
    """Returns how many envs have no bad number at a step. Before the first step, all count."""
    envs = np.arange(len(store.env_ids))
    if step not in store.steps:
        return len(envs)
    health = store.request(np.array([step]), envs, "health").result()
    return int((health & state.BAD_NUMBER == 0).sum())


def as_row(record: np.void) -> Row:
    return {name: np.asarray(record[name]) for name in record.dtype.names or ()}

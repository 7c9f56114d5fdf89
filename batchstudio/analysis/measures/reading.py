"""Reads a fixed history as whole arrays, and names a place in them.

In such an array, a row is an index into the history's steps, and a column is an env's position.
"""

import math
from typing import SupportsIndex

import numpy as np

from batchstudio.analysis.caching import once_per_history
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.model.model_arrays import Fields
from batchstudio.history.schema import signals


def width(history: BaseHistory, channel: str) -> int:
    """Returns how many numbers a channel has, or 0 if it is not recorded."""
    field = history.store.layout.fields.get(channel)
    return 0 if field is None else math.prod(field.shape)


def floats(history: BaseHistory, channel: str, columns: np.ndarray | None = None) -> np.ndarray:
    """Returns a channel as `[steps, envs, numbers]` floats, with NaN where one is not finite."""
    columns = np.arange(history.num_envs) if columns is None else columns
    values = history.store.request(np.asarray(history.store.steps), columns, channel).result()
    flat = values.reshape(*values.shape[:2], width(history, channel)).astype(float)
    flat[~np.isfinite(flat)] = np.nan
    return flat


def typical(history: BaseHistory, channel: str) -> np.ndarray:
    """Returns the same for only the envs that stand for the batch."""
    return floats(history, channel, history.store.typical)


def model_field(history: BaseHistory, name: str) -> np.ndarray:
    """Returns a field of each env's own model at the newest step, as `[envs, ...]` floats."""
    values = history.store.origin.models.per_row(name, _newest_fields(history))
    return np.broadcast_to(values, (history.num_envs, *values.shape[1:])).astype(float)


@once_per_history
def _newest_fields(history: BaseHistory) -> Fields:
    store = history.store
    return store.origin.models.fields_of(store.env_ids, store.steps[-1])


def is_asked(history: BaseHistory, env: int | None) -> np.ndarray:
    """Returns `[envs]`, whether each is the env that is asked about. None asks about all."""
    ids = history.store.env_ids
    return np.ones(len(ids), bool) if env is None else ids == env


def is_judged(history: BaseHistory, env: int | None) -> np.ndarray:
    """Returns the same, but None asks about only the envs that stand for the batch."""
    if env is None:
        return np.isin(np.arange(history.num_envs), history.store.typical)
    return is_asked(history, env)


def place(history: BaseHistory, row: SupportsIndex, column: SupportsIndex) -> tuple[int, int]:
    """Returns the env and the step of a row and a column."""
    return int(history.store.env_ids[column]), history.store.steps[row]


def component(history: BaseHistory, channel: str, index: SupportsIndex) -> str | int | None:
    """Returns what a finding calls one number of a channel."""
    shape, namer = history.store.layout.fields[channel].shape, history.store.origin.component_names
    return signals.component(channel, shape, int(index), namer)


def label(channel: str, component: str | int | None) -> str:
    """Returns words such as `qvel[knee]`."""
    return channel if component is None else f"{channel}[{component}]"

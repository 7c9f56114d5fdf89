"""Checks the steps and envs that a user names against those that are held."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from batchstudio import errors
from batchstudio.history.store import Store


def held_step(store: Store, step: int) -> int:
    """Returns a step that is held, counting a negative one from the newest."""
    if isinstance(step, numbers.Integral) and -len(store.steps) <= int(step) < 0:
        return store.steps[step]
    return int(within("step", [step], store.steps)[0])


def within(kind: str, wanted: Any, held: range | np.ndarray) -> Any:
    """Returns indices as a range or an array, if they lie between the ends of `held`."""
    if isinstance(wanted, range):
        values, checked = wanted, list[Any]((*wanted[:1], *wanted[-1:]))
    else:
        listed: Any = wanted.tolist() if hasattr(wanted, "tolist") else wanted
        several = isinstance(listed, Iterable) and not isinstance(listed, str)
        values = checked = list[Any](listed if several else [listed])
    low, high = (int(held[0]), int(held[-1])) if len(held) else (0, -1)
    for value in checked:
        value = value.tolist() if hasattr(value, "tolist") else value
        if type(value) is not int:
            raise errors.Error(f"Give each {kind} as a whole number, not as {value!r}.")
        if not low <= value <= high:
            raise not_held(kind, value, held)
    return values if isinstance(values, range) else np.array(values, np.int64)


def not_held(kind: str, value: int, held: range | np.ndarray) -> errors.NotHeldError:
    return errors.NotHeldError(
        f"{kind.capitalize()} {value} is not held. This history holds {kind}s {span(held)}."
    )


def span(held: range | np.ndarray) -> str:
    if not len(held):
        return "none"
    if held[-1] - held[0] == len(held) - 1:
        return f"{held[0]} to {held[-1]}"
    return ", ".join(map(str, held[:12])) + (", ..." if len(held) > 12 else "")

"""Checks the steps and envs that a user asks for against those in a history."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from batchstudio import errors
from batchstudio.history.store import Store


def checked_step(store: Store, step: int) -> int:
    """Returns the step if the store has it. A negative step counts back from the newest."""
    if isinstance(step, numbers.Integral) and -len(store.steps) <= int(step) < 0:
        return store.steps[step]
    return int(within("step", [step], store.steps)[0])


def within(kind: str, wanted: int | Iterable[int], held: range | np.ndarray) -> range | np.ndarray:
    """Checks that indices are whole numbers between the first and the last of `held`.

    Args:
        kind: `step` or `env`, for the error message.
        wanted: The indices that the user gave.
        held: The indices that the history has, ascending.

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
    low, high = (int(held[0]), int(held[-1])) if len(held) else (0, -1)
    for value in checked:
        value = _as_python(value)
        if type(value) is not int:
            raise errors.Error(f"Give each {kind} as a whole number, not as {value!r}.")
        if not low <= value <= high:
            raise not_held(kind, value, held)
    return values if isinstance(values, range) else np.array(values, np.int64)


def _as_python(value: Any) -> Any:
    """Converts a NumPy or JAX value to a Python number or list, and leaves others as they are."""
    return value.tolist() if hasattr(value, "tolist") else value


def not_held(kind: str, value: int, held: range | np.ndarray) -> errors.NotHeldError:
    """Returns the error for a step or an env that is not in the history."""
    return errors.NotHeldError(
        f"{kind.capitalize()} {value} is not held. This history holds {kind}s {span(held)}."
    )


def span(held: range | np.ndarray) -> str:
    """Describes ascending indices in a few words, such as `0 to 99` or `2, 5, 7`."""
    if not len(held):
        return "none"
    if held[-1] - held[0] == len(held) - 1:
        return f"{held[0]} to {held[-1]}"
    return ", ".join(map(str, held[:12])) + (", ..." if len(held) > 12 else "")

"""Words what a branch changes, with the old and the new values."""

import os
import pathlib
from collections.abc import Iterator, Mapping

import mujoco
import numpy as np

from batchstudio.analysis.wording import joined
from batchstudio.history.origin import Origin
from batchstudio.history.schema import labels
from batchstudio.history.store import Store
from batchstudio.steppers import options
from batchstudio.steppers.task import live_task

_MAX_NUMBERS = 12


def name_of(store: Store) -> str:
    """Returns what the user knows some rows by: their recording's name, or else their task's."""
    if store.origin.parent is not None:
        return f"a branch of {store.origin.parent.source}"
    folder = getattr(store, "folder", None)
    return store.origin.task if folder is None else pathlib.Path(str(folder)).name


def of_rerun(
    origin: Origin, policy: object, task: object, backend: str, noise: float
) -> Iterator[str]:
    """Yields a sentence for each of these arguments of `branch` that differs from the source."""
    live = live_task(origin)
    for what, old, new in (
        ("policy", live.recipe.policy if live else origin.recipe.get("policy"), policy),
        ("task", origin.task, task),
        ("backend", origin.backend, backend),
    ):
        if new is not None and new != old:
            before = "the source's" if old is None else _name(old)
            yield f"The {what} is {_name(new)}, not {before}."
    if noise:
        yield f"Each copy starts with noise of {noise:g} on qvel."


def of_options(old: mujoco.MjOption, new: mujoco.MjOption) -> Iterator[str]:
    """Yields a sentence for each option that differs."""
    for name in options.changed(old, new):
        yield f"The option {name} is {options.text(new, name)}, not {options.text(old, name)}."


def of_fields(model: mujoco.MjModel, fields: Mapping[str, np.ndarray]) -> Iterator[str]:
    """Yields sentences for the numbers of `fields` that differ from the env's own model."""
    for field, new in fields.items():
        old = getattr(model, field)
        # An env's own values may have been kept in single precision.
        changed = np.argwhere(~np.isclose(new, old, rtol=1e-6, atol=0)).tolist()
        owners: dict[tuple[str, str], list[str]] = {}
        for index in map(tuple, changed[:_MAX_NUMBERS]):
            what, of, owner = labels.parameter(model, field, index).partition(" of ")
            owners.setdefault((what + of, _new_and_old(new[index], old[index])), []).append(owner)
        for (what, values), names in owners.items():
            yield f"The {what}{joined(names)} is {values}."
        if len(changed) > _MAX_NUMBERS:
            yield f"In all, {len(changed):,} numbers of {field} differ."


def _new_and_old(new: float, old: float) -> str:
    digits = next(n for n in range(3, 18) if f"{new:.{n}g}" != f"{old:.{n}g}" or n == 17)
    return f"{new:.{digits}g}, not {old:.{digits}g}"


def _name(given: object) -> str:
    if isinstance(given, str | os.PathLike):
        return str(given)
    return getattr(given, "__name__", type(given).__name__)

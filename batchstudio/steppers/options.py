"""Applies an edit of `model.opt` to a task's model on the device."""

import copy
import dataclasses
import operator
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.history.model import model_files, playground_internals
from batchstudio.steppers.task import Randomised, Task

_NAMES = [name for name in dir(mujoco.MjOption) if not name.startswith("_")]
_VECTORS = [name for name in _NAMES if np.ndim(getattr(mujoco.MjOption(), name))]
_arrays = operator.attrgetter(*_VECTORS)
_scalars = operator.attrgetter(*(name for name in _NAMES if name not in _VECTORS))
_ENUMS = {"integrator": mujoco.mjtIntegrator, "solver": mujoco.mjtSolver, "cone": mujoco.mjtCone}


def changed(before: mujoco.MjOption, after: mujoco.MjOption) -> list[str]:
    """Returns the names of the options that differ."""
    return [
        name for name in _NAMES if not np.array_equal(getattr(before, name), getattr(after, name))
    ]


def text(opt: mujoco.MjOption, name: str) -> str:
    """Returns an option's value as a user would type it."""
    value = getattr(opt, name)
    if name in _ENUMS:
        return _ENUMS[name](value).name.partition("_")[2].lower()
    return " ".join(f"{each:.9g}" for each in np.ravel(value).tolist())


def fingerprint(opt: mujoco.MjOption) -> object:
    """Returns a value for comparing `MjOption`s. Their own `==` takes several times as long."""
    return _scalars(opt), [array.tobytes() for array in _arrays(opt)]


def with_values(opt: mujoco.MjOption, values: Mapping[str, Any]) -> mujoco.MjOption:
    """Returns a copy of `opt` with some values changed. A value may be text, or an enum's name."""
    opt = copy.copy(opt)
    for given, value in values.items():
        (name,) = validation.names_among("option", [given.removeprefix("opt.")], _NAMES)
        old = np.asarray(getattr(opt, name))
        members = _ENUMS[name].__members__.items() if name in _ENUMS else ()
        words = {key.partition("_")[2].lower(): int(member) for key, member in members}
        if isinstance(value, str):
            value = words.get(value.strip().lower(), re.findall(r"[^\s,()\[\]]+", value))
        try:
            new = np.asarray_chkfinite(getattr(value, "value", value), float)
            new = new.reshape(old.shape)
            if (new.astype(old.dtype) != new).any() or (words and new not in words.values()):
                raise ValueError
            setattr(opt, name, new if old.shape else new.astype(old.dtype).item())
        except (TypeError, ValueError) as error:
            wanted = f"one of {', '.join(words)}" if words else f"a value like {old.tolist()}"
            raise errors.Error(
                f"The option {name} takes {wanted}, not {values[given]!r}."
            ) from error
    if not opt.timestep > 0:
        raise errors.Error("The option timestep must be above 0.")
    return opt


def deterministic(task: Task) -> Task:
    """Returns the task with its engine's deterministic mode on."""
    base = task.engine.deterministic(task.randomised.base)
    if not playground_internals.can_swap_model(task.env):
        raise errors.Error(
            "--deterministic changes the task's model, but the task has no unwrapped._mjx_model "
            "to swap. Keep its model under that name, and step with it."
        )
    return dataclasses.replace(task, randomised=dataclasses.replace(task.randomised, base=base))


def edited(
    task: Task, model: mujoco.MjModel, opt: mujoco.MjOption, num_envs: int
) -> tuple[Task, mujoco.MjModel]:
    """Returns the task and a copy of its current `model`, both with the options `opt`.

    An option that is a JAX array becomes a per-env field with the same value in every env. That
    makes it an argument of the step, so only its first edit needs a compile.
    """
    if "timestep" in changed(model.opt, opt) and not (task.bare and opt.timestep > 0):
        raise errors.Error("It must be above 0." if task.bare else "The task sets its own step.")
    if not playground_internals.can_swap_model(task.env):
        raise errors.Error("The task has no unwrapped._mjx_model to swap.")
    engine = task.engine
    after = copy.copy(model)
    after.opt = opt
    model_files.remember(after, model_files.source_of(model))
    for feature in set(engine.ignored(after)) - set(engine.ignored(model)):
        raise errors.Error(feature)

    def engine_options(mj_model: mujoco.MjModel) -> dict[str, Any]:
        mjx_model, _ = engine.put(mj_model, mujoco.MjData(mj_model))
        return engine.options(mjx_model)

    old, new = engine_options(model), engine_options(after)
    differing = {name: new[name] for name in new if not np.array_equal(new[name], old[name])}
    if not differing:
        raise errors.Error(f"It has no effect on the {engine.name} backend.")

    arrays = {
        name: jnp.broadcast_to(value, (num_envs, *value.shape))
        for name, value in differing.items()
        if isinstance(value, jax.Array)
    }
    statics = {name: value for name, value in differing.items() if name not in arrays}
    own = task.randomised
    models = Randomised(
        own.base.tree_replace(statics) if statics else own.base,
        own.fields | arrays,
        own.edited | arrays.keys(),
    )
    return dataclasses.replace(task, randomised=models), after

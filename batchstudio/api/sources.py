"""Histories that we did not step: recordings, and other people's rollouts. None loads JAX."""

import functools
import os
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.history import channels as naming
from batchstudio.history import contacts, model_files, rollouts, state
from batchstudio.history.history import History
from batchstudio.history.models import Models
from batchstudio.history.recording.contents import Contents
from batchstudio.history.recording.reader import RecordingStore
from batchstudio.history.store import HostStore, Origin


def open(
    source: str | os.PathLike[str],
    *,
    model: Any = None,
    axes: str | None = None,
    dt: float | None = None,
) -> History:
    """Returns the history in a recording, or in an `.npz` or `.npy` rollout.

    Args:
        source: Its path.
        model: An `MjModel`, `MjSpec` or path. A rollout needs one. For a recording, it takes the
            place of its own.
        axes: A rollout's leading axes, as for `from_arrays`. Left out, its `time` decides.
        dt: A rollout's seconds per step. Left out, its `dt` or `time` decides, or the model.
    """
    path = pathlib.Path(source).expanduser()
    model = None if model is None else model_files.resolve(model)
    if path.suffix.lower() in rollouts.SUFFIXES and not path.is_dir():
        if model is None:
            raise errors.Error(f"{path} is a rollout, which has no model. Give it with --model.")
        arrays, axes = rollouts.from_file(path, model, axes)
        own_dt = arrays.pop("dt", np.array(None)).ravel().tolist()[0]
        return _rollout(path.name, model, arrays, own_dt if dt is None else dt, axes)
    if axes is not None or dt is not None:
        raise errors.Error("--axes and --dt are for rollouts. A recording knows its own.")

    contents = Contents(path)
    header, shapes = contents.header, {n: a.shape[2:] for n, a in contents.channels.items()}
    ids = np.array(header["env_ids"])
    models = Models(lambda: _fitting(model or contents.model(), shapes), contents.fields, ids)
    if model is not None:
        models.nominal  # noqa: B018  (refuses one that does not fit)
    origin = Origin(
        models,
        float(header["dt"]),
        header["task"],
        header["backend"],
        engines_contacts(models, header["backend"], ids),
        seed=header.get("seed"),
        recipe=header["recipe"],
    )
    return History(RecordingStore(contents, origin))


def from_arrays(
    model: Any, *, qpos: Any, dt: float | None = None, axes: str | None = None, **channels: Any
) -> History:
    """Returns a history of arrays that are `[steps, envs, ...]`, or `[steps, ...]` for one env.

    Args:
        model: An `MjModel`, an `MjSpec` or a path.
        qpos: The poses.
        dt: Seconds per step. Left out, it is taken from `time`, or else is the model's timestep.
        axes: For another order: `envs,steps`, or `envs` for one moment.
        **channels: More of the state by its `MjData` names, `reward`, `done`, or your own.
    """
    model = model_files.resolve(model)
    return _rollout(model_files.name_of(model), model, {"qpos": qpos, **channels}, dt, axes)


def from_states(
    model: Any, states: Any, *, dt: float | None = None, axes: str | None = None
) -> History:
    """Returns a history of Playground `State`s or of `mjx.Data`.

    Args:
        model: An `MjModel`, an `MjSpec` or a path.
        states: A list with one for each step, batched or not, or the stacked output of a scan.
        dt: Seconds per step. Left out, it is taken from the states' `time`.
        axes: Stacked states' leading axes, where their `time` does not show them.
    """
    model = model_files.resolve(model)
    if isinstance(states, list | tuple) and not hasattr(states, "data"):
        steps = [_channels(each) for each in states]
        if not steps:
            raise errors.Error("The list of states is empty.")
        # A task's first state may lack a metric, and then that is no channel.
        shared = [name for name in steps[0] if all(name in each for each in steps)]
        arrays = {name: [each[name] for each in steps] for name in shared}
    else:
        arrays = _channels(states)
        axes = axes or rollouts.axes_by_time(arrays["time"], 'axes="{}"')
    return _rollout(model_files.name_of(model), model, arrays, dt, axes)


def engines_contacts(models: Models, backend: str, env_ids: np.ndarray) -> Callable[..., Any]:
    """Returns an `Origin.contacts` that loads the engine when it is first called."""

    @functools.cache
    def engine_pass() -> Any:
        # A viewer must leave the GPU's memory to whoever trains on it.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        from batchstudio.steppers import backends
        from batchstudio.steppers.contacts import ContactPass
        from batchstudio.steppers.randomised import Randomised

        try:
            engine, model = backends.named(backend), models.nominal
            base, _ = engine.put(model, mujoco.MjData(model))
        except errors.Error:
            return None
        return ContactPass(engine, model, Randomised.of_host(base, models.fields))

    def compute(env: int, row: Mapping[str, np.ndarray]) -> contacts.Contacts:
        if backend == "mujoco" or engine_pass() is None:
            return contacts.by_mujoco(models.of(env), row)
        return engine_pass()(int(np.searchsorted(env_ids, env)), row)

    return compute


def _rollout(name: str, model: Any, arrays: Any, dt: float | None, axes: str | None) -> History:
    layout, rows, dt = rollouts.rows(model, arrays, dt, axes)
    ids = np.arange(rows.shape[1])
    models = Models(lambda: model, dict, ids)
    origin = Origin(models, dt, name, "mujoco", engines_contacts(models, "mujoco", ids))
    return History(HostStore(origin, layout, ids, 0, rows))


def _channels(given: Any) -> dict[str, Any]:
    """Returns copies of the channels of one state, or of a stack of them."""
    data = getattr(given, "data", given)
    if not hasattr(data, "qpos"):
        raise errors.Error(f"A state must be a State or an mjx.Data, not {type(given).__name__}.")
    found = {part: getattr(data, part) for part in state.PARTS if hasattr(data, part)}
    if data is not given:
        info = getattr(given, "info", {})
        found |= {name: getattr(given, name, None) for name in ("reward", "done")}
        found |= {"command": info.get("command"), "truncated": info.get("truncation")}
        naming.add(found, "metrics", getattr(given, "metrics", {}))
    return {name: np.array(value) for name, value in found.items() if value is not None}


def _fitting(model: Any, shapes: Mapping[str, tuple[int, ...]]) -> Any:
    for part, value in state.at_rest(model).items():
        if np.prod(shapes[part]) != value.size:
            raise errors.Error(
                f"The model does not fit the rows: its {part} has the shape {value.shape}, and "
                f"theirs {shapes[part]}. Give the model that they were made with as --model."
            )
    return model

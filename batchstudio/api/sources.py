"""Opens histories that were made elsewhere: recordings, trainers, rollouts and logs."""

import dataclasses
import itertools
import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import mujoco
import numpy as np
from numpy.typing import ArrayLike

from batchstudio import errors
from batchstudio.analysis.history import History
from batchstudio.analysis.lazy_pass import LazyPass
from batchstudio.api import trainers
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.model import model_files
from batchstudio.history.model.models import Models
from batchstudio.history.origin import IncidentMark, Origin, Signals, Tags
from batchstudio.history.recording import files, rollouts
from batchstudio.history.recording.logs import motions, rows, tables
from batchstudio.history.recording.reader import Contents, RecordingStore
from batchstudio.history.runs import run_folder, run_index
from batchstudio.history.schema import channels as naming
from batchstudio.history.schema import signals, state
from batchstudio.history.store import JoinedStore
from batchstudio.probe import inputs

HOST_PREFIX = "host-"
"""The prefix of each process's recording, in the output folder of a distributed `record`."""


def open(
    source: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    model: mujoco.MjModel | mujoco.MjSpec | str | pathlib.Path | None = None,
    axes: str | None = None,
    dt: float | None = None,
    quat_order: str | None = None,
    timeout: float = 30.0,
) -> History:
    """Returns the history in a recording, a running trainer, a rollout or a robot's log.

    A rollout is an `.npz` or `.npy` file. A log is a table, such as a `.csv` file.

    Args:
        source: A path, or a trainer's name. The recordings of several machines, given as a list or
            as their parent folder, are joined into one history. So are a trainer's ranks.
        model: An `MjModel`, an `MjSpec`, or the path of a model file, a run or a recording. A
            rollout or a log needs one. For a recording, it replaces the recorded model.
        axes: A rollout's leading axes, as for `from_arrays`.
        dt: The seconds per step of a rollout or a log, if not those that the file shows.
        quat_order: The order of a rollout's quaternions, as for `from_arrays`.
        timeout: The seconds that each call waits for a trainer.
    """
    model = None if model is None else model_of(model)
    if not isinstance(source, str | os.PathLike):
        if len(source) != 1:
            return _joined([pathlib.Path(each).expanduser() for each in source], model)
        (source,) = source
    path = pathlib.Path(source).expanduser()
    stated = rollouts.Stated(dt, axes, quat_order)
    if needs_model(path):
        if model is None:
            raise errors.Error(
                f"{path} is a {'table' if tables.is_table(path) else 'rollout'}, which has no "
                "model. Give it with --model: a model file, a run or a recording."
            )
        if tables.is_table(path):
            arrays, stated, tags = rows.of_table(tables.read(path), model, stated)
        elif motions.is_motion(path):
            arrays, stated, tags = motions.read(path, model, stated)
        else:
            arrays, stated, tags = rollouts.read_file(path, model, stated)
        return _rollout(errors.printable(path.name), model, arrays, stated, tags, copy=False)
    if stated != rollouts.Stated():
        raise errors.Error(
            "--axes, --dt and --quat-order are for rollouts. A recording knows its own."
        )

    if hosts := sorted(path.glob(f"{HOST_PREFIX}*/")):
        return _joined(hosts, model)
    if sockets := trainers.sockets_named(source, path):
        return trainers.attach(sockets, model, timeout)
    if run_index.is_run(path):
        raise errors.Error(
            f"{path} is a run, which has many clips. Give one of them. To open the whole run, use "
            "`batchstudio replay` or batchstudio.Run."
        )
    if runs := sorted(path.glob(f"*/{run_folder.MARKER}")):
        raise errors.Error(f"{path} is a folder of runs. Give one, such as {runs[-1].parent}.")
    return History(_recording(path, model))


def needs_model(path: pathlib.Path) -> bool:
    """Returns whether a path is a rollout or a table."""
    return rollouts.is_rollout(path) or tables.is_table(path)


def model_of(given: mujoco.MjModel | mujoco.MjSpec | str | os.PathLike[str]) -> mujoco.MjModel:
    """Like `model_files.resolve`, but a path may also be that of a run or a recording."""
    if not isinstance(given, str | os.PathLike):
        return model_files.resolve(given)
    path = pathlib.Path(given).expanduser()
    if run_index.is_run(path):
        if not (clips := run_index.RunReader(path).read().clips):
            raise errors.Error(f"The run {path} has no clip yet, so give its model's file instead.")
        path = clips[-1].paths[0]
    elif path.is_dir() and not any(path.glob(f"{HOST_PREFIX}*/")):
        if not (path / files.METADATA).exists():
            raise errors.Error(
                f"The model file {path} is a folder, and neither a run nor a recording. Check the "
                "path."
            )
    elif not path.is_dir() and path.suffix.lower() != ".zip":
        return model_files.load(path)
    return open(path).store.origin.models.nominal


def _recording(path: pathlib.Path, model: mujoco.MjModel | None) -> RecordingStore:
    contents = Contents(path)
    header = contents.header
    shapes = {name: array.shape[2:] for name, array in contents.channels.items()}
    ids = np.array(header["env_ids"])
    models = Models(
        lambda: state.checked_model(model or contents.model(), shapes),
        contents.fields,
        ids,
        contents.changes,
    )
    if model is not None:
        models.nominal  # noqa: B018  (raises if the model does not fit)
    origin = Origin.from_json(header, models, LazyPass(header["backend"]))
    store = RecordingStore(contents, origin)
    # The first release's incidents are known only by their names.
    last = store.steps.stop - 1
    if "signals" not in header and f"-env{ids[0]}-step{last}" in path.name:
        store.origin = dataclasses.replace(origin, incident=IncidentMark(last, 1, 1), sample=())
    return store


def _joined(paths: Sequence[pathlib.Path], model: mujoco.MjModel | None) -> History:
    """Returns one history from the recordings that the processes of a distributed run wrote."""
    if not paths:
        raise errors.Error("The list of recordings is empty.")
    parts = sorted((_recording(path, model) for path in paths), key=lambda part: part.env_ids[0])
    for before, after in itertools.pairwise(parts):
        pair = f"{before.folder} and {after.folder}"
        if before.origin.models.fields.keys() != after.origin.models.fields.keys():
            raise errors.Error("These recordings are not of one run: they randomise other fields.")
        if before.env_ids[-1] >= after.env_ids[0]:
            raise errors.Error(f"The envs of {pair} overlap. Give each host's recording once.")
        for name in ("task", "backend", "dt", "seed"):
            if getattr(before.origin, name) != getattr(after.origin, name):
                raise errors.Error(f"{pair} are not of one run: their {name} differs.")
        if before.layout != after.layout:
            raise errors.Error(f"{pair} are not of one run: their channels differ.")
    store = JoinedStore(parts, "disk")
    if not store.steps:
        raise errors.Error("These recordings have no step in common. Open them one by one.")
    return History(store)


def from_arrays(
    model: mujoco.MjModel | mujoco.MjSpec | str | pathlib.Path,
    *,
    qpos: ArrayLike,
    dt: float | None = None,
    axes: str | None = None,
    quat_order: str | None = None,
    **channels: Any,
) -> History:
    """Returns a history of arrays that are `[steps, envs, ...]`, or `[steps, ...]` for one env.

    Args:
        model: An `MjModel`, an `MjSpec`, or the path of a model file, a run or a recording.
        qpos: The poses.
        dt: Seconds per step. By default it comes from `time`, is estimated from `qvel`, or else is
            the model's timestep. In the last two cases, a tag of the history says so.
        axes: The leading axes: `steps,envs`, `envs,steps`, `steps`, or `envs` for a single step. By
            default `time` or the motion shows them. If both readings are plausible, it is needed.
        quat_order: `wxyz`, as in MuJoCo, or `xyzw` to have the quaternions converted. It is needed
            if they are clearly not in MuJoCo's order.
        **channels: More of the state by its `MjData` names, `reward`, `done`, or your own.
    """
    model = model_of(model)
    stated = rollouts.Stated(dt, axes, quat_order)
    return _rollout(model_files.name_of(model), model, {"qpos": qpos, **channels}, stated, {})


def from_states(
    model: mujoco.MjModel | mujoco.MjSpec | str | pathlib.Path,
    states: Any,
    *,
    dt: float | None = None,
    axes: str | None = None,
    quat_order: str | None = None,
) -> History:
    """Returns a history of Playground `State`s or of `mjx.Data`.

    Args:
        model: An `MjModel`, an `MjSpec`, or the path of a model file, a run or a recording.
        states: A list with one for each step, batched or not, or the stacked output of a scan.
        dt: Seconds per step. By default it comes from the states' `time`.
        axes: The leading axes of stacked states, if they cannot be inferred from `time`.
        quat_order: The order of the quaternions, as for `from_arrays`.
    """
    model = model_of(model)
    lacking: dict[str, list[int]] = {}
    if isinstance(states, list | tuple) and not hasattr(states, "data"):
        steps = [_channels(each) for each in states]
        if not steps:
            raise errors.Error("The list of states is empty.")
        # A task's first state may lack a metric.
        likes = {name: value for each in steps for name, value in each.items()}
        blanks = {name: _blank(name, like) for name, like in likes.items()}
        arrays = {name: [each.get(name, blanks[name]) for each in steps] for name in likes}
        for name in filter(signals.kind_of, likes):
            if places := [index for index, each in enumerate(steps) if name not in each]:
                lacking[name] = places
        if np.ndim(steps[0]["qpos"]) == 2:
            axes = axes or "steps,envs"
    else:
        arrays = _channels(states)
        axes = axes or rollouts.axes_by_time(arrays["time"], 'axes="{}"')
    stated = rollouts.Stated(dt, axes, quat_order)
    return _rollout(model_files.name_of(model), model, arrays, stated, {}, lacking=lacking)


def _blank(name: str, like: np.ndarray) -> np.ndarray:
    """Returns what stands for a channel in a state that lacks it."""
    return np.full_like(like, inputs.blank_for(name) if like.dtype.kind == "f" else 0)


def _rollout(
    name: str,
    model: mujoco.MjModel,
    arrays: Mapping[str, Any],
    stated: rollouts.Stated,
    tags: Tags,
    copy: bool = True,
    lacking: Mapping[str, list[int]] | None = None,
) -> History:
    """`lacking` has the places along the arrays' first axis at which a signal was not given."""
    channels, dt, about_dt = rollouts.completed(model, arrays, stated, copy)
    # This NaN is not the task's, so it is put in after the health is known.
    for signal, places in (lacking or {}).items():
        index = np.s_[:, places] if str(stated.axes).startswith("envs") else places
        for each in ("reward", "episode_reward") if signal == "reward" else (signal,):
            channels[each] = channels[each].astype(np.result_type(channels[each], np.float32))
            channels[each][index] = np.nan
    models = Models(lambda: model, dict, np.arange(channels["qpos"].shape[1]))
    has_truncated = any(each.lower() in naming.OTHER_NAMES["truncated"] for each in arrays)
    known, tags = Signals(has_truncated=has_truncated), {**about_dt, **tags}
    origin = Origin(models, LazyPass("mujoco"), name, "mujoco", dt, signals=known, tags=tags)
    return History(MemoryStore.of_channels(origin, channels))


def _channels(given: Any) -> dict[str, Any]:
    """Returns copies of the channels of one state, or of a stack of them."""
    data = getattr(given, "data", given)
    if not hasattr(data, "qpos"):
        raise errors.Error(f"A state must be a State or an mjx.Data, not {type(given).__name__}.")
    found = {part: getattr(data, part) for part in state.PARTS if hasattr(data, part)}
    if data is not given:
        found |= naming.of_state(given)
        if isinstance(obs := getattr(given, "obs", None), Mapping) or hasattr(obs, "shape"):
            naming.add(found, "obs", obs)
    return {name: np.array(value) for name, value in found.items() if value is not None}

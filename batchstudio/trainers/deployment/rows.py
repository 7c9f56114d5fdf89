"""Makes the recording of a deployment from the journals of its processes."""

import itertools
import pathlib
from collections.abc import Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.history.forward import MujocoPass
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.model import model_files
from batchstudio.history.model.models import Models
from batchstudio.history.origin import Origin, Signals
from batchstudio.history.recording import rollouts, writer
from batchstudio.history.schema import autoreset, channels, state
from batchstudio.trainers.deployment import choosing
from batchstudio.trainers.deployment.choosing import CallRow, PolicyRows
from batchstudio.trainers.deployment.journal import Arrays, ScriptJournal

_NO_STEP = "took no step with mujoco.mj_step or mj_step2"
_NO_CALL = "called no policy through onnxruntime's InferenceSession.run, TorchScript or PyTorch"


class SavedDeployment(NamedTuple):
    """What has been written.

    Attributes:
        rows: The number of rows.
        dt: The simulated seconds between two of them.
        policy: What to call the network that was taken for the policy.
        others: The same for the other networks that could have been it.
    """

    rows: int
    dt: float
    policy: str
    others: list[str]


def save(folder: pathlib.Path, path: pathlib.Path, force: bool) -> SavedDeployment:
    """Writes the rows of the process that has the most. If none has any, `Error` says why."""
    journals = [ScriptJournal(each) for each in sorted(folder.iterdir())]
    chosen = [found for each in journals if (found := choosing.choose(each))]
    if not chosen:
        raise errors.Error(_why_no_rows(journals))
    policy, others = max(chosen, key=lambda found: len(found[0].rows))
    model = model_files.unpack(policy.model.files.get, "the script")
    obs, file = choosing.observations(policy)
    arrays = _physics(policy, model)
    arrays |= {f"obs/{name}" if len(obs) > 1 else "obs": each for name, each in obs.items()}
    actions = choosing.stacked([row.call.outputs for row in policy.rows], policy.action)
    arrays["action"] = np.concatenate([np.zeros_like(actions[:1]), actions[:-1]])
    dt = _seconds_between_calls(policy, model, arrays["time"])
    rows, _, _ = rollouts.completed(model, arrays, rollouts.Stated(dt, "steps", "wxyz"), False)
    # `health` now says what these counters did.
    del rows[autoreset.WARNING]
    origin = Origin(
        Models(lambda: model, dict, np.arange(1)),
        MujocoPass(),
        task=model_files.name_of(model),
        backend="mujoco",
        dt=dt,
        mujoco_version=policy.model.version,
        signals=Signals(sees_obs=True),
        tags={"policy": file} if file else {},
    )
    store = MemoryStore.of_channels(origin, rows)
    writer.save(store, path, store.steps, np.arange(1), force)
    return SavedDeployment(len(policy.rows), dt, policy.last.label, others)


def _physics(policy: PolicyRows, model: mujoco.MjModel) -> Arrays:
    """Returns the channels that come from the snapshots, as `[rows, ...]`."""
    rows, defaults = policy.rows, state.defaults(model)
    parts = policy.model.parts(np.array([row.now.state for row in rows]))
    # Another version of MuJoCo may give a part another size.
    arrays = {
        part: values.reshape(len(rows), *defaults[part].shape).astype(defaults[part].dtype)
        for part, values in parts.items()
        if values.shape[1] == defaults[part].size
    }
    substeps = _ctrl_substeps(rows, policy.period, model.nu)
    is_new = np.array([True, *(a.now.data != b.now.data for a, b in itertools.pairwise(rows))])
    rewound, moved, pushed = (
        np.array([any(getattr(each, edit) for each in row.snapshots) for row in rows])
        for edit in ("was_rewound", "was_moved", "was_pushed")
    )
    # A script that sets `qpos` in one row after another is holding the robot, as on a gantry.
    is_held = np.append(False, moved[:-1]) | np.append(moved[1:], False)
    begins = is_new | rewound | (moved & ~is_held)
    numbers = np.arange(len(rows))
    return arrays | {
        "ctrl": substeps[:, -1],
        channels.CTRL_SUBSTEPS: substeps,
        channels.QVEL_BEFORE: np.array([row.now.qvel_before for row in rows]),
        channels.STATE_WAS_SET: begins | moved | pushed,
        "episode_step": numbers - np.maximum.accumulate(np.where(begins, numbers, 0)),
        autoreset.WARNING: np.array([row.now.warning for row in rows]),
    }


def _ctrl_substeps(rows: Sequence[CallRow], period: int, nu: int) -> np.ndarray:
    """Returns `[rows, period, nu]`. A row has its last steps, and repeats the first of too few."""
    substeps = np.zeros((len(rows), period, nu))
    for index, row in enumerate(rows):
        if len(ctrl := row.ctrl):
            substeps[index] = ctrl[np.arange(len(ctrl) - period, len(ctrl)).clip(0)]
        elif index:
            substeps[index] = substeps[index - 1, -1]
    return substeps


def _seconds_between_calls(policy: PolicyRows, model: mujoco.MjModel, time: np.ndarray) -> float:
    """Returns the mean, since calls by a clock are uneven. Pauses and resets are left out."""
    steps = np.array([len(row.ctrl) for row in policy.rows[1:]])
    intervals = np.diff(time)
    is_usual = np.isclose(intervals, steps * model.opt.timestep) & (steps > 0)
    is_usual &= steps <= 2 * policy.period
    if not is_usual.any() or np.mean(steps[is_usual] == policy.period) > 0.9:
        return round(policy.period * model.opt.timestep, 12)
    return round(float(intervals[is_usual].mean()), 12)


def _why_no_rows(journals: Sequence[ScriptJournal]) -> str:
    has_stepped = any(each.has_stepped for each in journals)
    has_called = any(each.calls for each in journals)
    if has_stepped and has_called:
        return "The script must step MuJoCo and call its policy in the same process."
    if has_stepped:
        return f"The script stepped MuJoCo, but {_NO_CALL}."
    if has_called:
        return f"The script called a network, but {_NO_STEP}."
    return (
        f"The command {_NO_STEP}, and {_NO_CALL}. If it did, it has started Python with another "
        "PYTHONPATH, through which the recorder is loaded. Add to that variable instead."
    )

"""`branch`, which starts a new simulation from any row of any history."""

import copy
import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import mujoco
import numpy as np

from batchstudio import checks, errors, preallocation
from batchstudio.api import branch_task
from batchstudio.api.simulation import BatchSimulation, Simulation
from batchstudio.history.episodes import step_before_end
from batchstudio.history.history import History, history_of
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.model import model_files, playground_internals
from batchstudio.history.origin import Origin, Parent
from batchstudio.history.ring import jax_devices
from batchstudio.history.schema import state
from batchstudio.history.store import Request, Store
from batchstudio.rl.tasks.replay_task import ReplayTask
from batchstudio.steppers import compiling
from batchstudio.steppers import options as model_options
from batchstudio.steppers.batch import Batch
from batchstudio.steppers.env import Env, Policy, Recurrent
from batchstudio.steppers.randomised import Randomised
from batchstudio.steppers.sharding import EnvSharding
from batchstudio.steppers.task import Task, live_task

_MAX_STEPS = 10_000
_PRECISIONS = ("high", "highest", "bfloat16", "tensorfloat32", "float32")

_Row = dict[str, np.ndarray]


def branch(
    source: History | Simulation,
    env: int,
    step: int = -1,
    *,
    num_envs: int = 1,
    noise: float = 0.0,
    policy: str | os.PathLike[str] | Policy | Recurrent | None = None,
    task: str | os.PathLike[str] | mujoco.MjModel | Env | None = None,
    backend: str | None = None,
    options: Mapping[str, Any] | None = None,
    fields: Mapping[str, Any] | None = None,
    history: float = 5.0,
    seed: int = 0,
    policy_obs: str | None = None,
) -> Simulation:
    """Returns a new simulation whose row 0 is the given row, with that env's model and RNG keys.

    If the source lacks the state that the task needs to continue, as a trainer does, the branch
    replays the recorded inputs, with a warning. `history.failures()` of the result says which envs
    failed.

    Args:
        source: The history or simulation to branch from. It is not changed.
        env: The env's index in the whole batch.
        step: The row's step. A negative one counts back from the newest.
        num_envs: The number of copies of the env.
        noise: The standard deviation of Gaussian noise on each copy's `qvel`, after row 0.
        policy: Another policy, as for a `Simulation`.
        task: The task, if the source is not in this process and its task is not built in.
        backend: Another engine.
        options: Other values of `model.opt`, such as `{"gravity": [0, 0, -5]}`.
        fields: Other values of the model's arrays, such as `{"geom_friction": ...}`.
        history: The simulated seconds that the branch's ring keeps.
        seed: The seed of the noise.
        policy_obs: As for a `Simulation`, if `policy` is an ONNX file.
    """
    store = history_of(source).store
    if live_task(store.origin) is None:
        preallocation.turn_off()
    env_sharding = EnvSharding(checks.whole_number("num_envs", num_envs, 1), alone=True)
    noise = checks.not_negative("noise", noise)
    seed = checks.whole_number("seed", seed, 0, 2**32 - 1)
    checks.not_negative("history", history)
    past = MemoryStore.starting_at(store, env, step, _MAX_STEPS)
    if past.episode()["health"][0] & state.DIVERGED:
        raise errors.Error(f"Env {env} has diverged by then. Branch from an earlier step.")
    nominal = past.origin.models.nominal
    model = model_files.remember(copy.copy(nominal), model_files.source_of(nominal))
    model.opt = model_options.with_values(nominal.opt, options or {})
    with compiling.disk_cache():
        made, note = branch_task.choose(past, model, task, policy, backend, num_envs, policy_obs)
        made = _with_model(made, past, model, _checked_fields(nominal, fields or {}), num_envs)
        made = dataclasses.replace(
            made,
            recipe=dataclasses.replace(made.recipe, history=history, seed=seed),
            matmul_precision=_matmul_precision(past.origin),
        )
        notes = past.origin.version_note("The branch is"), note, _note_on_last_row(store, past)
        note = " ".join(filter(None, notes))
        if note:
            warnings.warn(note, stacklevel=2)
        replayed = len(past.episode()) - 1 if isinstance(made.env, ReplayTask) else 0
        rows = past.request(np.asarray(past.steps), np.array([0])).result()[:, 0]
        parent = Parent(int(past.env_ids[0]), past.steps[0], past.origin.dt, rows, note, replayed)
        batch = Batch(made, env_sharding, model, parent)
    row = _row(past.request, past.steps[0])
    resume = _row(past.request_resume, past.steps[0]) if past.resume else {}
    if (live := live_task(past.origin)) and policy not in (None, live.recipe.policy):
        # One policy's memory means nothing to another.
        resume = {path: v for path, v in resume.items() if not path.startswith(".memory")}
    if past.resume is None and not replayed:
        obs, resume = _approximate_resume(batch, row)
        row = obs | {
            name: v for name, v in row.items() if name not in obs or v.shape == obs[name].shape
        }
    batch.start_from(row, resume, noise, seed)
    return BatchSimulation(batch)


def _note_on_last_row(source: Store, past: MemoryStore) -> str:
    """Returns a sentence that offers an earlier step, if the row is the last of its episode."""
    row, step = past.episode()[0], past.steps[0]
    if not row["done"]:
        return ""
    note = f"Step {step:,} is the last of its episode, so the branch begins a new one."
    earlier = step_before_end(source, step, int(row["episode_step"]))
    return note if earlier == step else f"{note} To run its end again, branch from step {earlier}."


def _with_model(
    task: Task,
    past: MemoryStore,
    model: mujoco.MjModel,
    fields: dict[str, np.ndarray],
    num_envs: int,
) -> Task:
    """Returns the task with every copy's model set to that of the env that is branched from.

    The user's `fields` override the env's randomised ones. The options are those of `model`.
    """
    origin = past.origin
    env = int(past.env_ids[0])
    models = task.randomised
    before = task.env.mj_model
    if (live := live_task(origin)) and task.env is live.env:
        position = int(np.searchsorted(origin.models.env_ids, env))
        before = origin.models.nominal
        own = {name: np.asarray(values[position]) for name, values in models.fields.items()}
    else:
        own = {}
        fields = origin.models.fields_of(env, past.steps[0]) | fields
        # A task may enable what only one engine has, such as sleep.
        if task.engine.name != origin.backend:
            model.opt.enableflags = before.opt.enableflags
    added = Randomised.from_numpy(
        models.base, {name: np.asarray(v)[None] for name, v in fields.items()}
    )
    own |= {name: np.asarray(values[0]) for name, values in added.fields.items()}
    if own and not playground_internals.can_swap_model(task.env):
        raise errors.Error("The task has no unwrapped._mjx_model, so its model cannot be changed.")
    tiled = {name: np.repeat(value[None], num_envs, axis=0) for name, value in own.items()}
    task = dataclasses.replace(task, randomised=dataclasses.replace(models, fields=tiled))
    if changed := model_options.changed(before.opt, model.opt):
        try:
            task, _ = model_options.edited(task, before, model.opt, num_envs)
        except errors.Error as error:
            raise errors.Error(f"{', '.join(changed)} cannot be changed here. {error}") from error
    return task


def _checked_fields(model: mujoco.MjModel, fields: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Returns the user's `fields` as arrays, after checking their names and shapes."""
    known = [
        name for name in dir(model) if getattr(getattr(model, name), "dtype", None) == np.float64
    ]
    for name in checks.names_among("field of the model:", list(fields), known):
        shape = getattr(model, name).shape
        if np.shape(fields[name]) != shape:
            raise errors.Error(f"{name} must have the shape {shape}, not {np.shape(fields[name])}.")
    return {name: np.asarray(value, float) for name, value in fields.items()}


def _row(request: Callable[[np.ndarray, np.ndarray], Request], step: int) -> _Row:
    """Returns the first env's row by field, from a store's `request` or `request_resume`."""
    row = request(np.array([step]), np.array([0])).result()[0, 0, ...]
    return {name: row[name] for name in row.dtype.names or ()}


def _approximate_resume(batch: Batch, row: _Row) -> tuple[_Row, _Row]:
    """Returns substitutes for the observations and the task's own state at a row that lacks them.

    It is the state one step after the row, whose observation is close to the row's.
    """
    batch.start_from({name: row[name] for name in (*state.PARTS, "command") if name in row}, {})
    if np.shape(row.get("action", 0)) == (batch.task.env.action_size,):
        batch.set_overrides(0, action=row["action"])
    batch.step(1)
    batch.clear_overrides()
    store = batch.store
    after = _row(store.request, store.steps[-1])
    obs = {name: after[name] for name in batch.compiled.program.recorded_obs}
    return obs, _row(store.request_resume, store.steps[-1])


def _matmul_precision(origin: Origin) -> str:
    """Returns the precision that the user has set, or else the one that made the rows."""
    current = jax_devices.matmul_precision()
    if current == "default" and origin.matmul_precision in _PRECISIONS:
        return origin.matmul_precision
    return current

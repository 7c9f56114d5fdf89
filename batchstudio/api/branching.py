"""`branch`: a new simulation from any row of any history."""

import copy
import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchstudio import checks, errors, preallocation
from batchstudio.api.simulation import Simulation
from batchstudio.history.history import History, history_of, store_of
from batchstudio.history.model import model_files
from batchstudio.history.schema import state
from batchstudio.history.store import HostStore, Origin, Parent
from batchstudio.rl.policies import policy_loader
from batchstudio.rl.tasks import task_loader
from batchstudio.rl.tasks.replay_task import ReplayTask
from batchstudio.steppers import compiling, devices, randomised
from batchstudio.steppers import options as model_options
from batchstudio.steppers.batch import Batch
from batchstudio.steppers.engines import backends
from batchstudio.steppers.engines.engine import Buffers
from batchstudio.steppers.env import Task
from batchstudio.steppers.randomised import Randomised
from batchstudio.steppers.sharding import EnvSharding

_MAX_STEPS = 10_000
_SIZES = ("nq", "nv", "nu", "na", "nbody", "ngeom")
_PRECISIONS = ("high", "highest", "bfloat16", "tensorfloat32", "float32")
_NAMED_POLICIES = {"own": None, "zero": "zero", "random": "random"}


def branch(
    source: History | Simulation,
    env: int,
    step: int = -1,
    *,
    num_envs: int = 1,
    noise: float = 0.0,
    policy: Any = None,
    task: Any = None,
    backend: str | None = None,
    options: Mapping[str, Any] | None = None,
    fields: Mapping[str, Any] | None = None,
    history: float = 5.0,
    seed: int = 0,
) -> Simulation:
    """Returns a new simulation whose row 0 is that row, with that env's model and random keys.

    Where the source lacks what the task needs to run on, as a trainer does, the recorded inputs
    are replayed, with a warning. `history.failures()` of the result says which envs failed.

    Args:
        source: It is left as it is.
        env: Its index in the whole batch.
        step: A negative one counts from the newest.
        num_envs: How many copies.
        noise: The standard deviation of Gaussian noise on each copy's `qvel`, after row 0.
        policy: Another policy, as for a `Simulation`.
        task: The task, where the source is not in this process and it is not built in.
        backend: Another engine.
        options: Other values of `model.opt`, such as `{"gravity": [0, 0, -5]}`.
        fields: Other values of the model's arrays, such as `{"geom_friction": ...}`.
        history: How many simulated seconds its ring holds.
        seed: For the noise.
    """
    source = history_of(source)
    if store_of(source).origin.maker is None:
        preallocation.turn_off()
    env_sharding = EnvSharding(checks.whole_number("num_envs", num_envs, 1), alone=True)
    noise, seed = (
        checks.not_negative("noise", noise),
        checks.whole_number("seed", seed, 0, 2**32 - 1),
    )
    checks.not_negative("history", history)
    past = source._onward(env, step, _MAX_STEPS)
    if past.episode()["health"][0] & state.DIVERGED:
        raise errors.Error(f"Env {env} has diverged by then. Branch from an earlier step.")
    nominal = past.origin.models.nominal
    model = model_files.remember(copy.copy(nominal), model_files.source_of(nominal))
    model.opt = model_options.with_values(nominal.opt, options or {})
    with compiling.disk_cache():
        made, note = _task(past, model, task, policy, backend, num_envs)
        made = _with_model(made, past, model, _checked(nominal, fields or {}), num_envs)
        replayed = len(past.episode()) - 1 if isinstance(made.env, ReplayTask) else 0
        parent, precision = Parent(past, note, replayed), _matmul_precision(past.origin)
        made = dataclasses.replace(made, parent=parent, matmul_precision=precision)
        if note:
            warnings.warn(note, stacklevel=2)
        batch = Batch(made, env_sharding, history, seed, model)
    row, resume = _row(past, "request"), _row(past, "request_resume") if past.resume else {}
    if past.resume is None and not replayed:
        resume = _observed(batch, row)
    batch.start_from(row, resume, noise, seed)
    twin = object.__new__(Simulation)
    twin._options = {"num_envs": num_envs, "history": history, "seed": seed, "policy": None}
    twin._take(batch)
    return twin


def _task(
    past: HostStore, model: Any, given: Any, policy: Any, backend: str | None, num_envs: int
) -> tuple[Task, str]:
    """Returns the task to run on with, and how that falls short of a rerun, if it does."""
    origin, note = past.origin, ""
    maker = origin.maker if given is None else None
    if backend is None and (given is None or isinstance(given, str)):
        backend = origin.backend if origin.backend in backends.ENGINES else "mjx"
    plan = maker.given if maker else _given(origin, given)
    named = str(origin.recipe.get("policy")) in _NAMED_POLICIES
    has_policy = maker or given is not None or policy is not None or named
    if maker and _serves(maker, origin, model, backend):
        buffers = maker.buffers if num_envs == len(origin.models.env_ids) else Buffers()
        made = dataclasses.replace(maker, policy=copy.copy(maker.policy), buffers=buffers)
    elif plan and has_policy and (past.resume or given is not None):
        made = _rebuilt(origin, maker, plan, model, backend, num_envs)
        if past.resume is None:
            note = "The task's own state was not recorded, so this is no exact rerun."
    else:
        if len(rows := past.episode()) < 2:
            raise errors.Error(
                f"There are no recorded inputs to replay after step {past.steps[0]:,}, where the "
                "episode or the history ends. Branch from an earlier step, or give the task."
            )
        env = ReplayTask(model, backend or "mjx", origin.dt, rows, acts=policy is not None)
        made = task_loader.assembled(
            origin.task, env, policy_loader.resolve("zero", env, False), None
        )
        note = (
            f"The branch replays the recorded inputs, for {len(rows) - 1:,} steps, and has no "
            "reward. To run the task itself, give task= and policy=."
        )
    if policy is not None:
        actor, recipe = (
            policy_loader.resolve(policy, made.env, False),
            {**made.recipe, "policy": None},
        )
        made = dataclasses.replace(made, policy=actor, recipe=recipe)
    return made, note


def _matmul_precision(origin: Origin) -> str:
    """Returns the precision that the user has set, or else the one that made the rows."""
    own = devices.matmul_precision()
    return (
        origin.matmul_precision
        if own == "default" and origin.matmul_precision in _PRECISIONS
        else own
    )


def _serves(maker: Task, origin: Origin, model: Any, backend: str | None) -> bool:
    """Returns whether the task that made the rows can run on as it is, which spares a compile."""
    other_options = maker.bare and model.opt != origin.models.nominal.opt
    return backend == origin.backend and not other_options and not isinstance(maker.env, ReplayTask)


def _rebuilt(
    origin: Origin, maker: Task | None, plan: Any, model: Any, backend: str | None, num_envs: int
) -> Task:
    """Builds the task again, from its name or model and its options."""
    (what, how), recipe = plan, origin.recipe
    buffers = how.buffers if backend == origin.backend else Buffers()
    how = dataclasses.replace(how, backend=backend, num_envs=num_envs, buffers=buffers)
    bare = what is None or (maker and maker.bare)
    name, env = task_loader.resolve(model if bare else what, how)
    name = origin.task if bare else name
    if any(getattr(env.mj_model, size) != getattr(model, size) for size in _SIZES):
        raise errors.Error(f"The task {name} has another model than these rows. Give theirs.")
    # A recording may be anyone's, so it can only name a policy that is ours.
    named = _NAMED_POLICIES.get(str(recipe.get("policy")))
    actor = copy.copy(maker.policy) if maker else policy_loader.resolve(named, env, False)
    length, channels = recipe.get("episode_length") or None, maker and maker.channels
    if backends.of_model(env.mjx_model).name != origin.backend:
        recipe = {**recipe, "deterministic": False}
    made = task_loader.assembled(
        name, env, actor, length, channels=channels, recipe=recipe, given=plan
    )
    return model_options.deterministic(made) if recipe.get("deterministic") else made


def _given(origin: Origin, task: Any) -> tuple[Any, task_loader.TaskOptions] | None:
    """Returns a task that is not in this process, or None for a bare model, with its options."""
    recipe = origin.recipe
    if task is not None:
        plain = isinstance(task, str) and task == origin.task
        return task, task_loader.TaskOptions(
            settings=dict(recipe.get("settings", {})) if plain else {}
        )
    if recipe.get("task") == "model":
        noise = checks.not_negative("reset_noise", recipe.get("reset_noise", 0))
        return None, task_loader.TaskOptions(keyframe=recipe.get("keyframe"), reset_noise=noise)
    name = str(recipe.get("task"))
    return (name, task_loader.TaskOptions()) if name in task_loader.BUILT_IN else None


def _with_model(
    task: Task, past: HostStore, model: Any, fields: dict[str, np.ndarray], num_envs: int
) -> Task:
    """Gives every copy the env's own fields, the user's over them, and the model's options."""
    origin, env = past.origin, int(past.env_ids[0])
    models, before = task.randomised, task.env.mj_model
    if origin.maker and task.env is origin.maker.env:
        position, before = int(np.searchsorted(origin.models.env_ids, env)), origin.models.nominal
        own = {name: np.asarray(values[position]) for name, values in models.fields.items()}
    else:
        own, fields = {}, origin.models.fields_of(env) | fields
        # A task may enable what only one engine has, such as sleep.
        if task.engine.name != origin.backend:
            model.opt.enableflags = before.opt.enableflags
    added = Randomised.of_host(
        models.base, {name: np.asarray(v)[None] for name, v in fields.items()}
    )
    own |= {name: np.asarray(values[0]) for name, values in added.fields.items()}
    if own and not randomised.swappable(task.env):
        raise errors.Error("The task has no unwrapped._mjx_model, so its model cannot be changed.")
    tiled = {name: np.repeat(value[None], num_envs, axis=0) for name, value in own.items()}
    task = dataclasses.replace(task, randomised=dataclasses.replace(models, fields=tiled))
    if changed := model_options.changed(before.opt, model.opt):
        try:
            task, _ = model_options.edited(task, before, model.opt, num_envs)
        except errors.Error as error:
            raise errors.Error(f"{', '.join(changed)} cannot be changed here. {error}") from error
    return task


def _checked(model: Any, fields: Mapping[str, Any]) -> dict[str, np.ndarray]:
    known = [
        name for name in dir(model) if getattr(getattr(model, name), "dtype", None) == np.float64
    ]
    for name in checks.names_among("field of the model:", list(fields), known):
        if np.shape(fields[name]) != (shape := getattr(model, name).shape):
            raise errors.Error(f"{name} must have the shape {shape}, not {np.shape(fields[name])}.")
    return {name: np.asarray(value, float) for name, value in fields.items()}


def _row(store: Any, ask: str, step: int = 0) -> dict[str, np.ndarray]:
    row = getattr(store, ask)(np.array([store.steps[step]]), np.array([0])).result()[0, 0, ...]
    return {name: row[name] for name in row.dtype.names or ()}


def _observed(batch: Batch, row: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the task's state one step on from a row, whose observation is near the row's own."""
    batch.start_from({name: row[name] for name in (*state.PARTS, "command") if name in row}, {})
    if np.shape(row.get("action", 0)) == (batch.task.env.action_size,):
        batch.hold(0, action=row["action"])
    batch.step(1)
    batch.release()
    return _row(batch.store, "request_resume", -1)

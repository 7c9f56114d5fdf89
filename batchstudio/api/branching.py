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
from batchstudio.api.simulation import BatchSimulation, Simulation
from batchstudio.history.history import History, history_of
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.model import model_files, playground_internals
from batchstudio.history.origin import Origin, Parent
from batchstudio.history.ring import jax_devices
from batchstudio.history.schema import state
from batchstudio.history.store import Request
from batchstudio.rl.policies import policy_loader
from batchstudio.rl.tasks import task_loader
from batchstudio.rl.tasks.replay_task import ReplayTask
from batchstudio.steppers import compiling
from batchstudio.steppers import options as model_options
from batchstudio.steppers.batch import Batch
from batchstudio.steppers.engines import backends
from batchstudio.steppers.env import Env, Policy
from batchstudio.steppers.randomised import Randomised
from batchstudio.steppers.recipe import PolicySpec, Recipe, TaskSpec, names_its_policy
from batchstudio.steppers.sharding import EnvSharding
from batchstudio.steppers.task import Task, live_task

_MAX_STEPS = 10_000
_SIZES = ("nq", "nv", "nu", "na", "nbody", "ngeom")
_PRECISIONS = ("high", "highest", "bfloat16", "tensorfloat32", "float32")

_Row = dict[str, np.ndarray]


def branch(
    source: History | Simulation,
    env: int,
    step: int = -1,
    *,
    num_envs: int = 1,
    noise: float = 0.0,
    policy: str | os.PathLike[str] | Policy | None = None,
    task: str | os.PathLike[str] | mujoco.MjModel | Env | None = None,
    backend: str | None = None,
    options: Mapping[str, Any] | None = None,
    fields: Mapping[str, Any] | None = None,
    history: float = 5.0,
    seed: int = 0,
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
        made, note = _task(past, model, task, policy, backend, num_envs)
        made = _with_model(made, past, model, _checked_fields(nominal, fields or {}), num_envs)
        made = dataclasses.replace(
            made,
            recipe=dataclasses.replace(made.recipe, history=history, seed=seed),
            matmul_precision=_matmul_precision(past.origin),
        )
        note = f"{past.origin.version_note('The branch is')} {note}".strip()
        if note:
            warnings.warn(note, stacklevel=2)
        replayed = len(past.episode()) - 1 if isinstance(made.env, ReplayTask) else 0
        rows = past.request(np.asarray(past.steps), np.array([0])).result()[:, 0]
        parent = Parent(int(past.env_ids[0]), past.steps[0], past.origin.dt, rows, note, replayed)
        batch = Batch(made, env_sharding, model, parent)
    row = _row(past.request, past.steps[0])
    resume = _row(past.request_resume, past.steps[0]) if past.resume else {}
    if past.resume is None and not replayed:
        obs, resume = _approximate_resume(batch, row)
        row = obs | {
            name: v for name, v in row.items() if name not in obs or v.shape == obs[name].shape
        }
    batch.start_from(row, resume, noise, seed)
    return BatchSimulation(batch)


def _task(
    past: MemoryStore,
    model: mujoco.MjModel,
    given: TaskSpec | None,
    policy: PolicySpec | None,
    backend: str | None,
    num_envs: int,
) -> tuple[Task, str]:
    """Returns the branch's task, and a warning if the branch will not be an exact rerun.

    It reuses the task that made the rows, or builds that task again, or replays recorded inputs.
    """
    origin, note = past.origin, ""
    live = live_task(origin) if given is None else None
    if backend is None and (given is None or isinstance(given, str)):
        backend = origin.backend if origin.backend in backends.ENGINES else "mjx"
    recipe = _original_recipe(origin, live, given, policy is not None, model)
    if recipe is None or (past.resume is None and given is None):
        made = _replay(past, model, backend or "mjx", num_envs, acts=policy is not None)
        note = (
            f"The branch replays the recorded inputs, for {len(past.episode()) - 1:,} steps, and "
            "has no reward. To run the task itself, give task= and policy=."
        )
    else:
        recipe = _for_copies(recipe, origin, backend, num_envs)
        if live and _is_reusable(live, origin, model, backend):
            made = dataclasses.replace(live, recipe=recipe, policy=copy.copy(live.policy))
        else:
            made = _rebuilt(recipe, origin, live, model, num_envs)
            if past.resume is None:
                note = "The task's own state was not recorded, so this is no exact rerun."
    if policy is not None:
        made = dataclasses.replace(
            made,
            policy=policy_loader.resolve(policy, made.env, False),
            recipe=dataclasses.replace(made.recipe, policy=policy, stochastic=False),
        )
    return made, note


def _original_recipe(
    origin: Origin,
    live: Task | None,
    given: TaskSpec | None,
    policy_given: bool,
    model: mujoco.MjModel,
) -> Recipe | None:
    """Returns the recipe of the user's task, or else of the rows' own. None if that is unknown."""
    if given is not None:
        recipe = Recipe.for_task(given, origin.recipe)
        if isinstance(given, str) and given == origin.task:
            return dataclasses.replace(recipe, settings=dict(origin.recipe.get("settings", {})))
        return recipe
    if live is None:
        knows_policy = policy_given or names_its_policy(origin.recipe)
        return Recipe.from_json(origin.recipe, model) if knows_policy else None
    if isinstance(live.env, ReplayTask):
        return None
    return dataclasses.replace(live.recipe, task=model) if live.bare else live.recipe


def _for_copies(recipe: Recipe, origin: Origin, backend: str | None, num_envs: int) -> Recipe:
    """Returns a recipe for `num_envs` copies of one env, on one device."""
    recipe = dataclasses.replace(
        recipe, backend=backend, num_envs=num_envs, devices=1, randomize=None
    )
    if backend == origin.backend and num_envs == len(origin.models.env_ids):
        return recipe
    # The user chose these sizes for another engine, or for another number of envs.
    return dataclasses.replace(recipe, naconmax=None, njmax=None)


def _matmul_precision(origin: Origin) -> str:
    """Returns the precision that the user has set, or else the one that made the rows."""
    current = jax_devices.matmul_precision()
    if current == "default" and origin.matmul_precision in _PRECISIONS:
        return origin.matmul_precision
    return current


def _is_reusable(live: Task, origin: Origin, model: mujoco.MjModel, backend: str | None) -> bool:
    """Returns whether the task that made the rows can be used unchanged, which saves a compile."""
    other_options = live.bare and model.opt != origin.models.nominal.opt
    return backend == origin.backend and not other_options


def _rebuilt(
    recipe: Recipe, origin: Origin, live: Task | None, model: mujoco.MjModel, num_envs: int
) -> Task:
    """Builds the task again from its recipe. It keeps the policy of a task in this process."""
    name, env = task_loader.resolve(recipe, num_envs)
    if recipe.task is model:
        name = origin.task
    if any(getattr(env.mj_model, size) != getattr(model, size) for size in _SIZES):
        raise errors.Error(f"The task {name} has another model than these rows. Give theirs.")
    actor = copy.copy(live.policy) if live else policy_loader.resolve(recipe.policy, env, False)
    if backends.of_model(env.mjx_model).name != origin.backend:
        recipe = dataclasses.replace(recipe, deterministic=False)
    made = task_loader.make_task(recipe, name, env, actor)
    return model_options.deterministic(made) if recipe.deterministic else made


def _replay(
    past: MemoryStore, model: mujoco.MjModel, backend: str, num_envs: int, acts: bool
) -> Task:
    """Returns a task that repeats the recorded inputs. With `acts`, a policy sets `ctrl`."""
    rows = past.episode()
    if len(rows) < 2:
        raise errors.Error(
            f"There are no recorded inputs to replay after step {past.steps[0]:,}, where the "
            "episode or the history ends. Branch from an earlier step, or give the task."
        )
    env = ReplayTask(model, backend, past.origin.dt, rows, acts)
    recipe = Recipe(env, backend, num_envs)
    actor = policy_loader.resolve(None, env, False)
    task = task_loader.make_task(recipe, past.origin.task, env, actor)
    return dataclasses.replace(task, truncates=env.is_at_last_row)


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

"""`branch`, which starts a new simulation from any row of any history.

It chooses a task, gives it the env's model, and then finds the state that the task starts from.
"""

import copy
import dataclasses
import itertools
import math
import os
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.analysis import cross_check
from batchstudio.analysis.c_steps import SingleSteps
from batchstudio.analysis.history import History, history_of
from batchstudio.api import branch_changes
from batchstudio.api.simulation import Simulation, simulation_of
from batchstudio.base import long_jobs, machine, validation
from batchstudio.base.env import Env, Policy, Recurrent
from batchstudio.base.recipe import PolicySpec, Recipe, TaskSpec, names_its_policy
from batchstudio.history import episodes, region
from batchstudio.history.memory_store import MemoryStore, begins_episode
from batchstudio.history.model import jax_models, model_arrays, model_files, playground_internals
from batchstudio.history.origin import Origin, Parent
from batchstudio.history.ring import jax_devices
from batchstudio.history.schema import state
from batchstudio.history.store import Request, Store
from batchstudio.rl import choices
from batchstudio.rl.choices import ONNX_SUFFIX
from batchstudio.rl.policies import policy_loader
from batchstudio.rl.policies.onnx_policy import OnnxPolicy
from batchstudio.rl.tasks import playground, task_loader
from batchstudio.rl.tasks.physics import ModelTask, ReplayTask
from batchstudio.rl.tasks.playground import ActionRepeat
from batchstudio.steppers import compiling
from batchstudio.steppers import options as model_options
from batchstudio.steppers.batch import Batch
from batchstudio.steppers.engines import backends, warp_patches
from batchstudio.steppers.engines.c_mujoco import MujocoEngine
from batchstudio.steppers.placement import EnvSharding
from batchstudio.steppers.task import Randomised, Task, live_task

_MAX_STEPS = 10_000
# The entries of `resume` that a branch cannot make up. The rest belong to an engine or a policy.
_TASK_STATE = (".key", ".state.obs", ".state.info")
_MEMORY = ".memory"
# The fields of a model that change how it looks, and not how it moves.
_VISUAL_FIELDS = re.compile(r"^(light|cam|mat|tex)_|_(rgba|matid|group)$")
_PRECISIONS = ("high", "highest", "bfloat16", "tensorfloat32", "float32")

_Row = dict[str, np.ndarray]

_MODEL_SIZES = ("nq", "nv", "nu", "na", "nbody", "ngeom")
# So many steps are enough to see what a replay's rows lack.
_EXAMINED_STEPS = 100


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
        machine.turn_off_preallocation()
    env_sharding = EnvSharding(validation.whole_number("num_envs", num_envs, 1), alone=True)
    noise = validation.not_negative("noise", noise)
    seed = validation.whole_number("seed", seed, 0, 2**32 - 1)
    validation.not_negative("history", history)
    point = _BranchStart(store, env, step)
    names_a_task = choices.is_from_playground(task) or (
        task is None and choices.policy_path(policy)
    )
    if point.origin.setup.is_of_mjlab and names_a_task:
        raise errors.Error(
            "An mjlab task and its policies run only in the trainer's own env. There, run: "
            + _command_to_offer(point, str(policy) if choices.policy_path(policy) else None)
        )
    fields = _checked_fields(point.origin.models.nominal, fields or {})
    with compiling.disk_cache():
        model = _edited(point, point.origin.models.nominal, options or {}, {})
        changes = [
            *branch_changes.of_fields(point.model, fields),
            *branch_changes.of_options(point.origin.models.nominal.opt, model.opt),
        ]
        made, note = _choose_task(point, model, task, backend, num_envs, policy is not None)
        if policy is not None:
            made = _with_policy(made, policy, policy_obs)
        if fixed := _fixed_fields(made, point.fields | fields):
            model = _edited(point, point.model, options or {}, fields)
            made = _with_fixed_fields(made, model, fixed, is_users=task is not None)
        made = dataclasses.replace(
            _with_envs_model(made, point, model, fields, num_envs),
            recipe=dataclasses.replace(made.recipe, history=history, seed=seed),
            matmul_precision=_matmul_precision(point.origin),
        )
        replayed = made.env.length if isinstance(made.env, ReplayTask) else 0
        parent = Parent(point.env, point.step, point.origin.dt, point.rows, replayed, noise)
        changes += branch_changes.of_rerun(point.origin, policy, task, made.engine.name, noise)
        parent.source, parent.changes = branch_changes.name_of(store), tuple(changes)
        batch = Batch(made, env_sharding, model, parent)
        row, resume = _row(point.after.request, point.step), {}
        if not replayed:
            resume = _recorded_resume(batch, point, policy, is_users_task=task is not None)
            row, resume, note = _completed(batch, point.before, row, resume)
    notes = point.origin.version_note("The branch is"), note, _note_on_last_row(store, point)
    parent.note = " ".join(filter(None, notes))
    if parent.note:
        warnings.warn(parent.note, stacklevel=2)
    batch.start_from(row, resume, noise, seed)
    return simulation_of(batch)


class _BranchStart:
    """The row at which a branch starts, with a copy of the env's rows around it.

    Attributes:
        after: The row, and those that follow it.
        rows: The same as an array.
        before: The last rows of its episode, up to and including it.
        pair: It and the row before it, or the row after it if it is the oldest.
        place: The path of the rows, or the word that stands for it in a command.
        fields: The fields in which the env's model differs from the nominal one there.
    """

    def __init__(self, source: Store, env: int, step: int) -> None:
        with source.one_moment():
            self.after = MemoryStore.starting_at(source, env, step, _MAX_STEPS)
            self.env, self.step = int(self.after.env_ids[0]), self.after.steps[0]
            self.before = _episode_until(source, self.after)
            self.pair = MemoryStore.starting_at(source, env, max(self.step - 1, source.steps[0]), 1)
        self.origin, self.place = self.after.origin, str(getattr(source, "folder", "CLIP"))
        self.rows = self.after.request(np.asarray(self.after.steps), np.array([0])).result()[:, 0]
        if self.rows["health"][0] & state.DIVERGED:
            raise errors.Error(f"Env {env} has diverged by then. Branch from an earlier step.")
        self.fields = self.origin.models.fields_of(self.env, self.step)

    @property
    def model(self) -> mujoco.MjModel:
        return self.origin.models.of(self.env, self.step)


def _episode_until(source: Store, past: MemoryStore) -> np.ndarray:
    """Returns the last rows of the episode, up to and including the first row of `past`.

    The `episode_step` of the oldest is the number of steps that led to it.
    """
    step = past.steps[0]
    age = int(np.clip(past.episode()["episode_step"][0], 0, _MAX_STEPS))
    steps = np.arange(max(step - age, source.steps.start), step + 1)
    rows = source.request(steps, region.positions_of(source, past.env_ids)).result()[:, 0]
    first = np.flatnonzero(begins_episode(rows))[-1]
    rows = rows[first:].copy()
    count, time = rows["episode_step"], rows["time"]
    if first:
        # `episode_step` goes on counting after a reset that came without `done`.
        count[0] = min(count[0], 1)
    if count[0] == 1 and time[0] == 0 and time[1:].all():
        # A probe counts every row as a step, even the state that a reset has left.
        count[0] = 0
    return rows


def _choose_task(
    point: _BranchStart,
    model: mujoco.MjModel,
    given: TaskSpec | None,
    backend: str | None,
    num_envs: int,
    has_policy: bool,
) -> tuple[Task, str]:
    """Returns the branch's task, and a warning if the branch will not be an exact rerun.

    It reuses the task that made the rows, or builds that task again, or replays recorded inputs.
    """
    origin = point.origin
    live = live_task(origin) if given is None else None
    if backend is None and (given is None or isinstance(given, str)):
        backend = backends.to_branch_on(origin)
    recipe = _original_recipe(origin, live, given, has_policy, model)
    if recipe is None or (point.after.resume is None and given is None):
        return _replay(point, model, backend or "mjx", num_envs, has_policy)
    recipe = dataclasses.replace(
        recipe, backend=backend, num_envs=num_envs, devices=1, randomize=None
    )
    if backend != origin.backend or num_envs != len(origin.models.env_ids):
        # The user chose these sizes for another engine, or for another number of envs.
        recipe = dataclasses.replace(recipe, naconmax=None, njmax=None)
    has_same_options = model.opt == origin.models.nominal.opt
    if live and backend == origin.backend and (has_same_options or not live.bare):
        # The task keeps its compiled programs.
        return dataclasses.replace(live, recipe=recipe, policy=copy.copy(live.policy)), ""
    return _rebuilt(recipe, origin, live, model, num_envs), ""


def _original_recipe(
    origin: Origin,
    live: Task | None,
    given: TaskSpec | None,
    has_policy: bool,
    model: mujoco.MjModel,
) -> Recipe | None:
    """Returns the recipe of the user's task, or else of the rows' own. None if that is unknown."""
    if given is not None:
        recipe = Recipe.for_task(given, origin.recipe)
        offer = playground.offer_of(origin)
        if offer is not None and given == offer.task and playground.has(offer.task):
            settings = playground.changed_settings(offer.task, offer.settings)
            return dataclasses.replace(recipe, settings=settings | {"action_repeat": 1})
        if isinstance(given, str) and given == origin.task:
            return dataclasses.replace(recipe, settings=dict(origin.recipe.get("settings", {})))
        return recipe
    if live is None:
        knows_policy = has_policy or names_its_policy(origin.recipe)
        return Recipe.from_json(origin.recipe, model) if knows_policy else None
    if isinstance(live.env, ReplayTask):
        return None
    return dataclasses.replace(live.recipe, task=model) if live.bare else live.recipe


def _rebuilt(
    recipe: Recipe, origin: Origin, live: Task | None, model: mujoco.MjModel, num_envs: int
) -> Task:
    """Builds the task again from its recipe. It keeps the policy of a task in this process."""
    name, env = task_loader.resolve(recipe, num_envs)
    if recipe.task is model:
        name = origin.task
    if any(getattr(env.mj_model, size) != getattr(model, size) for size in _MODEL_SIZES):
        raise errors.Error(f"The task {name} has another model than these rows. Give theirs.")
    # A bare model's step is its timestep, which the user may have asked to change.
    if recipe.task is not model or model.opt.timestep == origin.models.nominal.opt.timestep:
        env = _at_rate_of(origin, name, env)
    actor = copy.copy(live.policy) if live else policy_loader.resolve(recipe.policy, env)
    if backends.of_model(env.mjx_model, recipe.backend).name != origin.backend:
        recipe = dataclasses.replace(recipe, deterministic=False)
    made = task_loader.make_task(recipe, name, env, actor)
    return model_options.deterministic(made) if recipe.deterministic else made


def _at_rate_of(origin: Origin, name: str, env: Env) -> Env:
    """Returns the task with each action repeated, so that its steps are as long as the rows'."""
    ratio = origin.dt / float(env.dt)
    if not math.isclose(ratio, round(ratio), rel_tol=1e-4):
        raise errors.Error(
            f"A step of these rows takes {origin.dt:g} s, which is no multiple of the {env.dt:g} s "
            f"of {name}, so the policy would run at another rate. Give the task with the rows' "
            "control rate, or open the rows with their true dt."
        )
    repeated: Any = env if round(ratio) == 1 else ActionRepeat(env, round(ratio))
    return repeated


def _replay(
    point: _BranchStart, model: mujoco.MjModel, backend: str, num_envs: int, has_policy: bool
) -> tuple[Task, str]:
    """Returns a task that repeats the recorded inputs, and a note. A policy replaces the `ctrl`."""
    origin, first = point.origin, point.step
    episode = point.after.steps[: len(point.after.episode())]
    # A branch has one model from start to end.
    count = sum(origin.models.last_change(point.env, step) <= first for step in episode)
    if count < 2:
        raise errors.Error(
            f"There are no recorded inputs to replay after step {first:,}, where the episode or "
            "the history ends, or the env's model changes. Branch from an earlier step, or give "
            "the task."
        )
    single = SingleSteps(MemoryStore.starting_at(point.after, point.env, first, count - 1))
    was_set = cross_check.where_set(single)
    env = ReplayTask(model, backend, origin.dt, single.rows, was_set, has_policy)
    if not math.isclose(env.dt, origin.dt, rel_tol=1e-4):
        timestep = origin.dt / math.ceil(origin.dt / model.opt.timestep)
        raise errors.Error(
            f"A step of these rows takes {origin.dt:g} s, which is no multiple of the model's "
            f"timestep. To keep their control rate, give the option timestep={timestep:.9g}."
        )
    recipe = Recipe(env, backend=backend, num_envs=num_envs, channels=env.other_inputs)
    actor = policy_loader.resolve(None, env)
    task = task_loader.make_task(recipe, origin.task, env, actor)
    start = single.head(_EXAMINED_STEPS + 1)
    missing = cross_check.missing_state(start)
    if not missing and not has_policy:
        missing = cross_check.missing_input(start)
    notes = [
        f"The branch replays the recorded inputs, for {count - 1:,} steps, and has no reward.",
        "The env's model changes after those." if count < len(episode) else "",
        cross_check.restart_note("every copy", np.asarray(single.steps)[was_set].tolist()),
        missing and f"It cannot repeat the rows. {missing}",
        f"To run the task itself, {_how_to_run_the_task(point)}",
    ]
    return dataclasses.replace(task, truncates=env.is_at_last_row), " ".join(filter(None, notes))


def _how_to_run_the_task(point: _BranchStart) -> str:
    if point.origin.setup.is_of_mjlab:
        return f"use the trainer's own env: {_command_to_offer(point, None)}"
    if (offer := playground.offer_of(point.origin)) is None:
        return "give task= and policy=."
    return f"give task={offer.task!r} and policy={repr(offer.checkpoint) * bool(offer.checkpoint)}."


def _command_to_offer(point: _BranchStart, checkpoint: str | None) -> str:
    # An ONNX file is only an export of the checkpoint that the trainer needs.
    weights = checkpoint and ("MODEL.pt" if checkpoint.endswith(ONNX_SUFFIX) else checkpoint)
    return point.origin.setup.offer_to_branch(point.place, point.env, point.step, weights)


def _with_policy(task: Task, policy: PolicySpec, obs_key: str | None) -> Task:
    """Returns the task with the user's policy. One ONNX file takes the observation of another."""
    if isinstance(task.policy, OnnxPolicy) and str(policy).lower().endswith(ONNX_SUFFIX):
        obs_key = obs_key or task.recipe.policy_obs
    recipe = dataclasses.replace(task.recipe, policy=policy, stochastic=False, policy_obs=obs_key)
    actor = policy_loader.resolve(policy, task.env, obs_key=obs_key)
    return dataclasses.replace(task, policy=actor, recipe=recipe)


def _checked_fields(model: mujoco.MjModel, fields: Mapping[str, Any]) -> _Row:
    """Returns the user's `fields` as arrays, after checking their names and shapes."""
    known = [
        name for name in dir(model) if getattr(getattr(model, name), "dtype", None) == np.float64
    ]
    for name in validation.names_among("field of the model:", list(fields), known):
        shape = getattr(model, name).shape
        if np.shape(fields[name]) != shape:
            raise errors.Error(f"{name} must have the shape {shape}, not {np.shape(fields[name])}.")
    return {name: np.asarray(value, float) for name, value in fields.items()}


def _edited(
    point: _BranchStart, model: mujoco.MjModel, options: Mapping[str, Any], fields: _Row
) -> mujoco.MjModel:
    """Returns a copy of one of the source's models, with the user's options and fields."""
    source = model_files.source_of(point.origin.models.nominal)
    model = model_files.remember(copy.copy(model), source)
    model.opt = model_options.with_values(model.opt, options)
    for name, value in fields.items():
        model_arrays.set_field(model, name, value)
    return model


def _fixed_fields(task: Task, fields: _Row) -> list[str]:
    """Returns the fields that the backend cannot vary, and that the task has other values of."""
    variable = {name.replace("_impl.", "") for name in jax_models.by_name(task.randomised.base)}
    if task.engine.name == MujocoEngine.name:
        variable.discard("hfield_data")
    return [
        name
        for name, value in fields.items()
        if name not in variable
        and not np.allclose(value, model_arrays.get_field(task.env.mj_model, name), 1e-6, 0)
    ]


def _with_fixed_fields(task: Task, model: mujoco.MjModel, fixed: list[str], is_users: bool) -> Task:
    """Returns the task on `model`, which has the `fixed` fields. Every copy has that one model.

    A task that brings its own model keeps it, and is refused if those fields change the motion.
    """
    if not is_users and isinstance(task.env, ModelTask | ReplayTask):
        env = task.env.with_model(model)
        randomised = Randomised(env.mjx_model, {})
        task = dataclasses.replace(task, env=env, randomised=randomised, programs={})
        return model_options.deterministic(task) if task.recipe.deterministic else task
    if names := ", ".join(name for name in fixed if not _VISUAL_FIELDS.search(name)):
        raise errors.Error(
            f"This branch needs another {names} than the model of {task.name} has, and the "
            f"{task.engine.name} backend cannot change that in a task. Give a task whose model "
            "has those values."
        )
    return task


def _with_envs_model(
    task: Task, point: _BranchStart, model: mujoco.MjModel, fields: _Row, num_envs: int
) -> Task:
    """Returns the task with every copy's model set to that of the env that is branched from.

    The user's `fields` override the env's randomised ones. The options are those of `model`.
    """
    origin = point.origin
    models = task.randomised
    before = task.env.mj_model
    if (live := live_task(origin)) and task.env is live.env:
        position = int(np.searchsorted(origin.models.env_ids, point.env))
        before = origin.models.nominal
        own = {name: np.asarray(values[position]) for name, values in models.fields.items()}
    else:
        own = {}
        fields = point.fields | fields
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


def _matmul_precision(origin: Origin) -> str:
    """Returns the precision that the user has set, or else the one that made the rows."""
    current = jax_devices.matmul_precision()
    if current == "default" and origin.matmul_precision in _PRECISIONS:
        return origin.matmul_precision
    return current


def _row(request: Callable[[np.ndarray, np.ndarray], Request], step: int) -> _Row:
    """Returns the first env's row by field, from a store's `request` or `request_resume`."""
    row = request(np.array([step]), np.array([0])).result()[0, 0, ...]
    return {name: row[name] for name in row.dtype.names or ()}


def _recorded_resume(
    batch: Batch, point: _BranchStart, policy: PolicySpec | None, is_users_task: bool
) -> _Row:
    """Returns the recorded state of the task, with the policy's memory only for the same policy."""
    if point.after.resume is None:
        return {}
    resume = _row(point.after.request_resume, point.step)
    live = live_task(point.origin)
    is_other = live is not None and policy not in (None, live.recipe.policy)
    may_be_other = policy is not None or is_users_task
    if is_other or (may_be_other and not _repeats_memory(batch, point.pair)):
        return {path: value for path, value in resume.items() if not path.startswith(_MEMORY)}
    return resume


def _repeats_memory(batch: Batch, pair: MemoryStore) -> bool:
    """Returns whether the batch's policy turns the memory of one row into that of the next.

    No name can show that it is the policy that made the rows, but this does.
    """
    paths = [path for path in batch.compiled.program.resume.fields if path.startswith(_MEMORY)]
    if not paths or pair.resume is None or len(pair.steps) < 2:
        return False
    first, second = pair.steps
    _, recorded = batch.compiled.program.fitting({}, _row(pair.request_resume, second))
    if not recorded.keys() >= set(paths):
        return False
    batch.start_from(_row(pair.request, first), _row(pair.request_resume, first))
    batch.step(1)
    own = _row(batch.store.request_resume, 1)
    # Another device rounds in another way, and TF32 has only three digits.
    return all(
        np.allclose(own[path], recorded[path], 0, 5e-3 * np.abs(recorded[path]).max(initial=0))
        for path in paths
    )


def _is_obs(name: str) -> bool:
    return name.startswith(("obs", ".state.obs"))


def _completed(batch: Batch, before: np.ndarray, row: _Row, resume: _Row) -> tuple[_Row, _Row, str]:
    """Adds what the task reads and the source has not recorded in a form that fits.

    `before` has the last rows of the episode, up to and including `row`.

    Returns:
        The row, its `resume`, and a warning if the branch will not be an exact rerun.
    """
    program = batch.compiled.program
    fit_row, fit_resume = program.fitting(row, resume)
    needed = [path for path in program.resume.fields if path.startswith(_TASK_STATE)]
    missing = {*program.recorded_obs, *needed} - {*fit_row, *fit_resume}
    if not missing:
        return row, resume, ""
    channels, own = _recomputed(batch, before)
    has_moved_on = len(before) == 1 and not np.allclose(channels["qpos"], row["qpos"], 0, 1e-3)
    if has_moved_on and any(map(_is_obs, missing)):
        raise errors.Error(
            f"The observation of that step is not recorded, and {batch.task.name} can compute it "
            "only by stepping from the row before, which these rows lack. Branch from a later step."
        )
    # The total of the rows that were followed is not that of the episode.
    channels.pop("episode_reward", None)
    is_exact = all(map(_is_obs, missing))
    note = "" if is_exact else "The task's own state was not recorded, so this is no exact rerun."
    return {**channels, **fit_row}, {**own, **fit_resume}, note


def _recomputed(batch: Batch, before: np.ndarray) -> tuple[_Row, _Row]:
    """Leads the task along an episode's rows, and returns its channels and `resume` at the last."""
    program, task = batch.compiled.program, batch.task
    fields = {name: values[:1] for name, values in task.randomised.fields.items()}
    keys = jax.random.split(jax.random.PRNGKey(task.recipe.seed), 1)
    followed = program.followed(before)
    rows = [{name: values[i] for name, values in followed.items()} for i in range(len(before))]
    # The first row stands in for the steps that the episode took before it, so that they count.
    steps_before = int(np.clip(before["episode_step"][0], 0, _MAX_STEPS + 1 - len(rows)))
    rows = [rows[0]] * steps_before + rows
    constants = fields, task.policy.params
    with warp_patches.no_overflow_warnings():
        what = f"the observation of {task.name}"
        start = jax.jit(program.reset_leaves).lower(fields, keys)
        reset = compiling.with_progress(what, start.compile)(fields, keys)
        lowered = jax.jit(program.follow).lower(reset, *constants, rows[0], rows[0])
        follow = compiling.with_progress(what, lowered.compile)
        drawn, _ = jax.device_get(program.first_env(reset))
        # With one observation, the policy acts alike in both steps.
        own = {name: rows[0][name] if _is_obs(name) else drawn[name] for name in followed}
        stepped = (follow(reset, *constants, each, each) for each in (own, rows[0]))
        leaves = program.reset_at_row(reset, *stepped)
        for pair in itertools.pairwise(rows):
            long_jobs.raise_if_stopped()
            leaves = follow(leaves, *constants, *pair)
        return jax.device_get(program.first_env(leaves))


def _note_on_last_row(source: Store, point: _BranchStart) -> str:
    """Returns a sentence that offers an earlier step, if the row is the last of its episode."""
    row, step = point.rows[0], point.step
    if not row["done"]:
        return ""
    note = f"Step {step:,} is the last of its episode, so the branch begins a new one."
    earlier = episodes.step_before_end(source, step, int(row["episode_step"]))
    return note if earlier == step else f"{note} To run its end again, branch from step {earlier}."

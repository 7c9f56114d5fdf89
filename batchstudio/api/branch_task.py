"""Chooses what a branch runs: the task that made the rows, the user's, or the recorded inputs."""

import copy
import dataclasses
import math
from typing import Any

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.analysis import cross_check
from batchstudio.analysis.c_steps import SingleSteps
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.origin import Origin
from batchstudio.rl.choices import ONNX_SUFFIX
from batchstudio.rl.policies import policy_loader
from batchstudio.rl.policies.onnx_policy import OnnxPolicy
from batchstudio.rl.tasks import playground, task_loader
from batchstudio.rl.tasks.physics import ReplayTask
from batchstudio.rl.tasks.playground import ActionRepeat
from batchstudio.steppers import options as model_options
from batchstudio.steppers.engines import backends
from batchstudio.steppers.env import Env
from batchstudio.steppers.recipe import PolicySpec, Recipe, TaskSpec, names_its_policy
from batchstudio.steppers.task import Task, live_task

_SIZES = ("nq", "nv", "nu", "na", "nbody", "ngeom")
# So many steps are enough to see what a replay's rows lack.
_EXAMINED_STEPS = 100


def choose(
    past: MemoryStore,
    model: mujoco.MjModel,
    given: TaskSpec | None,
    policy: PolicySpec | None,
    backend: str | None,
    num_envs: int,
    policy_obs: str | None,
    is_model_edited: bool = False,
) -> tuple[Task, str]:
    """Returns the branch's task, and a warning if the branch will not be an exact rerun.

    It reuses the task that made the rows, or builds that task again, or replays recorded inputs.
    `is_model_edited` is whether `model` differs from the rows' nominal one in more than options.
    """
    origin, note = past.origin, ""
    live = live_task(origin) if given is None else None
    if backend is None and (given is None or isinstance(given, str)):
        backend = backends.to_branch_on(origin)
    recipe = _original_recipe(origin, live, given, policy is not None, model)
    if recipe is None or (past.resume is None and given is None):
        made, note = _replay(past, model, backend or "mjx", num_envs, acts=policy is not None)
        note += f" To run the task itself, give {_arguments_to_offer(origin)}."
    else:
        recipe = _for_copies(recipe, origin, backend, num_envs)
        if live and not is_model_edited and _is_reusable(live, origin, model, backend):
            made = dataclasses.replace(live, recipe=recipe, policy=copy.copy(live.policy))
        else:
            made = _rebuilt(recipe, origin, live, model, num_envs)
    if policy is not None:
        is_onnx = isinstance(made.policy, OnnxPolicy) and str(policy).lower().endswith(ONNX_SUFFIX)
        policy_obs = policy_obs or (made.recipe.policy_obs if is_onnx else None)
        changes = {"policy": policy, "stochastic": False, "policy_obs": policy_obs}
        made = dataclasses.replace(
            made,
            policy=policy_loader.resolve(policy, made.env, obs_key=policy_obs),
            recipe=dataclasses.replace(made.recipe, **changes),
        )
    return made, note


def _arguments_to_offer(origin: Origin) -> str:
    offer = playground.offer_of(origin)
    if offer is None:
        return "task= and policy="
    return f"task={offer.task!r} and policy=" + (repr(offer.checkpoint) if offer.checkpoint else "")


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
        offer = playground.offer_of(origin)
        if offer is not None and given == offer.task and playground.has(offer.task):
            settings = playground.changed_settings(offer.task, offer.settings)
            return dataclasses.replace(recipe, settings=settings | {"action_repeat": 1})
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
    past: MemoryStore, model: mujoco.MjModel, backend: str, num_envs: int, acts: bool
) -> tuple[Task, str]:
    """Returns a task that repeats the recorded inputs, and a note. With `acts`, a policy acts."""
    source, first = int(past.env_ids[0]), past.steps[0]
    # A branch has one model from start to end.
    count = sum(
        past.origin.models.last_change(source, step) <= first
        for step in past.steps[: len(past.episode())]
    )
    if count < 2:
        raise errors.Error(
            f"There are no recorded inputs to replay after step {first:,}, where the episode or "
            "the history ends, or the env's model changes. Branch from an earlier step, or give "
            "the task."
        )
    single = SingleSteps(MemoryStore.starting_at(past, source, first, count - 1))
    was_set = cross_check.where_set(single)
    env = ReplayTask(model, backend, past.origin.dt, single.rows, was_set, acts)
    if not math.isclose(env.dt, past.origin.dt, rel_tol=1e-4):
        timestep = past.origin.dt / math.ceil(past.origin.dt / model.opt.timestep)
        raise errors.Error(
            f"A step of these rows takes {past.origin.dt:g} s, which is no multiple of the model's "
            f"timestep. To keep their control rate, give the option timestep={timestep:.9g}."
        )
    recipe = Recipe(env, backend, num_envs, channels=env.other_inputs)
    actor = policy_loader.resolve(None, env)
    task = task_loader.make_task(recipe, past.origin.task, env, actor)
    start = SingleSteps(MemoryStore.starting_at(past, source, first, _EXAMINED_STEPS))
    missing = cross_check.missing_state(start) or ("" if acts else cross_check.missing_input(start))
    notes = [
        f"The branch replays the recorded inputs, for {count - 1:,} steps, and has no reward.",
        "The env's model changes after those." if count < len(past.episode()) else "",
        cross_check.restart_note("every copy", np.asarray(single.steps)[was_set].tolist()),
        missing and f"It cannot repeat the rows. {missing}",
    ]
    return dataclasses.replace(task, truncates=env.is_at_last_row), " ".join(filter(None, notes))

"""`evaluate`, for any task that a `Simulation` takes."""

import contextlib
import dataclasses
import os
import pathlib
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from batchstudio import errors
from batchstudio.api import pages, simulation
from batchstudio.base import validation
from batchstudio.base.recipe import TaskSpec
from batchstudio.evaluation import conditions as operating_conditions
from batchstudio.evaluation import driver, evaluating, report
from batchstudio.evaluation.jax_driver import Arrays, JaxDriver
from batchstudio.evaluation.report import Evaluation
from batchstudio.history.forward import MujocoPass
from batchstudio.history.model import playground_internals
from batchstudio.history.model.model_arrays import Fields
from batchstudio.history.model.models import Models
from batchstudio.history.origin import SETTINGS, Origin, Signals
from batchstudio.history.ring import jax_devices
from batchstudio.history.schema import labels
from batchstudio.history.setup import TrainingSetup
from batchstudio.probe import configs
from batchstudio.rl import choices
from batchstudio.rl.policies.checkpoints import StoredPolicy
from batchstudio.steppers import compiling, placement, transition
from batchstudio.steppers.engines import engine, warp_patches
from batchstudio.steppers.placement import EnvSharding
from batchstudio.steppers.task import Randomised, Task, tracing_env

_DRAWS = 256


def evaluate(
    task: TaskSpec = "quadruped",
    *,
    out: str | os.PathLike[str] | None = None,
    conditions: str | Iterable[str] | None = None,
    seconds: float = 5.0,
    force: bool = False,
    **options: Any,
) -> Evaluation:
    """Measures how well a policy does, where it breaks, and what it relies on.

    Args:
        task: As for a `Simulation`.
        out: A folder for `report.json`, the page `index.html` and the clips. None writes nothing.
        conditions: Those to try, such as `["friction", "delay=0:0.1", "dof_damping*=1:10"]`. The
            default is all built-in ones that apply.
        seconds: For how long each value of a condition is tried.
        force: Whether an earlier report in `out` may be replaced.
        **options: Those of a `Simulation`, such as `policy`, `backend` and `num_envs`. Of a folder
            of checkpoints, the best is evaluated.
    """
    wishes, recipe = operating_conditions.parse(conditions), simulation.recipe_of(task, **options)
    validation.positive("seconds", seconds)
    folder = None if out is None else pathlib.Path(out).expanduser()
    if folder is not None:
        report.check_target(folder, force)
    if recipe.devices > 1:
        raise errors.Error("An evaluation runs on one device. Leave out --devices.")
    has_accelerator = jax.default_backend() != "cpu" and recipe.backend != "mujoco"
    sharding = EnvSharding(recipe.num_envs or driver.default_num_envs(has_accelerator), alone=True)
    placement.split_cpu(1)
    with (
        compiling.disk_cache(),
        warp_patches.no_overflow_warnings(),
        placement.explaining_out_of_memory(),
    ):
        own = _TaskDriver(simulation.build_task(recipe, sharding), sharding.total)
        path = choices.policy_path(recipe.policy)
        checkpoints = [] if path is None else own.checkpoints(path)
        name = _name_of(recipe.policy)
        found = evaluating.evaluate(own, name, checkpoints, wishes, seconds, recipe.seed)
    if folder is not None:
        found.write(folder, force=force)
        pages.add_to_report(found)
    return found


def _name_of(policy: object) -> str:
    if policy is None:
        return "the task's own policy"
    return policy if isinstance(policy, str) else getattr(policy, "__name__", type(policy).__name__)


class _TaskDriver(JaxDriver):
    """Drives a `Task` on its own engine."""

    def __init__(self, task: Task, num_envs: int) -> None:
        self._task, env = task, task.env
        engine.check_has_dofs(env.mj_model)
        placement.check_states_fit(num_envs, env.mj_model)
        for feature in task.engine.ignored(env.mj_model):
            warnings.warn(feature, stacklevel=3)
        self.action_size, self.episode_length = env.action_size, task.episode_length
        self.params = task.policy.params
        fields = task.randomised.to_numpy(env.mjx_model, num_envs)
        settings = configs.flattened(playground_internals.name_and_settings(env)[1] or {})
        origin = Origin(
            Models(lambda: env.mj_model, lambda: fields, np.arange(num_envs)),
            MujocoPass(),
            task=task.name,
            backend=task.engine.name,
            dt=task.dt(env.mj_model),
            seed=task.recipe.seed,
            matmul_precision=task.matmul_precision,
            tf32=jax_devices.uses_tf32(task.matmul_precision),
            components=labels.of_task(env),
            signals=Signals(sees_obs=True, has_truncated=True),
            tags={SETTINGS: settings},
            setup=TrainingSetup(settings=settings),
        )
        super().__init__(origin, task.randomised.base, task.randomised.fields, task.recipe.seed)
        self._origin = dataclasses.replace(origin, remedies=task.engine.remedies(self._first.data))

    def checkpoints(self, path: pathlib.Path) -> list[pathlib.Path]:
        policy = self._task.policy
        assert isinstance(policy, StoredPolicy)
        return policy.offered() if policy.newest_wanted else [policy.path]

    def load(self, checkpoint: pathlib.Path) -> None:
        policy = self._task.policy
        assert isinstance(policy, StoredPolicy)
        if checkpoint != policy.path:
            policy.load(checkpoint)
        self.params = policy.params

    def can_vary(self, field: str) -> bool:
        return playground_internals.can_swap_model(self._task.env) and super().can_vary(field)

    def drawn(self) -> Fields:
        task, env = self._task, self._task.env
        # The task's own randomiser shows what it is trained on, even where it is not used.
        if task.recipe.randomize or not (own := getattr(env, "randomize", None)):
            return task.randomised.to_numpy(env.mjx_model, self.num_envs)
        return Randomised.draw(env, own, _DRAWS, 0).to_numpy(env.mjx_model, _DRAWS)

    def with_model(self, own: Arrays) -> contextlib.AbstractContextManager[object]:
        return tracing_env(self._task, own)

    def reset(self, key: jax.Array) -> Any:
        return transition.start(self._task, key, self.num_envs).state

    def step(self, state: Any, action: jax.Array) -> Any:
        return transition.task_step(self._task, state, action)

    def act(self, params: Any, obs: Any, memory: Any, key: jax.Array) -> tuple[jax.Array, Any]:
        with jax.default_matmul_precision(self._task.matmul_precision):
            return transition.act(self._task, params, obs, memory, key)

    def initial_memory(self) -> Any:
        return self._task.policy.initial_memory()

    def other_channels(self, state: Any) -> Arrays:
        task = self._task
        found = task.engine.channels(self.model, state.data) | transition.own_channels(task, state)
        return found | {"health": jax.numpy.asarray(task.engine.health(state.data))}

    def compiled(self, programs: Sequence[jax.stages.Lowered]) -> list[jax.stages.Compiled]:
        options = self._task.engine.compiler_options(self.num_envs, jax.default_backend())
        what = f"the evaluation of {self.num_envs:,} {self._task.name} envs"
        return compiling.with_progress(what, lambda: [each.compile(options) for each in programs])

"""Builds a batch from a `Recipe`, and steps it as a `Simulation` or into a recording."""

import dataclasses
import functools
import math
import os
import pathlib
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar

import jax
import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.analysis.history import History
from batchstudio.api import sources
from batchstudio.base import validation
from batchstudio.base.recipe import Recipe
from batchstudio.history import region
from batchstudio.history.base_history import Hit, breakpoint_hit
from batchstudio.history.recording import drafts, files
from batchstudio.history.ring import packing
from batchstudio.history.ring.jax_devices import idle_card
from batchstudio.rl.policies import policy_loader
from batchstudio.rl.policies.checkpoints import StoredPolicy
from batchstudio.rl.tasks import task_loader
from batchstudio.steppers import breakpoints, compiling, placement, recording
from batchstudio.steppers import launchers as launching
from batchstudio.steppers import options as model_options
from batchstudio.steppers.batch import Batch
from batchstudio.steppers.engines import backends
from batchstudio.steppers.launchers import Launcher
from batchstudio.steppers.task import Randomised, Task

_Options = ParamSpec("_Options")
_Self = TypeVar("_Self")

_DEFAULT_CPU_ENVS = 32
_DEFAULT_ACCELERATOR_ENVS = 4096


class _UnknownOptionError(errors.Error, TypeError):
    """A keyword argument is no option. Python's own error for that is a `TypeError`."""


def _with_parameters_of(
    recipe_type: Callable[_Options, Recipe],
) -> Callable[
    [Callable[Concatenate[_Self, ...], None]], Callable[Concatenate[_Self, _Options], None]
]:
    """Gives an `__init__` the parameters of a dataclass, for `help`, `inspect` and editors."""
    return functools.wraps(recipe_type.__init__, assigned=())


class Simulation:
    """A batch of envs that steps on the device, and keeps the last seconds of every env there.

    The constructor compiles everything that the simulation will run, so no later call has to. It
    raises `Error` for anything that the user can fix, and does so before the long compile.
    """

    # The first line of `Recipe`'s docstring is left out, and its `Args` follow.
    __doc__ = f"{__doc__}" + str(Recipe.__doc__).partition("\n")[2]

    @_with_parameters_of(Recipe)
    def __init__(self, *task: Any, **options: Any) -> None:
        """Takes the options that the class describes."""
        self.set_batch(build_batch(recipe_of(*task, **options)))

    def set_batch(self, batch: Batch) -> None:
        """Makes `batch` the one that is stepped. This and `batch` are not for users' programs."""
        self.batch = batch
        self._history = History(batch.store)
        self._last_run: tuple[object, breakpoints.BreakpointRunner] | None = None

    @property
    def history(self) -> History:
        """The rows in the ring. They change as the simulation steps."""
        return self._history

    def step(self, count: int = 1) -> None:
        """Queues `count` steps of every env, and returns at once, unless 32 calls are waiting."""
        self.batch.step(validation.whole_number("The count of steps", count, 0))

    def run_until(self, condition: breakpoints.Breakpoint, steps: int) -> Hit | None:
        """Steps until an env meets a condition, and leaves that row as the newest.

        If it is called again, it ignores the envs that still meet the condition.

        Args:
            condition: Text such as `reward < -1` or `unhealthy`, or a JAX function
                `fn(channels) -> bool` for one env.
            steps: The most steps to take. If no env meets the condition in them, it returns None.
        """
        store = self.batch.store
        steps = validation.whole_number("The count of steps", steps, 0)
        # The last runner knows which envs met the condition. It is reused if nothing has changed.
        moment = condition, store.revision, store.steps
        if self._last_run is not None and self._last_run[0] == moment:
            breakpoint_runner = self._last_run[1]
        else:
            breakpoint_runner = breakpoints.BreakpointRunner(self.batch, [condition])
        stop = breakpoint_runner.run(steps)
        self._last_run = (condition, store.revision, store.steps), breakpoint_runner
        if stop is None:
            return None
        return breakpoint_hit(
            self._history, int(store.env_ids[stop.position]), stop.step, condition
        )

    def wait(self) -> None:
        """Blocks until the device has done all that is queued."""
        self.batch.wait()

    def rewind(self, step: int) -> None:
        """Takes the whole batch back to a step that is in the ring, and drops the rows after it.

        A negative step counts from the newest, which is -1.
        """
        self.batch.rewind(step)

    def launch(
        self, launchers: Iterable[Launcher] | None = None, envs: Iterable[int] | None = None
    ) -> None:
        """Fires launchers, or else the model's own, by changing `qvel` in the newest row."""
        model = self.batch.store.origin.models.nominal
        given = launching.of_model(model) if launchers is None else launchers
        checked = launching.checked(model, given)
        if not checked:
            raise errors.Error("There is no launcher to fire. Give a list of bs.Launcher.")
        launching.fire(self.batch, checked, np.unique(region.positions_of(self.batch.store, envs)))

    def load_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Switches to another checkpoint of the same network from the next step, with no compile.

        Given the folder that contains the checkpoints, it takes the newest complete one.
        """
        policy = self.batch.task.policy
        if not isinstance(policy, StoredPolicy):
            raise errors.Error("Only a simulation whose policy is a checkpoint can load another.")
        policy.load(pathlib.Path(path).expanduser())

    def __repr__(self) -> str:
        envs, step = self._history.num_envs, self._history.steps[-1]
        task = errors.printable(self.batch.task.name)
        return f"<Simulation of {envs} {task} envs at step {step}>"


def recipe_of(*task: Any, **options: Any) -> Recipe:
    """Returns the recipe of a user's arguments. For an unknown one, the error suggests others."""
    known = [field.name for field in dataclasses.fields(Recipe)]
    if unknown := [name for name in options if name not in known]:
        raise _UnknownOptionError(errors.unknown("option", unknown[0], known))
    return Recipe(*task, **options)


def simulation_of(batch: Batch) -> Simulation:
    """Returns a simulation of a batch that has been built another way, as a branch is."""
    simulation = Simulation.__new__(Simulation)
    simulation.set_batch(batch)
    return simulation


def build_batch(recipe: Recipe, loaded_model: mujoco.MjModel | None = None) -> Batch:
    """Compiles a recipe's batch. If its task is a model file that is loaded, give the model too."""
    env_sharding = _sharding_of(recipe)
    with compiling.disk_cache():
        task = build_task(recipe, env_sharding, loaded_model)
        # A task that turns out to need C MuJoCo may have another default number of envs.
        if _sharding_of(task.recipe).total != env_sharding.total:
            return build_batch(task.recipe, loaded_model)
        return Batch(task, env_sharding)


def build_task(
    recipe: Recipe, env_sharding: placement.EnvSharding, loaded_model: mujoco.MjModel | None = None
) -> Task:
    """Loads a recipe's task and policy, and draws the models of this process's envs."""
    loaded = recipe if loaded_model is None else dataclasses.replace(recipe, task=loaded_model)
    name, env = task_loader.resolve(loaded, env_sharding.per_device)
    if recipe.backend is None and backends.needs_c_mujoco(env.mj_model, env.mjx_model):
        return build_task(dataclasses.replace(recipe, backend="mujoco"), env_sharding, loaded_model)
    if idle := idle_card():
        card, fix = idle
        warnings.warn(f"JAX runs on the CPU, not on the {card}. Run: {fix}", stacklevel=4)
    actor = policy_loader.resolve(recipe.policy, env, recipe.stochastic, recipe.policy_obs)
    randomiser = task_loader.randomiser(name, env, recipe.randomize)
    drawn = Randomised.draw(env, randomiser, env_sharding.total, recipe.seed)
    task = dataclasses.replace(
        task_loader.make_task(recipe, name, env, actor),
        randomised=dataclasses.replace(drawn, fields=env_sharding.own(drawn.fields)),
    )
    return model_options.deterministic(task) if recipe.deterministic else task


def _sharding_of(recipe: Recipe) -> placement.EnvSharding:
    """Returns how a recipe's envs are split over the devices."""
    devices, num_envs = recipe.devices, recipe.num_envs
    placement.split_cpu(devices)
    if num_envs is None:
        on_cpu = jax.default_backend() == "cpu" or recipe.backend == "mujoco"
        default = _DEFAULT_CPU_ENVS if on_cpu else _DEFAULT_ACCELERATOR_ENVS
        # Round up, so that every device gets the same number of envs.
        all_devices = devices * jax.process_count()
        num_envs = math.ceil(default / all_devices) * all_devices
    return placement.EnvSharding(num_envs, devices)


def record(
    recipe: Recipe, path: pathlib.Path, count: int, envs: list[int] | None, *, force: bool
) -> None:
    """Records `count` steps of a new batch."""
    env_sharding = _sharding_of(recipe)
    validation.envs_to_record(envs, env_sharding.total)
    if jax.process_count() > 1:
        if path.suffix.lower() == files.ZIP_SUFFIX:
            raise errors.Error(
                f"Several hosts write into one folder, so {path.name} cannot be a zip file. Give a "
                "name that ends in .zarr."
            )
        if (path / "zarr.json").exists():
            raise errors.Error(f"{path} is one host's recording. Choose another name.")
        path /= f"{sources.HOST_PREFIX}{jax.process_index()}"
    drafts.check_target(path, force)
    # The ring is only a buffer for the writer, so it need not be longer than a block of rows.
    history = packing.Rows(recording.RING_STEPS)
    batch = build_batch(dataclasses.replace(recipe, history=history))
    wanted = env_sharding.env_ids if envs is None else envs
    positions = np.flatnonzero(np.isin(env_sharding.env_ids, wanted))
    if len(positions):
        recording.record_steps(batch, path, count, positions, force=force, quiet=False)

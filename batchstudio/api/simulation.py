"""`Simulation`, which builds a batch from names and options, and steps it."""

import dataclasses
import math
import os
import pathlib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import mujoco
import numpy as np

from batchstudio import checks, errors
from batchstudio.history.history import History, Hit
from batchstudio.rl.policies import policy_loader
from batchstudio.rl.policies.checkpoints import CheckpointPolicy
from batchstudio.rl.tasks import task_loader
from batchstudio.rl.tasks.model_task import ModelTask
from batchstudio.steppers import breakpoints, compiling, sharding
from batchstudio.steppers import launchers as launching
from batchstudio.steppers import options as model_options
from batchstudio.steppers.batch import Batch
from batchstudio.steppers.devices import idle_card
from batchstudio.steppers.engines.engine import Buffers
from batchstudio.steppers.env import Channels, Env, Policy
from batchstudio.steppers.launchers import Launcher
from batchstudio.steppers.randomised import Randomised, Randomize

_DEFAULT_CPU_ENVS = 32
_DEFAULT_ACCELERATOR_ENVS = 4096


class Simulation:
    """A batch of envs that steps on the device, and keeps the last seconds of every env there.

    The constructor compiles everything that the simulation will run, so no later call has to.

    Args:
        task: A built-in or Playground name, a model file, `module:factory`, an `MjModel` or
            an `Env`.
        backend: `mjx` or `warp`. The default is the one that an `Env` was built for, or `mjx`.
        num_envs: The default is 32 on a CPU and 4,096 on an accelerator.
        history: The least number of simulated seconds that the ring keeps.
        seed: Env `i` is first reset with `split(PRNGKey(seed), num_envs)[i]`.
        policy: `zero`, `random`, a checkpoint folder, `module:function`, or
            `fn(obs, rng) -> action` for one env. The default is the task's own, or `zero`.
        stochastic: Samples a checkpoint's actions, rather than taking the most likely one.
        randomize: `fn(mjx_model, rng[num_envs]) -> (batched model, in_axes)`, its
            `module:function`, or True for the task's own.
        settings: Values for a Playground task's config, by their dotted keys.
        naconmax: The contacts that Warp has room for in the whole batch.
        njmax: The constraint rows that Warp has room for in each env.
        deterministic: Makes Warp give the same bits in each run on a GPU, at a cost in speed.
        episode_length: The steps in an episode. The default is the task's own, or no limit.
        channels: `fn(state) -> {name: array}` for one env, recorded with the other channels.
        keyframe: The keyframe at which a bare model starts, in place of `qpos0`.
        reset_noise: The standard deviation of the noise on a bare model's first `qvel`.
        devices: How many of this machine's devices share the envs. After `jax.distributed` has
            been initialised, all its processes share them too, and each keeps its own envs' rows.

    Raises:
        Error: For anything that the user can fix. It is raised before the long compile.
    """

    def __init__(
        self,
        task: str | os.PathLike[str] | mujoco.MjModel | Env = "quadruped",
        *,
        backend: str | None = None,
        num_envs: int | None = None,
        history: float = 5.0,
        seed: int = 0,
        policy: str | os.PathLike[str] | Policy | None = None,
        stochastic: bool = False,
        randomize: Randomize | str | bool | None = None,
        settings: Mapping[str, Any] | None = None,
        naconmax: int | None = None,
        njmax: int | None = None,
        deterministic: bool = False,
        episode_length: int | None = None,
        channels: Channels | None = None,
        keyframe: str | None = None,
        reset_noise: float = 0.0,
        devices: int = 1,
    ) -> None:
        # The window builds the batch again from these when the model is reloaded.
        arguments = {
            "task": task,
            "backend": backend,
            "num_envs": num_envs,
            "history": history,
            "seed": seed,
            "policy": policy,
            "stochastic": stochastic,
            "randomize": randomize,
            "settings": settings,
            "naconmax": naconmax,
            "njmax": njmax,
            "deterministic": deterministic,
            "episode_length": episode_length,
            "channels": channels,
            "keyframe": keyframe,
            "reset_noise": reset_noise,
            "devices": devices,
        }
        env_sharding = sharding_of(num_envs, devices)
        checks.not_negative("--history", history)
        seed = checks.whole_number("--seed", seed, 0, 2**32 - 1)
        reset_noise = checks.not_negative("--reset-noise", reset_noise)
        episode_length = _if_given("--episode-length", episode_length)
        buffers = Buffers(_if_given("--naconmax", naconmax), _if_given("--njmax", njmax))
        if idle := idle_card():
            card, fix = idle
            warnings.warn(f"JAX runs on the CPU, not on the {card}. Run: {fix}", stacklevel=2)

        with compiling.disk_cache():
            options = task_loader.TaskOptions(
                backend, env_sharding.per_device, keyframe, reset_noise, settings or {}, buffers
            )
            name, env = task_loader.resolve(task, options)
            actor = policy_loader.resolve(policy, env, stochastic)
            drawn = Randomised.draw(
                env, task_loader.randomiser(name, env, randomize), env_sharding.total, seed
            )
            resolved = task_loader.assembled(
                name,
                env,
                actor,
                episode_length,
                randomised=dataclasses.replace(drawn, fields=env_sharding.own(drawn.fields)),
                buffers=buffers,
                channels=channels,
                recipe=_recipe(arguments, env),
                given=(task, options),
            )
            if deterministic:
                resolved = model_options.deterministic(resolved)
            self._take(Batch(resolved, env_sharding, history, seed), arguments)

    def _take(self, batch: Batch, arguments: Mapping[str, Any]) -> None:
        """Makes `batch` the one that this simulation steps. `arguments` are those that made it."""
        self._arguments = arguments
        self._batch, self._history = batch, History(batch.store)
        self._stopped: tuple[object, breakpoints.BreakpointRunner] | None = None

    @property
    def history(self) -> History:
        """The rows in the ring. They change as the simulation steps."""
        return self._history

    def step(self, count: int = 1) -> None:
        """Queues `count` steps of every env, and returns at once, unless 32 calls are waiting."""
        self._batch.step(checks.whole_number("The count of steps", count, 0))

    def run_until(self, condition: breakpoints.Breakpoint, steps: int) -> Hit | None:
        """Steps until an env meets a condition, and leaves that row as the newest.

        If it is called again, it ignores the envs that still meet the condition.

        Args:
            condition: Text such as `reward < -1` or `unhealthy`, or a JAX function
                `fn(channels) -> bool` for one env.
            steps: The most steps to take. If no env meets the condition in them, it returns None.
        """
        store = self._batch.store
        steps = checks.whole_number("The count of steps", steps, 0)
        # The last runner knows which envs met the condition. It is reused if nothing has changed.
        moment = condition, store.revision, store.steps
        if self._stopped is not None and self._stopped[0] == moment:
            breakpoint_runner = self._stopped[1]
        else:
            breakpoint_runner = breakpoints.BreakpointRunner(self._batch, [condition])
        stop = breakpoint_runner.run(steps)
        self._stopped = (condition, store.revision, store.steps), breakpoint_runner
        if stop is None:
            return None
        return self._history._met(int(store.env_ids[stop.position]), stop.step, condition)

    def wait(self) -> None:
        """Blocks until the device has done all that is queued."""
        self._batch.wait()

    def rewind(self, step: int) -> None:
        """Takes the whole batch back to a step that is in the ring, and drops the rows after it.

        A negative step counts from the newest, which is -1.
        """
        self._batch.rewind(step)

    def launch(
        self, launchers: Iterable[Launcher] | None = None, envs: Iterable[int] | None = None
    ) -> None:
        """Fires launchers, or else the model's own, by changing `qvel` in the newest row."""
        model = self._batch.store.origin.models.nominal
        given = launching.of_model(model) if launchers is None else launchers
        checked = launching.checked(model, given)
        if not checked:
            raise errors.Error("There is no launcher to fire. Give a list of bs.Launcher.")
        launching.fire(self._batch, checked, np.unique(self._history._positions(envs)))

    def load_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Switches to another checkpoint of the same network from the next step, with no compile.

        Given the folder that contains the checkpoints, it takes the newest complete one.
        """
        policy = self._batch.task.policy
        if not isinstance(policy, CheckpointPolicy):
            raise errors.Error("Only a simulation whose policy is a checkpoint can load another.")
        policy.load(pathlib.Path(path).expanduser())

    def __repr__(self) -> str:
        envs, step = self._history.num_envs, self._history.steps[-1]
        return f"<Simulation of {envs} {self._batch.task.name} envs at step {step}>"


class BatchSimulation(Simulation):
    """A simulation of a batch that has been built another way, as a branch is."""

    def __init__(self, batch: Batch, arguments: Mapping[str, Any]) -> None:
        self._take(batch, arguments)


def _if_given(name: str, count: int | None) -> int | None:
    return None if count is None else checks.whole_number(name, count, 1)


def sharding_of(num_envs: int | None, devices: int) -> sharding.EnvSharding:
    """Returns how the envs are split over the devices, using the default `num_envs` if None."""
    sharding.split_cpu(checks.whole_number("--devices", devices, 1))
    if num_envs is None:
        default = _DEFAULT_CPU_ENVS if jax.default_backend() == "cpu" else _DEFAULT_ACCELERATOR_ENVS
        # Round up, so that every device gets the same number of envs.
        all_devices = devices * jax.process_count()
        num_envs = math.ceil(default / all_devices) * all_devices
    return sharding.EnvSharding(checks.whole_number("--num-envs", num_envs, 1), devices)


def _recipe(options: Mapping[str, Any], env: Env) -> dict[str, Any]:
    """Returns what a branch from a recording needs to build the task again.

    A task or a policy that is the user's own code is recorded as None.
    """
    task, policy = options["task"], options["policy"]
    task_name = policy_name = None
    if isinstance(env, ModelTask):
        task_name = "model"
    elif isinstance(task, str) and task in task_loader.BUILT_IN:
        task_name = task
    if policy is None:
        policy_name = "own"
    elif policy in ("zero", "random"):
        policy_name = policy
    return {
        "task": task_name,
        "policy": policy_name,
        "episode_length": options["episode_length"] and int(options["episode_length"]),
        "keyframe": None if options["keyframe"] is None else str(options["keyframe"]),
        "reset_noise": float(options["reset_noise"]),
        "deterministic": bool(options["deterministic"]),
        "settings": {key: str(value) for key, value in (options["settings"] or {}).items()},
    }

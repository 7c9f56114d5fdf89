"""Turns names and paths into objects, and wires them together."""

import importlib.util
import os
import pathlib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from batchstudio import errors
from batchstudio.history.history import History, store_of
from batchstudio.rl import brax_faults, policies, tasks
from batchstudio.rl.checkpoints import CheckpointPolicy
from batchstudio.rl.model_task import ModelTask
from batchstudio.steppers import backends, compiling, devices, warp_faults
from batchstudio.steppers import launchers as launching
from batchstudio.steppers.batch import Batch
from batchstudio.steppers.engine import Buffers
from batchstudio.steppers.env import Channels, Policy, Task
from batchstudio.steppers.launchers import Launcher
from batchstudio.steppers.randomised import Randomised, Randomize
from batchstudio.viewer.feed import Feed, Run
from batchstudio.viewer.options import WindowOptions

_DEFAULT_CPU_ENVS = 32
_DEFAULT_ACCELERATOR_ENVS = 4096


class Simulation:
    """A batch of envs that steps on the device, and keeps the last seconds of every one there.

    Making one compiles all that it will run, so no later call has to.

    Args:
        task: A built-in or Playground name, a model file, `module:factory`, an `MjModel` or
            an `Env`.
        backend: `mjx` or `warp`. Left out, it is an `Env`'s own, and otherwise `mjx`.
        num_envs: Left out, 32 on a CPU and 4,096 on an accelerator.
        history: How many simulated seconds the ring holds at least.
        seed: Env `i` is first reset with `split(PRNGKey(seed), num_envs)[i]`.
        policy: `zero`, `random`, a checkpoint folder, `module:function`, or
            `fn(obs, rng) -> action` for one env. Left out, it is the task's own, or `zero`.
        stochastic: Samples a checkpoint's actions, rather than taking the likeliest.
        randomize: `fn(mjx_model, rng[num_envs]) -> (batched model, in_axes)`, its
            `module:function`, or True for the task's own.
        settings: Values for a Playground task's config, by their dotted keys.
        naconmax: The contacts that Warp has room for in the whole batch.
        njmax: The constraint rows that Warp has room for in each env.
        episode_length: In steps. Left out, it is the task's own, or there is no limit.
        channels: `fn(state) -> {name: array}` for one env, recorded beside the rest.
        keyframe: The keyframe at which a bare model starts, in place of `qpos0`.
        reset_noise: The standard deviation of the noise on a bare model's first `qvel`.

    Raises:
        Error: For anything that the user can mend, before the long compile.
    """

    def __init__(
        self,
        task: Any = "quadruped",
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
        episode_length: int | None = None,
        channels: Channels | None = None,
        keyframe: str | None = None,
        reset_noise: float = 0.0,
    ) -> None:
        self._options = {name: value for name, value in locals().items() if name != "self"}
        num_envs = errors.whole_number("--num-envs", _or_default(num_envs), 1)
        history = errors.not_negative("--history", history)
        seed = errors.whole_number("--seed", seed, 0, 2**32 - 1)
        reset_noise = errors.not_negative("--reset-noise", reset_noise)
        episode_length = _if_given("--episode-length", episode_length)
        buffers = Buffers(_if_given("--naconmax", naconmax), _if_given("--njmax", njmax))
        if idle := devices.idle_card():
            warnings.warn("JAX runs on the CPU, not on the {}. Run: {}".format(*idle), stacklevel=2)

        with compiling.disk_cache():
            options = tasks.TaskOptions(
                backend, num_envs, keyframe, reset_noise, settings or {}, buffers
            )
            name, env = tasks.resolve(task, options)
            resolved = Task(
                name=name,
                env=env,
                bare=isinstance(env, ModelTask),
                engine=backends.of_model(env.mjx_model),
                policy=policies.resolve(policy, env, stochastic),
                randomised=Randomised.draw(
                    env, tasks.randomiser(name, env, randomize), num_envs, seed
                ),
                buffers=buffers,
                episode_length=episode_length or tasks.episode_length(env),
                channels=channels,
            )
            self._batch = Batch(resolved, num_envs, history, seed)
        self._history = History(self._batch.store)

    @property
    def history(self) -> History:
        """The ring. It moves on as the simulation steps."""
        return self._history

    def step(self, count: int = 1) -> None:
        """Queues `count` steps of every env, and returns at once."""
        self._batch.step(errors.whole_number("The count of steps", count, 0))

    def wait(self) -> None:
        """Blocks until the device has done all that is queued."""
        self._batch.wait()

    def rewind(self, step: int) -> None:
        """Takes the whole batch back to a step that is held, and drops the rows after it.

        A negative step counts from the newest, which is -1.
        """
        self._batch.rewind(step)

    def launch(
        self, launchers: Iterable[Launcher] | None = None, envs: Iterable[int] | None = None
    ) -> None:
        """Fires launchers, or else the model's own, by changing `qvel` in the newest row."""
        model = self._batch.store.origin.models.nominal
        given = launching.of_model(model) if launchers is None else launchers
        if not (checked := launching.checked(model, given)):
            raise errors.Error("There is no launcher to fire. Give a list of bs.Launcher.")
        launching.fire(self._batch, checked, np.unique(self._history._positions(envs)))

    def load_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Acts with another checkpoint of the same network from the next step, without a compile.

        Given the folder above the checkpoints, it takes the newest that is wholly written.
        """
        policy = self._batch.task.policy
        if not isinstance(policy, CheckpointPolicy):
            raise errors.Error("Only a simulation whose policy is a checkpoint can load another.")
        policy.load(pathlib.Path(path).expanduser())

    def __repr__(self) -> str:
        envs, step = self._history.num_envs, self._history.steps[-1]
        return f"<Simulation of {envs} {self._batch.task.name} envs at step {step}>"


def view(
    source: Simulation | History,
    *,
    viewer: str = "auto",
    port: int | None = None,
    public: bool = False,
    overlays: Sequence[str] = ("command",),
    plugins: Iterable[Any] = (),
    hot_reload: str = "",
    minimal: bool = False,
    launchers: Iterable[Launcher] = (),
) -> None:
    """Shows a simulation or a history, until the window is closed or Ctrl-C is pressed.

    Args:
        source: A simulation is stepped. A history is only played and scrubbed.
        viewer: `studio` or `lite` for a window, `web` for a browser, or `auto` for the one that
            suits the display.
        port: The web viewer's port. Left out, the first free one from 8080.
        public: Opens the web viewer to the network. It has no login.
        overlays: The overlays that are on at the start, and any `setting=value`.
        plugins: Studio plugins to run beside ours: instances, classes or the paths of files.
        hot_reload: What to load again when it is saved: `all`, `plugins`, `model` or class names.
        minimal: Leaves out all but the scene, the timeline and the plugins' panels.
        launchers: What the F key fires, beside those in the model.
    """
    # Studio and ImGui are loaded only by those who open a window.
    from batchstudio.viewer import hosts

    feed = SourceFeed(source)
    launchers = launching.checked(feed.first().store.origin.models.nominal, launchers)
    options = WindowOptions(viewer, port, public, overlays, plugins, hot_reload, minimal, launchers)
    hosts.run(feed, hosts.prepare(options))


def plugins(source: Simulation | History, *, overlays: Sequence[str] = ("command",)) -> list[Any]:
    """Returns the plugins that show `source`, for one call of Studio's own launchers.

    They take the place of Studio's `SIM_PLUGINS`, and bring their own model.
    """
    from batchstudio.viewer import hosts

    return hosts.for_studios_launchers(SourceFeed(source), overlays)


class SourceFeed(Feed):
    """A window's feed. A simulation that it was given takes on each batch that is rebuilt."""

    def __init__(self, source: Simulation | History | None, **options: Any) -> None:
        """With no source, the first is made from a `Simulation`'s `options` if no scene comes."""
        if not isinstance(source, Simulation | History) and (source is not None or not options):
            raise errors.Error(f"Give a Simulation or a History, not {type(source).__name__}.")
        self._source = source
        self._options = source._options if isinstance(source, Simulation) else options
        self.path = tasks.model_file(self._options.get("task"))
        self.title = "scene" if source is None else self.first().store.origin.task

    def first(self) -> Run:
        source = self._source = self._source or Simulation(**self._options)
        if isinstance(source, History):
            return Run(store_of(source), None)
        return Run(source._batch.store, source._batch)

    def rebuilt(self, model: Any, path: str) -> Run:
        source, options = self._source, dict(self._options)
        if isinstance(source, Simulation):
            task = source._batch.task
            if not task.bare or path != self.path:
                # The rest belongs to the task or model that is being replaced.
                options = {key: options[key] for key in ("num_envs", "history", "seed")}
                options |= {"policy": "random"} if self._options["policy"] == "random" else {}
            options["backend"] = task.engine.name
        made = Simulation(**options | {"task": model})
        made._options["task"] = path or model
        if isinstance(source, Simulation):
            vars(source).update(vars(made))
        else:
            self._source = made
        self._options, self.path = made._options, path
        return self.first()


def apply_workarounds() -> None:
    """Lets Brax train on today's JAX, and MJX step any sensor on Warp, in this process.

    A `Simulation` needs no such call. It is for a training script of your own.
    """
    brax_faults.mend()
    if importlib.util.find_spec("warp"):
        warp_faults.mend()


def _if_given(name: str, count: int | None) -> int | None:
    return None if count is None else errors.whole_number(name, count, 1)


def _or_default(num_envs: int | None) -> int:
    if num_envs is not None:
        return num_envs
    return _DEFAULT_CPU_ENVS if jax.default_backend() == "cpu" else _DEFAULT_ACCELERATOR_ENVS

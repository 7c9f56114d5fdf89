"""Records an mjlab env, through hooks on the env and its managers.

In `step`, mjlab runs the physics, computes the terminations and the reward, applies its events,
resets the envs that are done, and updates its commands. Its actuators may change `ctrl` before each
physics step, and its events and commands may move bodies. So a row is copied in several parts.
"""

import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import mujoco
import torch  # pyright: ignore[reportMissingImports]

from batchstudio import errors
from batchstudio.history.ring.torch_library import as_tensor
from batchstudio.history.schema import channels as naming
from batchstudio.probe import inputs
from batchstudio.probe.recorder import Recorder
from batchstudio.probe.torch_snapshots import Packing, Reader, Snapshot, Snapshots, Tensors
from batchstudio.probe.trainers import mjlab_channels
from batchstudio.probe.trainers.mjlab_models import ModelTracker
from batchstudio.probe.trainers.rsl_rl_progress import RunnerFinder
from batchstudio.trainers import adapter
from batchstudio.trainers.launch import Launch

if TYPE_CHECKING:
    from mjlab.envs import ManagerBasedRlEnv  # pyright: ignore[reportMissingImports]

# The events that run between the reward and the reset. They can push a robot.
_MID_STEP_EVENTS = ("step", "interval")
_MOTION = ("qpos", "qvel")


def model_of(env: "ManagerBasedRlEnv") -> mujoco.MjModel:
    return env.sim.mj_model


def attach(env: "ManagerBasedRlEnv", recorder: Recorder) -> None:
    """Allocates the ring, and hooks the env. Raises `Error` if its rows cannot be recorded."""
    description = dataclasses.replace(
        recorder.description,
        dt=float(env.step_dt),
        task=_task_in_command(),
        settings=_settings(env, recorder),
        # mjlab repeats no action. Its `decimation`, among the settings, counts physics steps.
        action_repeat=1,
        components=mjlab_channels.component_names(env, recorder.faults),
        obs_after_reset=bool(getattr(env.cfg, "auto_reset", True)),
        engine=inputs.EngineInfo.of(env.sim.wp_data),
    )
    recorder.describe(description)
    watcher = _Watcher(env, recorder)
    adapter.replace(recorder, env, "step", watcher.step)
    adapter.after(recorder, env.sim, "step", "record ctrl", watcher.after_physics)
    adapter.after(recorder, env.reward_manager, "compute", "record a row", watcher.after_reward)
    if watcher.has_events:
        adapter.after(recorder, env.event_manager, "apply", "record a push", watcher.after_events)
    adapter.after(recorder, env, "reset", "follow a reset", watcher.after_reset)
    adapter.after(recorder, env, "close", "close its probe", recorder.close)


def _task_in_command() -> str | None:
    """Returns the task that the command line names, if any. An env does not know its own task."""
    launch = Launch.of_this_process()
    words = [*sys.argv, *(launch.command if launch else ())]
    registry = sys.modules.get("mjlab.tasks.registry")
    tasks = getattr(registry, "list_tasks", list)()
    return next((word for word in words if word in tasks), None)


def _settings(env: "ManagerBasedRlEnv", recorder: Recorder) -> dict[str, object]:
    """Returns the plain numbers of an env's config, and the weights of its reward's terms."""
    found: dict[str, object] = {"num_envs": env.num_envs}
    with recorder.faults.contained("keep the task's settings"):
        found |= {name: v for name, v in vars(env.cfg).items() if isinstance(v, int | float | str)}
        found["timestep"] = env.physics_dt
        found["rewards"] = {name: term.weight for name, term in env.cfg.rewards.items() if term}
    return found


class _Row(NamedTuple):
    """The parts of a row, in the order in which they are copied.

    Attributes:
        at_start: The `qpos` and `qvel` from which the physics starts.
        ctrls: The `ctrl` of each physics step but the last, which `after_reward` has.
        after_events: The `qpos` and `qvel` again. It is empty in an env that has no such events.
    """

    at_start: Snapshot
    ctrls: list[Snapshot]
    after_reward: Snapshot
    after_events: Snapshot
    after_step: Snapshot


class _Watcher:
    """The hooks of one env, and the row that they are making."""

    def __init__(self, env: "ManagerBasedRlEnv", recorder: Recorder) -> None:
        self._env = env
        self._recorder = recorder
        self._own_step = env.step
        self._models = ModelTracker(env, recorder)
        self._runner_finder = RunnerFinder(recorder)
        self.has_events = not set(env.event_manager.available_modes).isdisjoint(_MID_STEP_EVENTS)
        reward = torch.zeros(env.num_envs, device=env.device)
        # What the last step has returned.
        self._outcome = {"reward": reward, "done": reward > 0, "truncated": reward > 0}
        data = _data_readers(env, model_of(env))
        channels = mjlab_channels.readers(env, recorder.faults)
        self._main = self._snapshots(data | channels)
        self._start = self._snapshots({name: data[name] for name in _MOTION})
        self._pushed = self._snapshots({name: data[name] for name in _MOTION if self.has_events})
        self._ctrl_count = env.cfg.decimation - 1 if "ctrl" in data else 0
        self._ctrl = self._snapshots({"ctrl": data["ctrl"]} if self._ctrl_count else {})
        outcome = {
            name: functools.partial(self._outcome.__getitem__, name) for name in self._outcome
        }
        self._obs = mjlab_channels.Observations(env, recorder.faults)
        self._returned = self._snapshots(outcome | self._obs.readers())
        ctrls = [self._ctrl.take()] * self._ctrl_count
        self._row = _Row(
            self._start.take(), ctrls, self._main.take(), self._pushed.take(), self._returned.take()
        )
        # The recorder outlives the env, so it must not refer to it.
        parts = self._start, self._ctrl, self._main, self._pushed, self._returned
        terms = mjlab_channels.reward_terms(env, recorder.faults)
        unpack = _Unpacker([each.packing for each in parts], terms, env.num_envs)
        recorder.begin_blocks(self._row, unpack)

    def step(self, *arguments: object, **options: object) -> tuple[object, ...]:
        faults = self._recorder.faults
        self._runner_finder.before_step()
        with faults.contained("read the envs' models"):
            self._models.update()
        self._row = _Row([], [], [], [], [])
        with faults.contained("record a row"):
            self._row.at_start.extend(self._start.take())
        result = self._own_step(*arguments, **options)
        with faults.contained("record a row"):
            self._obs.newest, reward, terminated, timed_out, _ = result
            self._outcome.update(reward=reward, done=terminated, truncated=timed_out)
            pushed = self._row.after_events or self._pushed.take()
            self._row = self._row._replace(after_events=pushed, after_step=self._returned.take())
        # A row that lacks a part is added too, so that later rows have their true steps.
        self._recorder.add(self._row)
        return result

    def after_physics(self, *_: object, **__: object) -> None:
        if len(self._row.ctrls) < self._ctrl_count:
            self._row.ctrls.append(self._ctrl.take())

    def after_reward(self, *_: object, **__: object) -> None:
        # A subclass of the env may run its physics in another way.
        for _step in range(len(self._row.ctrls), self._ctrl_count):
            self.after_physics()
        self._row = self._row._replace(after_reward=self._main.take())

    def after_events(self, mode: str, *_: object, **__: object) -> None:
        if mode in _MID_STEP_EVENTS:
            self._row = self._row._replace(after_events=self._pushed.take())

    def after_reset(self, *_: object, env_ids: "torch.Tensor | None" = None, **__: object) -> None:
        """Starts new episodes after a call of `reset`, which the auto-reset does not use."""
        envs = torch.zeros(self._env.num_envs, dtype=torch.bool, device=self._env.device)
        envs[slice(None) if env_ids is None else env_ids] = True
        self._recorder.restart(envs)

    def _snapshots(self, readers: dict[str, Reader]) -> Snapshots:
        return Snapshots(readers, self._env.num_envs, self._lose)

    def _lose(self, channel: str, error: Exception) -> None:
        self._recorder.faults.log_once(
            f"channel {channel}",
            f"batchstudio cannot read {channel} from this version of mjlab, and records the rest. "
            f"{errors.describe(error)}",
        )


def _data_readers(env: "ManagerBasedRlEnv", model: mujoco.MjModel) -> dict[str, Reader]:
    """Returns a reader for each part of Warp's state, and for each of its counters."""
    readers = {}
    for name, array in inputs.named_values(model, env.sim.wp_data, {}).items():
        # This shares Warp's memory. mjlab never moves that, because its CUDA graphs point to it.
        tensor = as_tensor(array)
        for_each_env = tensor.expand(env.num_envs, *tensor.shape[1:])
        readers[name] = lambda tensor=for_each_env: tensor
    return readers


class _Unpacker:
    """Turns the copies of consecutive rows into channels."""

    def __init__(self, packings: Sequence[Packing], terms: Sequence[str], envs: int) -> None:
        """`packings` are those of the parts of a `_Row`, and `terms` name the reward's terms."""
        self._packings, self._terms, self._envs = packings, terms, envs
        self._last_motion: torch.Tensor | None = None

    def __call__(self, rows: Sequence[_Row]) -> Tensors:
        """Returns the state and the channels of the next rows, as `[rows * envs, ...]`."""
        if not all(row.after_reward for row in rows):
            raise errors.Error("The env's step has not called its reward manager.")
        columns = list(zip(*rows, strict=True))
        columns[1] = tuple(ctrl for row in rows for ctrl in row.ctrls)
        start, ctrls, arrays, pushed, returned = map(Packing.channels, self._packings, columns)
        was_set = self._differs_from_row_before(start, pushed or arrays)
        if pushed:
            was_set |= (pushed["qpos"] != arrays["qpos"]).any(dim=1)
            arrays |= pushed | {naming.PUSH: pushed["qvel"] - arrays["qvel"]}
        arrays[naming.STATE_WAS_SET] = was_set
        if ctrls:
            earlier = ctrls["ctrl"].unflatten(0, (len(rows), -1, self._envs)).transpose(1, 2)
            all_steps = [earlier.flatten(0, 1), arrays["ctrl"][:, None]]
            arrays[naming.CTRL_SUBSTEPS] = torch.cat(all_steps, dim=1)
        # An env that falls in the last step of its episode has not merely run out of steps.
        returned["truncated"] = returned["truncated"] & ~returned["done"]
        return mjlab_channels.with_reward_terms(arrays, self._terms) | returned

    def _differs_from_row_before(self, start: Tensors, end: Tensors) -> "torch.Tensor":
        first, last = (torch.cat([each[name] for name in _MOTION], dim=1) for each in (start, end))
        known = first[: self._envs] if self._last_motion is None else self._last_motion
        self._last_motion = last[-self._envs :]
        return (first != torch.cat([known, last[: -self._envs]])).any(dim=1)

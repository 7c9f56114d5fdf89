"""Records an mjlab env, through hooks on the env and its managers.

In `step`, mjlab runs the physics, computes the terminations and the reward, applies its events, and
then resets the envs that are done. So a row is copied right after the reward, amended after the
events, and written when the step has returned.
"""

import sys
from typing import TYPE_CHECKING

import mujoco
import torch  # pyright: ignore[reportMissingImports]

from batchstudio.history.ring.torch_library import as_tensor
from batchstudio.history.schema import channels as naming
from batchstudio.history.schema import state
from batchstudio.probe import inputs, loop, warp_data
from batchstudio.probe.recorder import Recorder
from batchstudio.probe.trainers import hooks
from batchstudio.probe.trainers.launch import Launch
from batchstudio.probe.trainers.mjlab_channels import Channels, Tensors
from batchstudio.probe.trainers.mjlab_models import ModelTracker

if TYPE_CHECKING:
    from mjlab.envs import ManagerBasedRlEnv  # pyright: ignore[reportMissingImports]

# The events that run between the reward and the reset. They can push a robot.
_MID_STEP_EVENTS = ("step", "interval")


def model_of(env: "ManagerBasedRlEnv") -> mujoco.MjModel:
    return env.sim.mj_model


def attach(env: "ManagerBasedRlEnv", recorder: Recorder) -> None:
    """Allocates the ring, and hooks the env. Raises `Error` if its rows cannot be recorded."""
    recorder.dt = float(env.step_dt)
    recorder.task = _task_in_command() or recorder.task
    recorder.engine = warp_data.Engine.of(env.sim.wp_data)
    watcher = _Watcher(env, recorder)
    hooks.replace(recorder, env, "step", watcher.step)
    hooks.after(recorder, env.reward_manager, "compute", "record a row", watcher.after_reward)
    if watcher.has_events:
        hooks.after(recorder, env.event_manager, "apply", "record a push", watcher.after_events)
    hooks.after(recorder, env, "reset", "follow a reset", watcher.after_reset)
    hooks.after(recorder, env, "close", "close its probe", recorder.close)


def _task_in_command() -> str | None:
    """Returns the task that the command line names, if any. An env does not know its own task."""
    launch = Launch.of_this_process()
    words = [*sys.argv, *(launch.command if launch else ())]
    registry = sys.modules.get("mjlab.tasks.registry")
    tasks = getattr(registry, "list_tasks", list)()
    return next((word for word in words if word in tasks), None)


class _Watcher:
    """The hooks of one env, and the row that they are making."""

    def __init__(self, env: "ManagerBasedRlEnv", recorder: Recorder) -> None:
        self._env = env
        self._recorder = recorder
        self._own_step = env.step
        # These share Warp's memory. mjlab never moves it, because its CUDA graphs point to it.
        warp_arrays = inputs.named_values(recorder.model, env.sim.wp_data, {})
        self._data = {name: as_tensor(array) for name, array in warp_arrays.items()}
        self._channels = Channels(env, recorder.faults)
        self._models = ModelTracker(env, recorder)
        self.has_events = not set(env.event_manager.available_modes).isdisjoint(_MID_STEP_EVENTS)
        self._row: Tensors = {}
        recorder.components |= self._channels.component_names()
        self.after_reward()
        reward, never = torch.zeros(env.num_envs), torch.zeros(env.num_envs, dtype=torch.bool)
        self._session = loop.open_session(recorder, *self._finished(reward, never, never))

    def step(self, *arguments: object, **options: object) -> tuple[object, ...]:
        faults = self._recorder.faults
        with faults.contained("read the envs' models"):
            self._models.update()
        result = self._own_step(*arguments, **options)
        with faults.contained("record a row"):
            _, reward, terminated, timed_out, _ = result
            loop.record(self._recorder, *self._finished(reward, terminated, timed_out))
        return result

    @torch.inference_mode()
    def after_reward(self, *_: object, **__: object) -> None:
        self._row = {name: tensor.clone() for name, tensor in self._data.items()}
        self._row |= self._channels.read()
        self._unpushed_qvel = self._row["qvel"]

    @torch.inference_mode()
    def after_events(self, mode: str, *_: object, **__: object) -> None:
        if mode in _MID_STEP_EVENTS:
            self._row |= {part: self._data[part].clone() for part in ("qpos", "qvel")}

    def after_reset(self, *_: object, env_ids: "torch.Tensor | None" = None, **__: object) -> None:
        """Starts new episodes after a call of `reset`, which the auto-reset does not use."""
        envs = torch.zeros(self._env.num_envs, dtype=torch.bool, device=self._env.device)
        envs[slice(None) if env_ids is None else env_ids] = True
        self._session.restart(envs)

    def _finished(
        self, reward: "torch.Tensor", terminated: "torch.Tensor", timed_out: "torch.Tensor"
    ) -> tuple[Tensors, Tensors]:
        """Returns the row's state and its other channels, and forgets the row."""
        # An env that falls in the last step of its episode has not merely run out of steps.
        outcome = {"reward": reward, "done": terminated, "truncated": timed_out > terminated}
        channels, self._row = self._row | outcome, {}
        if self.has_events:
            channels[naming.PUSH] = channels["qvel"] - self._unpushed_qvel
        return {part: channels.pop(part) for part in state.PARTS if part in channels}, channels

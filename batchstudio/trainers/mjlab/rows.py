"""Copies the rows of an mjlab env.

In `step`, mjlab runs the physics, computes the terminations and the reward, applies its events,
resets the envs that are done, and updates its commands. Its actuators may change `ctrl` before each
physics step, and its events and commands may move bodies. So a row is copied in several parts.
"""

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import mujoco
import torch  # pyright: ignore[reportMissingImports]

from batchstudio import errors
from batchstudio.history.ring.torch_library import as_tensor
from batchstudio.history.schema import channels as naming
from batchstudio.probe import inputs
from batchstudio.probe.faults import Faults
from batchstudio.probe.recorder import Recorder
from batchstudio.probe.torch_snapshots import Reader, Snapshots, Tensors, rows_in
from batchstudio.trainers.mjlab.models import ModelTracker
from batchstudio.trainers.rsl_rl import RunnerFinder

if TYPE_CHECKING:
    from mjlab.envs import ManagerBasedRlEnv  # pyright: ignore[reportMissingImports]
    from mjlab.managers import CommandTerm  # pyright: ignore[reportMissingImports]
    from mjlab.utils.spaces import Space  # pyright: ignore[reportMissingImports]

# The events that run between the reward and the reset. They can push a robot.
_MID_STEP_EVENTS = ("step", "interval")
_MOTION = ("qpos", "qvel")
_REWARD_TERMS = "metrics/reward"


class RowCopier:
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
        data = _data_readers(env, env.sim.mj_model)
        channels = _channel_readers(env, recorder.faults)
        outcome = {
            name: functools.partial(self._outcome.__getitem__, name) for name in self._outcome
        }
        self._obs = _Observations(env, recorder.faults)
        substeps = env.cfg.decimation if "ctrl" in data else 1
        # The parts of a row. The last physics step's `ctrl` is in the main one.
        self._start = self._snapshots({name: data[name] for name in _MOTION})
        self._ctrls = [self._snapshots({"ctrl": data["ctrl"]}) for _ in range(substeps - 1)]
        self._main = self._snapshots(data | channels)
        self._pushed = self._snapshots({name: data[name] for name in _MOTION if self.has_events})
        self._returned = self._snapshots(outcome | self._obs.readers())
        self._parts = self._start, self._main, self._pushed, self._returned, *self._ctrls
        # Between two steps there is no slot, so a call of a manager there changes no row.
        self._slot: int | None = None
        self._missing: set[Snapshots] = set()
        # The recorder outlives the env, so it must not refer to it.
        terms = _reward_terms(env, recorder.faults)
        unpack = _Unpacker([part.buffers for part in self._parts], terms, env.num_envs)
        slots = recorder.begin_blocks(0, unpack)
        for part in self._parts:
            part.allocate(slots)

    def step(self, *arguments: object, **options: object) -> tuple[object, ...]:
        faults = self._recorder.faults
        self._runner_finder.before_step()
        with faults.contained("read the envs' models"):
            self._models.update()
        self._slot, self._missing = self._recorder.next_slot, set(self._parts)
        with faults.contained("record a row"):
            self._copy(self._start)
        result = self._own_step(*arguments, **options)
        with faults.contained("record a row"):
            self._obs.newest, reward, terminated, timed_out, _ = result
            self._outcome.update(reward=reward, done=terminated, truncated=timed_out)
            if self._pushed in self._missing:
                self._copy(self._pushed)
            self._copy(self._returned)
        # A row that lacks a part is added too, so that later rows have their true steps.
        row, self._slot = None if self._missing else self._slot, None
        self._recorder.add(row)
        return result

    def after_physics(self, *_: object, **__: object) -> None:
        if ctrl := next((each for each in self._ctrls if each in self._missing), None):
            self._copy(ctrl)

    def after_reward(self, *_: object, **__: object) -> None:
        # A subclass of the env may run its physics in another way.
        for ctrl in self._missing.intersection(self._ctrls):
            self._copy(ctrl)
        self._copy(self._main)

    def after_events(self, _result: object, mode: str, *_: object, **__: object) -> None:
        if mode in _MID_STEP_EVENTS:
            self._copy(self._pushed)

    def after_reset(self, *_: object, env_ids: "torch.Tensor | None" = None, **__: object) -> None:
        """Starts new episodes after a call of `reset`, which the auto-reset does not use."""
        envs = torch.zeros(self._env.num_envs, dtype=torch.bool, device=self._env.device)
        envs[slice(None) if env_ids is None else env_ids] = True
        self._recorder.restart(envs)

    def _copy(self, part: Snapshots) -> None:
        if self._slot is not None:
            part.take(self._slot)
            self._missing.discard(part)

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

    def __init__(self, parts: Sequence[Tensors], terms: Sequence[str], envs: int) -> None:
        """`parts` are the buffers of a row's parts, and `terms` name the reward's terms."""
        self._parts, self._terms, self._envs = parts, terms, envs
        self._last_motion: torch.Tensor | None = None

    def __call__(self, rows: Sequence[int | None]) -> Tensors:
        """Returns the state and the channels of the rows in some slots, as `[rows * envs, ...]`."""
        if rows[0] is None or None in rows:
            raise errors.Error("The env's step has not called its reward manager.")
        slots = slice(rows[0], rows[0] + len(rows))
        start, arrays, pushed, returned, *ctrls = (rows_in(part, slots) for part in self._parts)
        was_set = self._differs_from_row_before(start, pushed or arrays)
        if pushed:
            was_set |= (pushed["qpos"] != arrays["qpos"]).any(dim=1)
            arrays |= pushed | {naming.PUSH: pushed["qvel"] - arrays["qvel"]}
        arrays[naming.STATE_WAS_SET] = was_set
        if ctrls:
            all_steps = [each["ctrl"] for each in (*ctrls, arrays)]
            arrays[naming.CTRL_SUBSTEPS] = torch.stack(all_steps, dim=1)
        # An env that falls in the last step of its episode has not merely run out of steps.
        returned["truncated"] = returned["truncated"] & ~returned["done"]
        return _with_reward_terms(arrays, self._terms) | returned

    def _differs_from_row_before(self, start: Tensors, end: Tensors) -> "torch.Tensor":
        first, last = (torch.cat([each[name] for name in _MOTION], dim=1) for each in (start, end))
        known = first[: self._envs] if self._last_motion is None else self._last_motion
        self._last_motion = last[-self._envs :]
        return (first != torch.cat([known, last[: -self._envs]])).any(dim=1)


def _channel_readers(env: "ManagerBasedRlEnv", faults: Faults) -> dict[str, Reader]:
    """Returns a reader for each channel. The reward's terms are read as one."""
    found: dict[str, Reader] = {
        "action": lambda: env.action_manager.action,
        _REWARD_TERMS: lambda: env.reward_manager._step_reward,
    }
    with faults.contained("record the reasons why mjlab's episodes end"):
        manager = env.termination_manager
        for name in manager.active_terms:
            found[naming.TERMINATIONS + name] = functools.partial(manager.get_term, name)
    with faults.contained("record mjlab's commands"):
        for name in env.command_manager.active_terms:
            term = env.command_manager.get_term(name)
            found[f"commands/{name}"] = read = functools.partial(getattr, term, "command")
            # The window draws the first command of each of these kinds.
            kinds = " ".join(each.__name__ for each in type(term).__mro__)
            if "VelocityCommand" in kinds:
                found.setdefault("command", read)
            elif "LiftingCommand" in kinds:
                found.setdefault(naming.COMMAND_GOAL, read)
            elif "MotionCommand" in kinds:
                found.setdefault(naming.COMMAND_QPOS, functools.partial(_reference, env, term))
    return found


class _Observations:
    """Reads the observations that a step has returned.

    Attributes:
        newest: The groups of observations. Until the first step, they are zeros.
    """

    def __init__(self, env: "ManagerBasedRlEnv", faults: Faults) -> None:
        self.newest: dict[str, torch.Tensor | dict[str, torch.Tensor]] = {}
        self._keys: dict[str, tuple[str, ...]] = {}
        with faults.contained("record mjlab's observations"):
            # Computing them here would draw their noise, and so change the training.
            for group, space in env.observation_space.spaces.items():
                self.newest[group] = self._zeros(env, space, group)

    def readers(self) -> dict[str, Reader]:
        return {name: functools.partial(self._read, keys) for name, keys in self._keys.items()}

    def _zeros(self, env: "ManagerBasedRlEnv", space: "Space", *keys: str) -> Any:
        if hasattr(space, "spaces"):
            return {key: self._zeros(env, each, *keys, key) for key, each in space.spaces.items()}
        self._keys[naming.OFFERED + "/".join(["obs", *keys])] = keys
        return torch.zeros(space.shape, device=env.device)

    def _read(self, keys: tuple[str, ...]) -> "torch.Tensor":
        return functools.reduce(operator.getitem, keys, self.newest)


def _reward_terms(env: "ManagerBasedRlEnv", faults: Faults) -> list[str]:
    with faults.contained("name the terms of mjlab's reward"):
        return list(env.reward_manager.active_terms)
    return []


def _with_reward_terms(arrays: Tensors, terms: Sequence[str]) -> Tensors:
    """Returns the arrays with one channel for each term of the reward."""
    if _REWARD_TERMS not in arrays or arrays[_REWARD_TERMS].shape[1:] != (len(terms),):
        return arrays
    columns = zip(terms, arrays.pop(_REWARD_TERMS).unbind(1), strict=True)
    return arrays | {f"{_REWARD_TERMS}/{term}": column for term, column in columns}


def _reference(env: "ManagerBasedRlEnv", term: "CommandTerm") -> "torch.Tensor":
    """Returns the pose of a reference motion as a `qpos`."""
    indexing = term.robot.indexing
    qpos = env.sim.data.qpos.clone()
    root = torch.cat([term.body_pos_w[:, 0], term.body_quat_w[:, 0]], dim=1)
    qpos[:, indexing.free_joint_q_adr] = root
    qpos[:, indexing.joint_q_adr] = term.joint_pos
    return qpos

"""Copies the rows of an mjlab env.

In `step`, mjlab runs the physics, computes the terminations and the reward, applies its events,
resets the envs that are done, and updates its commands. Its actuators may change `ctrl` before each
physics step, and its events and commands may move bodies. So a row is copied in several parts.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch  # pyright: ignore[reportMissingImports]

from batchstudio import errors
from batchstudio.history.schema import channels as naming
from batchstudio.probe.recorder import Recorder
from batchstudio.probe.torch_snapshots import Reader, Snapshots, Tensors, copy_all, rows_in
from batchstudio.trainers.mjlab import channels
from batchstudio.trainers.mjlab.models import ModelTracker
from batchstudio.trainers.rsl_rl import RunnerFinder

if TYPE_CHECKING:
    from mjlab.envs import ManagerBasedRlEnv  # pyright: ignore[reportMissingImports]

# The events that run between the reward and the reset. They can push a robot.
_MID_STEP_EVENTS = ("step", "interval")
_MOTION = ("qpos", "qvel")


class RowCopier:
    """The hooks of one env, and the row that they are making."""

    def __init__(self, env: "ManagerBasedRlEnv", recorder: Recorder) -> None:
        self._env = env
        self._recorder = recorder
        self._own_step, self._own_physics = env.step, env.sim.step
        self._runner_finder = RunnerFinder(recorder)
        self.has_events = not set(env.event_manager.available_modes).isdisjoint(_MID_STEP_EVENTS)
        faults = recorder.faults
        reward = torch.zeros(env.num_envs, device=env.device)
        # What the last step has returned.
        self._outcome = {"reward": reward, "done": reward > 0, "truncated": reward > 0}
        outcome = {
            name: functools.partial(self._outcome.__getitem__, name) for name in self._outcome
        }
        self._obs = channels.Observations(env, faults, recorder.keeps)
        self._terms = channels.Terms(env, faults)
        data = channels.of_data(env)
        motion = {name: data[name] for name in _MOTION}
        substeps = env.cfg.decimation if "ctrl" in data else 1
        # The parts of a row. The last physics step's `ctrl` is in the main one.
        self._start = self._snapshots(motion)
        self._ctrls = [self._snapshots({"ctrl": data["ctrl"]}) for _ in range(substeps - 1)]
        self._main = self._snapshots(
            data | channels.before_reset(env, faults) | self._terms.readers()
        )
        self._pushed = self._snapshots(motion if self.has_events else {})
        self._end = self._snapshots(
            channels.after_step(env, faults) | outcome | self._obs.readers()
        )
        self._parts = self._start, self._main, self._pushed, self._end, *self._ctrls
        # Between two steps there is no slot, so a call of a manager there changes no row.
        self._slot: int | None = None
        self._missing: set[Snapshots] = set()
        # A subclass of the env may run its physics without `sim.step`.
        self._hides_physics = False
        # The recorder outlives the env, so it must not refer to it.
        unpack = _Unpacker([part.buffers for part in self._parts], self._terms, env.num_envs)
        slots = recorder.begin_blocks(0, unpack)
        for part in self._parts:
            part.allocate(slots)
        self._models = ModelTracker(env.sim, recorder, slots)

    def step(self, *arguments: object, **options: object) -> tuple[object, ...]:
        faults = self._recorder.faults
        self._runner_finder.before_step()
        self._slot, self._missing = self._recorder.next_slot, set(self._parts)
        self._terms.unweighted.clear()
        if self._hides_physics:
            self._copy_inputs()
        result = self._own_step(*arguments, **options)
        with faults.contained("record a row"):
            self._obs.newest, reward, terminated, timed_out, _ = result
            self._outcome.update(reward=reward, done=terminated, truncated=timed_out)
            self._copy(self._end, *self._missing & {self._pushed})
        # A row that lacks a part is added too, so that later rows have their true steps.
        row, self._slot = None if self._missing else self._slot, None
        self._recorder.add(row)
        return result

    def step_physics(self, *arguments: object, **options: object) -> object:
        self._copy_inputs()
        return self._own_physics(*arguments, **options)

    def after_reward_term(self, _result: None, name: str, value: "torch.Tensor") -> None:
        self._terms.unweighted[name] = value

    def after_reward(self, *_: object, **__: object) -> None:
        self._hides_physics |= self._start in self._missing
        self._copy(self._main, *self._missing & {self._start, *self._ctrls})

    def after_events(self, _result: object, mode: str, *_: object, **__: object) -> None:
        if mode in _MID_STEP_EVENTS:
            self._copy(self._pushed)

    def after_reset(self, *_: object, env_ids: "torch.Tensor | None" = None, **__: object) -> None:
        """Starts new episodes after a call of `reset`, which the auto-reset does not use."""
        envs = torch.zeros(self._env.num_envs, dtype=torch.bool, device=self._env.device)
        envs[slice(None) if env_ids is None else env_ids] = True
        self._recorder.restart(envs)

    def _copy_inputs(self) -> None:
        """Copies a physics step's `ctrl`. For the first, it also copies the state and models."""
        if self._slot is None:
            return
        parts = [ctrl for ctrl in self._ctrls if ctrl in self._missing][:1]
        with self._recorder.faults.contained("record a row"):
            if self._start not in self._missing:
                self._copy(*parts)
                return
            parts.append(self._start)
            self._models.copy_with([copy for part in parts for copy in part.copies(self._slot)])
            self._missing.difference_update(parts)

    def _copy(self, *parts: Snapshots) -> None:
        if self._slot is not None:
            copy_all(copy for part in parts for copy in part.copies(self._slot))
            self._missing.difference_update(parts)

    def _snapshots(self, readers: dict[str, Reader]) -> Snapshots:
        return Snapshots(readers, self._env.num_envs, self._lose)

    def _lose(self, channel: str, error: Exception) -> None:
        self._recorder.faults.log_once(
            f"channel {channel}",
            f"batchstudio cannot read {channel} from this version of mjlab, and records the rest. "
            f"{errors.describe(error)}",
        )


class _Unpacker:
    """Turns the copies of consecutive rows into channels."""

    def __init__(self, parts: Sequence[Tensors], terms: channels.Terms, envs: int) -> None:
        """`parts` are the buffers of a row's parts."""
        self._parts, self._terms, self._envs = parts, terms, envs
        self._last_motion: torch.Tensor | None = None

    def __call__(self, rows: Sequence[int | None]) -> Tensors:
        """Returns the state and the channels of the rows in some slots, as `[rows * envs, ...]`."""
        if rows[0] is None or None in rows:
            raise errors.Error("The env's step has not called its reward manager.")
        slots = slice(rows[0], rows[0] + len(rows))
        start, arrays, pushed, end, *ctrls = (
            rows_in(part, slots, self._envs) for part in self._parts
        )
        was_set = self._differs_from_row_before(start, pushed or arrays)
        if pushed:
            was_set |= (pushed["qpos"] != arrays["qpos"]).any(dim=1)
            arrays |= pushed | {naming.PUSH: pushed["qvel"] - arrays["qvel"]}
        arrays[naming.STATE_WAS_SET] = was_set
        arrays |= {name: start[part] for name, part in naming.AFTER_RESET.items()}
        if ctrls:
            all_steps = [each["ctrl"] for each in (*ctrls, arrays)]
            arrays[naming.CTRL_SUBSTEPS] = torch.stack(all_steps, dim=1)
        # An env that falls in the last step of its episode has not merely run out of steps.
        end["truncated"] = end["truncated"] & ~end["done"]
        return self._terms.as_channels(arrays | end)

    def _differs_from_row_before(self, start: Tensors, end: Tensors) -> "torch.Tensor":
        first, last = (torch.cat([each[name] for name in _MOTION], dim=1) for each in (start, end))
        known = first[: self._envs] if self._last_motion is None else self._last_motion
        self._last_motion = last[-self._envs :]
        return (first != torch.cat([known, last[: -self._envs]])).any(dim=1)

"""Copies the rows of an env.

In `step`, an env runs the physics, computes the terminations and the reward, resets the envs that
are done, applies its events and updates its commands. Its actuators may change their inputs before
each physics step, and its events and commands may move bodies. So a row is copied in several parts.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch  # pyright: ignore[reportMissingImports]

from batchstudio import errors
from batchstudio.history.schema import channels as naming
from batchstudio.probe.recorder import Recorder
from batchstudio.probe.torch_snapshots import Reader, Snapshots, Tensors, copy_all, rows_in
from batchstudio.trainers.managers.channels import Observations
from batchstudio.trainers.managers.models import ModelSource, ModelTracker
from batchstudio.trainers.rsl_rl import RunnerFinder

MOTION = ("qpos", "qvel")


class Sources(NamedTuple):
    """Where an env keeps the parts of a row.

    Attributes:
        trainer: Its name, for messages.
        start: The `MOTION` from which a call of the physics begins.
        inputs: What such a call is given. A row has each as `NAME_substeps`, for all of its calls.
        calls: How many of those a step makes.
        before_reset: What is read once the reward is known. That includes the last call's `inputs`.
        after_events: The `MOTION`, if events may push a robot between the reward and the reset.
        after_step: What keeps its value from before the reset.
        obs_spaces: The space of each group of observations, for all envs.
        models: Each env's model.
        as_channels: Turns the copies into channels. It must not refer to the env.
        rounding: The relative change of the `MOTION` between two steps that is nobody's doing.
    """

    trainer: str
    start: Mapping[str, Reader]
    inputs: Mapping[str, Reader]
    calls: int
    before_reset: Mapping[str, Reader]
    after_events: Mapping[str, Reader]
    after_step: Mapping[str, Reader]
    obs_spaces: Mapping[str, Any]
    models: ModelSource
    as_channels: Callable[[Tensors], Tensors]
    rounding: float = 0.0


class RowCopier:
    """The hooks of one env, and the row that they are making.

    Attributes:
        models: Follows each env's model.
    """

    def __init__(self, env: Any, recorder: Recorder, sources: Sources) -> None:
        """Allocates the ring. Raises `Error` if the rows cannot be recorded."""
        self._envs, self._device, self._trainer = env.num_envs, env.device, sources.trainer
        self._recorder = recorder
        self._own_step = env.step
        self._runner_finder = RunnerFinder(recorder)
        reward = torch.zeros(env.num_envs, device=env.device)
        # What the last step has returned.
        self._outcome = {"reward": reward, "done": reward > 0, "truncated": reward > 0}
        outcome = {
            name: functools.partial(self._outcome.__getitem__, name) for name in self._outcome
        }
        self._obs = Observations(sources.obs_spaces, env.device, recorder.keeps)
        # The parts of a row.
        self._start = self._snapshots(sources.start)
        self._inputs = [self._snapshots(sources.inputs) for _ in range(sources.calls - 1)]
        self._main = self._snapshots(sources.before_reset)
        self._pushed = self._snapshots(sources.after_events)
        self._end = self._snapshots({**sources.after_step, **outcome, **self._obs.readers()})
        self._parts = self._start, self._main, self._pushed, self._end, *self._inputs
        # Between two steps there is no slot, so a call of a manager there changes no row.
        self._slot: int | None = None
        self._missing: set[Snapshots] = set()
        # A subclass of the env may run its physics without `sim.step`.
        self._hides_physics = False
        # The recorder outlives the env, so it must not refer to it.
        buffers = [part.buffers for part in self._parts]
        unpack = _Unpacker(buffers, env.num_envs, sources.as_channels, sources.rounding)
        slots = recorder.begin_blocks(0, unpack)
        for part in self._parts:
            part.allocate(slots)
        self.models = ModelTracker(sources.models, recorder, env.num_envs, slots)

    def step(self, *arguments: object, **options: object) -> tuple[object, ...]:
        faults = self._recorder.faults
        self._runner_finder.before_step()
        self._slot, self._missing = self._recorder.next_slot, set(self._parts)
        if self._hides_physics:
            self.at_physics()
        try:
            result = self._own_step(*arguments, **options)
        except BaseException:
            self._slot = None
            raise
        with faults.contained("record a row"):
            self._obs.newest, reward, terminated, timed_out, _ = result
            self._outcome.update(reward=reward, done=terminated, truncated=timed_out)
            self._copy(self._end, *self._missing & {self._pushed})
        # A row that lacks a part is added too, so that later rows have their true steps.
        row, self._slot = None if self._missing else self._slot, None
        self._recorder.add(row)
        return result

    def at_physics(self, *_: object, **__: object) -> None:
        """Copies the `inputs` of a call of the physics, and for the first, the state and models."""
        if self._slot is None:
            return
        parts = [each for each in self._inputs if each in self._missing][:1]
        with self._recorder.faults.contained("record a row"):
            if self._start not in self._missing:
                self._copy(*parts)
                return
            parts.append(self._start)
            self.models.copy_with([copy for part in parts for copy in part.copies(self._slot)])
            self._missing.difference_update(parts)

    def after_reward(self, *_: object, **__: object) -> None:
        self._hides_physics |= self._start in self._missing
        self._copy(self._main, *self._missing & {self._start, *self._inputs})

    def after_events(self) -> None:
        self._copy(self._pushed)

    def after_reset(self, env_ids: "torch.Tensor | slice | None") -> None:
        """Starts new episodes, unless this is the auto-reset, which the row's `done` shows."""
        if self._slot is None:
            envs = torch.zeros(self._envs, dtype=torch.bool, device=self._device)
            envs[slice(None) if env_ids is None else env_ids] = True
            self._recorder.restart(envs)

    def _copy(self, *parts: Snapshots) -> None:
        if self._slot is not None:
            copy_all(copy for part in parts for copy in part.copies(self._slot))
            self._missing.difference_update(parts)

    def _snapshots(self, readers: Mapping[str, Reader]) -> Snapshots:
        return Snapshots(readers, self._envs, self._lose)

    def _lose(self, channel: str, error: Exception) -> None:
        self._recorder.faults.log_once(
            f"channel {channel}",
            f"batchstudio cannot read {channel} from this version of {self._trainer}, and records "
            f"the rest. {errors.describe(error)}",
        )


class _Unpacker:
    """Turns the copies of consecutive rows into channels."""

    def __init__(
        self,
        parts: Sequence[Tensors],
        envs: int,
        as_channels: Callable[[Tensors], Tensors],
        rounding: float,
    ) -> None:
        """`parts` are the buffers of a row's parts."""
        self._parts, self._envs = parts, envs
        self._as_channels, self._rounding = as_channels, rounding
        self._last_motion: torch.Tensor | None = None

    def __call__(self, rows: Sequence[int | None]) -> Tensors:
        """Returns the state and the channels of the rows in some slots, as `[rows * envs, ...]`."""
        if rows[0] is None or None in rows:
            raise errors.Error("The env's step has not computed its reward in the usual way.")
        slots = slice(rows[0], rows[0] + len(rows))
        start, arrays, pushed, end, *inputs = (
            rows_in(part, slots, self._envs) for part in self._parts
        )
        was_set = self._differs_from_row_before(start, pushed or arrays)
        if pushed:
            was_set |= (pushed["qpos"] != arrays["qpos"]).any(dim=1)
            arrays |= pushed | {naming.PUSH: pushed["qvel"] - arrays["qvel"]}
        arrays[naming.STATE_WAS_SET] = was_set
        arrays |= {name: start[part] for name, part in naming.AFTER_RESET.items()}
        for name in inputs[0] if inputs else ():
            arrays[f"{name}_substeps"] = torch.stack([each[name] for each in (*inputs, arrays)], 1)
        # An env that falls in the last step of its episode has not merely run out of steps.
        end["truncated"] = end["truncated"] & ~end["done"]
        return self._as_channels(arrays | end)

    def _differs_from_row_before(self, start: Tensors, end: Tensors) -> "torch.Tensor":
        first, last = (torch.cat([each[name] for name in MOTION], dim=1) for each in (start, end))
        known = first[: self._envs] if self._last_motion is None else self._last_motion
        self._last_motion = last[-self._envs :]
        before = torch.cat([known, last[: -self._envs]])
        if not self._rounding:
            return (first != before).any(dim=1)
        return ~torch.isclose(first, before, self._rounding, self._rounding).all(dim=1)

"""`Probe`, which a training script uses to record its envs and to let viewers attach."""

import dataclasses
import functools
import importlib.util
import json
import os
import pathlib
import secrets
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import mujoco
import numpy as np
from numpy.typing import ArrayLike

from batchstudio import errors
from batchstudio.analysis.history import History
from batchstudio.history.model import model_files, models
from batchstudio.history.model.model_arrays import Fields
from batchstudio.probe import inputs
from batchstudio.probe.invocation import Invocation
from batchstudio.probe.recorder import Recorder
from batchstudio.probe.settings import LOG_EVERY, LOG_LIMIT, EnvDescription, ProbeOptions, this_rank
from batchstudio.probe.tape import Tape
from batchstudio.trainers import adapter, default_log, rsl_rl
from batchstudio.trainers.launch import (
    FAILURE_REPORT,
    PROBE_REPORT,
    WATCHED,
    Launch,
    ProbeReport,
    announce,
)
from batchstudio.trainers.workarounds import apply_workarounds

if TYPE_CHECKING:
    from mujoco import mjx

    from batchstudio.base.env import ChannelFunction
    from batchstudio.probe.jax_tapes import Tapes


class Probe:
    """Keeps the last seconds of a training loop's envs on the device, for `attach` to show.

    Use it in one of four ways: `record`; `init` with `write`; `init` with `append` and `answer`;
    or `wrap`. It is also a context manager, which closes it.

    Args:
        mj_model: The `MjModel`, or an `MjSpec` or a path.
        name: The name by which `attach` finds the trainer. A rank of a distributed run adds its
            number. If another trainer has the name, it becomes `NAME-2`.
        history: The least number of simulated seconds that the ring keeps. By default it keeps 5,
            or as many as fit in a tenth of the device's memory.
        dt: The seconds per step. By default it is how far the rows' `time` advances, or else the
            model's timestep. `wrap` uses the task's.
        model: The fields in which the envs' models differ, as a dict of `[envs, ...]` arrays by
            their `MjModel` names, or as `(batched mjx model, in_axes)`.
        incidents: A folder. When an env turns unhealthy, its past is saved there.
        when: A further cause of incidents: a condition as text, or `fn(channels) -> bool` for one
            env.
        max_incidents: How many incidents with a bad number are kept, and how many others. The
            newest always has room.
        axis_name: The `pmap` axis that the envs are sharded over. By default it is detected.
        answer_every: The steps between two checks for a viewer. The default is 16. On a CPU it is
            8 for `write` and 1 for `record`, and for mjlab it is up to 32.
        obs: Whether `wrap` and `watch` record the observations. They check them in any case.
        images: Whether to record channels that are images, such as a camera's.
        log: A folder in which to keep the whole run: curves, clips and incidents. If it has a run
            already, that is continued.
        log_every: The steps between two points of the curves. Each has a clip or more.
        log_limit: The most bytes that the run may take.
    """

    def __init__(
        self,
        mj_model: mujoco.MjModel | mujoco.MjSpec | str | pathlib.Path,
        name: str = "trainer",
        history: float | None = None,
        dt: float | None = None,
        *,
        model: "Mapping[str, ArrayLike] | tuple[mjx.Model, Any] | None" = None,
        incidents: str | os.PathLike[str] | None = None,
        when: str | Callable[..., Any] | None = None,
        max_incidents: int = 16,
        axis_name: Hashable = None,
        answer_every: int | None = None,
        obs: bool = True,
        images: bool = False,
        log: str | os.PathLike[str] | None = None,
        log_every: int = LOG_EVERY,
        log_limit: int = LOG_LIMIT,
    ) -> None:
        nominal = model_files.resolve(mj_model)
        description = EnvDescription(nominal, dt, fields=_fields_of(nominal, model))
        options = ProbeOptions(
            name=name,
            history=history,
            incidents=incidents,
            when=when,
            max_incidents=max_incidents,
            answer_every=answer_every,
            obs=bool(obs),
            images=bool(images),
            log=log,
            log_every=log_every,
            log_limit=log_limit,
        )
        launch = Launch.of_this_process()
        # `run` keeps its log with the script's own probe, unless it has a trainer to record itself.
        if launch and log is None and not adapter.awaits_env(launch):
            options = dataclasses.replace(options, **default_log.options_of(launch))
        # This is for batchstudio's own code, not for users' programs.
        self.recorder = Recorder(description, options, announce)
        if options.saves_incidents:
            rsl_rl.save_when_learn_fails(self.recorder)
        if launch:
            _report_to_run(launch, self.recorder, options)
        command, folder = (launch.command, launch.folder) if launch else (sys.orig_argv, None)
        self.recorder.tagger.invocation = Invocation(command, folder).setup
        self._axis_name = axis_name

    @property
    def name(self) -> str:
        """The name that the trainer has got, with any rank or number."""
        return self.recorder.name

    def record(self, data: inputs.Data, **channels: Any) -> None:
        """Adds a row from a Python loop. It waits while a viewer has paused training.

        The first call raises for data that does not fit. Later calls log the problem and go on.

        Args:
            data: An `mjx.Data`, or any object or dict with `qpos` and more of the state as
                `[envs, ...]` arrays of PyTorch, JAX, NumPy or Warp. A dict may also have channels.
            **channels: `reward`, `done`, `truncated`, `command`, or your own. A dict becomes
                several channels.
        """
        self.recorder.record(data, **channels)

    def set_models(
        self,
        fields: Mapping[str, ArrayLike],
        envs: ArrayLike | None = None,
        *,
        tape: Tape | None = None,
    ) -> None:
        """Gives some envs' models new values, from the next row on. It waits for the device.

        Args:
            fields: `[len(envs), ...]` arrays by their `MjModel` names. They are copied.
            envs: Indices into this process's envs, or a mask over them. The default is all.
            tape: With compiled code, the newest tape, which tells which row is next.
        """
        self.recorder.set_models(fields, envs, None if tape is None else self.tapes.next_step(tape))

    def tag(self, **tags: object) -> None:
        """Keeps some values with every clip and incident from now on. None removes a tag.

        `train_step` is the trainer's own count of steps, and `checkpoint` its newest checkpoint.
        `settings` is its config. Give all or a part of that again when a curriculum changes it.
        `policy_obs` names the channels of the observations that the policy reads.
        """
        self.recorder.tag(**tags)

    def log_learner(self, /, **values: ArrayLike) -> None:
        """Adds the statistics of one update to the log's curves, as `learner/NAME`.

        The usual names are `kl`, `action_std`, `value_loss`, `policy_loss`, `entropy` and
        `learning_rate`. An array counts as its mean, and is waited for if it is on a device.
        """
        self.recorder.log_learner(**values)

    def init(self, data: inputs.Data, *, axis_name: Hashable = None, **channels: Any) -> Tape:
        """Returns an empty tape, a pytree for the loop's carry. Give it what `write` will get."""
        return self.tapes.init(data, channels, axis_name)

    def write(
        self, tape: Tape, data: inputs.Data, *, axis_name: Hashable = None, **channels: Any
    ) -> Tape:
        """Returns the tape with one more row, and answers viewers. Call it in compiled code.

        Donate the tape to that code, or the ring is copied at each call.
        """
        return self.tapes.write(tape, data, channels, axis_name)

    def append(
        self, tape: Tape, data: inputs.Data, *, axis_name: Hashable = None, **channels: Any
    ) -> Tape:
        """Returns the tape with one more row, as `write` does, but never waits for Python.

        Viewers, breakpoints and incidents are then served only when you call `answer`.
        """
        return self.tapes.append(tape, data, channels, axis_name)

    def answer(self, tape: Tape, *, axis_name: Hashable = None) -> Tape:
        """Checks the rows that `append` has added, answers viewers, and returns the tape.

        Call it after your scan, in compiled code or in Python. Under `pmap`, call it inside.
        """
        return self.tapes.answer(tape, axis_name)

    def wrap(
        self,
        wrap_env_fn: Callable[..., Any],
        channels: "ChannelFunction | None" = None,
        *,
        obs: bool = True,
    ) -> Callable[..., Any]:
        """Returns a `wrap_env_fn` for Brax that also records the training envs.

        Args:
            wrap_env_fn: The function to extend, such as Playground's `wrap_for_brax_training`.
            channels: `fn(state) -> {name: array}` for one env, recorded beside the rest.
            obs: Whether the observations are recorded. They are checked for NaN in any case.
        """
        if not obs:
            self.recorder.leave_out_obs()
        tapes = self.tapes  # This says so if JAX is missing, which the import would not.
        from batchstudio.trainers import brax

        wrapper = brax.wrap(tapes, wrap_env_fn, channels)
        apply_workarounds()
        return wrapper

    def history(self, tape: Tape | None = None) -> History:
        """Returns the rows that `record` has kept, or a tape's rows, valid until it is donated."""
        return self.recorder.history() if tape is None else self.tapes.history(tape)

    def close(self) -> None:
        """Saves what is pending, and frees the trainer's name. It is also called at exit."""
        self.recorder.close()

    def __enter__(self) -> "Probe":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @functools.cached_property
    def tapes(self) -> "Tapes":
        """The forms for compiled code. It is for batchstudio's own code."""
        if importlib.util.find_spec("jax") is None:
            raise errors.Error("A tape is for a JAX trainer, and JAX is not installed. Use record.")
        from batchstudio.probe.jax_tapes import Tapes

        return Tapes(self.recorder, self._axis_name)


def _fields_of(nominal: mujoco.MjModel, model: object) -> Fields:
    """Returns the randomised fields of the `model=` argument as NumPy arrays."""
    if model is None:
        return {}
    if isinstance(model, Mapping):
        return models.checked_fields(nominal, model)
    try:
        from batchstudio.history.model import jax_models

        pair: Any = model
        return {
            name: np.asarray(values) for name, values in jax_models.batched_fields(*pair).items()
        }
    except Exception as error:
        cause = errors.describe(error).splitlines()[0]
        raise errors.Error(
            f"model= must be a dict of arrays, or (batched mjx model, in_axes). {cause}"
        ) from error


def _report_to_run(launch: Launch, recorder: Recorder, options: ProbeOptions) -> None:
    """Tells `batchstudio run` of a new probe, and later of those of its jobs that keep failing."""
    launch.report(WATCHED)
    recorder.faults.on_repeat = lambda *failure: launch.report(json.dumps(failure), FAILURE_REPORT)
    if not (rank := this_rank()).number:
        place = recorder.name, rank.suffix, recorder.log_path, recorder.next_step
        report = ProbeReport(*place, options.saves_incidents, secrets.token_hex(4))
        launch.report(json.dumps(report), PROBE_REPORT)

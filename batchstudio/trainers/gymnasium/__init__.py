"""The adapters of Gymnasium's MuJoCo envs: alone, in its vector envs, and in Stable-Baselines3's.

`tap` copies the steps of one env, `workers` brings them from other processes, `rows` makes one
batch of them, and `sb3` follows the learner. This file decides which envs are recorded.
"""

import dataclasses
import functools
import gc
import inspect
import re
import traceback
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar, TypeVar

from batchstudio.history.model.model_arrays import Fields
from batchstudio.link.server import names_in_this_process
from batchstudio.probe.settings import EnvDescription
from batchstudio.trainers import hooks, launch
from batchstudio.trainers.adapter import Adapter, Job, Start
from batchstudio.trainers.gymnasium import sb3, tap, workers
from batchstudio.trainers.gymnasium.rows import Batcher

_EVALUATES = re.compile(r"(?i)(^|_)eval(uat[a-z]+)?(_|$)")
_TRAINS = re.compile(r"(?i)train|learn")
_FOR_EVALUATION = re.compile(r"(?i)(^|_)(eval|evaluation|test|val|valid|validation)_?env")

# Five seconds of one env are too few rows for the checks, and for writing the ring cheaply.
_MIN_ROWS, _MAX_STEPS = 8192, 4096

_T = TypeVar("_T")
_TakeRows = Callable[[], list[tap.Row]]

# The envs to which `run` has given a probe through these adapters, by the probe's name.
_started: dict[str, weakref.ref[object]] = {}


class _BaseAdapter(Adapter):
    """What the adapters share. By default, the envs are in this process, as `envs`.

    Attributes:
        step_begins: The method with which a step begins, while no worker is busy.
        step_ends: The method that returns a step's results.
    """

    leaves_log_to_script = True
    step_begins: ClassVar[str] = "step"
    step_ends: ClassVar[str] = "step"

    @classmethod
    def visit(cls, env: Any, function: Callable[..., _T], *given: object) -> list[_T]:
        """Returns `function(each, *given)` for each env of the batch, with its wrappers."""
        return [function(each, *given) for each in env.envs]

    @classmethod
    def is_training(cls, env: Any) -> bool | None:
        """Returns whether an env that begins a step is trained on, or None if it may be later."""
        if any(each() is not None for each in _started.values()):
            return False
        return None if _is_named_for_evaluation(env) else True

    @classmethod
    def describe(cls, env: Any) -> EnvDescription:
        first, *others = cls.visit(env, tap.describe)
        count = 1 + len(others)
        settings = {"num_envs": count, **first.settings}  # pyright: ignore
        steps = min(_MAX_STEPS, _MIN_ROWS >> (count - 1).bit_length())
        return dataclasses.replace(first, settings=settings, min_steps=steps)

    @classmethod
    def patch(cls, module: ModuleType, start: Start) -> None:
        """An env is started in its first step of training. Nothing before shows what it is for."""
        env_class = hooks.member(module, cls.env_class, "env_class")
        own, decided = getattr(env_class, cls.step_begins), weakref.WeakSet[object]()

        def start_if_training(env: object) -> None:
            decided.add(env)
            # The script has a probe of its own, or another adapter has taken its envs.
            if names_in_this_process() - _started.keys():
                return
            if (is_training := cls.is_training(env)) is None:
                decided.discard(env)
            elif is_training and all(cls.visit(env, tap.is_mujoco)) and (recorder := start(env)):
                _started[recorder.name] = weakref.ref(env)
                recorder.at_close(functools.partial(_started.pop, recorder.name))

        @functools.wraps(own)
        def start_and_step(env: object, *arguments: object, **options: object) -> object:
            if env not in decided:
                with launch.reporting_errors():
                    start_if_training(env)
            return own(env, *arguments, **options)

        setattr(env_class, cls.step_begins, start_and_step)

    @classmethod
    def take_over(cls, module: ModuleType, job: Job) -> None:
        cause = (
            "Gymnasium's envs can be recorded, but evaluate and branch do not work with them. Use "
            "`batchstudio run`, and then `explain` or `replay` on its log."
        )
        cls.patch(module, lambda _: job.refuse(cause))

    def attach(self) -> None:
        self._batcher = Batcher(self.recorder)
        self._take_rows = self._tap_envs(tap.followed_fields(self.recorder.description.model))
        self._hook_steps()
        self.after(self.env, "close", self._close)

    def _tap_envs(self, nominal: Fields) -> _TakeRows:
        self._taps: list[tap.Tap] = []
        for each in self.visit(self.env, lambda env: env):
            self._taps.append(tap.Tap(each, nominal))
            hooks.undo_at_close(self.recorder, self._taps[-1].undo)
        return lambda: [*map(tap.Tap.take, self._taps)]

    def _hook_steps(self) -> None:
        recorder, envs = self.recorder, getattr(self.env, "num_envs", 1)
        first = recorder.next_step
        recorder.follow(lambda step: (step + 1 - first) * envs)
        own = getattr(self.env, self.step_ends)

        def step(*arguments: object, **options: object) -> object:
            result = own(*arguments, **options)
            # This is `after`, without the cost of entering `contained` in every step.
            try:
                self._add_row()
            except Exception:
                with recorder.faults.contained("record a row"):
                    raise
            return result

        self.replace(self.env, self.step_ends, step)

    def _add_row(self) -> None:
        self._batcher.add(self._take_rows())

    def _close(self, *_: object, **__: object) -> None:
        # The garbage collector closes a vector env too, on any thread, and closing waits for ours.
        if not gc.is_finalized(self.env):
            self.recorder.close()


class SingleEnvAdapter(_BaseAdapter):
    """Records one env for `watch`. `run` cannot tell what a single env is for, and leaves it."""

    env_class = "MujocoEnv"
    keeps_wrappers = True

    @classmethod
    def visit(cls, env: Any, function: Callable[..., _T], *given: object) -> list[_T]:
        return [function(env, *given)]

    @classmethod
    def patch(cls, module: ModuleType, start: Start) -> None:
        pass


class SyncAdapter(_BaseAdapter):
    """Records Gymnasium's `SyncVectorEnv`."""

    env_class = "SyncVectorEnv"

    def _hook_steps(self) -> None:
        super()._hook_steps()
        own = self.env.step

        def step(*arguments: object, **options: object) -> object:
            # Under `run`, the first step had begun before there was a hook on it.
            if self._taps[0].row is not None:
                with self.recorder.faults.contained("record a row"):
                    self._add_row()
            return own(*arguments, **options)

        self.replace(self.env, "step", step)


class AsyncAdapter(_BaseAdapter):
    """Records Gymnasium's `AsyncVectorEnv`."""

    env_class = "AsyncVectorEnv"
    step_begins, step_ends = "step_async", "step_wait"

    @classmethod
    def visit(cls, env: Any, function: Callable[..., _T], *given: object) -> list[_T]:
        return workers.visit(env, env.call, function, *given)

    def _tap_envs(self, nominal: Fields) -> _TakeRows:
        inbox = workers.inbox_of(self.env, workers.receive_from_async)
        self.visit(self.env, workers.send_rows, nominal, ["step", "reset"])
        return inbox.copy


class DummyVecAdapter(_BaseAdapter):
    """Records Stable-Baselines3's `DummyVecEnv`, in which it also puts an env that is no vector."""

    env_class = "DummyVecEnv"
    step_begins, step_ends = "step_async", "step_wait"

    @classmethod
    def is_training(cls, env: Any) -> bool | None:
        return None if sb3.rollout_of(env) is None else True

    def _hook_steps(self) -> None:
        super()._hook_steps()
        self._follower = sb3.AlgorithmFollower(self.recorder)
        self.after(self.env, "reset", self._follower.after_reset)

    def _add_row(self) -> None:
        if self._follower.keeps_step(self.env):
            self._batcher.add(self._take_rows())
        else:
            self._batcher.skip(self._take_rows())


class SubprocVecAdapter(DummyVecAdapter):
    """Records Stable-Baselines3's `SubprocVecEnv`."""

    env_class = "SubprocVecEnv"

    @classmethod
    def visit(cls, env: Any, function: Callable[..., _T], *given: object) -> list[_T]:
        return workers.visit(env, env.env_method, function, *given)

    def _tap_envs(self, nominal: Fields) -> _TakeRows:
        inbox = workers.inbox_of(self.env, workers.receive_from_subproc)
        self.visit(self.env, workers.send_rows, nominal, ["step"])
        return inbox.copy


def _is_named_for_evaluation(env: object) -> bool:
    """Returns whether a function that is stepping an env, or a variable that holds it, says so."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals is globals():
            continue
        variables = dict(frame.f_locals)
        variables |= getattr(variables.get("self"), "__dict__", {})
        for name, value in variables.items():
            if _FOR_EVALUATION.search(str(name)) and getattr(value, "unwrapped", None) is env:
                return True
        if _TRAINS.search(frame.f_code.co_name):
            return False
        if _EVALUATES.search(frame.f_code.co_name):
            return True
    return False

"""Records the training envs of a Brax trainer, inside its auto-reset wrapper."""

import contextlib
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import jax
import jax.numpy as jnp

from batchstudio.probe.jax_tapes import Tapes, check_callbacks
from batchstudio.probe.trainers import brax_progress
from batchstudio.probe.trainers.brax_envs import CapturedEnv, Wrapper, layers

if TYPE_CHECKING:
    from batchstudio.base.env import ChannelFunction, Env

_TAPE_KEY = "batchstudio_tape"
_EVALUATOR_MODULE = "brax.training.acting"

Guard = Callable[[], contextlib.AbstractContextManager[object]]


class _BraxState(Protocol):
    """The members of a Playground `State` that are needed to carry a tape in it."""

    info: dict[str, Any]

    def replace(self, *, info: dict[str, Any]) -> "_BraxState": ...


def wrap(
    tapes: Tapes,
    wrap_env: Callable[..., Any],
    channels: "ChannelFunction | None",
    guard: Guard = contextlib.nullcontext,
) -> Callable[..., Wrapper]:
    """Returns a version of `wrap_env` that also records the training envs.

    If those cannot be recorded, the error is raised inside `guard()`, which may contain it.
    """
    check_callbacks()
    chooser = _Chooser(tapes)

    def wrap_and_record(*arguments: object, **options: object) -> Wrapper:
        return _Recorded(wrap_env(*arguments, **options), channels, tapes, chooser, guard)

    return wrap_and_record


class _Chooser:
    """Decides which of the envs that one `wrap_env_fn` has wrapped are the training envs.

    Brax wraps its training envs and its evaluation envs with the same arguments, so this looks at
    who resets them. Outside Brax, the envs that are reset first are taken.
    """

    def __init__(self, tapes: Tapes) -> None:
        self._tapes = tapes
        self._recorder = tapes.recorder
        self._chosen: _Recorded | None = None

    def records(self, env: "_Recorded", num_envs: int) -> bool:
        """Returns whether to record some envs. Call it while they are being reset."""
        callers = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)}
        if _EVALUATOR_MODULE in callers:
            return False
        in_brax = any(str(name).startswith(brax_progress.TRAINER_MODULES) for name in callers)
        if self._chosen not in (None, env) and not in_brax:
            return False
        plan = self._recorder.plan
        if plan is not None and plan.envs != num_envs:
            self._recorder.faults.log_once(
                "another batch",
                f"The probe has recorded {plan.envs} envs on each device, so it leaves out this "
                f"batch of {num_envs}. To record that too, make another Probe.",
            )
            return False
        if env is not self._chosen:
            brax_progress.follow(self._tapes)
        self._chosen = env
        return True


class _Recorded(Wrapper):
    """The outermost wrapper. It keeps the tape in `info`, and hides it from the inner wrappers."""

    def __init__(
        self,
        env: "Env",
        channels: "ChannelFunction | None",
        tapes: Tapes,
        chooser: _Chooser,
        guard: Guard,
    ) -> None:
        super().__init__(env)
        self._captured = CapturedEnv(env, channels)
        self._tapes = tapes
        self._chooser = chooser
        self._guard = guard
        # A script that has a probe of its own can be started by `batchstudio run` too.
        self._key = _TAPE_KEY + "_" * sum(isinstance(each, _Recorded) for each in layers(env))

    def reset(self, rng: jax.Array) -> _BraxState:
        state = self.env.reset(rng)
        if not self._chooser.records(self, state.done.shape[0] if state.done.shape else 0):
            return state
        with self._guard():
            self._captured.describe_to(self._tapes.recorder)
            action = jnp.zeros((*state.done.shape, self.env.action_size))
            tape = self._tapes.init(*self._captured.row(state, action))
            state = state.replace(info=state.info | {self._key: tape})
        return state

    def step(self, state: Any, action: jax.Array) -> _BraxState:
        info = dict(state.info)
        tape = info.pop(self._key, None)
        state, data, channels = self._captured.step(state.replace(info=info), action)
        if tape is None:
            return state
        return state.replace(info=state.info | {self._key: self._tapes.write(tape, data, channels)})

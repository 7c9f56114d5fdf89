"""Records the training envs of a Brax trainer, inside its auto-reset wrapper."""

import functools
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from batchstudio import errors
from batchstudio.history.model import jax_models, playground_internals
from batchstudio.history.ring import jax_channels
from batchstudio.history.schema import channels as naming
from batchstudio.probe.jax_tapes import Tapes, check_callbacks
from batchstudio.probe.recorder import Recorder

if TYPE_CHECKING:
    from batchstudio.steppers.env import ChannelFunction, Env, State

_TAPE_KEY = "batchstudio_tape"
_TRAINER_MODULES = "brax.training.agents."
_EVALUATOR_MODULE = "brax.training.acting"


class _BraxState(Protocol):
    """The members of a Playground `State` that are needed to carry a tape in it."""

    info: dict[str, Any]

    def replace(self, *, info: dict[str, Any]) -> "_BraxState": ...


def wrap(
    tapes: Tapes, wrap_env: Callable[..., Any], channels: "ChannelFunction | None"
) -> Callable[..., Any]:
    """Returns a version of `wrap_env` that also records the training envs."""
    check_callbacks()
    chooser = _Chooser(tapes.recorder)

    def wrap_and_record(env: "Env", *arguments: Any, **options: Any) -> Any:
        wrapped = wrap_env(env, *arguments, **options)
        chain = [wrapped]
        while "env" in vars(chain[-1]) and chain[-1] is not env:
            chain.append(chain[-1].env)
        attributes = {name: value for layer in chain for name, value in vars(layer).items()}
        task = _Task(env, attributes)
        resetters = [layer for layer in chain if "AutoReset" in type(layer).__name__]
        if not resetters:
            capture = _RowCapture(wrapped, channels)
            return _Recorded(capture, capture, task, tapes, chooser)
        innermost = resetters[-1]
        capture = _RowCapture(innermost.env, channels)
        innermost.env = capture
        return _Recorded(wrapped, capture, task, tapes, chooser)

    return wrap_and_record


class _Task(NamedTuple):
    """A task, and the attributes of all the wrappers around it."""

    env: "Env"
    attributes: dict[str, Any]

    def describe_to(self, recorder: Recorder) -> None:
        """Tells the probe the task's name, its seconds per step and its randomised models."""
        env = self.env
        if not hasattr(env, "mjx_model"):
            raise errors.Error(f"wrap is for a Playground task, and {type(env).__name__} is none.")
        fields = {}
        models = playground_internals.randomised_model(self.attributes)
        if models is not None:
            batched, in_axes = models
            with jax.ensure_compile_time_eval():
                fields = jax.device_get(jax_models.batched_fields(batched, in_axes))
            count = len(next(iter(fields.values()), ()))
            if count:
                fields |= jax_models.changed_in_all(env.mjx_model, batched, count, but=fields)
        if recorder.plan is None:
            playground_internals.remember_model_source(env)
            recorder.task = type(getattr(env, "unwrapped", env)).__name__
            recorder.dt = float(env.dt) * self.attributes.get("action_repeat", 1)
        if fields:
            recorder.replace_fields(fields)


class _Chooser:
    """Decides which of the envs that one `wrap_env_fn` has wrapped are the training envs.

    Brax wraps its training envs and its evaluation envs with the same arguments, so this looks at
    who resets them. Outside Brax, the envs that are reset first are taken.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._chosen: _Recorded | None = None

    def records(self, env: "_Recorded", num_envs: int) -> bool:
        """Returns whether to record some envs. Call it while they are being reset."""
        callers = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)}
        if _EVALUATOR_MODULE in callers:
            return False
        in_brax = any(str(name).startswith(_TRAINER_MODULES) for name in callers)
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
        self._chosen = env
        return True


class _Wrapper:
    """Forwards every attribute that it lacks to the env that it wraps."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "env"), name)


class _RowCapture(_Wrapper):
    """Captures each step's row during tracing, before the auto-reset replaces the pose."""

    def __init__(self, env: "Env", channels: "ChannelFunction | None") -> None:
        super().__init__(env)
        self._channels = channels
        self.captured: list[tuple[State, jax.Array]] = []

    def step(self, state: "State", action: jax.Array) -> "State":
        state = self.env.step(state, action)
        # The wrappers around this one change the state's dicts in place, so it is copied.
        self.captured.append((jax.tree.map(lambda leaf: leaf, state), action))
        return state

    def channels(self, state: "State", action: jax.Array) -> dict[str, Any]:
        found = naming.of_state(state) | {"action": action}
        if self._channels is not None:
            own = functools.partial(jax_channels.users_channels, self._channels, taken=found)
            found |= jax.vmap(own)(state)
        return found


class _Recorded(_Wrapper):
    """The outermost wrapper. It keeps the tape in `info`, and hides it from the inner wrappers."""

    def __init__(
        self,
        env: "Env | _RowCapture",
        capture: _RowCapture,
        task: _Task,
        tapes: Tapes,
        chooser: _Chooser,
    ) -> None:
        super().__init__(env)
        self._capture = capture
        self._task = task
        self._tapes = tapes
        self._chooser = chooser

    def reset(self, rng: jax.Array) -> _BraxState:
        state = self.env.reset(rng)
        if not self._chooser.records(self, state.done.shape[0] if state.done.shape else 0):
            return state
        self._task.describe_to(self._tapes.recorder)
        action = jnp.zeros((*state.done.shape, self.env.action_size))
        tape = self._tapes.init(state.data, self._capture.channels(state, action))
        return state.replace(info=state.info | {_TAPE_KEY: tape})

    def step(self, state: _BraxState, action: jax.Array) -> _BraxState:
        info = dict(state.info)
        tape = info.pop(_TAPE_KEY, None)
        state = self.env.step(state.replace(info=info), action)
        inner_state, inner_action = self._capture.captured.pop()
        if tape is None:
            return state
        channels = self._capture.channels(inner_state, inner_action)
        tape = self._tapes.write(tape, inner_state.data, channels)
        return state.replace(info=state.info | {_TAPE_KEY: tape})

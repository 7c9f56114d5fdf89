"""The adapter of Brax's trainers. It takes rows beneath the wrapper that resets an env.

The task inside the wrappers is a Playground task, or one of Brax's own that steps MJX. Brax steps
it in compiled code, so the rows go to a tape, which travels in the state's `info`.
"""

import contextlib
import dataclasses
import functools
import inspect
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.history.model import jax_models, playground_internals
from batchstudio.history.model.model_arrays import Fields, get_field
from batchstudio.history.schema import channels as naming
from batchstudio.history.schema import jax_channels, labels
from batchstudio.probe.jax_tapes import Tapes, check_callbacks
from batchstudio.probe.settings import EnvDescription
from batchstudio.trainers import brax_training, launch
from batchstudio.trainers.adapter import Adapter, Job, Start
from batchstudio.trainers.workarounds import apply_workarounds

if TYPE_CHECKING:
    from mujoco import mjx

    from batchstudio.base.env import ChannelFunction, Env, State

_TAPE_KEY = "batchstudio_tape"
_EVALUATOR_MODULE = "brax.training.acting"

Channels = dict[str, jax.Array]
Guard = Callable[[], contextlib.AbstractContextManager[object]]


class BraxAdapter(Adapter):
    """Records one call of a trainer's `train`. Its env is that call, whose arguments it changes."""

    @classmethod
    def patch(cls, module: ModuleType, start: Start) -> None:
        train = module.train
        signature = inspect.signature(train)

        @functools.wraps(train)
        def train_and_record(*arguments: object, **options: object) -> object:
            call = signature.bind(*arguments, **options)
            with launch.reporting_errors():
                apply_workarounds()
            recorder = start(call)
            with contextlib.closing(recorder) if recorder else contextlib.nullcontext():
                return train(*call.args, **call.kwargs)

        vars(module)["train"] = train_and_record

    @classmethod
    def take_over(cls, module: ModuleType, job: Job) -> None:
        signature = inspect.signature(module.train)

        @functools.wraps(module.train)
        def drive(*arguments: object, **options: object) -> None:
            from batchstudio.trainers.brax_driver import BraxDriver

            call = signature.bind(*arguments, **options)
            call.apply_defaults()
            job.run(lambda: BraxDriver(module.__name__, call.arguments, job))

        vars(module)["train"] = drive

    @classmethod
    def describe(cls, env: inspect.BoundArguments) -> EnvDescription:
        # The rest is known once Brax has wrapped the task, and is described at the first reset.
        return EnvDescription(_model_of(env.arguments["environment"]))

    def attach(self) -> None:
        from brax.envs.wrappers import training

        tapes, arguments = Tapes(self.recorder, None), self.env.arguments
        if arguments.get("wrap_env", True):
            wrap_env = arguments.get("wrap_env_fn") or training.wrap
            arguments["wrap_env_fn"] = wrap(tapes, wrap_env, None, launch.reporting_errors)
        else:
            env = arguments["environment"]
            arguments["environment"] = wrap(tapes, lambda: env, None, launch.reporting_errors)()


def wrap(
    tapes: Tapes,
    wrap_env: Callable[..., Any],
    channels: "ChannelFunction | None",
    guard: Guard = contextlib.nullcontext,
) -> "Callable[..., _Wrapper]":
    """Returns a version of `wrap_env` that also records the training envs.

    If those cannot be recorded, the error is raised inside `guard()`, which may contain it.
    """
    check_callbacks()
    chooser = _Chooser(tapes)

    @functools.wraps(wrap_env, updated=())
    def wrap_and_record(*arguments: object, **options: object) -> _Wrapper:
        chooser.look_at_train()
        return _Recorded(wrap_env(*arguments, **options), channels, tapes, chooser, guard)

    return wrap_and_record


def description_of(wrapped: "Env") -> EnvDescription:
    """Describes a task in its wrappers: its name, its seconds per step, its randomised models."""
    chain = layers(wrapped)
    # A wrapper of the user's can be what gives a task its model.
    task = next((each for each in chain[::-1] if hasattr(each, "mjx_model")), chain[-1])
    attributes = {name: value for layer in chain for name, value in vars(layer).items()}
    model, is_playground = _model_of(task), hasattr(task, "mjx_model")
    on_device = task.mjx_model if is_playground else task.sys
    with jax.ensure_compile_time_eval():
        dt = float(task.dt)
        fields = {} if is_playground else _edits(model, on_device)
        if randomised := playground_internals.randomised_model(attributes):
            batched, in_axes = randomised
            drawn = jax.device_get(jax_models.batched_fields(batched, in_axes))
            count = len(next(iter(drawn.values()), ()))
            if count:
                fields |= drawn | jax_models.changed_in_all(on_device, batched, count, drawn)
    playground_internals.remember_model_source(task)
    repeat = int(attributes.get("action_repeat", 1))
    name, settings = playground_internals.name_and_settings(task)
    return EnvDescription(model, dt * repeat, name, settings, repeat, labels.of_task(task), fields)


def _model_of(env: Any) -> mujoco.MjModel:
    """Returns a task's `MjModel`. Raises `Error` if the task does not step MJX."""
    if hasattr(env, "mjx_model"):
        return env.mj_model
    if getattr(env, "backend", None) == "mjx":
        return env.sys.mj_model
    raise errors.Error(
        f"{type(getattr(env, 'unwrapped', env)).__name__} is neither a Playground task nor a Brax "
        "env with backend='mjx'."
    )


def _edits(model: mujoco.MjModel, system: "mjx.Model") -> Fields:
    """Returns `[1, ...]` for each field that a Brax env has changed in its `System` alone."""
    edits = {}
    for name, leaf in jax_models.by_name(system).items():
        nominal, value = np.asarray(get_field(model, name)), np.asarray(leaf)
        comparable = nominal.dtype.kind == "f" and nominal.shape == value.shape
        if comparable and not np.array_equal(nominal.astype(value.dtype), value):
            edits[name] = value[None]
    return edits


class _Chooser:
    """Decides which of the envs that one `wrap_env_fn` has wrapped are the training envs.

    Brax wraps its training envs and its evaluation envs with the same arguments, so this looks at
    who resets them. Outside Brax, the envs that are reset first are taken.
    """

    def __init__(self, tapes: Tapes) -> None:
        self._tapes = tapes
        self._recorder = tapes.recorder
        self._chosen: _Recorded | None = None
        self._call: brax_training.TrainCall | None = None

    def look_at_train(self) -> None:
        if self._call is not None:
            self._call.look_again()

    def records(self, env: "_Recorded", state: "State") -> bool:
        """Returns whether to record some envs. Call it while they are being reset."""
        self.look_at_train()
        num_envs = state.done.shape[0] if state.done.shape else 0
        callers = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)}
        if _EVALUATOR_MODULE in callers:
            return False
        train = brax_training.train_frame()
        if self._chosen not in (None, env) and train is None:
            return False
        plan = self._recorder.plan
        if plan is not None and plan.envs != num_envs:
            self._recorder.faults.log_once(
                "another batch",
                f"The probe has recorded {plan.envs} envs on each device, so it leaves out this "
                f"batch of {num_envs}. To record that too, make another Probe.",
            )
            return False
        if env is not self._chosen and train is not None:
            with self._recorder.faults.contained("follow Brax's train"):
                obs = list(jax_channels.observations(state.obs))
                self._call = brax_training.TrainCall(self._tapes, train, obs)
                # A script may train in stages, each with another config of its task.
                self._recorder.tag(
                    settings=playground_internals.name_and_settings(layers(env.env)[-1])[1]
                )
        self._chosen = env
        return True


class _Wrapper:
    """Forwards every attribute that it lacks to the env that it wraps."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "env"), name)


class _BraxState(Protocol):
    """The members of a Playground `State` that are needed to carry a tape in it."""

    info: dict[str, Any]

    def replace(self, *, info: dict[str, Any]) -> "_BraxState": ...


class _Recorded(_Wrapper):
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
        if not self._chooser.records(self, state):
            return state
        with self._guard():
            recorder = self._tapes.recorder
            # The user may have given `Probe` another model to show than the task's own.
            model = recorder.description.model
            recorder.describe(dataclasses.replace(description_of(self.env), model=model))
            action = jnp.zeros((*state.done.shape, self.env.action_size))
            tape = self._tapes.init(*self._captured.row(state, action, state))
            state = state.replace(info=state.info | {self._key: tape})
        return state

    def step(self, state: Any, action: jax.Array) -> _BraxState:
        info = dict(state.info)
        tape = info.pop(self._key, None)
        state, data, channels = self._captured.step(state.replace(info=info), action)
        if tape is None:
            return state
        self._chooser.look_at_train()
        return state.replace(info=state.info | {self._key: self._tapes.write(tape, data, channels)})


def layers(wrapped: "Env") -> list[Any]:
    """Returns the wrappers of a task, the outermost first, and then the task."""
    chain: list[Any] = [wrapped]
    while "env" in vars(chain[-1]):
        chain.append(chain[-1].env)
    return chain


class _Capture(_Wrapper):
    """Keeps a step's state during tracing, before the auto-reset replaces the pose.

    Attributes:
        captured: Each step's new state, action and old state. It is None while nobody wants them.
    """

    captured: "list[tuple[State, jax.Array, State]] | None" = None

    def step(self, state: "State", action: jax.Array) -> "State":
        old, state = state, self.env.step(state, action)
        if self.captured is not None:
            # The wrappers around this one change the state's dicts in place, so it is copied.
            self.captured.append((jax.tree.map(lambda leaf: leaf, state), action, old))
        return state


class CapturedEnv:
    """A task in its wrappers, whose `step` also returns the row."""

    def __init__(self, wrapped: "Env", channels: "ChannelFunction | None" = None) -> None:
        """Puts one more wrapper among those of `wrapped`. It only passes steps on."""
        chain = layers(wrapped)
        self._channels = channels
        resetters = [layer for layer in chain if "AutoReset" in type(layer).__name__]
        if resetters:
            self._outermost = wrapped
            self._capture = resetters[-1].env = _Capture(resetters[-1].env)
        else:
            self._outermost = self._capture = _Capture(wrapped)

    def step(self, state: "State", action: jax.Array) -> tuple["State", "mjx.Data", Channels]:
        """Returns the next state, and then the data and the channels of the step's row."""
        captured = self._capture.captured = []
        try:
            state = self._outermost.step(state, action)
        finally:
            self._capture.captured = None
        return state, *self.row(*captured[-1])

    def row(self, state: "State", action: jax.Array, old: "State") -> tuple["mjx.Data", Channels]:
        """Returns the data and the channels of the step that has led from `old` to `state`."""
        found = naming.of_state(state) | {"action": action}
        for name, part in naming.AFTER_RESET.items():
            found[name] = getattr(data_of(old), part)
        if self._channels is not None:
            own = functools.partial(jax_channels.users_channels, self._channels, taken=found)
            found |= jax.vmap(own)(state)
        for name, leaf in jax_channels.observations(state.obs).items():
            if np.shape(leaf)[:1] == np.shape(action)[:1]:
                found[naming.OFFERED + name] = leaf
        return data_of(state), found


def data_of(state: "State") -> "mjx.Data":
    return getattr(state, "data" if hasattr(state, "data") else "pipeline_state")

"""Copies the steps of one `MujocoEnv`, in the process that steps it, which may be a worker.

The state, the action, the observation and the reward are those of the env itself, beneath its
wrappers. Only the outermost wrapper knows where a step and an episode end.

A whole step of training can take half a millisecond, so a row is one string of bytes. NumPy reads
many of them at once.
"""

import copy
import functools
import inspect
import numbers
import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.history.model.model_arrays import Fields, get_field
from batchstudio.history.schema import autoreset, state
from batchstudio.history.schema import channels as naming
from batchstudio.history.schema.json_text import Json
from batchstudio.probe import configs
from batchstudio.probe.settings import EnvDescription
from batchstudio.trainers.hooks import Hook

REPEATS = "repeats"
"""The part of a row that counts the env's own steps in it."""

_TAIL = {
    "time": "d",
    "reward": "d",
    "done": "?",
    "truncated": "?",
    naming.STATE_WAS_SET: "?",
    "episode_step": "i",
    REPEATS: "i",
}
_pack_tail = struct.Struct("=" + "".join(_TAIL.values())).pack
# The model is compared in an episode's first step, and then once in this many.
_MODEL_EVERY = 32
_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
_TERM = re.compile(r"rew(?:ard)?s?[_/](.+)|(.+)_rew(?:ard)?|.+_(?:cost|penalty|bonus)|cost_.+")
_TOTALS = ("total", "sum", "step", "raw", "episode", "cumulative", "total_cost")
_FOLLOWED = ("body_", "jnt_", "dof_", "geom_", "site_", "pair_", "eq_", "tendon_", "actuator_")
_OPTIONS = ("opt.gravity", "opt.wind")


class Form(NamedTuple):
    """What an env's first step has shown.

    Attributes:
        record: The layout of a row's bytes.
        keys: The keys of the numbers in its `info`.
        seconds: The simulated time of one of the env's own steps.
    """

    record: np.dtype
    keys: list[str]
    seconds: float


class News(NamedTuple):
    """What only a few rows come with.

    Attributes:
        form: It comes with the first row.
        fields: The fields of the model that are new in this row.
        was_cut_short: Whether the episode before this row was reset without being done.
        problem: Why there are no more rows.
    """

    form: Form | None = None
    fields: Fields | None = None
    was_cut_short: bool = False
    problem: str = ""


Row = tuple[bytes, bytes, News | None]
"""One env's step: its bytes, those of its `info`'s numbers, and any news."""


def is_mujoco(env: Any) -> bool:
    bases = type(getattr(env, "unwrapped", env)).__mro__
    return any(b.__name__ == "MujocoEnv" and b.__module__.startswith("gymnasium.") for b in bases)


def layers(env: Any) -> Iterator[Any]:
    """Yields an env's wrappers from the outside in, and then the env."""
    yield env
    if env is not env.unwrapped:
        yield from layers(env.env)


def arguments_of(owner: object) -> dict[str, Json]:
    """Returns the arguments of an object's constructor, as far as it has kept them by name."""
    kept = {name.removeprefix("_"): value for name, value in vars(owner).items()} | vars(owner)
    names = inspect.signature(type(owner).__init__).parameters.keys() - {"env", "venv"}
    return configs.flattened({name: kept[name] for name in sorted(names & kept.keys())})


def describe(env: Any) -> EnvDescription:
    if not is_mujoco(env):
        raise errors.Error(
            f"{type(env.unwrapped).__name__} is not a MujocoEnv of Gymnasium. If it steps MuJoCo "
            "in another way, use Probe.record, or write a batchstudio.Adapter."
        )
    *wrappers, core = layers(env)
    settings: dict[str, object] = {"wrappers": [type(each).__name__ for each in wrappers]}
    settings |= {type(each).__name__: arguments_of(each) for each in wrappers}
    settings["env"] = configs.flattened(core.spec.kwargs if core.spec else {}) | arguments_of(core)
    task = core.spec.id if core.spec else type(core).__name__
    settings = {name: value for name, value in settings.items() if value}
    # The env's own model may be randomised later.
    return EnvDescription(copy.copy(core.model), float(core.dt), task, settings)


@functools.cache
def term_name(key: str) -> str:
    """Returns the name of the reward's term that a key of `info` stands for, or ""."""
    match = _TERM.fullmatch(key)
    name = (match[1] or match[2] or key) if match else ""
    return "" if name in _TOTALS else name


def followed_fields(model: mujoco.MjModel) -> Fields:
    """Returns the arrays of a model that a wrapper may randomise. They are not copies."""
    names = [name for name in dir(model) if name.startswith(_FOLLOWED)]
    found = {name: get_field(model, name) for name in (*names, "qpos0", "qpos_spring", *_OPTIONS)}
    return {
        name: array
        for name, array in found.items()
        if isinstance(array, np.ndarray) and array.size and array.dtype.kind == "f"
    }


class Tap:
    """The hooks on one env and on its outermost wrapper. They never raise an error of their own.

    Attributes:
        row: The row of the newest step, until it is taken.
    """

    def __init__(self, env: Any, nominal: Fields) -> None:
        """Takes the `followed_fields` of the batch's model."""
        self.row: Row | None = None
        self._core = core = env.unwrapped
        self._model: Any = None
        self._data: Any = None
        self._known = {name: array.tobytes() for name, array in nominal.items()}
        self._known_model = b""
        self._bind()
        self._news: News | None = None
        self._problem = ""
        self._action_type: np.dtype | None = None
        self._keys: list[str] | None = None
        self._state = self._first_motion = self._action = self._obs = self._metrics = b""
        self._obs_after_reset = b""
        # It begins with the `qpos` and the `qvel` that the physics has left.
        self._seen = b""
        self._time = self._reward = 0.0
        # The episode's steps so far, and the `episode_step` of the last row if it was not done.
        self._steps = self._unfinished = 0
        # The env's own steps in the wrapper's step, or -1 between two of those.
        self._repeats = -1
        self._was_set = self._has_simulated = False
        self._core_step, self._core_reset = core.step, core.reset
        self._hooks = [Hook(core, "step", self._step_core), Hook(core, "reset", self._reset_core)]
        # A user's env may push or move a body inside its step. Gymnasium's own do not.
        if not type(core).__module__.startswith("gymnasium."):
            self._own_simulate = core.do_simulation
            self._hooks.append(Hook(core, "do_simulation", self._simulate))
        self._own_step = env.step
        self._hooks.append(Hook(env, "step", self._step))

    def undo(self) -> None:
        for hook in reversed(self._hooks):
            hook.undo()

    def take(self) -> Row:
        """Returns the row of the newest step, or else that of a step which has only reset."""
        row, self.row = self.row, None
        if not self._problem:
            try:
                return row or self._row_of_reset()
            except Exception as error:
                self._problem = errors.cause_of(error)
        return b"", b"", News(problem=self._problem)

    # The next two methods run in every step, where each call of a function counts.

    def _step(self, action: object) -> tuple[Any, ...]:
        self._repeats, step = 0, self._steps + 1
        result = self._own_step(action)
        repeats, self._repeats = self._repeats, -1
        if repeats > 0:
            try:
                _, _, terminated, truncated, _ = result
                done = terminated or truncated
                if step <= self._unfinished:
                    self._tell(was_cut_short=True)
                self._unfinished = 0 if done else step
                # An env that falls in the last step of its episode has not merely run out of steps.
                ending = done, truncated and not terminated
                tail = _pack_tail(self._time, self._reward, *ending, self._was_set, step, repeats)
                parts = self._state, self._first_motion, self._action, self._obs, tail
                self.row = b"".join(parts), self._metrics, self._news
                self._news, self._was_set = None, False
            except Exception as error:
                self._problem = errors.cause_of(error)
        return result

    def _step_core(self, action: Any) -> tuple[Any, ...]:
        repeats = self._repeats
        if repeats < 0:
            return self._step_while_resetting(action)
        began = 0.0
        try:
            if not repeats:
                if not self._steps % _MODEL_EVERY:
                    began = self._follow_model()
                self._steps += 1
                is_plain = type(action) is np.ndarray and action.dtype is self._action_type
                self._action = action.tobytes() if is_plain else self._action_bytes(action)
            if not self._seen.startswith(b"".join(self._motion_views)):
                self._was_set = True
        except Exception as error:
            self._problem = errors.cause_of(error)
        result = self._core_step(action)
        self._repeats = repeats + 1
        try:
            obs, reward, _, _, info = result
            if self._keys is None:
                self._begin(action, obs, info, began)
            if self._has_simulated:
                self._has_simulated = False
                self._was_set |= not self._seen.startswith(b"".join(self._motion_views))
            self._state = self._seen = b"".join(self._state_views)
            self._time = self._data.time
            is_plain = type(obs) is np.ndarray and obs.dtype is _DOUBLE
            self._obs = obs.tobytes() if is_plain else _as_bytes(obs)
            metrics = self._pack_metrics(*map(info.get, self._keys or (), self._zeros))
            if repeats:
                self._reward, self._metrics = self._reward + float(reward), self._added(metrics)
            else:
                self._reward, self._metrics = float(reward), metrics
        except Exception as error:
            self._problem = errors.cause_of(error)
        return result

    def _step_while_resetting(self, action: object) -> tuple[Any, ...]:
        """A wrapper may take some steps as a part of its reset. They are no rows."""
        return self._keep_obs(self._core_step(action))

    def _reset_core(self, *arguments: object, **options: object) -> tuple[Any, ...]:
        self._steps = 0
        return self._keep_obs(self._core_reset(*arguments, **options))

    def _keep_obs(self, result: tuple[Any, ...]) -> tuple[Any, ...]:
        try:
            self._obs_after_reset = _as_bytes(result[0])
        except Exception as error:
            self._problem = errors.cause_of(error)
        return result

    def _simulate(self, *arguments: object, **options: object) -> object:
        self._was_set |= not self._seen.startswith(b"".join(self._motion_views))
        result = self._own_simulate(*arguments, **options)
        self._seen, self._has_simulated = b"".join(self._motion_views), self._repeats >= 0
        return result

    def _action_bytes(self, action: Any) -> bytes:
        """Most policies act in single precision. If the first action does, all are kept in it."""
        if self._keys is None and getattr(action, "dtype", None) is _SINGLE:
            self._action_type = _SINGLE
        return (
            np.asarray(action, _SINGLE).tobytes()
            if self._action_type is _SINGLE
            else _as_bytes(action)
        )

    def _tell(self, **news: Any) -> None:
        self._news = (self._news or News())._replace(**news)

    def _bind(self) -> None:
        """Keeps views of the env's arrays, which are quicker to copy than to look up."""
        if self._core.data is self._data and self._core.model is self._model:
            return
        self._model, self._data = model, data = self._core.model, self._core.data
        self._fields = followed_fields(model)
        sizes = {name: array.nbytes for name, array in self._fields.items()}
        if sizes != {name: len(each) for name, each in self._known.items()}:
            raise errors.Error(
                "The envs' models differ in their bodies, joints or geoms. A batch needs one "
                "model, of which only the numbers differ."
            )
        self._model_views = [array.data for array in self._fields.values()]
        parts = {name: getattr(data, name) for name in state.OWN_PARTS if name != "time"}
        self._parts = {name: array for name, array in parts.items() if array.size}
        # The counters alternate with other numbers. It is quicker to copy them all.
        counters = data.warning.number
        span = (2 * len(counters) - 1,), (counters.itemsize,)
        self._parts[autoreset.WARNING] = np.lib.stride_tricks.as_strided(counters, *span)
        self._state_views = [array.data for array in self._parts.values()]
        self._motion_views = self._state_views[:2]

    def _follow_model(self) -> float:
        """Looks for changes of the model, and keeps an episode's first state. Returns the time."""
        self._bind()
        if not self._steps:
            self._first_motion = b"".join(self._motion_views)
        if (model := b"".join(self._model_views)) != self._known_model:
            now = {name: array.tobytes() for name, array in self._fields.items()}
            new = [name for name in now if now[name] != self._known[name]]
            self._known, self._known_model = now, model
            self._tell(fields={name: self._fields[name].copy() for name in new})
        return self._data.time

    def _begin(self, action: object, obs: object, info: Mapping[Any, object], began: float) -> None:
        numeric = (key for key, value in info.items() if isinstance(value, numbers.Real | np.bool_))
        self._keys = keys = [key for key in numeric if isinstance(key, str)]
        self._pack_metrics, self._zeros = struct.Struct(f"={len(keys)}d").pack, [0.0] * len(keys)
        self._is_term = np.array([bool(term_name(key)) for key in keys], bool)
        arrays = dict(self._parts)
        arrays |= {name: self._parts[part] for name, part in naming.AFTER_RESET.items()}
        arrays |= dict([*_arrays("action", action), *_arrays(naming.OFFERED + "obs", obs)])
        if self._action_type is not None:
            arrays["action"] = arrays["action"].astype(self._action_type)
        formats = [(name, array.dtype, array.shape) for name, array in arrays.items()]
        record = np.dtype(formats + [(name, kind, ()) for name, kind in _TAIL.items()])
        self._tell(form=Form(record, keys, self._data.time - began))

    def _added(self, metrics: bytes) -> bytes:
        """Returns the numbers of a repeated step's `info`, with the sums of the reward's terms."""
        new, old = np.frombuffer(metrics), np.frombuffer(self._metrics)
        with np.errstate(all="ignore"):
            return np.where(self._is_term, old + new, new).tobytes()

    def _row_of_reset(self) -> Row:
        """Like row 0 of a `Simulation`, it has an `episode_step` of 0, no action and no reward."""
        self._bind()
        self._state = self._seen = b"".join(self._state_views)
        motion, action = b"".join(self._motion_views), bytes(len(self._action))
        tail = _pack_tail(self._data.time, 0.0, False, False, True, 0, 0)
        parts = self._state, motion, action, self._obs_after_reset, tail
        return b"".join(parts), bytes(len(self._metrics)), None


def _arrays(name: str, value: object) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the arrays of an action or an observation, by the names of their channels."""
    if isinstance(value, dict):
        for key in sorted(value):
            yield from _arrays(f"{name}/{key}", value[key])
    else:
        yield name, _array(value)


def _array(value: object) -> np.ndarray:
    # Floats may follow a first action of whole zeros. Only an image keeps its type.
    return np.asarray(value, None if getattr(value, "dtype", None) == np.uint8 else float)


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, dict):
        return b"".join(array.tobytes() for _, array in _arrays("", value))
    return _array(value).tobytes()

"""Copies the steps of one `MujocoEnv`, in the process that steps it, which may be a worker.

The state, the action, the observation and the reward are those of the env itself, beneath its
wrappers. Only the outermost wrapper knows where a step and an episode end.

A whole step of training can take half a millisecond, so a row is one string of bytes. NumPy reads
many of them at once.
"""

import functools
import inspect
import numbers
import re
import struct
from collections.abc import Callable, Iterator, Mapping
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

_SCALARS = {
    "reward": "d",
    "done": "?",
    "truncated": "?",
    naming.STATE_WAS_SET: "?",
    "episode_step": "i",
    REPEATS: "i",
}
_pack_scalars = struct.Struct("=" + "".join(_SCALARS.values())).pack
_pack_time = struct.Struct("=d").pack
_TERM = re.compile(r"rew(?:ard)?s?[_/](.+)|(.+)_rew(?:ard)?|.+_(?:cost|penalty|bonus)|cost_.+")
_TOTALS = ("total", "sum", "step", "raw", "episode", "cumulative", "total_cost")
_FOLLOWED = ("body_", "jnt_", "dof_", "geom_", "site_", "pair_", "eq_", "tendon_", "actuator_")
_OPTIONS = ("opt.gravity", "opt.wind")


class News(NamedTuple):
    """What only a few rows come with.

    Attributes:
        record: The layout of the rows' bytes, with the first row.
        seconds: The simulated time that the first row has taken.
        fields: The fields of the model that are new in this row.
        was_cut_short: Whether the episode before this row was reset without being done.
        problem: Why there are no more rows.
    """

    record: np.dtype | None = None
    seconds: float = 0.0
    fields: Fields | None = None
    was_cut_short: bool = False
    problem: str = ""


Row = tuple[bytes, dict[str, float], News | None]
"""One env's step: its bytes, the numbers of its `info`, and any news."""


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
    return EnvDescription(core.model, float(core.dt), task, settings)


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
    """The hooks on one env and on its outermost wrapper. They never raise an error of their own."""

    def __init__(self, env: Any, nominal: Fields) -> None:
        """Takes the `followed_fields` of the batch's model."""
        self._core = core = env.unwrapped
        self._model: Any = None
        self._data: Any = None
        self._record = self._row = self._news = None
        self._known = {name: array.tobytes() for name, array in nominal.items()}
        self._known_model = b""
        self._bind()
        self._keys: list[str] = []
        self._motion = self._first_motion = self._state = self._action = self._obs = b""
        self._newest_obs = b""
        self._metrics: dict[str, float] = {}
        self._reward = self._began = self._ended = 0.0
        # The steps of the episode so far, and the `episode_step` of this row and of the last.
        self._steps = self._episode_step = self._last_step = self._repeats = 0
        self._is_stepping = self._is_done = self._was_set = self._has_simulated = False
        self._problem = ""
        self._core_step, self._core_reset = core.step, core.reset
        self._own_simulate = core.do_simulation
        self._hooks = [
            Hook(core, "step", self._step_core),
            Hook(core, "reset", self._reset_core),
            Hook(core, "do_simulation", self._simulate),
        ]
        self._own_step = env.step
        self._hooks.append(Hook(env, "step", self._step))

    def undo(self) -> None:
        for hook in reversed(self._hooks):
            hook.undo()

    @property
    def has_stepped(self) -> bool:
        """Whether a step has ended since the last `take`."""
        return self._row is not None

    def take(self) -> Row:
        """Returns the row of the newest step, or else that of a step which has only reset."""
        row, self._row = self._row, None
        return row or self._guarded(self._row_of_reset) or self._row_of_problem()

    def _step(self, action: object) -> tuple[Any, ...]:
        self._repeats, self._reward = 0, 0.0
        self._episode_step = self._steps + 1
        self._is_stepping = True
        result = self._own_step(action)
        self._is_stepping = False
        if self._repeats:
            self._row = self._guarded(self._finish, result) or self._row_of_problem()
        return result

    def _step_core(self, action: object) -> tuple[Any, ...]:
        if not self._is_stepping:
            # A wrapper may take some steps as a part of its reset.
            result = self._core_step(action)
            self._was_set = True
            self._guarded(self._after_reset, result)
            return result
        self._guarded(self._before_core, action)
        result = self._core_step(action)
        self._repeats += 1
        self._guarded(self._after_core, action, result)
        return result

    def _simulate(self, *arguments: object, **options: object) -> object:
        self._was_set |= b"".join(self._motion_views) != self._motion
        result = self._own_simulate(*arguments, **options)
        self._motion, self._has_simulated = b"".join(self._motion_views), True
        return result

    def _reset_core(self, *arguments: object, **options: object) -> Any:
        result = self._core_reset(*arguments, **options)
        self._steps = 0
        self._guarded(self._after_reset, result)
        return result

    def _guarded(self, work: Callable[..., Any], *arguments: object) -> Any:
        if not self._problem:
            try:
                return work(*arguments)
            except Exception as error:
                self._problem = errors.cause_of(error)
        return None

    def _row_of_problem(self) -> Row:
        return b"", {}, News(problem=self._problem)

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
        self._parts[autoreset.WARNING] = data.warning.number
        *self._state_views, self._warnings = (array.data for array in self._parts.values())
        self._motion_views = [data.qpos.data, data.qvel.data]

    def _before_core(self, action: object) -> None:
        self._bind()
        motion = b"".join(self._motion_views)
        self._was_set |= motion != self._motion
        self._motion, self._has_simulated = motion, False
        if not self._repeats:
            self._action, self._began = _as_bytes(action), self._data.time
            if not self._steps:
                self._first_motion = motion
            if (model := b"".join(self._model_views)) != self._known_model:
                self._known_model = model
                now = {name: array.tobytes() for name, array in self._fields.items()}
                new = [name for name in now if now[name] != self._known[name]]
                self._known = now
                self._tell(fields={name: self._fields[name].copy() for name in new})

    def _after_core(self, action: object, result: tuple[Any, ...]) -> None:
        obs, reward, _, _, info = result
        if self._record is None:
            self._begin(action, obs, info)
        motion = b"".join(self._motion_views)
        self._was_set |= self._has_simulated and motion != self._motion
        self._motion = motion
        self._state, self._ended = self._state_now(), self._data.time
        self._obs = self._newest_obs = _as_bytes(obs)
        self._reward += float(reward)
        metrics = {key: float(info.get(key, 0)) for key in self._keys}
        if self._repeats > 1:
            metrics |= {k: metrics[k] + v for k, v in self._metrics.items() if term_name(k)}
        self._metrics = metrics
        self._steps = self._episode_step

    def _after_reset(self, result: tuple[object, ...]) -> None:
        self._newest_obs = _as_bytes(result[0])

    def _begin(self, action: object, obs: object, info: Mapping[object, object]) -> None:
        self._keys = [
            key
            for key, value in info.items()
            if isinstance(key, str) and isinstance(value, numbers.Real | np.bool_)
        ]
        data = self._data
        arrays = {"time": np.zeros(()), **self._parts}
        arrays |= {naming.RESET_QPOS: data.qpos, naming.RESET_QVEL: data.qvel}
        arrays |= dict([*_arrays("action", action), *_arrays(naming.OFFERED + "obs", obs)])
        formats = [(name, array.dtype, array.shape) for name, array in arrays.items()]
        self._record = np.dtype(formats + [(name, kind, ()) for name, kind in _SCALARS.items()])

    def _state_now(self) -> bytes:
        time = _pack_time(self._data.time)
        return b"".join([time, *self._state_views, self._warnings.tobytes()])

    def _finish(self, result: tuple[Any, ...]) -> Row:
        terminated, truncated = bool(result[2]), bool(result[3])
        step = self._episode_step
        if not self._last_step:
            self._tell(record=self._record, seconds=self._ended - self._began)
        elif step <= self._last_step and not self._is_done:
            self._tell(was_cut_short=True)
        self._last_step, self._is_done = step, terminated or truncated
        # An env that falls in the last step of its episode has not merely run out of steps.
        ending = self._is_done, truncated and not terminated
        scalars = _pack_scalars(self._reward, *ending, self._was_set, step, self._repeats)
        row = b"".join([self._state, self._first_motion, self._action, self._obs, scalars])
        news, self._news, self._was_set = self._news, None, False
        return row, self._metrics, news

    def _row_of_reset(self) -> Row:
        """Like row 0 of a `Simulation`, it has an `episode_step` of 0, no action and no reward."""
        self._bind()
        self._motion = b"".join(self._motion_views)
        scalars = _pack_scalars(0.0, False, False, True, 0, 0)
        parts = self._state_now(), self._motion, bytes(len(self._action)), self._newest_obs, scalars
        return b"".join(parts), {}, None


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


def _as_bytes(value: object) -> bytes:
    if isinstance(value, dict):
        return b"".join(array.tobytes() for _, array in _arrays("", value))
    return _array(value).tobytes()

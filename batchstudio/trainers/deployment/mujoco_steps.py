"""The adapter of C MuJoCo. It follows each physics step, and takes a snapshot at each call."""

import collections
import functools
import hashlib
import itertools
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import mujoco
import numpy as np

from batchstudio.trainers.deployment import journal
from batchstudio.trainers.deployment.script import Script

_STATE = int(mujoco.mjtState.mjSTATE_INTEGRATION)
# Of a script that steps more `MjData`s than this, only those that it stepped last are followed.
_MAX_DATAS = 8
_MAX_STEPS_BETWEEN_CALLS = 10_000
# Normalising a quaternion changes it by less.
_ROUNDING = 1e-9

_Callback = Callable[[mujoco.MjModel, mujoco.MjData], Any]


def patch(module: ModuleType, script: Script) -> None:
    """Replaces the functions that step, before the script can import them by name."""
    physics = _Physics(script)
    script.at_call = physics.take_snapshots
    step, step2 = module.mj_step, module.mj_step2
    set_callback, get_callback = module.set_mjcb_control, module.get_mjcb_control

    @functools.wraps(step)
    def mj_step(m: Any, d: Any, nstep: Any = 1) -> None:
        if not (_are_structs(m, d) and isinstance(nstep, int | np.integer)):
            return step(m, d, nstep)
        # MuJoCo's own `nstep` is this loop.
        for _ in range(nstep):
            physics.step(step, m, d)

    @functools.wraps(step2)
    def mj_step2(m: Any, d: Any) -> None:
        return physics.step(step2, m, d) if _are_structs(m, d) else step2(m, d)

    @functools.wraps(set_callback)
    def set_mjcb_control(callback: Any) -> None:
        # A function of ctypes has `argtypes`. MuJoCo calls it without Python.
        is_python = callable(callback) and not hasattr(callback, "argtypes")
        set_callback(_Control(physics, callback) if is_python else callback)

    @functools.wraps(get_callback)
    def get_mjcb_control() -> object:
        callback = get_callback()
        return callback.own if isinstance(callback, _Control) else callback

    vars(module).update(
        mj_step=mj_step,
        mj_step2=mj_step2,
        set_mjcb_control=set_mjcb_control,
        get_mjcb_control=get_mjcb_control,
    )


def _are_structs(model: object, data: object) -> bool:
    return isinstance(model, mujoco.MjModel) and isinstance(data, mujoco.MjData)


class _Followed:
    """What is known of one `MjData`. It does not keep that alive.

    Attributes:
        steps: How many physics steps it has taken.
        last_clock: The script's clock at the last of them.
        thread: The thread that is inside one of our functions that step it, if any is.
        before: Its state as its newest step began.
        callback_ctrl: The `ctrl` that `mjcb_control` has left, if none of our steps has followed.
    """

    def __init__(self, number: int, model: mujoco.MjModel) -> None:
        self.number, self.model = number, model
        self.steps = self.last_clock = 0
        self.thread: int | None = None
        self.before = np.empty(0)
        self.callback_ctrl: np.ndarray | None = None
        # A state begins with the time, `qpos` and `qvel`.
        self._qpos, self._qvel = (
            slice(1, 1 + model.nq),
            slice(1 + model.nq, 1 + model.nq + model.nv),
        )
        self._left: np.ndarray | None = None
        self._qvel_before: np.ndarray | None = None
        self._ctrl: collections.deque[np.ndarray]
        self._ctrl = collections.deque(maxlen=_MAX_STEPS_BETWEEN_CALLS)
        self._edits = dict.fromkeys(("was_rewound", "was_moved", "was_pushed"), False)

    def look(self, data: mujoco.MjData) -> np.ndarray:
        """Returns the state between two steps, and notes what the script has set in it."""
        state, left = self.state_of(data), self._left
        motion = slice(self._qvel.stop)
        if left is not None and state[motion].tobytes() != left[motion].tobytes():
            with np.errstate(all="ignore"):
                is_set = np.abs(state[motion] - left[motion]) > _ROUNDING
            self._edits["was_rewound"] |= bool(state[0] < left[0])
            self._edits["was_moved"] |= bool(is_set[self._qpos].any())
            self._edits["was_pushed"] |= bool(is_set[self._qvel].any())
        self._left = state
        return state

    def state_of(self, data: mujoco.MjData) -> np.ndarray:
        state = np.empty(mujoco.mj_stateSize(self.model, _STATE))
        mujoco.mj_getState(self.model, data, state, _STATE)
        return state

    def count_step(self, data: mujoco.MjData, ctrl: np.ndarray, clock: int) -> None:
        self.steps, self.last_clock = self.steps + 1, clock
        self._ctrl.append(ctrl)
        self._qvel_before, self._left = self.before[self._qvel], self.state_of(data)

    def snapshot(self, data: mujoco.MjData) -> tuple[dict[str, Any], journal.Arrays]:
        if self.thread is None:
            state = self.look(data)
        else:
            # Another thread's step may have written half of the next state.
            state = self.state_of(data) if self.thread == threading.get_ident() else self.before
        facts = {"data": self.number, "steps": self.steps, **self._edits}
        arrays = {
            "state": state,
            "ctrl": np.array(self._ctrl).reshape(len(self._ctrl), self.model.nu),
            "qvel_before": state[self._qvel] if self._qvel_before is None else self._qvel_before,
            "warning": np.array(data.warning.number),
        }
        self._ctrl.clear()
        self._edits = dict.fromkeys(self._edits, False)
        return facts, arrays


class _Physics:
    """Follows every `MjData` that the script steps. Which is the robot's is decided later."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self._numbers = itertools.count()
        self._datas: weakref.WeakKeyDictionary[mujoco.MjData, _Followed]
        self._datas = weakref.WeakKeyDictionary()
        self._model_keys: weakref.WeakKeyDictionary[mujoco.MjModel, dict[bool, str]]
        self._model_keys = weakref.WeakKeyDictionary()
        self._written: set[str] = set()

    def step(self, step: _Callback, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        followed = self._script.note(self._begin_step, model, data)
        if followed is None:
            return step(model, data)
        try:
            step(model, data)
            self._script.note(self._end_step, followed, data)
        finally:
            followed.thread = None

    def control(self, callback: _Callback, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        """Calls the script's `mjcb_control`, which is the only sign of a step that C++ takes."""
        followed = self._script.note(self._begin_control, model, data)
        callback(model, data)
        if followed is not None:
            followed.callback_ctrl = data.ctrl.copy()

    def take_snapshots(self, call: int) -> None:
        newest_first = sorted(self._datas.items(), key=lambda pair: -pair[1].last_clock)
        for data, followed in newest_first[:_MAX_DATAS]:
            self._write_snapshot(call, followed, data)

    def _followed(self, model: mujoco.MjModel, data: mujoco.MjData) -> _Followed:
        if data not in self._datas:
            self._datas[data] = _Followed(next(self._numbers), model)
        return self._datas[data]

    def _begin_step(self, model: mujoco.MjModel, data: mujoco.MjData) -> _Followed:
        followed = self._followed(model, data)
        followed.model, followed.callback_ctrl = model, None
        followed.before = followed.look(data)
        # A call before the first step could not know of this `MjData`.
        if not followed.steps and self._script.last_call >= 0:
            self._write_snapshot(self._script.last_call, followed, data)
        followed.thread = threading.get_ident()
        return followed

    def _end_step(self, followed: _Followed, data: mujoco.MjData) -> None:
        self._count(followed, data, data.ctrl.copy())
        followed.thread = None

    def _count(self, followed: _Followed, data: mujoco.MjData, ctrl: np.ndarray) -> None:
        if not self._script.clock:
            self._script.write(journal.STEPPED, {})
        self._script.clock += 1
        followed.count_step(data, ctrl, self._script.clock)

    def _begin_control(self, model: mujoco.MjModel, data: mujoco.MjData) -> _Followed | None:
        followed = self._followed(model, data)
        if followed.thread is not None:
            return None
        if followed.callback_ctrl is not None:
            elapsed = (data.time - followed.before[0]) / model.opt.timestep
            # Runge-Kutta also calls back in the middle of a step.
            if 0.25 < elapsed < 0.75:
                return None
            if 0.75 <= elapsed < 1.25:
                self._count(followed, data, followed.callback_ctrl)
        followed.before = followed.look(data)
        return followed

    def _write_snapshot(self, call: int, followed: _Followed, data: mujoco.MjData) -> None:
        facts, arrays = followed.snapshot(data)
        # A call before the first step may be a warm-up, after which the script edits the model.
        keys, has_stepped = self._model_keys.setdefault(followed.model, {}), followed.steps > 0
        if has_stepped not in keys:
            keys[has_stepped] = self._write_model(followed.model, data)
        facts |= {"call": call, "model": keys[has_stepped]}
        self._script.write(journal.SNAPSHOT, facts, arrays=arrays)

    def _write_model(self, model: mujoco.MjModel, data: mujoco.MjData) -> str:
        # These import MuJoCo, so they may be what is importing it when it is patched.
        from batchstudio.history.model import model_files
        from batchstudio.history.schema import state

        files = model_files.pack(model)
        key = hashlib.sha256(files["mjb"].data).hexdigest()[:16]
        if key not in self._written:
            self._written.add(key)
            sizes = {part: int(np.size(getattr(data, part))) for part in state.OWN_PARTS}
            robot = hashlib.sha256(model.names + repr(sizes).encode()).hexdigest()[:16]
            facts = {"key": key, "version": mujoco.__version__, "robot": robot, "sizes": sizes}
            self._script.write(journal.MODEL, facts, files=files)
        return key


class _Control:
    """Takes the place of the script's `mjcb_control`, which is `own`."""

    def __init__(self, physics: _Physics, own: _Callback) -> None:
        self._physics, self.own = physics, own

    def __call__(self, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        self._physics.control(self.own, model, data)

"""`Probe`, which a training script uses to record its envs and to let viewers attach."""

import atexit
import functools
import os
import pathlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import mujoco
import numpy as np
from jax.core import Tracer
from mujoco import mjx

from batchstudio import checks, errors
from batchstudio.analysis.engine_contacts import lazy_contacts
from batchstudio.history.history import History
from batchstudio.history.model import model_files
from batchstudio.history.model.models import Models
from batchstudio.history.origin import Origin
from batchstudio.history.query import conditions
from batchstudio.history.ring import jax_conditions, jax_ring
from batchstudio.history.ring.ring_store import RingStore
from batchstudio.history.schema import state
from batchstudio.link.server import Server
from batchstudio.probe import host_calls, rows, tape, workarounds
from batchstudio.probe.answers import SessionResponder
from batchstudio.probe.faults import Faults
from batchstudio.probe.incidents import Incidents
from batchstudio.probe.loop_session import LoopSession
from batchstudio.probe.session import Session, steps_in_ring
from batchstudio.probe.tape import CheckState, Plan, Tape
from batchstudio.probe.tape_session import TapeSession
from batchstudio.probe.trainers import brax
from batchstudio.steppers import devices, memory, randomised, transition
from batchstudio.steppers.env import Channels, Env

# The defaults of `answer_every`. On a CPU, a call from a program to Python takes up to 1 ms.
_CPU_EVERY, _ACCELERATOR_EVERY = 8, 16


class Probe:
    """Keeps the last seconds of a training loop's envs on the device, for `attach` to show.

    Use it in one of four ways: `record`; `init` with `write`; `init` with `append` and `answer`;
    or `wrap`. It is also a context manager, which closes it.

    Args:
        mj_model: The `MjModel`, or an `MjSpec` or a path.
        name: The name by which `attach` finds the trainer.
        history: The least number of simulated seconds that the ring keeps.
        dt: The seconds per step. The default is the model's timestep. `wrap` uses the task's.
        model: `(batched mjx model, in_axes)`, if the envs are randomised.
        incidents: A folder. The first time that an env turns unhealthy, its past is saved there.
        when: A further cause of incidents: a condition as text, or `fn(channels) -> bool` for one
            env.
        max_incidents: The most incidents that are saved.
        axis_name: The `pmap` axis that the envs are sharded over. By default it is detected.
        answer_every: The steps between two checks for a viewer. The default is 16. On a CPU it is
            8 for `write` and 1 for `record`.
    """

    def __init__(
        self,
        mj_model: mujoco.MjModel | mujoco.MjSpec | str | pathlib.Path,
        name: str = "trainer",
        history: float = 5.0,
        dt: float | None = None,
        *,
        model: tuple[mjx.Model, Any] | None = None,
        incidents: str | os.PathLike[str] | None = None,
        when: str | Callable[..., Any] | None = None,
        max_incidents: int = 16,
        axis_name: Hashable = None,
        answer_every: int | None = None,
    ) -> None:
        self._model = model_files.resolve(mj_model)
        self._history = checks.not_negative("history", history)
        self._dt = checks.not_negative("dt", self._model.opt.timestep if dt is None else dt)
        if not self._dt:
            raise errors.Error("dt is 0. It must be the seconds that one step takes.")
        if when is not None and incidents is None:
            raise errors.Error("when= says what is an incident. Give incidents= a folder too.")
        if isinstance(when, str):
            conditions.parse(when, None, None)
        if answer_every is not None:
            checks.whole_number("answer_every", answer_every, 1)
        self._task = model_files.name_of(self._model)
        self._fields = _fields_of(model)
        self._when = when
        self._axis_name = axis_name
        self._every = answer_every
        faults = Faults()
        self._incidents = None
        if incidents is not None:
            folder = pathlib.Path(incidents).expanduser().absolute()
            most = checks.whole_number("max_incidents", max_incidents, 0)
            self._incidents = Incidents(folder, str(name), most, faults)
        process = jax.process_index() if jax.distributed.is_initialized() else 0
        self._server = Server(f"{name}.{process}" if process else name, faults.contained)
        self._plan: Plan | None = None
        self._session: Session | None = None
        self._backend = ""
        atexit.register(self.close)

    def record(self, data: rows.Data, **channels: Any) -> None:
        """Adds a row from a Python loop. It waits while a viewer has paused training.

        Args:
            data: An `mjx.Data`, or any object or dict with `qpos` and more of the state as
                `[envs, ...]` arrays that NumPy or DLPack can take.
            **channels: `reward`, `done`, `truncated`, `command`, or your own. A dict becomes
                several channels.
        """
        arrays = rows.arrays_of(self._model, data, channels)
        if any(isinstance(array, Tracer) for array in arrays.values()):
            raise errors.Error("record is for a Python loop. Inside jit, use init and write.")
        needs_x64 = any(isinstance(a, np.ndarray) and a.dtype.itemsize > 4 for a in arrays.values())
        with jax.enable_x64(needs_x64 or jax.enable_x64.value):
            plan = self._planned(data, arrays, looped=True)
        if self._session is None:
            self._open(LoopSession, plan, 1, rows.ring_devices(arrays["qpos"]))
        if not isinstance(self._session, LoopSession):
            raise errors.Error("This probe writes a tape. Make another one to record with.")
        given = [
            *jax.tree.leaves(channels),
            *([] if isinstance(data, mjx.Data) else jax.tree.leaves(data)),
        ]
        borrowed = not all(isinstance(leaf, jax.Array) for leaf in given)
        self._session.record(arrays, borrowed)

    def init(self, data: rows.Data, *, axis_name: Hashable = None, **channels: Any) -> Tape:
        """Returns an empty tape, a pytree for the loop's carry. Give it what `write` will get."""
        return self._init(data, channels, axis_name)

    def write(
        self, tape: Tape, data: rows.Data, *, axis_name: Hashable = None, **channels: Any
    ) -> Tape:
        """Returns the tape with one more row, and answers viewers. Call it in compiled code.

        Donate the tape to that code, or the ring is copied at each call.
        """
        return self._write(tape, data, channels, axis_name)

    def append(
        self, tape: Tape, data: rows.Data, *, axis_name: Hashable = None, **channels: Any
    ) -> Tape:
        """Returns the tape with one more row, as `write` does, but never waits for Python.

        Viewers, breakpoints and incidents are then served only when you call `answer`.
        """
        plan = self._plan_of(tape)
        self._tape_session(plan, axis_name)
        arrays = rows.arrays_of(self._model, data, channels)
        rows.check_same(plan.given, arrays)
        return _appended(plan, tape, arrays)

    def answer(self, tape: Tape, *, axis_name: Hashable = None) -> Tape:
        """Checks the rows that `append` has added, answers viewers, and returns the tape.

        Call it after your scan, in compiled code or in Python. Under `pmap`, call it inside.
        """
        plan = self._plan_of(tape)
        if tape.count.ndim:
            raise errors.Error("That tape has an axis of devices. Call answer inside pmap.")
        session, device = self._tape_session(plan, axis_name)
        return tape._replace(check_state=_checked_in(session, tape, device))

    def wrap(
        self, wrap_env_fn: Callable[..., Any], channels: Channels | None = None
    ) -> Callable[..., Any]:
        """Returns a `wrap_env_fn` for Brax that also records the training envs.

        Args:
            wrap_env_fn: The function to extend, such as Playground's `wrap_for_brax_training`.
            channels: `fn(state) -> {name: array}` for one env, recorded beside the rest.
        """
        _check_callbacks()
        workarounds.apply_workarounds()
        return brax.wrap(brax.Recorder(self._adopt, self._init, self._write), wrap_env_fn, channels)

    def history(self, tape: Tape | None = None) -> History:
        """Returns the rows that `record` has kept, or a tape's rows, valid until it is donated."""
        session, plan = self._session, self._plan
        if tape is None and isinstance(session, LoopSession):
            return History(session.store)
        if not isinstance(tape, Tape) or plan is None:
            raise errors.Error("There is no history yet. Call record first, or give the tape.")
        if isinstance(tape.count, Tracer) or tape.count.is_deleted():
            raise errors.Error("That tape is inside jit, or has been donated. Give the newest.")
        first = int(CheckState.unpacked(tape.check_state.addressable_data(0).ravel()).first)
        count = int(tape.count.addressable_data(0).ravel()[0])
        num_devices = len(tape.count.addressable_shards) if tape.count.ndim else 1
        ids = session.store.env_ids if session else np.arange(num_devices * plan.envs)
        origin = session.store.origin if session else self._origin(ids, plan)
        store = RingStore(origin, plan.layout, tape.blocks, ids, len(ids) // plan.envs)
        store.steps = steps_in_ring(first, count, plan.capacity)
        for part in store.parts:
            part.zero = first
        return History(store)

    def close(self) -> None:
        """Saves any pending incident, and frees the trainer's name. It is also called at exit."""
        atexit.unregister(self.close)
        # A forked worker has no responder, and must leave the session to the trainer.
        if self._session is not None and self._server.responder is not None:
            self._session.close()
        self._server.close()

    def __enter__(self) -> "Probe":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _adopt(self, env: Env, dt: float, models: tuple[mjx.Model, Any] | None) -> None:
        """Takes over the name, the seconds per step and the randomised models of a wrapped task."""
        self._task = type(getattr(env, "unwrapped", env)).__name__
        self._dt = dt
        if models is not None and (fields := randomised.batched_fields(*models)):
            batched, in_axes = models
            count = len(next(iter(fields.values())))
            drawn = randomised.Randomised.of_batched(env.mjx_model, batched, in_axes, count)
            self._fields = drawn.to_numpy(env.mjx_model, count)

    def _init(self, data: rows.Data, channels: Mapping[str, Any], axis_name: Hashable) -> Tape:
        _check_callbacks()
        self._axis_name = self._axis_name if axis_name is None else axis_name
        return self._planned(data, rows.arrays_of(self._model, data, channels)).blank()

    def _write(
        self, tape: Tape, data: rows.Data, channels: Mapping[str, Any], axis_name: Hashable
    ) -> Tape:
        plan = self._plan_of(tape)
        session, device = self._tape_session(plan, axis_name)
        arrays = rows.arrays_of(self._model, data, channels)
        rows.check_same(plan.given, arrays)
        return _written(session, tape, arrays, device)

    def _tape_session(self, plan: Plan, axis_name: Hashable) -> tuple[TapeSession, jax.Array]:
        """Returns the session, opened if need be, and the traced index of the local device."""
        device, count = _device_index_and_count(self._axis_name if axis_name is None else axis_name)
        if self._session is None:
            self._open(TapeSession, plan, count)
        session = self._session
        if not isinstance(session, TapeSession):
            raise errors.Error("This probe has recorded from a loop. Make another for the tape.")
        if len(session.store.env_ids) != count * plan.envs:
            raise errors.Error("This probe has written on another number of devices. Make another.")
        return session, device

    def _plan_of(self, tape: Tape) -> Plan:
        if not isinstance(tape, Tape) or self._plan is None:
            raise errors.Error("Give the tape from this probe's init first, then any data.")
        return self._plan

    def _planned(self, data: rows.Data, arrays: Mapping[str, Any], *, looped: bool = False) -> Plan:
        """Returns the plan, which the first call makes. `looped` is for a call from `record`."""
        if self._plan is not None:
            rows.check_same(self._plan.given, arrays)
            return self._plan
        rows.check(self._model, arrays)
        capacity = memory.capacity(self._history, self._dt)
        finds_incidents = self._incidents is not None
        when = functools.partial(_meets, self._when, self._model) if self._when else None
        plan = tape.plan(
            state.defaults(self._model), self._dt, arrays, capacity, finds_incidents, when
        )
        qpos = arrays["qpos"]
        is_placed = looped or (isinstance(qpos, jax.Array) and not isinstance(qpos, Tracer))
        candidates = (
            rows.ring_devices(qpos).addressable_devices if is_placed else jax.local_devices()
        )
        device = min(candidates, key=lambda each: each.id)
        memory.check_ring(plan.envs * plan.layout.row_bytes, capacity, self._dt, device)
        self._plan, self._backend = plan, rows.backend(data)
        return plan

    def _open(
        self, kind: Callable[..., Session], plan: Plan, count: int, *more: jax.sharding.Sharding
    ) -> None:
        """Starts a session of the class `kind` for `count` devices, and lets viewers use it."""
        ids = jax.process_index() * count * plan.envs + np.arange(count * plan.envs)
        on_cpu = _CPU_EVERY if kind is TapeSession else 1
        every = self._every or (on_cpu if jax.default_backend() == "cpu" else _ACCELERATOR_EVERY)
        every = max(min(every, plan.capacity // 4), 1)
        session = kind(plan, every, self._incidents, self._origin(ids, plan), ids, *more)
        responder = SessionResponder(session)
        self._session = session
        self._server.responder = responder

    def _origin(self, ids: np.ndarray, plan: Plan) -> Origin:
        fields = {name: _for_envs(name, v, ids, plan.envs) for name, v in self._fields.items()}
        models = Models(lambda: self._model, lambda: fields, ids)
        precision = devices.matmul_precision()
        return Origin(
            models,
            lazy_contacts(models, self._backend),
            self._task,
            self._backend,
            self._dt,
            matmul_precision=precision,
            tf32=devices.uses_tf32(precision),
        )


_appended = jax.jit(Plan.written, static_argnums=0, inline=True)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _written(
    session: TapeSession, old: Tape, arrays: Mapping[str, jax.Array], device: jax.Array
) -> Tape:
    new = session.plan.written(old, arrays)
    check_state = host_calls.check_in_if_needed(session.plan, new, device, session.every, session)
    return new._replace(check_state=check_state)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _checked_in(session: TapeSession, tape: Tape, device: jax.Array) -> jax.Array:
    """Returns the tape's new check_state.

    It does not return the ring, because a call from Python would then copy it.
    """
    return host_calls.check_in(session.plan, tape, device, session)


def _check_callbacks() -> None:
    """Raises at once if callbacks cannot run. JAX would raise only after the trainer's compile."""
    if not devices.cpu_offered():
        platforms = jax.config.values["jax_platforms"]
        raise errors.Error(
            f"JAX_PLATFORMS is {platforms}, but a probe in compiled code calls the host, for which "
            f"JAX needs its CPU backend too. Set JAX_PLATFORMS={platforms},cpu. "
            "Training still runs on the first."
        )


def _device_index_and_count(axis_name: Hashable) -> tuple[Any, int]:
    """Returns the traced index of the device among this process's devices, and their number."""
    axes = jax.sharding.get_abstract_mesh().manual_axes if axis_name is None else axis_name
    if axes == ():
        return np.int32(0), 1
    try:
        count = max(jax.lax.axis_size(axes) // jax.process_count(), 1)
    except NameError as error:
        raise errors.Error(f"axis_name is {axes!r}, but no pmap here has that axis.") from error
    return jax.lax.axis_index(axes) % count, count


def _meets(
    when: str | Callable[..., Any], model: mujoco.MjModel, row: dict[str, jax.Array]
) -> jax.Array:
    """Returns whether each env's row meets the user's `when=` condition."""
    if not isinstance(when, str):
        return transition.evaluate_condition(when, row)
    layout = jax_ring.layout_of(row)
    table = jax_conditions.ConditionTable.of(layout, conditions.parse(when, layout, lambda: model))
    blocks = jax_ring.write(layout, jax_ring.allocate(layout, 1, len(row["qpos"])), 0, row)
    return jax_conditions.meets(layout, blocks, np.int32(0), jax.device_put(table))


def _fields_of(model: tuple[mjx.Model, Any] | None) -> dict[str, np.ndarray]:
    """Returns the randomised fields of the `model=` argument as NumPy arrays."""
    try:
        return {} if model is None else jax.device_get(randomised.batched_fields(*model))
    except Exception as error:
        cause = errors.describe(error).splitlines()[0]
        raise errors.Error(f"model= must be (batched mjx model, in_axes). {cause}") from error


def _for_envs(name: str, values: np.ndarray, ids: np.ndarray, per_device: int) -> np.ndarray:
    """Returns a randomised field's values for the envs `ids`.

    `values` may cover one device's envs (and is then repeated for each device), this process's
    envs, or the envs of all processes.
    """
    if len(values) not in (per_device, len(ids), len(ids) * jax.process_count()):
        raise errors.Error(
            f"The model has {name} for {len(values)} envs, but the data has {len(ids)}."
        )
    return values[ids % len(values)]

"""The adapter for C MuJoCo, with the private names of MJX that it needs.

A task's own code is traced by JAX as for MJX. Meanwhile `mjx.step` and `mjx.forward` are replaced
by calls to the host, so the policy, the observations and the reward run on what C MuJoCo computed.
"""

import contextlib
import copy
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.core import Tracer
from jax.experimental.buffer_callback import buffer_callback
from mujoco import batch as mujoco_batch
from mujoco import mjx
from mujoco.mjx._src import types
from numpy.typing import ArrayLike

from batchstudio import errors
from batchstudio.base import patching
from batchstudio.base.machine import usable_cores
from batchstudio.base.recipe import Buffers
from batchstudio.history.model import jax_models, model_arrays, mujoco_log, rebuilder
from batchstudio.history.model.model_arrays import Fields, get_field
from batchstudio.history.model.models import NOMINAL_FIELDS, recompute_all_frames
from batchstudio.history.schema import state
from batchstudio.steppers.engines import engine
from batchstudio.steppers.engines.mjx import option_fields

_PUBLIC = [each.name for each in dataclasses.fields(mjx.Data) if each.name != "_impl"]
# A step does not compute `qfrc_inverse`.
_DERIVED = [name for name in _PUBLIC if name not in (*state.PARTS, "qfrc_inverse")]
# These are most of a state's numbers. No step changes them, and JAX has set them in its precision.
_FORCES = "qfrc_applied", "xfrc_applied"
_STEPPED = [part for part in state.PARTS if part not in _FORCES]
# For up to so many envs, waking XLA's threads between two steps takes longer than their work does.
_MAX_SERIAL_ENVS = 1024
_OF_MJX = {each.name for each in types.DataJAX.fields()}
# These keep data outside the integration state, which no row could restore.
_UNSUPPORTED = {"sleep": mujoco.mjtEnableBit.mjENBL_SLEEP, "IPC": mujoco.mjtEnableBit.mjENBL_IPC}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Private:
    """What an `mjx.Data` has in its `_impl` on this engine.

    Attributes:
        doubles: The state without the `_FORCES` in double precision, each number as two uint32.
    """

    doubles: jax.Array
    cinert: jax.Array
    crb: jax.Array
    ten_velocity: jax.Array
    actuator_velocity: jax.Array

    def __getattr__(self, name: str) -> jax.Array:
        if name not in _OF_MJX:
            raise AttributeError(name)
        raise errors.Error(
            f"The task reads data._impl.{name}, which the mujoco backend cannot supply in MJX's "
            "form. Read it from a sensor instead, or use another --backend."
        )


_SUPPLIED = [each.name for each in dataclasses.fields(_Private) if each.name != "doubles"]


class MujocoEngine(engine.Engine):
    """C MuJoCo in double precision, on all cores."""

    name = "mujoco"
    impl = "jax"

    def put(self, model: mujoco.MjModel, data: mujoco.MjData) -> tuple[mjx.Model, mjx.Data]:
        return _unchecked_model(model), _data_of(model, data)

    def compiler_options(self, num_envs: int, platform: str) -> dict[str, str | bool]:
        if platform != "cpu" or num_envs > _MAX_SERIAL_ENVS:
            return {}
        return {
            "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
            "xla_cpu_enable_concurrency_optimized_scheduler": False,
        }

    def ignored(self, model: mujoco.MjModel) -> list[str]:
        return [
            f"The model uses {feature}, which the mujoco backend turns off so that it can rewind."
            for feature, bit in _UNSUPPORTED.items()
            if model.opt.enableflags & int(bit)
        ]

    def sized(
        self, model: mujoco.MjModel, data: mjx.Data, num_envs: int, buffers: Buffers
    ) -> mjx.Data:
        if buffers != Buffers():
            raise errors.Error(
                "--naconmax and --njmax are for --backend=warp. For the mujoco backend, set "
                "<size memory=...> in the model."
            )
        return _converted(model, data)

    def options(self, mjx_model: mjx.Model) -> dict[str, Any]:
        return {n: v for n, v in option_fields(mjx_model).items() if "._impl." not in n}

    def deterministic(self, mjx_model: mjx.Model) -> mjx.Model:
        raise errors.Error("The mujoco backend is always deterministic. Leave out --deterministic.")

    @contextlib.contextmanager
    def tracing(self, model: mujoco.MjModel, needs_derived: bool) -> Iterator[None]:
        outputs = [*_DERIVED, *_SUPPLIED] if needs_derived else []
        with (
            patching.on_this_thread(mjx, "step", functools.partial(_run, model, outputs, True)),
            patching.on_this_thread(mjx, "forward", functools.partial(_run, model, outputs, False)),
            patching.on_this_thread(
                mjx, "make_data", lambda *_, **__: _data_of(model, mujoco.MjData(model))
            ),
        ):
            try:
                yield
            except errors.Error as error:
                if "requires JAX backend" not in str(error):
                    raise
                raise errors.Error(
                    f"{error} The mujoco backend replaces only mjx.step and mjx.forward, so call "
                    "those, and call them through the module mjx."
                ) from error


def _run(
    model: mujoco.MjModel,
    outputs: list[str],
    takes_step: bool,
    mjx_model: mjx.Model,
    data: mjx.Data,
) -> mjx.Data:
    """Takes the place of `mjx.step`, or with `takes_step=False` of `mjx.forward`, for one env."""
    data = _converted(model, data)
    private: Any = data._impl
    edited, fields = _differences(model, mjx_model)
    batch = _HostBatch(edited, list(fields), outputs)
    like = {
        name: getattr(private if name in _SUPPLIED else data, name)
        for name in (*_STEPPED, *outputs)
    }
    sizes = [np.size(array) for array in like.values()]
    rounded = jnp.concatenate(
        [jnp.ravel(getattr(data, part)) for part in (*_STEPPED, *_FORCES)], dtype=float
    )

    def on_host(
        results: Sequence[ArrayLike],
        rounded: ArrayLike,
        doubles: ArrayLike,
        fields: dict[str, ArrayLike],
    ) -> None:
        count = math.prod(np.shape(rounded)[:-1])

        def by_env(array: ArrayLike) -> np.ndarray:
            return np.asarray(array).reshape(count, -1)

        own = {name: by_env(values) for name, values in fields.items()}
        filled = _HostResults(by_env(results[0]).view(np.float64), by_env(results[1]))
        batch.run(takes_step, by_env(rounded), by_env(doubles).view(np.float64), own, filled)

    shapes = private.doubles, jax.ShapeDtypeStruct((sum(sizes),), rounded.dtype)
    doubles, flat = _as_traceable(on_host, shapes)(rounded, private.doubles, fields)
    new = {
        name: values.reshape(np.shape(old)).astype(jnp.result_type(old))
        for (name, old), values in zip(
            like.items(), jnp.split(flat, np.cumsum(sizes)[:-1]), strict=True
        )
    }
    supplied = {name: new.pop(name) for name in _SUPPLIED if name in new}
    return data.replace(**new, _impl=dataclasses.replace(private, doubles=doubles, **supplied))


def _as_traceable(
    on_host: Callable[..., None], shapes: tuple[jax.Array, jax.ShapeDtypeStruct]
) -> Callable[..., tuple[jax.Array, jax.Array]]:
    """Takes a function that fills its first argument, a pair of arrays with these shapes."""
    if jax.default_backend() == "cpu":
        # `pure_callback` makes a JAX array of each argument, which takes as long as the physics.
        return buffer_callback(lambda _, *rest: on_host(*rest), shapes, vmap_method="broadcast_all")

    def with_new_arrays(rounded: jax.Array, *rest: object) -> list[np.ndarray]:
        results = [np.empty((*rounded.shape[:-1], *each.shape), each.dtype) for each in shapes]
        on_host(results, rounded, *rest)
        return results

    return functools.partial(
        jax.pure_callback, with_new_arrays, list(shapes), vmap_method="broadcast_all"
    )


def _differences(
    model: mujoco.MjModel, mjx_model: mjx.Model
) -> tuple[mujoco.MjModel, dict[str, jax.Array]]:
    """Returns the model with `mjx_model`'s fixed options, and the arrays that may differ."""
    edited, leaves = copy.copy(model), jax_models.by_name(mjx_model)
    for name, value in MujocoEngine().options(mjx_model).items():
        if name not in leaves and isinstance(value, int):
            model_arrays.set_field(edited, name, int(value))
    fields = {}
    for name in sorted(mujoco_batch.MODEL_FIELDS & leaves.keys()):
        leaf, nominal = leaves[name], np.ravel(model_arrays.get_field(model, name))
        if not 0 < nominal.size == np.size(leaf) or name == "bvh_aabb":
            continue
        if (
            isinstance(leaf, Tracer)
            or (np.asarray(leaf).ravel() != nominal.astype(leaf.dtype)).any()
        ):
            fields[name] = leaf
    return edited, fields


def _converted(model: mujoco.MjModel, data: mjx.Data) -> mjx.Data:
    """Returns data that a task has made for another engine as this one's."""
    if isinstance(data._impl, _Private):
        return data
    return data.replace(_impl=_data_of(model, mujoco.MjData(model))._impl)


def _data_of(model: mujoco.MjModel, data: mujoco.MjData) -> mjx.Data:
    def converted(name: str) -> jax.Array:
        values = np.asarray(getattr(data, name), bool if name == "eq_active" else float)
        return jnp.asarray(values.reshape(len(values), 3, 3) if name.endswith("mat") else values)

    doubles = np.empty(mujoco.mj_stateSize(model, state.INTEGRATION))
    mujoco.mj_getState(model, data, doubles, state.INTEGRATION)
    doubles = np.delete(doubles, _force_columns(model))
    private: Any = _Private(jnp.asarray(doubles.view(np.uint32)), *map(converted, _SUPPLIED))
    return mjx.Data(**{name: converted(name) for name in _PUBLIC}, _impl=private)


def _force_columns(model: mujoco.MjModel) -> slice:
    """Returns where an integration state has the `_FORCES`."""
    flags = mujoco.mjtState
    first, after = int(flags.mjSTATE_QFRC_APPLIED), int(flags.mjSTATE_XFRC_APPLIED) << 1
    return slice(mujoco.mj_stateSize(model, first - 1), mujoco.mj_stateSize(model, after - 1))


def _unchecked_model(model: mujoco.MjModel) -> mjx.Model:
    """Returns the public fields of an `mjx.Model`, even for a model that MJX could not step."""

    def fields_of(kind: type, source: object) -> dict[str, Any]:
        names = (each.name for each in dataclasses.fields(kind) if each.name != "_impl")
        return {name: copy.copy(getattr(source, name, None)) for name in names}

    private = types.OptionJAX(**fields_of(types.OptionJAX, model.opt))
    fields = fields_of(mjx.Model, model) | {
        "opt": mjx.Option(**fields_of(mjx.Option, model.opt), _impl=private),
        "stat": mjx.Statistic(**fields_of(mjx.Statistic, model.stat)),
    }
    no_pointer: Any = types.ModelCPP(pointer_lo=jnp.uint32(0), pointer_hi=jnp.uint32(0))
    leaves = jax.tree.map(np.asarray, mjx.Model(**fields, _impl=no_pointer))
    return jax.device_put(leaves)


class _HostResults(NamedTuple):
    """Arrays to be filled: each env's new state in doubles, and its state and outputs rounded."""

    exact: np.ndarray
    rounded: np.ndarray


class _HostBatch:
    """Steps any number of envs of one model on all cores. It keeps no env's state between calls.

    It takes float32 states that end in their applied forces, and the doubles that the rest was
    rounded from.
    """

    def __init__(
        self, model: mujoco.MjModel, fields: Sequence[str], outputs: Sequence[str]
    ) -> None:
        """Takes the model's fields that each env has its own of, and the `MjData` fields wanted."""
        self._model = model = _with_free_inertias(model, fields)
        # An env that diverges must be seen to do so, and not be reset in silence.
        model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_AUTORESET)
        model.opt.enableflags &= ~sum(map(int, _UNSUPPORTED.values()))
        recompute_all_frames(model, fields)
        self._outputs, self._forces = outputs, _force_columns(model)
        # For each number of envs, a batch and the fields that it was last given.
        self._batches: dict[int, tuple[mujoco_batch.Batch, Fields]] = {}
        self._lock = threading.Lock()

    def run(
        self,
        takes_step: bool,
        rounded: np.ndarray,
        exact: np.ndarray,
        fields: Fields,
        results: _HostResults,
    ) -> None:
        """Takes a step, or with `takes_step=False` a forward pass, from `[envs, size]` states."""
        with self._lock, np.errstate(all="ignore"), mujoco_log.captured_warnings():
            batch = self._batch_with(len(exact), fields)
            middle, end = self._forces.start, exact.shape[1]
            before, after = batch.state[:, :middle], batch.state[:, self._forces.stop :]
            _refine(results.exact, rounded[:, :end], exact)
            before[:], after[:] = results.exact[:, :middle], results.exact[:, middle:]
            batch.state[:, self._forces] = rounded[:, end:]
            # C MuJoCo can fail outright on a state that has diverged.
            is_finite = None
            if not -state.LIMIT <= rounded.min() <= rounded.max() <= state.LIMIT:
                is_finite = np.abs(rounded).max(axis=1) <= state.LIMIT
            try:
                (batch.step if takes_step else batch.forward)(is_finite)
            except mujoco_batch.SimulationError as error:
                batch.qpos[error.ids] = np.nan
            np.concatenate([before, after], axis=1, out=results.exact)
            outputs = [batch.bind(name).reshape(len(exact), -1) for name in self._outputs]
            np.concatenate([results.exact, *outputs], axis=1, out=results.rounded)

    def _batch_with(self, count: int, fields: Mapping[str, np.ndarray]) -> mujoco_batch.Batch:
        if count not in self._batches:
            self._batches[count] = mujoco_batch.Batch(self._model, count, usable_cores()), {}
            for name in self._outputs:
                self._batches[count][0].bind(name)
        batch, known = self._batches[count]
        if not all(np.array_equal(known.get(name, ()), fields[name]) for name in fields):
            known |= {name: np.array(values) for name, values in fields.items()}
            self._set_fields(batch, fields)
            batch.set_const()
            # This gives the same models as `Models.apply_fields`, which are those that are shown.
            kept = mujoco_batch.MODEL_FIELDS.intersection(NOMINAL_FIELDS)
            self._set_fields(batch, {n: get_field(self._model, n)[None] for n in kept} | known)
        return batch

    def _set_fields(self, batch: mujoco_batch.Batch, fields: Mapping[str, np.ndarray]) -> None:
        for name, values in fields.items():
            nominal = np.asarray(get_field(self._model, name))
            _refine(batch.expand(name), values.reshape(len(values), *nominal.shape), nominal)


def _with_free_inertias(model: mujoco.MjModel, fields: Sequence[str]) -> mujoco.MjModel:
    """Returns a copy of a model in which these fields may move a body's centre of mass.

    MuJoCo compiles a "simple" body, such as a cube, with no room for the terms that this takes.
    """
    if not (model.dof_simplenum.any() and {"body_ipos", "body_iquat"}.intersection(fields)):
        return copy.copy(model)
    arrays = model_arrays.needed_fields(copy.copy(model))
    arrays["body_simple"][:] = 0
    enums = model_arrays.installed_enums()
    made = rebuilder.rebuild(model_arrays.ModelArrays(mujoco.__version__, arrays, enums, {}))
    if made.lost:
        raise errors.Error(
            "The mujoco backend cannot move the centres of mass in this model. Give its free "
            'bodies simple="false", or use another --backend.'
        )
    return made.model


def _refine(out: np.ndarray, rounded: np.ndarray, exact: np.ndarray) -> None:
    """Writes `exact` where `rounded` is still its rounding, and elsewhere the edited `rounded`."""
    out[:] = exact
    np.copyto(out, rounded, where=exact.astype(rounded.dtype) != rounded)

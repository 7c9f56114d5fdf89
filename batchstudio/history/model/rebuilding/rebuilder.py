"""Rebuilds a model from its stored arrays, and checks that recorded rows will fit it.

Only MuJoCo's compiler can make an `MjModel`. So the stored fields are translated to the running
version, a spec with the same objects is compiled, and the stored values are written into the
result.
"""

import warnings
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.history.model import model_arrays, mujoco_log, spec_builder, translation
from batchstudio.history.model.model_arrays import KINDS, StoredModel
from batchstudio.history.model.rebuilding import bounding_boxes, meshes, values
from batchstudio.history.schema import labels

_ROW_SIZES = ("nq", "nv", "nu", "na", "nmocap", "neq", "nuserdata", "nsensordata")
_ROW_ADDRESSES = ("jnt_qposadr", "body_mocapid", "actuator_actadr", "sensor_adr")
# The parts of the state that go with something that may be lost.
_OPTIONAL_STATES = {"npluginstate": "plugin", "nplastic": "plastic", "nhistory": "history"}
# No array in the file bounds these sizes, so a damaged one could ask for any amount of memory.
_UNBOUNDED_SIZES = ("nuserdata", "nsensordata", "na", "nhistory")
_MAX_SIZE = 2**24
_MIN_ARENA_BYTES = 2**24
_MAX_ARENA_BYTES = 2**32


class Rebuilt(NamedTuple):
    """A model that was rebuilt from its arrays.

    Attributes:
        model: The model, with the same ids, names and sizes of state as the stored one.
        lost: A phrase for each thing that could not be carried, such as "the plugin of actuator
            grip". It is empty if everything was.
    """

    model: mujoco.MjModel
    lost: list[str]


class _CompileError(errors.Error):
    """The running MuJoCo refuses the model, or lays it out in another way."""

    def __init__(self, cause: str, stored: StoredModel) -> None:
        version = ".".join(map(str, stored.version))
        super().__init__(
            f"MuJoCo {mujoco.__version__} cannot rebuild the stored model: {cause}. "
            f"Open it with MuJoCo {version}, which wrote it."
        )


def rebuild(data: bytes) -> Rebuilt:
    """Returns the model in a file from `model_arrays.pack`, whichever MuJoCo wrote it.

    Raises:
        errors.Error: The bytes are damaged, or this MuJoCo cannot hold the model's state.
    """
    try:
        stored = _read(data)
        # The vertices of an interpolated flex follow nodes, whose layout changes with each version.
        if not stored["flex_interp"].any():
            try:
                return _build(stored)
            except _CompileError:
                # The rules for flexes change often too, and the rest is of use without them.
                if not stored.ids("flex"):
                    raise
            stored = _read(data)
        translation.drop_flexes(stored)
        return _build(stored)
    except (LookupError, ValueError, TypeError, ArithmeticError) as error:
        # NumPy and MuJoCo's bindings raise these where the arrays do not fit each other.
        raise model_arrays.damaged(errors.describe(error).splitlines()[0]) from error


def _read(data: bytes) -> StoredModel:
    stored = StoredModel(model_arrays.unpack(data))
    for size in _UNBOUNDED_SIZES:
        if size in stored and not 0 <= stored[size] <= _MAX_SIZE:
            raise model_arrays.damaged(f"its {size} is {stored[size]}")
    for field, size in (("sensor_dim", "nsensordata"), ("actuator_actnum", "na")):
        if (stored[field] < 0).any() or stored[field].sum() != stored[size]:
            raise model_arrays.damaged(f"its {field} does not add up to its {size}")
    translation.translate(stored)
    return stored


def _build(stored: StoredModel) -> Rebuilt:
    translation.substitute(stored)
    spec = _make_spec(stored)
    # The compiler's warnings would be about the spec's incomplete values, not about the model.
    with mujoco_log.captured_warnings(), warnings.catch_warnings(action="ignore"):
        try:
            model = spec.compile()
        except (ValueError, mujoco.FatalError) as error:
            cause = " ".join(str(error).removeprefix("Error:").split()).rstrip(".")
            raise _CompileError(cause, stored) from error
    _check_layout(model, stored)
    meshes.restore_frames(model, stored)
    values.write_values(model, stored)
    values.clear_spec_names(model, stored)
    bounding_boxes.refit(model)
    for size, word in _OPTIONAL_STATES.items():
        if size in stored and stored[size] != getattr(model, size, 0):
            stored.lost.append(f"the {word} state")
    return Rebuilt(model, stored.lost)


def _make_spec(stored: StoredModel) -> mujoco.MjSpec:
    spec = mujoco.MjSpec()
    spec.modelname = stored.name
    spec.compiler.inertiafromgeom = int(mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_FALSE)
    spec.compiler.balanceinertia = True
    # Muscles have their stored ranges, which the compiler would take seconds to find again.
    spec.compiler.LRopt.mode = int(mujoco.mjtLRMode.mjLRMODE_NONE)
    # The compiler tries one step, in which the spec's incomplete values must do no harm.
    spec.option.disableflags = int(mujoco.mjtDisableBit.mjDSBL_CONSTRAINT) | int(
        mujoco.mjtDisableBit.mjDSBL_ACTUATION
    )
    spec.option.integrator = int(stored["opt.integrator"])
    spec.memory = int(np.clip(stored["narena"], _MIN_ARENA_BYTES, _MAX_ARENA_BYTES))
    spec.nuserdata = int(stored["nuserdata"])
    for kind in ("body", "jnt", "geom", "site", "cam", "tendon", "actuator", "sensor"):
        setattr(spec, f"nuser_{kind}", stored[f"{kind}_user"].shape[1])
    meshes.add_meshes(spec, stored)
    spec_builder.add_assets(spec, stored)
    spec_builder.add_bodies(spec, stored)
    spec_builder.add_elements(spec, stored)
    return spec


def _check_layout(model: mujoco.MjModel, stored: StoredModel) -> None:
    """Refuses a model in which a stored value or a recorded row would go to the wrong object."""
    for field in (*_ROW_SIZES, *_ROW_ADDRESSES):
        if not np.array_equal(getattr(model, field), stored[field]):
            raise _CompileError(f"it gives another {field}", stored)
    for kind, word in KINDS.items():
        names = labels.given_names(model, kind)
        if names != [stored.spec_name(kind, index) for index in stored.ids(kind)]:
            raise _CompileError(f"it gives a {word} another id", stored)

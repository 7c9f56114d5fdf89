"""Writes a stored model's values into the compiled model, which has the same layout.

This is what makes the numbers exact, and what keeps edits that were made after compiling.
"""

import functools

import mujoco
import numpy as np

from batchstudio.history.model import model_arrays, translation
from batchstudio.history.model.model_arrays import KINDS, StoredModel

# Every array of floats is written, except these. The compiler's own values are the right ones.
_COMPILED_PREFIXES = ("flex", "body_margin", "mesh_vert", "mesh_normal", "mesh_texcoord")
# Most integers are addresses, which only the compiler may set. These are plain settings.
_INTEGER_SUFFIXES = (
    *("_group", "limited", "_contype", "_conaffinity", "_sameframe", "_mode", "_castshadow"),
    *("geom_condim", "geom_priority", "pair_dim", "jnt_actgravcomp", "eq_active0"),
    *("cam_projection", "cam_orthographic", "cam_resolution", "cam_output"),
    *("light_type", "light_directional", "light_active", "tex_colorspace", "mat_texuniform"),
    *("tendon_tensionref", "tree_sleep_policy"),
)
# These integers are ids, each of the kind that is given, or -1 for none.
_KIND_OF_REFERENCE = {
    **dict.fromkeys(("geom_matid", "site_matid", "skin_matid", "tendon_matid"), "mat"),
    "flex_matid": "mat",
    "mat_texid": "tex",
    "light_texid": "tex",
    "cam_targetbodyid": "body",
    "light_targetbodyid": "body",
}


def write_values(model: mujoco.MjModel, stored: StoredModel) -> None:
    """Writes every stored value for which the model has a place."""
    for field, current in model_arrays.fields_of(model):
        # Older bindings show some colours of `vis` as empty arrays, which cannot be written.
        if field not in stored or not current.size or not _is_written(field, current):
            continue
        values = stored[field]
        if values.shape != current.shape:
            # The plastic state is named as a whole if its size has changed.
            if values.any() and field != "key_plastic":
                stored.lost.append(f"the field {field}")
        elif current.ndim:
            _check_references(stored, field)
            current[...] = values
        elif values != current:
            *path, name = field.split(".")
            setattr(functools.reduce(getattr, path, model), name, values.item())
    # A recorded row may activate the stand-in for a lost equality, so it must have no effect.
    stand_ins = stored["eq_type"] == translation.UNKNOWN
    model.eq_obj1id[stand_ins] = 0
    model.eq_data[stand_ins] = 0


def clear_spec_names(model: mujoco.MjModel, stored: StoredModel) -> None:
    """Takes away the names that unnamed objects were given for the spec."""
    # The text of the names cannot be changed, but its first terminator is an empty string.
    empty = model.names.index(0)
    for kind in KINDS:
        unnamed = [index for index, name in enumerate(stored.names[kind]) if not name]
        getattr(model, f"name_{kind}adr")[unnamed] = empty


def _is_written(field: str, current: np.ndarray) -> bool:
    if field.startswith(("opt.", "vis.", "stat.", "flg_")) or field in _KIND_OF_REFERENCE:
        return True
    if field.startswith(_COMPILED_PREFIXES):
        return False
    return current.dtype.kind == "f" or field.endswith(_INTEGER_SUFFIXES)


def _check_references(stored: StoredModel, field: str) -> None:
    if field in _KIND_OF_REFERENCE:
        count = len(stored.ids(_KIND_OF_REFERENCE[field]))
        if ((stored[field] < -1) | (stored[field] >= count)).any():
            raise model_arrays.damaged(f"its {field} is out of range")

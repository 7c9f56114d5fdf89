"""Translates a stored model's fields into the terms of the MuJoCo that is running.

The numbers of enums and flags move between versions, so they are matched by name. The other
changes here are of a field's meaning or layout, and most follow MuJoCo's changelog.
"""

import mujoco
import numpy as np

from batchstudio.history.model import model_arrays
from batchstudio.history.model.model_arrays import StoredModel

UNKNOWN = -1
"""The translation of an enum's member that the running MuJoCo does not have."""

RUNNING = model_arrays.parse_version(mujoco.__version__)

ENUM_OF_FIELD = {
    "opt.integrator": "mjtIntegrator",
    "opt.cone": "mjtCone",
    "opt.jacobian": "mjtJacobian",
    "opt.solver": "mjtSolver",
    "opt.fricmix": "mjtFricMix",
    "opt.solmix": "mjtSolMix",
    "body_sameframe": "mjtSameFrame",
    "geom_sameframe": "mjtSameFrame",
    "site_sameframe": "mjtSameFrame",
    "tree_sleep_policy": "mjtSleepPolicy",
    "jnt_type": "mjtJoint",
    "geom_type": "mjtGeom",
    "site_type": "mjtGeom",
    "cam_mode": "mjtCamLight",
    "cam_projection": "mjtProjection",
    "light_mode": "mjtCamLight",
    "light_type": "mjtLightType",
    "flex_selfcollide": "mjtFlexSelf",
    "tex_type": "mjtTexture",
    "tex_colorspace": "mjtColorSpace",
    "eq_type": "mjtEq",
    "eq_objtype": "mjtObj",
    "tendon_tensionref": "mjtTendonRef",
    "wrap_type": "mjtWrap",
    "actuator_trntype": "mjtTrn",
    "actuator_dyntype": "mjtDyn",
    "actuator_gaintype": "mjtGain",
    "actuator_biastype": "mjtBias",
    "sensor_type": "mjtSensor",
    "sensor_datatype": "mjtDataType",
    "sensor_needstage": "mjtStage",
    "sensor_objtype": "mjtObj",
    "sensor_reftype": "mjtObj",
    "tuple_objtype": "mjtObj",
}

# Each of these enums replaced a boolean: the boolean's field, and the members for false and true.
_FORMER_BOOLEANS = {
    "light_type": ("light_directional", "mjLIGHT_SPOT", "mjLIGHT_DIRECTIONAL"),
    "cam_projection": ("cam_orthographic", "mjPROJ_PERSPECTIVE", "mjPROJ_ORTHOGRAPHIC"),
}
_ENUM_OF_FLAGS = {"opt.disableflags": "mjtDisableBit", "opt.enableflags": "mjtEnableBit"}


def translate(stored: StoredModel) -> None:
    """Rewrites the fields as the running MuJoCo would have written them."""
    _translate_enums(stored)
    _translate_former_booleans(stored)
    _translate_flags(stored)
    _translate_texture_roles(stored)
    _translate_metals(stored)
    _translate_margins(stored)
    _translate_cables(stored)
    _translate_flex_materials(stored)
    # The twelfth column asks `mj_setConst` to compute a weld's pose again. With zero it keeps
    # the stored pose, as the versions with eleven columns do.
    eq_data = stored["eq_data"][:, : mujoco.mjNEQDATA]
    stored.fields["eq_data"] = np.pad(eq_data, [(0, 0), (0, mujoco.mjNEQDATA - eq_data.shape[1])])


def is_member(stored: StoredModel, field: str, *members: str) -> np.ndarray:
    """Returns where a translated field is one of the members, which this MuJoCo may not have."""
    numbers = model_arrays.installed_enums().get(ENUM_OF_FIELD[field], {})
    return np.isin(stored[field], [numbers[name] for name in members if name in numbers])


def changed_between(stored: StoredModel, version: tuple[int, ...]) -> bool:
    """Returns whether just one of the stored and the running MuJoCo is older than a version."""
    return (stored.version < version) != (version > RUNNING)


def _translate_enums(stored: StoredModel) -> None:
    installed = model_arrays.installed_enums()
    for field, enum in ENUM_OF_FIELD.items():
        if field not in stored or enum not in installed:
            continue
        translated = np.full(stored[field].shape, UNKNOWN, np.int32)
        for member, number in stored.enums[enum].items():
            translated[stored[field] == number] = installed[enum].get(member, UNKNOWN)
        stored.fields[field] = translated


def _translate_former_booleans(stored: StoredModel) -> None:
    for field, (boolean, if_false, if_true) in _FORMER_BOOLEANS.items():
        enum = ENUM_OF_FIELD[field]
        if boolean in stored and hasattr(mujoco.MjModel, field):
            numbers = model_arrays.installed_enums()[enum]
            values = stored.fields.pop(boolean)
            stored.fields[field] = np.where(values, numbers[if_true], numbers[if_false])
        elif field in stored and hasattr(mujoco.MjModel, boolean):
            numbers = stored.enums[enum]
            values = stored.fields.pop(field)
            stored.fields[boolean] = values == numbers[if_true]
            others = ~np.isin(values, [numbers[if_false], numbers[if_true]])
            kind, _, part = field.partition("_")
            stored.lose(part, kind, np.flatnonzero(others))


def _translate_flags(stored: StoredModel) -> None:
    installed = model_arrays.installed_enums()
    known = installed["mjtDisableBit"] | installed["mjtEnableBit"]
    were_known = stored.enums["mjtDisableBit"] | stored.enums["mjtEnableBit"]
    flags = {
        member
        for field, enum in _ENUM_OF_FLAGS.items()
        for member, bit in stored.enums[enum].items()
        if member.startswith(("mjDSBL_", "mjENBL_")) and int(stored[field]) & bit
    }
    # One flag for all passive forces became one for springs and one for dampers.
    halves = {"mjDSBL_SPRING", "mjDSBL_DAMPER"}
    if "mjDSBL_PASSIVE" in flags and "mjDSBL_PASSIVE" not in known:
        flags = (flags - {"mjDSBL_PASSIVE"}) | halves
    elif halves <= flags and "mjDSBL_PASSIVE" in known:
        flags = (flags - halves) | {"mjDSBL_PASSIVE"}
    # Multiple contacts became the default, so the flag that enabled them now disables them.
    for old, new in (
        ("mjENBL_MULTICCD", "mjDSBL_MULTICCD"),
        ("mjDSBL_MULTICCD", "mjENBL_MULTICCD"),
    ):
        if old in were_known and new in known:
            flags = flags - {old} if old in flags else flags | {new}
    # So did islands. They divide the solver's work without changing the physics.
    flags -= {"mjENBL_ISLAND", "mjDSBL_ISLAND"} - known.keys()
    for field, enum in _ENUM_OF_FLAGS.items():
        stored.fields[field] = np.array(sum(installed[enum].get(flag, 0) for flag in flags))
    stored.lost += [f"the flag {flag}" for flag in sorted(flags - known.keys())]


def _translate_texture_roles(stored: StoredModel) -> None:
    """Reorders the columns of `mat_texid`, which has one for each role that a texture can have."""
    roles = model_arrays.installed_enums()["mjtTextureRole"]
    textures = np.full((len(stored.ids("mat")), roles["mjNTEXROLE"]), -1)
    for role, column in stored.enums["mjtTextureRole"].items():
        if role == "mjNTEXROLE":
            continue
        if role in roles:
            textures[:, roles[role]] = stored["mat_texid"][:, column]
        else:
            part = f"{role.removeprefix('mjTEXROLE_').lower()} texture"
            stored.lose(part, "mat", np.flatnonzero(stored["mat_texid"][:, column] >= 0))
    stored.fields["mat_texid"] = textures


def _translate_metals(stored: StoredModel) -> None:
    """Keeps Studio from drawing every material of an early 3.3 as metal.

    There, a material that says nothing has a `metallic` and `roughness` of 1. Later it has -1.
    """
    if stored.version < (3, 3, 7) <= RUNNING:
        unset = (stored["mat_metallic"] == 1) & (stored["mat_roughness"] == 1)
        stored["mat_metallic"][unset] = -1
        stored["mat_roughness"][unset] = -1


def _translate_margins(stored: StoredModel) -> None:
    if sign := model_arrays.gap_sign(stored.version):
        for kind in ("geom", "pair", "flex"):
            stored[f"{kind}_margin"][:] += sign * stored[f"{kind}_gap"]
    # A contact used to take the larger margin of its two geoms. Since 3.5 it takes their sum.
    if changed_between(stored, (3, 5)):
        collides = (stored["geom_contype"] | stored["geom_conaffinity"]) != 0
        has_margin = collides & (stored["geom_margin"] != 0)
        if len(set(stored["geom_bodyid"][has_margin])) > 1:
            stored.lost.append("the rule that combines the margins of two geoms")


def _translate_cables(stored: StoredModel) -> None:
    """Keeps the damping of a slack tendon, which 4.1 removed where the spring length is "0 L"."""
    if not changed_between(stored, (4, 1)):
        return
    lengths = stored["tendon_lengthspring"]
    spatial = ~is_member(stored, "wrap_type", "mjWRAP_JOINT")[stored["tendon_adr"]]
    damped = spatial & (lengths[:, 0] == 0) & (lengths[:, 1] > 0) & (stored["tendon_damping"] > 0)
    if stored.version < RUNNING:
        lengths[damped, 0] = 1e-9 * lengths[damped, 1]
    else:
        stored.lose("pull-only damping", "tendon", np.flatnonzero(damped))


def _translate_flex_materials(stored: StoredModel) -> None:
    """Since 4.0 a flex has a material for each of its elements."""
    if not changed_between(stored, (4, 0)):
        return
    materials = stored["flex_matid"]
    if stored.version < RUNNING:
        if stored["flex_elemnum"].sum() > len(stored["flex_elem"]):
            raise model_arrays.damaged("its flex_elem is too short")
        stored.fields["flex_matid"] = np.repeat(materials, stored["flex_elemnum"])
        return
    starts = stored["flex_elemadr"]
    stored.fields["flex_matid"] = materials[starts]
    mixed = [len(set(own)) > 1 for own in np.split(materials, starts[1:])]
    stored.lose("different materials", "flex", np.flatnonzero(mixed))

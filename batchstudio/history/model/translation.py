"""Puts a stored model's fields into the terms of the MuJoCo that is running.

`translate` matches enums and flags by name, since their numbers move between versions, and follows
the other changes in MuJoCo's changelog. `substitute` then replaces what this MuJoCo cannot be given
with something harmless, and names each loss. A stand-in keeps its object's id, name and share of
the state, so that recorded rows still fit.
"""

from collections.abc import Iterable

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.history.model import model_arrays
from batchstudio.history.model.model_arrays import ModelArrays, damaged, installed_enums
from batchstudio.history.schema.labels import read_name, read_names

UNKNOWN = -1
"""The translation of an enum's member that the running MuJoCo does not have."""

RUNNING = model_arrays.parse_version(mujoco.__version__)

# Each field's enum, and the member to use where this MuJoCo lacks the stored one. Without such a
# member, `substitute` replaces the whole object.
_ENUM_OF_FIELD: dict[str, tuple[str, str | None]] = {
    "opt.integrator": ("mjtIntegrator", "mjINT_IMPLICITFAST"),
    "opt.cone": ("mjtCone", "mjCONE_PYRAMIDAL"),
    "opt.jacobian": ("mjtJacobian", "mjJAC_AUTO"),
    "opt.solver": ("mjtSolver", "mjSOL_NEWTON"),
    "opt.fricmix": ("mjtFricMix", "mjFRICMIX_MAX"),
    "opt.solmix": ("mjtSolMix", "mjSOLMIX_AVERAGE"),
    "body_sameframe": ("mjtSameFrame", "mjSAMEFRAME_NONE"),
    "geom_sameframe": ("mjtSameFrame", "mjSAMEFRAME_NONE"),
    "site_sameframe": ("mjtSameFrame", "mjSAMEFRAME_NONE"),
    "tree_sleep_policy": ("mjtSleepPolicy", "mjSLEEP_NEVER"),
    "jnt_type": ("mjtJoint", None),
    "geom_type": ("mjtGeom", "mjGEOM_CYLINDER"),
    "site_type": ("mjtGeom", "mjGEOM_CYLINDER"),
    "cam_mode": ("mjtCamLight", "mjCAMLIGHT_FIXED"),
    "cam_projection": ("mjtProjection", "mjPROJ_PERSPECTIVE"),
    "light_mode": ("mjtCamLight", "mjCAMLIGHT_FIXED"),
    "light_type": ("mjtLightType", "mjLIGHT_SPOT"),
    "flex_selfcollide": ("mjtFlexSelf", "mjFLEXSELF_AUTO"),
    "tex_type": ("mjtTexture", "mjTEXTURE_2D"),
    "tex_colorspace": ("mjtColorSpace", "mjCOLORSPACE_AUTO"),
    "eq_type": ("mjtEq", None),
    "eq_objtype": ("mjtObj", None),
    "tendon_tensionref": ("mjtTendonRef", "mjTENREF_MEAN"),
    "wrap_type": ("mjtWrap", None),
    "actuator_trntype": ("mjtTrn", None),
    "actuator_dyntype": ("mjtDyn", None),
    "actuator_gaintype": ("mjtGain", None),
    "actuator_biastype": ("mjtBias", None),
    "sensor_type": ("mjtSensor", None),
    "sensor_datatype": ("mjtDataType", None),
    "sensor_needstage": ("mjtStage", None),
    "sensor_objtype": ("mjtObj", None),
    "sensor_reftype": ("mjtObj", None),
    "tuple_objtype": ("mjtObj", None),
}

# Each of these enums replaced a boolean: the boolean's field, and the members for false and true.
_FORMER_BOOLEANS = {
    "light_type": ("light_directional", "mjLIGHT_SPOT", "mjLIGHT_DIRECTIONAL"),
    "cam_projection": ("cam_orthographic", "mjPROJ_PERSPECTIVE", "mjPROJ_ORTHOGRAPHIC"),
}
_ENUM_OF_FLAGS = {"opt.disableflags": "mjtDisableBit", "opt.enableflags": "mjtEnableBit"}

KINDS = {
    "body": "body",
    "jnt": "joint",
    "geom": "geom",
    "site": "site",
    "cam": "camera",
    "light": "light",
    "flex": "flex",
    "mesh": "mesh",
    "skin": "skin",
    "hfield": "height field",
    "tex": "texture",
    "mat": "material",
    "pair": "pair",
    "exclude": "exclude",
    "eq": "equality",
    "tendon": "tendon",
    "actuator": "actuator",
    "sensor": "sensor",
    "numeric": "numeric",
    "text": "text",
    "tuple": "tuple",
    "key": "keyframe",
}
"""Each kind of object, by the prefix of its fields in `MjModel`, with our word for it."""

_MAX_NAMES_IN_PHRASE = 4

# A field that this MuJoCo lacks is a loss only where it differs from its default. That is zero
# for the fields that are not listed here.
_DEFAULTS = {
    "geom_solmix": (1,),
    "flex_solmix": (1,),
    "geom_castshadow": (1,),
    "cam_output": (0, 1),
    "light_range": (10,),
    "light_softness": (0.2,),
    "light_texid": (-1,),
    "site_dataid": (-1,),
    "tex_colorspace": (0, 1),
}
# These fields are derived from others, or matter only with something else that is named if lost.
_NO_LOSS_SUFFIXES = ("adr", "num", "0", "treeid", "actuatorid", "ctrlspec", "intprm")
_NO_LOSS_FIELDS = (
    *("tendon_type", "tendon_actfrclimited", "dof_length", "key_plastic"),
    *("opt.apirate", "opt.sleep_tolerance"),
)
# Most of a flex's arrays are derived, so only these are looked for.
_FLEX_SETTINGS = ("flex_solmix", "flex_adhesion", "flex_ipc", "flex_passive", "flex_internal")
_PLAIN_WORDS = {
    "actfrcrange": "actuator force limit",
    "capstan": "capstan friction",
    "castshadow": "shadow setting",
    "dampingpoly": "nonlinear damping",
    "dataid": "mesh",
    "springyield": "yield threshold",
    "stiffnesspoly": "nonlinear stiffness",
    "surfacevel": "surface velocity",
    "texid": "texture",
}


class StoredModel:
    """The fields of a stored model, which the steps of rebuilding read and adapt in place.

    Attributes:
        version: The version of MuJoCo that wrote the model.
        fields: The arrays by their dotted names. `stored[name]` is short for `fields[name]`.
        enums: The numbers of the enums' members in that version.
        name: The model's own name.
        names: The names of the objects of each kind. An object with no name has "".
        lost: A phrase for each thing that cannot be carried.
    """

    def __init__(self, arrays: ModelArrays) -> None:
        self.version = model_arrays.parse_version(arrays.version)
        self.fields = {name: value.copy() for name, value in arrays.fields.items()}
        self.enums = arrays.enums
        names = self["names"].tobytes()
        self.name = read_name(names, 0)
        self.names = {kind: read_names(names, self[f"name_{kind}adr"]) for kind in KINDS}
        self.lost: list[str] = []

    def __getitem__(self, field: str) -> np.ndarray:
        if field not in self.fields:
            raise damaged(f"it has no {field}")
        return self.fields[field]

    def __contains__(self, field: str) -> bool:
        return field in self.fields

    def ids(self, kind: str) -> range:
        """Returns the ids of all objects of a kind."""
        return range(len(self.names[kind]))

    def spec_name(self, kind: str, index: int | np.integer) -> str:
        """Returns an object's name in the spec.

        The parts of a spec refer to each other by name, so an object with no name is given one.
        It is taken away again after compiling.
        """
        if not 0 <= index < len(self.names[kind]):
            raise damaged(f"it refers to {KINDS[kind]} {index}, which it lacks")
        return self.names[kind][index] or f"unnamed:{kind}:{index}"

    def rows(self, field: str, start: int | np.integer, count: int | np.integer) -> np.ndarray:
        """Returns a view of one object's rows of a field that all objects of its kind share."""
        values = self[field]
        if count and not 0 <= int(start) <= int(start) + int(count) <= len(values):
            raise damaged(f"its {field} is too short")
        return values[int(start) : int(start) + int(count)]

    def part_rows(self, field: str, part: str, index: int) -> np.ndarray:
        """Returns a mesh's or a skin's rows of a field with one for each `part`, such as `vert`."""
        prefix = f"{field.partition('_')[0]}_{part}"
        return self.rows(field, self[f"{prefix}adr"][index], self[f"{prefix}num"][index])

    def copy_to(self, element: object, kind: str, index: int, *attributes: str) -> None:
        """Sets attributes of a spec's element from its kind's fields of those names.

        An attribute or field that one of the two versions lacks is skipped.
        """
        for attribute in attributes:
            if f"{kind}_{attribute}" in self and hasattr(element, attribute):
                setattr(element, attribute, self[f"{kind}_{attribute}"][index].tolist())

    def lose(self, part: str, kind: str, ids: Iterable[int | np.integer]) -> None:
        """Notes that a part of some objects is lost, or the objects themselves if `part` is "".

        The phrase reads like "the plugin of actuator grip". An object with no name goes by its id.
        """
        labels = [self.names[kind][index] or str(index) for index in ids]
        start = f"the {part} of" if part else "the"
        if len(labels) > _MAX_NAMES_IN_PHRASE:
            self.lost.append(f"{start} {KINDS[kind]} {labels[0]} and {len(labels) - 1} more")
        else:
            self.lost += [f"{start} {KINDS[kind]} {label}" for label in labels]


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


def substitute(stored: StoredModel) -> None:
    """Replaces everything that the running MuJoCo cannot be given. Call it after `translate`."""
    _replace_unknown_members(stored)
    _name_missing_fields(stored)
    _replace_shapes(stored)
    _replace_textures(stored)
    _replace_wraps(stored)
    _replace_actuators(stored)
    _name_flex_elasticity(stored)
    _replace_equalities(stored)
    _replace_sensors(stored)
    stored.lose("plugin", "body", np.flatnonzero(stored["body_plugin"] >= 0))


def drop_flexes(stored: StoredModel) -> None:
    """Leaves out every flex. The bodies of their vertices stay. Call it before `substitute`."""
    stored.lose("", "flex", stored.ids("flex"))
    stored.names["flex"] = []
    for field, values in stored.fields.items():
        if field.startswith("flex"):
            stored.fields[field] = values[:0]


def _is_member(stored: StoredModel, field: str, *members: str) -> np.ndarray:
    """Returns where a translated field is one of the members, which this MuJoCo may not have."""
    numbers = installed_enums().get(_ENUM_OF_FIELD[field][0], {})
    return np.isin(stored[field], [numbers[name] for name in members if name in numbers])


def _changed_between(stored: StoredModel, version: tuple[int, ...]) -> bool:
    """Returns whether just one of the stored and the running MuJoCo is older than a version."""
    return (stored.version < version) != (version > RUNNING)


def _translate_enums(stored: StoredModel) -> None:
    installed = installed_enums()
    for field, (enum, _) in _ENUM_OF_FIELD.items():
        if field not in stored or enum not in installed:
            continue
        translated = np.full(stored[field].shape, UNKNOWN, np.int32)
        for member, number in stored.enums[enum].items():
            translated[stored[field] == number] = installed[enum].get(member, UNKNOWN)
        stored.fields[field] = translated


def _translate_former_booleans(stored: StoredModel) -> None:
    for field, (boolean, if_false, if_true) in _FORMER_BOOLEANS.items():
        enum, _ = _ENUM_OF_FIELD[field]
        if boolean in stored and hasattr(mujoco.MjModel, field):
            numbers = installed_enums()[enum]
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
    installed = installed_enums()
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
    roles = installed_enums()["mjtTextureRole"]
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
    if _changed_between(stored, (3, 5)):
        collides = (stored["geom_contype"] | stored["geom_conaffinity"]) != 0
        has_margin = collides & (stored["geom_margin"] != 0)
        if len(set(stored["geom_bodyid"][has_margin])) > 1:
            stored.lost.append("the rule that combines the margins of two geoms")


def _translate_cables(stored: StoredModel) -> None:
    """Keeps the damping of a slack tendon, which 4.1 removed where the spring length is "0 L"."""
    if not _changed_between(stored, (4, 1)):
        return
    lengths = stored["tendon_lengthspring"]
    spatial = ~_is_member(stored, "wrap_type", "mjWRAP_JOINT")[stored["tendon_adr"]]
    damped = spatial & (lengths[:, 0] == 0) & (lengths[:, 1] > 0) & (stored["tendon_damping"] > 0)
    if stored.version < RUNNING:
        lengths[damped, 0] = 1e-9 * lengths[damped, 1]
    else:
        stored.lose("pull-only damping", "tendon", np.flatnonzero(damped))


def _translate_flex_materials(stored: StoredModel) -> None:
    """Since 4.0 a flex has a material for each of its elements."""
    if not _changed_between(stored, (4, 0)):
        return
    materials = stored["flex_matid"]
    if stored.version < RUNNING:
        if stored["flex_elemnum"].sum() > len(stored["flex_elem"]):
            raise damaged("its flex_elem is too short")
        stored.fields["flex_matid"] = np.repeat(materials, stored["flex_elemnum"])
        return
    starts = stored["flex_elemadr"]
    stored.fields["flex_matid"] = materials[starts]
    mixed = [len(set(own)) > 1 for own in np.split(materials, starts[1:])]
    stored.lose("different materials", "flex", np.flatnonzero(mixed))


def _lose_field(stored: StoredModel, field: str, where: np.ndarray) -> None:
    """Names the loss of a field, for the objects that have a true value in their row of `where`."""
    if not where.any():
        return
    prefix, _, part = field.partition("_")
    part = _PLAIN_WORDS.get(part, part)
    if field.startswith("opt."):
        stored.lost.append(f"the option {field.removeprefix('opt.')}")
    elif prefix in KINDS and len(where) == len(stored.ids(prefix)):
        stored.lose(part, prefix, np.flatnonzero(where.reshape(len(where), -1).any(axis=1)))
    elif prefix == "dof":
        stored.lose(part, "jnt", np.unique(stored["dof_jntid"][np.nonzero(where)[0]]))
    elif prefix == "wrap":
        stored.lose(part, "tendon", _tendons_of(stored, np.nonzero(where)[0]))
    else:
        stored.lost.append(f"the field {field}")


def _tendons_of(stored: StoredModel, wraps: np.ndarray) -> np.ndarray:
    return np.unique(np.searchsorted(stored["tendon_adr"], wraps, side="right") - 1)


def _replace_unknown_members(stored: StoredModel) -> None:
    installed = installed_enums()
    for field, (enum, member) in _ENUM_OF_FIELD.items():
        if member and field in stored and enum in installed:
            unknown = stored[field] == UNKNOWN
            _lose_field(stored, field, unknown)
            stored[field][unknown] = installed[enum][member]


def _name_missing_fields(stored: StoredModel) -> None:
    """Names the settings that the model uses, and for which this MuJoCo has no field."""
    for field, values in stored.fields.items():
        prefix = field.partition("_")[0]
        if field.startswith("opt."):
            missing = not hasattr(mujoco.MjOption, field.removeprefix("opt."))
        elif prefix == "flex":
            missing = field in _FLEX_SETTINGS and not hasattr(mujoco.MjModel, field)
        else:
            missing = prefix in (*KINDS, "dof", "wrap") and not hasattr(mujoco.MjModel, field)
        if missing and field not in _NO_LOSS_FIELDS and not field.endswith(_NO_LOSS_SUFFIXES):
            defaults = np.array(_DEFAULTS.get(field, (0,)), values.dtype)
            _lose_field(stored, field, ~np.isin(values, defaults))


def _replace_shapes(stored: StoredModel) -> None:
    # A signed distance field comes from a plugin or an octree. It is drawn as its mesh anyway.
    fields = _is_member(stored, "geom_type", "mjGEOM_SDF")
    stored.lose("signed distance field", "geom", np.flatnonzero(fields))
    stored["geom_type"][fields] = int(mujoco.mjtGeom.mjGEOM_MESH)
    if not hasattr(mujoco.MjModel, "site_dataid"):
        meshes = _is_member(stored, "site_type", "mjGEOM_MESH")
        stored["site_type"][meshes] = int(mujoco.mjtGeom.mjGEOM_BOX)


def _replace_textures(stored: StoredModel) -> None:
    """Gives one white pixel to each texture whose file could not be read when it was stored."""
    absent = np.flatnonzero((stored["tex_adr"] < 0) | (stored["tex_width"] <= 0))
    if not absent.size:
        return
    stored.lose("", "tex", absent)
    stored["tex_adr"][absent] = len(stored["tex_data"])
    stored["tex_width"][absent] = 1
    stored["tex_height"][absent] = 1
    stored["tex_nchannel"][absent] = 3
    stored.fields["tex_data"] = np.append(stored["tex_data"], np.full(3, 255, np.uint8))


def _replace_wraps(stored: StoredModel) -> None:
    """Makes a tendon go around a spool as around any cylinder, if this MuJoCo has no spools."""
    unknown = stored["wrap_type"] == UNKNOWN
    stored.lose("spool", "tendon", _tendons_of(stored, np.flatnonzero(unknown)))
    stored["wrap_type"][unknown] = int(mujoco.mjtWrap.mjWRAP_CYLINDER)
    stored["wrap_prm"][unknown] = -1


def _replace_actuators(stored: StoredModel) -> None:
    """Makes an actuator that cannot be carried exert no force."""
    plugins = stored["actuator_plugin"] >= 0
    types = [stored[f"actuator_{part}type"] for part in ("trn", "dyn", "gain", "bias")]
    unknown = (np.array(types) == UNKNOWN).any(axis=0)
    if _changed_between(stored, (3, 12)):
        unknown |= _has_dc_motor_controller(stored)
    stored.lose("plugin", "actuator", np.flatnonzero(plugins))
    stored.lose("force", "actuator", np.flatnonzero(unknown & ~plugins))
    for index in np.flatnonzero(plugins | unknown):
        several = "actuator_ctrlnum" in stored and stored["actuator_ctrlnum"][index] != 1
        if several or stored["actuator_trntype"][index] == UNKNOWN:
            version = ".".join(map(str, stored.version))
            raise errors.Error(
                f"MuJoCo {mujoco.__version__} has no actuator with the controls of "
                f"{stored.names['actuator'][index] or f'actuator {index}'}. "
                f"Open the model with MuJoCo {version}."
            )
        # Only user dynamics can have any number of activations.
        has_state = stored["actuator_actnum"][index] > 0
        dynamics = mujoco.mjtDyn.mjDYN_USER if has_state else mujoco.mjtDyn.mjDYN_NONE
        stored["actuator_dyntype"][index] = int(dynamics)
        stored["actuator_gaintype"][index] = int(mujoco.mjtGain.mjGAIN_FIXED)
        stored["actuator_biastype"][index] = int(mujoco.mjtBias.mjBIAS_NONE)
        stored["actuator_gainprm"][index] = 0
        if "actuator_ctrlspec" in stored:
            stored["actuator_ctrlspec"][index] = 0


def _has_dc_motor_controller(stored: StoredModel) -> np.ndarray:
    """Returns which actuators are DC motors with a controller, which 3.12 redesigned."""
    motors = _is_member(stored, "actuator_gaintype", "mjGAIN_DCMOTOR")
    if stored.version < (3, 12):
        # This parameter was the mode of the input, where zero meant voltage.
        return motors & (stored["actuator_gainprm"][:, 8] != 0)
    voltage = stored.enums["mjtCtrlInput"]["mjINPUT_VOLTAGE"]
    return motors & (stored["actuator_ctrlspec"] != voltage)


def _name_flex_elasticity(stored: StoredModel) -> None:
    """Names the elastic flexes. A model has their stiffness matrices, but not their materials."""
    elastic = np.zeros(len(stored.ids("flex")), bool)
    for field, rows in (("flex_stiffness", "flex_elemadr"), ("flex_bending", "flex_edgeadr")):
        if field not in stored or not elastic.size:
            continue
        # Older versions have a row for each element or edge, and newer ones an address.
        starts = stored.fields.get(f"{field}adr", stored[rows])
        owners = np.flatnonzero(starts >= 0)
        for owner, own in zip(owners, np.split(stored[field], starts[owners][1:]), strict=False):
            elastic[owner] |= own.any()
    stored.lose("elasticity", "flex", np.flatnonzero(elastic))


def _replace_equalities(stored: StoredModel) -> None:
    """Marks the equalities that cannot be carried as `UNKNOWN`. They will constrain nothing."""
    members = ["mjEQ_CONNECT", "mjEQ_WELD", "mjEQ_JOINT", "mjEQ_TENDON"]
    if stored.ids("flex"):
        members.append("mjEQ_FLEX")
    unknown = ~_is_member(stored, "eq_type", *members)
    stored.lose("", "eq", np.flatnonzero(unknown))
    stored["eq_type"][unknown] = UNKNOWN


def _replace_sensors(stored: StoredModel) -> None:
    """Makes a sensor that cannot be carried a user sensor of the same size, which reads zero."""
    plugins = stored["sensor_plugin"] >= 0
    types = [stored[f"sensor_{part}"] for part in ("type", "objtype", "reftype", "datatype")]
    unknown = (np.array(types) == UNKNOWN).any(axis=0)
    unknown |= _has_unknown_data(stored, "mjSENS_CONTACT", "mjtConDataField")
    unknown |= _has_unknown_data(stored, "mjSENS_RANGEFINDER", "mjtRayDataField")
    if not hasattr(mujoco, "mjtRayDataField"):
        on_camera = _is_member(stored, "sensor_objtype", "mjOBJ_CAMERA")
        unknown |= on_camera & _is_member(stored, "sensor_type", "mjSENS_RANGEFINDER")
    if not stored.ids("flex"):
        unknown |= _is_member(stored, "sensor_objtype", "mjOBJ_FLEX")
    stored.lose("plugin", "sensor", np.flatnonzero(plugins))
    stored.lose("reading", "sensor", np.flatnonzero(unknown & ~plugins))
    replaced = plugins | unknown
    stored["sensor_type"][replaced] = int(mujoco.mjtSensor.mjSENS_USER)
    stored["sensor_datatype"][replaced] = int(mujoco.mjtDataType.mjDATATYPE_REAL)
    stored["sensor_objtype"][replaced] = int(mujoco.mjtObj.mjOBJ_UNKNOWN)
    stored["sensor_reftype"][replaced] = int(mujoco.mjtObj.mjOBJ_UNKNOWN)


def _has_unknown_data(stored: StoredModel, sensor_type: str, enum: str) -> np.ndarray:
    """Returns which sensors of a type report something that this MuJoCo cannot put in its place.

    The first integer parameter of such a sensor has a bit for each member of the enum.
    """
    sensors = _is_member(stored, "sensor_type", sensor_type)
    if enum not in stored.enums:
        return np.zeros_like(sensors)
    # Before there was a choice, a rangefinder reported the distance.
    known = installed_enums().get(enum, {"mjRAYDATA_DIST": 0})
    bits = sum(1 << bit for member, bit in known.items() if stored.enums[enum].get(member) == bit)
    return sensors & (stored["sensor_intprm"][:, 0] & ~bits != 0)

"""Makes a spec with the same objects as a stored model, in the order of their ids.

The spec gets only the values from which the compiler derives something. All others are written
into the compiled model, because the compiler would round, normalise or refuse some of them.
"""

import math

import mujoco
import numpy as np

from batchstudio.history.model import model_arrays, translation
from batchstudio.history.model.translation import StoredModel

# The compiler refuses sizes and masses of zero, which an edited model may have.
_SMALLEST = 1e-9
_MIN_ARENA_BYTES = 2**24
_MAX_ARENA_BYTES = 2**32
# So many faces of a convex hull are enough to tell whether it leaves out some of its mesh.
_FACES_TO_TEST = 128

# The members of `mjtObj` that are not spelled like the prefix of their fields.
_KIND_OF_OBJECT = {
    "xbody": "body",
    "joint": "jnt",
    "camera": "cam",
    "texture": "tex",
    "material": "mat",
    "equality": "eq",
}
_KIND_OF_TRANSMISSION = {
    "mjTRN_JOINT": "jnt",
    "mjTRN_JOINTINPARENT": "jnt",
    "mjTRN_SLIDERCRANK": "site",
    "mjTRN_TENDON": "tendon",
    "mjTRN_SITE": "site",
    "mjTRN_BODY": "body",
}
_KIND_OF_EQUALITY = {"mjEQ_JOINT": "jnt", "mjEQ_TENDON": "tendon", "mjEQ_FLEX": "flex"}


def make_spec(stored: StoredModel) -> mujoco.MjSpec:
    """Returns the spec of a model that `translation` has prepared for this MuJoCo."""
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
    _add_tree(spec, stored)
    adders = {
        "mesh": _add_mesh,
        "hfield": _add_height_field,
        "tex": _add_texture,
        "mat": lambda *_: spec.add_material(),
        "skin": _add_skin,
        "flex": _add_flex,
        "pair": _add_pair,
        "exclude": _add_exclude,
        "eq": _add_equality,
        "tendon": _add_tendon,
        "actuator": _add_actuator,
        "sensor": _add_sensor,
        "numeric": _add_numeric,
        "text": _add_text,
        "tuple": _add_tuple,
        "key": lambda *_: spec.add_key(),
    }
    for kind, add in adders.items():
        for index in stored.ids(kind):
            add(spec, stored, index).name = stored.spec_name(kind, index)
    return spec


def _add_tree(spec: mujoco.MjSpec, stored: StoredModel) -> None:
    """Adds the bodies, with their joints, geoms, sites, cameras and lights."""
    bodies = [spec.worldbody]
    for index in stored.ids("body")[1:]:
        parent = stored["body_parentid"][index]
        if not 0 <= parent < index:
            raise model_arrays.damaged(f"body {index} comes before its parent")
        bodies.append(_add_body(bodies[parent], stored, index))
    adders = {
        "jnt": _add_joint,
        "geom": _add_geom,
        "site": _add_site,
        "cam": _add_camera,
        "light": lambda body, *_: body.add_light(),
    }
    for kind, add in adders.items():
        for index in stored.ids(kind):
            body = bodies[stored[f"{kind}_bodyid"][index]]
            add(body, stored, index).name = stored.spec_name(kind, index)


def _add_body(parent: mujoco.MjsBody, stored: StoredModel, index: int) -> mujoco.MjsBody:
    body = parent.add_body()
    body.name = stored.spec_name("body", index)
    stored.copy_to(body, "body", index, "pos", "quat", "gravcomp", "ipos", "iquat")
    body.explicitinertial = True
    body.mass = np.fmax(stored["body_mass"][index], _SMALLEST)
    body.inertia = np.fmax(stored["body_inertia"][index], _SMALLEST)
    body.mocap = bool(stored["body_mocapid"][index] >= 0)
    if hasattr(body, "simple") and not stored["body_simple"][index]:
        body.simple = False
    return body


def _add_joint(body: mujoco.MjsBody, stored: StoredModel, index: int) -> mujoco.MjsJoint:
    joint = body.add_joint()
    joint.type = mujoco.mjtJoint(stored["jnt_type"][index])
    stored.copy_to(joint, "jnt", index, "pos", "axis")
    if joint.type != mujoco.mjtJoint.mjJNT_FREE:
        # A sensor of a limit compiles only if there is one. The stored limits are written later.
        joint.range = (0, 1)
    # Without any armature, the compiler would stumble over two joints that move the same way.
    joint.armature = np.fmax(stored["dof_armature"][stored["jnt_dofadr"][index]], _SMALLEST)
    if hasattr(joint, "springyield") and "jnt_plasticadr" in stored:
        # A spring that can yield has a share of the state.
        joint.springyield = joint.stiffness[0] = float(stored["jnt_plasticadr"][index] >= 0)
    return joint


def _add_geom(body: mujoco.MjsBody, stored: StoredModel, index: int) -> mujoco.MjsGeom:
    geom = body.add_geom()
    geom.type = mujoco.mjtGeom(stored["geom_type"][index])
    geom.size = np.fmax(stored["geom_size"][index], _SMALLEST)
    stored.copy_to(geom, "geom", index, "pos", "quat", "contype", "conaffinity")
    stored.copy_to(geom, "geom", index, "margin", "gap", "surfacevel", "adhesion")
    if geom.type == mujoco.mjtGeom.mjGEOM_MESH:
        geom.meshname = stored.spec_name("mesh", stored["geom_dataid"][index])
    elif geom.type == mujoco.mjtGeom.mjGEOM_HFIELD:
        geom.hfieldname = stored.spec_name("hfield", stored["geom_dataid"][index])
    return geom


def _add_site(body: mujoco.MjsBody, stored: StoredModel, index: int) -> mujoco.MjsSite:
    site = body.add_site()
    site.type = mujoco.mjtGeom(stored["site_type"][index])
    site.size = np.fmax(stored["site_size"][index], _SMALLEST)
    stored.copy_to(site, "site", index, "pos", "quat")
    if site.type == mujoco.mjtGeom.mjGEOM_MESH:
        site.meshname = stored.spec_name("mesh", stored["site_dataid"][index])
    return site


def _add_camera(body: mujoco.MjsBody, stored: StoredModel, index: int) -> mujoco.MjsCamera:
    camera = body.add_camera()
    # The size of a rangefinder on a camera depends on the resolution.
    resolution = stored["cam_resolution"][index]
    camera.resolution = resolution if (resolution > 0).all() else (1, 1)
    return camera


def _add_mesh(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsMesh:
    mesh = spec.add_mesh()
    # Bodies have their stored inertias. This is the one method that accepts a flat mesh.
    mesh.inertia = mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL
    mesh.uservert = _vertices_for_hull(stored, index).ravel().tolist()
    mesh.userface = _corners(stored, "mesh_face", "vert", index)
    mesh.usernormal = stored.part_rows("mesh_normal", "normal", index).ravel().tolist()
    normal_indices = _corners(stored, "mesh_facenormal", "normal", index)
    if hasattr(mesh, "userfacenormal"):
        mesh.userfacenormal = normal_indices
    if stored["mesh_texcoordadr"][index] >= 0:
        mesh.usertexcoord = stored.part_rows("mesh_texcoord", "texcoord", index).ravel().tolist()
        mesh.userfacetexcoord = _corners(stored, "mesh_facetexcoord", "texcoord", index)
    if hasattr(mesh, "needhull"):
        mesh.needhull = bool(stored["mesh_graphadr"][index] >= 0)
    return mesh


def _corners(stored: StoredModel, field: str, part: str, index: int) -> list[int]:
    """Returns the corners of a mesh's faces, as indices into its vertices, normals or so."""
    indices = stored.part_rows(field, "face", index)
    if ((indices < 0) | (indices >= stored[f"mesh_{part}num"][index])).any():
        raise model_arrays.damaged(f"its {field} is out of range")
    return indices.ravel().tolist()


def _vertices_for_hull(stored: StoredModel, index: int) -> np.ndarray:
    """Returns vertices from which the compiler makes the same convex hull as the stored one.

    They are the mesh's own, unless `maxhullvert` made the hull smaller than the mesh. Then the
    vertices that it left out are moved inside it until the model is compiled.
    """
    vertices = stored.part_rows("mesh_vert", "vert", index).astype(float)
    if (start := stored["mesh_graphadr"][index]) < 0:
        return vertices
    on_hull, faces = read_hull(stored["mesh_graph"][start:])
    corners = vertices[faces[:_FACES_TO_TEST]]
    directions = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    heights = vertices @ directions.T
    excess = heights.max(axis=0) - heights[on_hull].max(axis=0)
    if (excess <= 1e-5 * np.ptp(heights, axis=0)).all():
        return vertices
    centre = vertices[on_hull].mean(axis=0)
    moved = centre + 0.01 * (vertices - centre)
    moved[on_hull] = vertices[on_hull]
    return moved


def read_hull(graph: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the vertices and the faces of the hull at the start of `graph`, as vertex ids."""
    vertices, faces = graph[:2].tolist()
    first_face = 2 + 3 * vertices + 3 * faces
    return (
        graph[2 + vertices : 2 + 2 * vertices],
        graph[first_face : first_face + 3 * faces].reshape(-1, 3),
    )


def _add_height_field(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsHField:
    field = spec.add_hfield()
    stored.copy_to(field, "hfield", index, "nrow", "ncol")
    field.size = np.fmax(stored["hfield_size"][index], _SMALLEST)
    heights = stored.rows("hfield_data", stored["hfield_adr"][index], field.nrow * field.ncol)
    field.userdata = heights.tolist()
    return field


def _add_texture(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsTexture:
    texture = spec.add_texture()
    texture.type = mujoco.mjtTexture(stored["tex_type"][index])
    stored.copy_to(texture, "tex", index, "width", "height", "nchannel")
    size = texture.width * texture.height * texture.nchannel
    texture.data = stored.rows("tex_data", stored["tex_adr"][index], size).tobytes()
    return texture


def _add_skin(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsSkin:
    def flat(field: str, part: str) -> list[float]:
        return stored.part_rows(field, part, index).ravel().tolist()

    skin = spec.add_skin()
    skin.vert = flat("skin_vert", "vert")
    skin.face = flat("skin_face", "face")
    if (start := stored["skin_texcoordadr"][index]) >= 0:
        count = stored["skin_vertnum"][index]
        skin.texcoord = stored.rows("skin_texcoord", start, count).ravel().tolist()
    skin.bodyname = [stored.spec_name("body", int(i)) for i in flat("skin_bonebodyid", "bone")]
    skin.bindpos = flat("skin_bonebindpos", "bone")
    skin.bindquat = flat("skin_bonebindquat", "bone")
    starts, counts = flat("skin_bonevertadr", "bone"), flat("skin_bonevertnum", "bone")
    bones = [(int(start), int(count)) for start, count in zip(starts, counts, strict=True)]
    skin.vertid = [stored.rows("skin_bonevertid", *bone).tolist() for bone in bones]
    skin.vertweight = [stored.rows("skin_bonevertweight", *bone).tolist() for bone in bones]
    return skin


def _add_flex(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsFlex:
    """Adds a flex whose vertices are fixed to bodies, without its elasticity."""
    flex = spec.add_flex()
    # The order of a flex's edges is the compiler's choice, so no array is written afterwards.
    settings = (
        *("dim", "radius", "rgba", "group", "flatskin", "edgestiffness", "edgedamping"),
        *("contype", "conaffinity", "condim", "priority", "friction", "solmix", "solref", "solimp"),
        *("margin", "gap", "selfcollide", "activelayers", "internal", "passive"),
        *("adhesion", "adhesionside", "ipc"),
    )
    stored.copy_to(flex, "flex", index, *settings)
    vertices = stored["flex_vertadr"][index], stored["flex_vertnum"][index]
    bodies = stored.rows("flex_vertbodyid", *vertices)
    flex.vertbody = [stored.spec_name("body", body) for body in bodies]
    if not stored["flex_centered"][index]:
        flex.vert = stored.rows("flex_vert", *vertices).ravel().tolist()
    corners = stored["flex_elemdataadr"][index], int(stored["flex_elemnum"][index]) * (flex.dim + 1)
    flex.elem = stored.rows("flex_elem", *corners).tolist()
    if (start := stored["flex_texcoordadr"][index]) < 0:
        return flex
    # Older versions have one pair of texture coordinates for each vertex.
    indexed = "flex_elemtexcoord" in stored
    indices = stored.rows("flex_elemtexcoord" if indexed else "flex_elem", *corners)
    if hasattr(flex, "elemtexcoord"):
        flex.texcoord = stored.rows("flex_texcoord", start, indices.max() + 1).ravel().tolist()
        flex.elemtexcoord = indices.tolist()
    else:
        coordinates = np.zeros((len(bodies), 2))
        coordinates[stored.rows("flex_elem", *corners)] = stored["flex_texcoord"][start + indices]
        flex.texcoord = coordinates.ravel().tolist()
    return flex


def _kind_of(object_type: int) -> str:
    word = str(mujoco.mjtObj(object_type).name).removeprefix("mjOBJ_").lower()
    return _KIND_OF_OBJECT.get(word, word)


def _add_pair(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsPair:
    pair = spec.add_pair()
    pair.geomname1 = stored.spec_name("geom", stored["pair_geom1"][index])
    pair.geomname2 = stored.spec_name("geom", stored["pair_geom2"][index])
    stored.copy_to(pair, "pair", index, "adhesion")
    return pair


def _add_exclude(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsExclude:
    exclude = spec.add_exclude()
    signature = int(stored["exclude_signature"][index])
    exclude.bodyname1 = stored.spec_name("body", (signature >> 16) & 0xFFFF)
    exclude.bodyname2 = stored.spec_name("body", signature & 0xFFFF)
    return exclude


def _add_equality(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsEquality:
    equality = spec.add_equality()
    if stored["eq_type"][index] == translation.UNKNOWN:
        # After compiling, this stand-in is made to connect the world to itself.
        equality.type = mujoco.mjtEq.mjEQ_CONNECT
        equality.objtype = mujoco.mjtObj.mjOBJ_BODY
        equality.name1 = stored.spec_name("body", 1)
        return equality
    equality.type = mujoco.mjtEq(stored["eq_type"][index])
    equality.objtype = mujoco.mjtObj(stored["eq_objtype"][index])
    kind = _KIND_OF_EQUALITY.get(equality.type.name) or _kind_of(stored["eq_objtype"][index])
    equality.name1 = stored.spec_name(kind, stored["eq_obj1id"][index])
    if (second := stored["eq_obj2id"][index]) >= 0:
        equality.name2 = stored.spec_name(kind, second)
    return equality


def _add_tendon(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsTendon:
    tendon = spec.add_tendon()
    stored.copy_to(tendon, "tendon", index, "armature")
    # A sensor of a limit compiles only if there is one. The stored limits are written later.
    tendon.range = (0, 1)
    if hasattr(tendon, "springyield") and "tendon_plasticadr" in stored:
        # A spring that can yield has a share of the state. That and capstan friction both need a
        # stiffness to compile.
        tendon.springyield = float(stored["tendon_plasticadr"][index] >= 0)
        tendon.stiffness[0] = 1
    start = int(stored["tendon_adr"][index])
    for wrap in range(start, start + int(stored["tendon_num"][index])):
        wrap_type = mujoco.mjtWrap(stored["wrap_type"][wrap]).name
        target = stored["wrap_objid"][wrap]
        parameter = float(stored["wrap_prm"][wrap])
        if wrap_type == "mjWRAP_JOINT":
            added = tendon.wrap_joint(stored.spec_name("jnt", target), parameter)
        elif wrap_type == "mjWRAP_PULLEY":
            added = tendon.wrap_pulley(parameter)
        elif wrap_type == "mjWRAP_SITE":
            added = tendon.wrap_site(stored.spec_name("site", target))
        elif wrap_type == "mjWRAP_SPOOL":
            added = tendon.wrap_geom(stored.spec_name("geom", target), "")
            # The real number of turns is in `wrap_prm`, which is written after compiling.
            added.turns = 0
        else:
            side = stored.spec_name("site", round(parameter)) if parameter >= 0 else ""
            added = tendon.wrap_geom(stored.spec_name("geom", target), side)
        stored.copy_to(added, "wrap", wrap, "capstan")
    return tendon


def _add_actuator(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsActuator:
    actuator = spec.add_actuator()
    actuator.dyntype = mujoco.mjtDyn(stored["actuator_dyntype"][index])
    actuator.gaintype = mujoco.mjtGain(stored["actuator_gaintype"][index])
    actuator.biastype = mujoco.mjtBias(stored["actuator_biastype"][index])
    actuator.actdim = int(stored["actuator_actnum"][index])
    stored.copy_to(actuator, "actuator", index, "actearly", "dynprm", "gainprm", "biasprm")
    stored.copy_to(actuator, "actuator", index, "cranklength", "armature")
    if _takes_input_signature(actuator.gaintype.name):
        stored.copy_to(actuator, "actuator", index, "ctrlspec")
    if hasattr(actuator, "damping") and "actuator_damping" in stored:
        # From this the compiler finds the joints and tendons that an actuator damps.
        actuator.damping = [
            stored["actuator_damping"][index],
            *stored["actuator_dampingpoly"][index],
        ]
    _copy_history(actuator, stored, "actuator", index)

    transmission = mujoco.mjtTrn(stored["actuator_trntype"][index])
    target, second = stored["actuator_trnid"][index]
    if transmission.name == "mjTRN_SO3":
        # The compiler makes this from a ball joint, or from a site with a reference site.
        transmission = mujoco.mjtTrn.mjTRN_SITE if second >= 0 else mujoco.mjtTrn.mjTRN_JOINT
    actuator.trntype = transmission
    actuator.target = stored.spec_name(_KIND_OF_TRANSMISSION[transmission.name], target)
    if transmission == mujoco.mjtTrn.mjTRN_SLIDERCRANK:
        actuator.slidersite = stored.spec_name("site", second)
    elif transmission == mujoco.mjtTrn.mjTRN_SITE and second >= 0:
        actuator.refsite = stored.spec_name("site", second)
    return actuator


def _takes_input_signature(gain_type: str) -> bool:
    """Returns whether this MuJoCo lets an actuator of that type say what its controls are."""
    if gain_type in ("mjGAIN_SO3", "mjGAIN_PID"):
        return True
    if gain_type == "mjGAIN_DCMOTOR":
        return translation.RUNNING >= (3, 12)
    # For other types it is only a label. Versions that have this member accept one.
    return "mjINPUT_PRESSURE" in model_arrays.installed_enums().get("mjtCtrlInput", {})


def _add_sensor(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsSensor:
    sensor = spec.add_sensor()
    sensor.type = mujoco.mjtSensor(stored["sensor_type"][index])
    sensor.datatype = mujoco.mjtDataType(stored["sensor_datatype"][index])
    sensor.needstage = mujoco.mjtStage(stored["sensor_needstage"][index])
    stored.copy_to(sensor, "sensor", index, "dim", "intprm")
    for role in ("obj", "ref"):
        object_type = stored[f"sensor_{role}type"][index]
        target = stored[f"sensor_{role}id"][index]
        if object_type != int(mujoco.mjtObj.mjOBJ_UNKNOWN) and target >= 0:
            setattr(sensor, f"{role}type", mujoco.mjtObj(object_type))
            setattr(sensor, f"{role}name", stored.spec_name(_kind_of(object_type), target))
    is_rangefinder = sensor.type == mujoco.mjtSensor.mjSENS_RANGEFINDER
    if is_rangefinder and hasattr(mujoco, "mjtRayDataField") and not sensor.intprm[0]:
        # Before there was a choice, a rangefinder reported the distance.
        sensor.intprm[0] = 1 << int(mujoco.mjtRayDataField.mjRAYDATA_DIST)
    _check_readings(sensor, stored, index)
    _copy_history(sensor, stored, "sensor", index)
    return sensor


def _check_readings(sensor: mujoco.MjsSensor, stored: StoredModel, index: int) -> None:
    """Refuses a count of rays or contacts for which the compiler would allocate any amount."""
    readings = 0
    if sensor.type.name == "mjSENS_CONTACT":
        readings = sensor.intprm[2]
    elif sensor.type.name == "mjSENS_RANGEFINDER" and sensor.objtype.name == "mjOBJ_CAMERA":
        readings = math.prod(stored["cam_resolution"][stored["sensor_objid"][index]].tolist())
    if not 0 <= readings <= sensor.dim:
        raise model_arrays.damaged(f"sensor {index} has more readings than its sensor_dim")


def _copy_history(
    element: mujoco.MjsActuator | mujoco.MjsSensor, stored: StoredModel, kind: str, index: int
) -> None:
    """Sizes the buffer of past values that a delay needs."""
    if hasattr(element, "nsample") and f"{kind}_history" in stored:
        element.nsample, element.interp = stored[f"{kind}_history"][index].tolist()
        if element.nsample * getattr(element, "dim", 1) > stored["nhistory"]:
            raise model_arrays.damaged(f"its {kind}_history does not fit its nhistory")


def _add_numeric(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsNumeric:
    numeric = spec.add_numeric()
    data = stored.rows("numeric_data", stored["numeric_adr"][index], stored["numeric_size"][index])
    numeric.size = len(data)
    return numeric


def _add_text(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsText:
    text = spec.add_text()
    data = stored.rows("text_data", stored["text_adr"][index], stored["text_size"][index] - 1)
    text.data = data.tobytes().decode(errors="replace")
    return text


def _add_tuple(spec: mujoco.MjSpec, stored: StoredModel, index: int) -> mujoco.MjsTuple:
    rows = stored["tuple_adr"][index], stored["tuple_size"][index]
    types = stored.rows("tuple_objtype", *rows).tolist()
    targets = stored.rows("tuple_objid", *rows)
    added = spec.add_tuple()
    added.objtype = types
    added.objname = [
        stored.spec_name(_kind_of(object_type), target)
        for object_type, target in zip(types, targets, strict=True)
    ]
    added.objprm = np.zeros(len(types)).tolist()
    return added

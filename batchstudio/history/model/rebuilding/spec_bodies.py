"""Adds a stored model's bodies to a spec, with their joints, geoms, sites, cameras and lights.

The spec gets only the values from which the compiler derives something. All others are written
into the compiled model, because the compiler would round, normalise or refuse some of them.
"""

import mujoco
import numpy as np

from batchstudio.history.model import model_arrays
from batchstudio.history.model.model_arrays import StoredModel

# The compiler refuses sizes and masses of zero, which an edited model may have.
_SMALLEST = 1e-9


def add_bodies(spec: mujoco.MjSpec, stored: StoredModel) -> None:
    """Adds the kinematic tree. Objects are added in the order of their ids, which keeps the ids."""
    bodies = [spec.worldbody]
    for index in stored.ids("body")[1:]:
        parent = stored["body_parentid"][index]
        if not 0 <= parent < index:
            raise model_arrays.damaged(f"body {index} comes before its parent")
        bodies.append(_add_body(bodies[parent], stored, index))
    for index in stored.ids("jnt"):
        _add_joint(bodies[stored["jnt_bodyid"][index]], stored, index)
    for index in stored.ids("geom"):
        _add_geom(bodies[stored["geom_bodyid"][index]], stored, index)
    for index in stored.ids("site"):
        _add_site(bodies[stored["site_bodyid"][index]], stored, index)
    for index in stored.ids("cam"):
        camera = bodies[stored["cam_bodyid"][index]].add_camera()
        camera.name = stored.spec_name("cam", index)
        # The size of a rangefinder on a camera depends on the resolution.
        resolution = stored["cam_resolution"][index]
        camera.resolution = resolution if (resolution > 0).all() else (1, 1)
    for index in stored.ids("light"):
        bodies[stored["light_bodyid"][index]].add_light().name = stored.spec_name("light", index)


def _add_body(parent: mujoco.MjsBody, stored: StoredModel, index: int) -> mujoco.MjsBody:
    body = parent.add_body()
    body.name = stored.spec_name("body", index)
    stored.copy_to(body, index, pos="body_pos", quat="body_quat", gravcomp="body_gravcomp")
    stored.copy_to(body, index, ipos="body_ipos", iquat="body_iquat")
    body.explicitinertial = True
    body.mass = np.fmax(stored["body_mass"][index], _SMALLEST)
    body.inertia = np.fmax(stored["body_inertia"][index], _SMALLEST)
    body.mocap = bool(stored["body_mocapid"][index] >= 0)
    if hasattr(body, "simple") and not stored["body_simple"][index]:
        body.simple = False
    return body


def _add_joint(body: mujoco.MjsBody, stored: StoredModel, index: int) -> None:
    joint = body.add_joint()
    joint.name = stored.spec_name("jnt", index)
    joint.type = mujoco.mjtJoint(stored["jnt_type"][index])
    stored.copy_to(joint, index, pos="jnt_pos", axis="jnt_axis")
    if joint.type != mujoco.mjtJoint.mjJNT_FREE:
        # A sensor of a limit compiles only if there is one. The stored limits are written later.
        joint.range = (0, 1)
    # Without any armature, the compiler would stumble over two joints that move the same way.
    joint.armature = np.fmax(stored["dof_armature"][stored["jnt_dofadr"][index]], _SMALLEST)
    if hasattr(joint, "springyield") and "jnt_plasticadr" in stored:
        # A spring that can yield has a share of the state.
        joint.springyield = joint.stiffness[0] = float(stored["jnt_plasticadr"][index] >= 0)


def _add_geom(body: mujoco.MjsBody, stored: StoredModel, index: int) -> None:
    geom = body.add_geom()
    geom.name = stored.spec_name("geom", index)
    geom.type = mujoco.mjtGeom(stored["geom_type"][index])
    geom.size = np.fmax(stored["geom_size"][index], _SMALLEST)
    stored.copy_to(
        geom,
        index,
        pos="geom_pos",
        quat="geom_quat",
        contype="geom_contype",
        conaffinity="geom_conaffinity",
        margin="geom_margin",
        gap="geom_gap",
        surfacevel="geom_surfacevel",
        adhesion="geom_adhesion",
    )
    if geom.type == mujoco.mjtGeom.mjGEOM_MESH:
        geom.meshname = stored.spec_name("mesh", stored["geom_dataid"][index])
    elif geom.type == mujoco.mjtGeom.mjGEOM_HFIELD:
        geom.hfieldname = stored.spec_name("hfield", stored["geom_dataid"][index])


def _add_site(body: mujoco.MjsBody, stored: StoredModel, index: int) -> None:
    site = body.add_site()
    site.name = stored.spec_name("site", index)
    site.type = mujoco.mjtGeom(stored["site_type"][index])
    site.size = np.fmax(stored["site_size"][index], _SMALLEST)
    stored.copy_to(site, index, pos="site_pos", quat="site_quat")
    if site.type == mujoco.mjtGeom.mjGEOM_MESH:
        site.meshname = stored.spec_name("mesh", stored["site_dataid"][index])

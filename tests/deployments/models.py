"""Derives the deployments' model files from the robots' own: `servos.xml` and `motors.xml`."""

import pathlib
from xml.etree import ElementTree

import mujoco

import batchstudio
from tests.deployments.script import Go1, Quadruped

_QUADRUPED = pathlib.Path(batchstudio.__file__).parent / "rl/tasks/models/quadruped.xml"
_GO1_LEGS = ("FL", "FR", "RL", "RR")
_SENSOR, _OBJECT = mujoco.mjtSensor, mujoco.mjtObj


def write_quadruped(folder):
    spec = mujoco.MjSpec.from_file(str(_QUADRUPED))
    spec.body("torso").add_site(name="imu")
    _add_sensor(spec, "imu_ang_vel", _SENSOR.mjSENS_GYRO, _OBJECT.mjOBJ_SITE, "imu")
    _add_sensor(spec, "imu_lin_vel", _SENSOR.mjSENS_VELOCIMETER, _OBJECT.mjOBJ_SITE, "imu")
    _write(spec, Quadruped.joints, folder)


def write_go1(folder):
    """Gives mjlab's bare file what mjlab adds in Python. It gets other legs first, and no meshes."""
    root = ElementTree.parse(folder / "mjlab.xml").getroot()
    for parent in root.iter():
        parent[:] = [e for e in parent if e.tag != "mesh" and e.get("class") != "visual"]
    trunk = root.find("worldbody/body")
    legs = [trunk.find(f"body[@name='{leg}_hip']") for leg in _GO1_LEGS]
    trunk[:] = [each for each in trunk if each not in legs] + legs
    spec = mujoco.MjSpec.from_string(ElementTree.tostring(root, encoding="unicode"))
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    spec.option.cone, spec.option.impratio = mujoco.mjtCone.mjCONE_ELLIPTIC, 10
    for geom in spec.geoms:
        geom.solref, geom.condim = (0.01, 1), 1
        if "foot" in geom.name:
            geom.condim, geom.priority, geom.friction = 6, 1, (1, 5e-3, 5e-4)
    spec.worldbody.add_geom(name="floor", type=mujoco.mjtGeom.mjGEOM_PLANE, size=(0, 0, 0.05))
    for joint in spec.joints[1:]:
        index = Go1.joints.index(joint.name)
        joint.armature, effort = (0.00906, 35.55) if "calf" in joint.name else (0.004026, 23.7)
        servo = spec.add_actuator(name=joint.name, target=joint.name, forcerange=(-effort, effort))
        servo.trntype = mujoco.mjtTrn.mjTRN_JOINT
        servo.set_to_position(kp=Go1.kp[index], kv=Go1.kd[index])
    _write(spec, Go1.joints, folder)


def _write(spec, joints, folder):
    _add_sensor(spec, "imu_quat", _SENSOR.mjSENS_FRAMEQUAT, _OBJECT.mjOBJ_SITE, "imu")
    for name in joints:
        _add_sensor(spec, f"{name}_pos", _SENSOR.mjSENS_JOINTPOS, _OBJECT.mjOBJ_JOINT, name)
        _add_sensor(spec, f"{name}_vel", _SENSOR.mjSENS_JOINTVEL, _OBJECT.mjOBJ_JOINT, name)
    (folder / "servos.xml").write_text(spec.to_xml())
    for actuator in spec.actuators:
        actuator.set_to_motor()
        actuator.biasprm[:3] = 0
        actuator.ctrlrange, actuator.forcerange = actuator.forcerange.copy(), (0, 0)
    (folder / "motors.xml").write_text(spec.to_xml())


def _add_sensor(spec, name, kind, object_kind, object_name):
    spec.add_sensor(name=name, type=kind, objtype=object_kind, objname=object_name)

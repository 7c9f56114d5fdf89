"""Small robots that C MuJoCo steps under a policy, for the tests of the checks of actuators."""

import mujoco
import numpy as np

import batchstudio as bs

DT = 0.02
STANCE = np.tile([0.8, -1.6], 4)


def quadruped(kp=40, kv=1, limit=25, knee="-2.6 -0.6", motors=False, angle="radian"):
    """Returns a robot of 10 kg whose knees need about 3.3 N m to stand."""
    places = {"fl": ".2 .12", "fr": ".2 -.12", "hl": "-.2 .12", "hr": "-.2 -.12"}
    legs = "".join(
        f"""<body pos="{place} 0"><joint name="hip_{leg}" range="-0.5 2.1"/>
        <geom type="capsule" size=".02" fromto="0 0 0 0 0 -.2" mass=".4"/>
        <body pos="0 0 -.2"><joint name="knee_{leg}" range="{knee}"/>
        <geom size=".02" pos="0 0 -.2" mass=".15"/></body></body>"""
        for leg, place in places.items()
    )
    kind = "motor" if motors else f'position kp="{kp}" kv="{kv}"'
    actuators = "".join(
        f'<{kind} name="{name}_{leg}" joint="{name}_{leg}" forcerange="{-limit} {limit}"/>'
        for leg in places
        for name in ("hip", "knee")
    )
    return mujoco.MjModel.from_xml_string(f"""<mujoco><compiler angle="{angle}"/>
      <option timestep="0.005" integrator="implicitfast"/>
      <default><joint axis="0 1 0" armature=".01"/><geom contype="1" conaffinity="0"/></default>
      <worldbody><geom type="plane" size="0 0 1" conaffinity="1"/>
      <body pos="0 0 .3"><freejoint/><geom type="box" size=".22 .1 .04" mass="7.8"/>{legs}</body>
      </worldbody><actuator>{actuators}</actuator>
      <keyframe><key qpos="0 0 .3 1 0 0 0 {" ".join(map(str, STANCE))}"/></keyframe></mujoco>""")


def hinge(actuator, joint="", option='integrator="implicitfast"', beside=""):
    """Returns one weightless joint with an inertia of 0.01."""
    return mujoco.MjModel.from_xml_string(f"""<mujoco><compiler angle="radian"/>
      <option timestep="0.005" gravity="0 0 0" {option}/><worldbody>{beside}
      <body><joint name="wrist" axis="0 0 1" {joint}/><geom size=".02" pos=".2 0 0"/>
      <inertial pos="0 0 0" mass="1" diaginertia=".01 .01 .01"/></body></worldbody>
      <actuator><{actuator} name="wrist" joint="wrist"/></actuator></mujoco>""")


def noise(std=1.0):
    return lambda step, random, size: std * random.normal(size=size)


def smooth(step, random, size):
    """A policy that has learnt something, with its exploration noise."""
    return np.sin(0.25 * step + np.arange(size)) / 2 + 0.1 * random.normal(size=size)


def rollout(model, law, policy=None, envs=4, steps=100, substeps=4):
    """Returns a history. `law(action, data)` gives `ctrl` before each physics step."""
    policy, random, rows = policy or noise(), np.random.default_rng(0), []
    for _ in range(envs):
        data = mujoco.MjData(model)
        if model.nkey:
            mujoco.mj_resetDataKeyframe(model, data, 0)
        data.qvel[:] = 0.01 * random.normal(size=model.nv)
        for step in range(steps):
            action = policy(step, random, model.nu)
            for _ in range(substeps):
                data.ctrl[:] = law(action, data)
                mujoco.mj_step(model, data)
            rows.append([np.array(each) for each in (data.qpos, data.qvel, data.ctrl, action)])
    columns = (
        np.reshape(each, (envs, steps, -1)).swapaxes(0, 1) for each in zip(*rows, strict=True)
    )
    arrays = dict(zip(("qpos", "qvel", "ctrl", "action"), columns, strict=True))
    return bs.from_arrays(model, dt=substeps * model.opt.timestep, **arrays)


def around(pose=STANCE, scale=0.25):
    return lambda action, data: pose + scale * action


def found(history, env=None):
    """Returns the findings of the kinds that are about actuators, by their keys."""
    kinds = "runaway", "saturation", "chatter", "joint_limit"
    return {each.key: each for each in history.explain(env) if each.kind in kinds}

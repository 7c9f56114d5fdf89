"""Histories that C MuJoCo has stepped, which need no compile."""

import mujoco
import numpy as np

import batchstudio as bs

# Two copies of a robot, another robot, a drone, and props that lie together and apart.
YARD = """
<mujoco>
  <asset>
    <material name="red" rgba="1 0 0 1"/>
    <mesh name="dented" vertex="0 0 0  .2 0 0  0 .2 0  0 0 .2  .03 .03 .03"
      face="0 2 1  0 1 3  0 3 2  1 2 4  2 3 4  3 1 4"/>
  </asset>
  <worldbody>
    <light pos="0 0 4"/>
    <camera name="top" pos="0 -4 3" xyaxes="1 0 0 0 .6 .8"/>
    <geom name="floor" type="plane" size="4 4 1"/>
    <replicate count="2" offset="0 1 0">
      <body name="crane" pos="-1.5 0 .6">
        <joint name="swing" axis="0 1 0" range="-30 60" damping=".1"/>
        <geom name="boom" type="capsule" fromto="0 0 0 .3 0 0" size=".04" material="red"/>
        <geom name="paint" size=".09" contype="0" conaffinity="0" mass="0"/>
        <body name="hook" pos=".3 0 0"><geom name="hook" type="ellipsoid" size=".05 .06 .07"/></body>
      </body>
    </replicate>
    <body name="lift" pos="1.5 1 .6">
      <joint name="rail" type="slide" axis="0 0 1" range="-.1 .3"/>
      <geom name="cab" type="cylinder" size=".1 .05" group="3"/>
      <body name="bell" pos="0 0 -.1">
        <joint name="swivel" type="ball" range="0 40"/>
        <geom name="bell" pos="0 0 -.1" size=".04"/>
      </body>
    </body>
    <body name="drone" pos="0 2 .1"><freejoint/><geom name="drone" size=".1"/><site name="rotor"/></body>
    <body name="under" pos="0 0 .1"><freejoint/><geom name="under" type="box" size=".2 .2 .1"/></body>
    <body name="over" pos="0 0 .3"><freejoint/><geom name="over" type="box" size=".1 .1 .1"/></body>
    <body name="ball" pos="1 -1 .1"><freejoint/><geom name="ball" size=".1"/></body>
    <body name="rock" pos="-1 -1 .01"><freejoint/><geom name="rock" type="mesh" mesh="dented"/></body>
    <body name="flier" pos="0 -2 30"><freejoint/><geom name="flier" size=".1"/></body>
    <body name="mark" mocap="true" pos="2 -1 1"><geom name="mark" type="mesh" mesh="dented"/></body>
  </worldbody>
  <actuator><motor site="rotor" gear="0 0 1 0 0 0"/></actuator>
</mujoco>
"""


def stepped(model, count, *, every=1, ctrl=None, **channels):
    """Returns one env's history, and the `MjData` of its last row."""
    data, rows = mujoco.MjData(model), []
    for step in range(count + 1):
        if step:
            data.ctrl = data.ctrl if ctrl is None else ctrl
            mujoco.mj_step(model, data, every)
        rows.append({name: getattr(data, name).copy() for name in ("qpos", "qvel", "act", "ctrl")})
    mujoco.mj_forward(model, data)
    arrays = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    return bs.from_arrays(model, dt=every * model.opt.timestep, **arrays, **channels), data


def yard():
    return stepped(mujoco.MjModel.from_xml_string(YARD), 30, every=10)[0]

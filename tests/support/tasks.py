"""Small tasks whose every row can be worked out by hand, and where MJX's test models are."""

import pathlib

import jax
import jax.numpy as jnp
import mujoco
from mujoco import mjx

from batchstudio.base.env import State

TEST_DATA = pathlib.Path(mjx.__file__).parent / "test_data"

SLIDER = """
<mujoco model="slider">
  <option timestep="0.1" gravity="0 0 0"/>
  <worldbody>
    <body name="block"><joint type="slide" axis="1 0 0"/><geom size="0.1" mass="1"/></body>
  </worldbody>
</mujoco>
"""

PUCK = """
<mujoco model="puck">
  <option timestep="0.02" gravity="0 0 0"/>
  <worldbody>
    <geom type="plane" size="0 0 1" contype="0" conaffinity="0"/>
    <body name="puck" pos="0 0 0.3"><freejoint/><geom type="box" size=".2 .2 .1" mass="1"/></body>
  </worldbody>
</mujoco>
"""

ARM = """
<mujoco model="arm">
  <option timestep="0.01"/>
  <default><geom type="capsule" fromto="0 0 0 0 0 -.3" size=".03" mass=".5" contype="0"/></default>
  <worldbody>
    <body pos="0 0 1"><joint name="a" axis="0 1 0" armature=".01"/><geom/>
      <body pos="0 0 -.3"><joint name="b" axis="0 1 0" armature=".01"/><geom/></body>
    </body>
  </worldbody>
  <actuator><motor joint="a" ctrlrange="-20 20"/><motor joint="b" ctrlrange="-10 30"/></actuator>
  <keyframe><key qpos=".5 .25"/></keyframe>
</mujoco>
"""


def bare_arm():
    return mujoco.MjModel.from_xml_string(ARM)


class Counter:
    """No physics: each step adds 1 and the push to `qpos`, and pays 2. It ends at `limit`."""

    xml = SLIDER
    action_size = 1

    def __init__(self, limit=1e9):
        self.mj_model = mujoco.MjModel.from_xml_string(self.xml)
        self.mjx_model = mjx.put_model(self.mj_model)
        self.dt = self.mj_model.opt.timestep
        self.limit = limit

    def reset(self, rng):
        data = mjx.make_data(self.mj_model)
        tag = jax.random.uniform(rng)
        return State(data, data.qpos, 0.0, False, {"tag": tag}, {})

    def step(self, state, action):
        qpos = state.data.qpos + 1 + state.data.xfrc_applied[1, 0]
        data = state.data.replace(qpos=qpos, ctrl=state.data.ctrl)
        return state._replace(data=data, obs=qpos, reward=2.0, done=qpos[0] >= self.limit)


class Puck(Counter):
    """A weightless box that faces +y, is told (0.5, 0, 1), and drifts along +x at 1 m/s."""

    xml = PUCK

    def reset(self, rng):
        data = mjx.make_data(self.mj_model)
        data = data.replace(
            qpos=data.qpos.at[3:].set(jnp.array([0.5**0.5, 0, 0, 0.5**0.5])),
            qvel=data.qvel.at[0].set(1.0),
        )
        return State(data, data.qpos, 0.0, False, {}, {"command": jnp.array([0.5, 0.0, 1.0])})

    def step(self, state, action):
        return state._replace(data=mjx.step(self.mjx_model, state.data))

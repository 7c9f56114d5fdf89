"""Tasks whose limits follow from physics, for the tests of `evaluate`."""

import jax
import jax.numpy as jnp
import mujoco
from mujoco import mjx

from batchstudio.base.env import State
from batchstudio.rl.tasks.physics import Physics

G = 9.81


class _Known(Physics):
    """Pays 1 in each step, and ends when `qpos[0]` is further than `reach` from 0."""

    reach, start_spread, episode_length = 1.0, 0.0, None

    def __init__(self, backend="mjx"):
        super().__init__(mujoco.MjModel.from_xml_string(self.xml), backend)

    def reset(self, rng):
        shift = self.start_spread * jax.random.uniform(rng, minval=0.5)
        return self.state(self.start.replace(qpos=self.start.qpos.at[0].add(shift)))

    def step(self, state, action):
        return self.state(mjx.step(self.mjx_model, state.data.replace(ctrl=action)))

    def state(self, data):
        obs = {"place": data.qpos[0], "speed": data.qvel[0], "unread": jnp.sin(data.time)}
        return State(data, obs, jnp.ones(()), jnp.abs(data.qpos[0]) > self.reach, {}, {})


class Slope(_Known):
    """A block on a slope whose tangent is 0.3, so it slides on any lower friction."""

    reach = 0.1
    xml = """<mujoco><option timestep=".01" gravity="3 0 -10" cone="elliptic" impratio="100"/>
    <default><geom friction=".8"/></default><worldbody><geom type="plane" size="0 0 1"/>
    <body pos="0 0 .02"><freejoint/><geom name="block" type="box" size=".2 .2 .02" mass="2"/></body>
    </worldbody></mujoco>"""


class Creeper(_Known):
    """A slider whose speed is its motor's force. Under `pull_back`, x[k+1] = x[k] - 0.4 x[k-d].

    That is stable as long as the factor is below 2 sin(pi / (4 d + 2)): for a delay d of up to 3
    steps, or with no delay for a factor of up to 2.
    """

    start_spread = 0.01
    xml = """<mujoco><option timestep=".02" gravity="0 0 0"/><worldbody><body>
    <joint name="rail" type="slide" axis="1 0 0" damping="1"/><geom size=".1" mass="1e-6"/></body>
    </worldbody><actuator><motor name="drive" joint="rail"/></actuator></mujoco>"""


def pull_back(obs, rng):
    return -0.4 / 0.02 * obs["place"][None]


class Lift(_Known):
    """1 kg on a vertical rail, whose motor has up to 30 N."""

    reach = 0.1
    xml = """<mujoco><option timestep=".01"/><worldbody><body name="load">
    <joint name="rail" type="slide" axis="0 0 1"/><geom size=".1" mass="1"/></body></worldbody>
    <actuator><motor name="winch" joint="rail" ctrlrange="-30 30"/></actuator></mujoco>"""

    def randomize(self, model, rng):
        masses = jax.vmap(lambda key: jax.random.uniform(key, minval=0.9, maxval=1.2))(rng)
        fields = {"body_mass": jnp.stack([0 * masses, masses], axis=1)}
        in_axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
        return model.tree_replace(fields), in_axes


def hold(obs, rng):
    return (G - 2000 * obs["place"] - 60 * obs["speed"])[None]


class EndlessLift(Lift):
    """It never ends an episode, and pays for staying near 0."""

    def state(self, data):
        reward = jnp.exp(-100 * data.qpos[0] ** 2)
        return super().state(data)._replace(reward=reward, done=jnp.zeros((), bool))

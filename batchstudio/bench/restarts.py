"""The headline figure: stepping while envs restart all the time, as they do in training."""

import jax
import jax.numpy as jnp
import mujoco
from mujoco import mjx

from batchstudio.api.simulation import Simulation
from batchstudio.base.env import State
from batchstudio.bench import throughput
from batchstudio.bench.figure import Figure
from batchstudio.bench.subject import Subject
from batchstudio.rl.tasks import physics

_ENVS, _SUBSTEPS = 4096, 4
# With 4,096 envs, that ends at least one episode in 98% of steps.
_MEAN_EPISODE_STEPS = 1000

_HOPPER = """
<mujoco model="hopper">
  <option timestep="0.005" iterations="2" ls_iterations="4"><flag eulerdamp="disable"/></option>
  <worldbody>
    <geom type="plane" size="0 0 1"/>
    <body pos="0 0 0.4">
      <joint type="slide" axis="0 0 1"/>
      <geom size="0.1" mass="2" contype="0" conaffinity="0"/>
      <body pos="0 0 -0.3">
        <joint name="leg" type="slide" axis="0 0 1" stiffness="400" damping="5"/>
        <geom size="0.05" mass="0.5"/>
      </body>
    </body>
  </worldbody>
  <actuator><motor joint="leg" gear="30"/></actuator>
</mujoco>
"""


class Restarting(physics.Physics):
    """A hopper whose episodes end at random, so that its envs are out of phase.

    As in a typical robot task, its reset runs a forward pass, and its observation reads the result.
    """

    def __init__(self) -> None:
        super().__init__(mujoco.MjModel.from_xml_string(_HOPPER), "mjx", substeps=_SUBSTEPS)

    def reset(self, rng: jax.Array) -> State:
        rng, start_key = jax.random.split(rng)
        qpos, qvel = 0.05 * jax.random.normal(start_key, (2, self.mj_model.nv))
        data = mjx.forward(self.mjx_model, self.start.replace(qpos=qpos, qvel=qvel))
        return _state(data, jnp.zeros((), bool), rng)

    def step(self, state: State, action: jax.Array) -> State:
        rng, end_key = jax.random.split(state.info["rng"])
        done = jax.random.uniform(end_key) < 1 / _MEAN_EPISODE_STEPS
        return _state(self.advance(state.data.replace(ctrl=action)), done, rng)


def measure(_: Subject) -> list[Figure]:
    sim = Simulation(Restarting(), num_envs=_ENVS, policy=_damp)
    rates = throughput.rates(sim)
    share = sim.history.read("done")[1:].any(axis=1).mean()
    what = (
        f"throughput of {_ENVS:,} envs, with a restart in {share:.0%} of steps: ours / a bare scan"
    )
    return [Figure("throughput_restarting", what, *rates, "env-steps/s", at_least=0.97)]


def _state(data: mjx.Data, done: jax.Array, rng: jax.Array) -> State:
    obs = jnp.concatenate([data.qpos, data.qvel, data.qacc])
    return State(data, obs, data.qpos[0], done, {}, {"rng": rng})


def _damp(obs: jax.Array, rng: jax.Array) -> jax.Array:
    del rng
    return jnp.tanh(-0.01 * obs.sum(keepdims=True))

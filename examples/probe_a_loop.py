"""A plain JAX loop with a probe: a random search for the gains that hold a pole up.

    python examples/probe_a_loop.py

While it runs, type `batchstudio attach` in another terminal.
"""

import argparse
import functools
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
from mujoco import mjx

import batchstudio as bs

XML = """
<mujoco model="pole">
  <option timestep="0.02"/>
  <default><geom contype="0" conaffinity="0"/></default>
  <worldbody>
    <light type="directional" dir=".3 .5 -1"/>
    <geom type="plane" size="0 0 1" rgba=".3 .35 .4 1"/>
    <geom type="capsule" fromto="0 .06 0 0 .06 .65" size=".02"/>
    <body pos="0 0 .65">
      <joint name="lean" axis="0 1 0" damping="0.02"/>
      <geom type="capsule" fromto="0 0 0 0 0 .6" size=".04" mass="1" rgba="1 .5 .1 1"/>
    </body>
  </worldbody>
  <actuator><motor joint="lean" gear="2" ctrlrange="-1 1"/></actuator>
</mujoco>
"""
ENVS, STEPS = 256, 200

parser = argparse.ArgumentParser()
parser.add_argument("--rounds", type=int, default=2000)
options = parser.parse_args()

mj_model = mujoco.MjModel.from_xml_string(XML)
model, start = mjx.put_model(mj_model), mjx.make_data(mj_model)
probe = bs.Probe(mj_model, name="search", history=4.0)


def reset(key: jax.Array) -> Any:
    leans = jax.random.uniform(key, (ENVS, 1), minval=-0.4, maxval=0.4)
    return jax.vmap(lambda lean: start.replace(qpos=lean))(leans)


@functools.partial(jax.jit, donate_argnums=0)
def improve(tape: Any, best: jax.Array, key: jax.Array) -> tuple[Any, jax.Array, jax.Array]:
    reset_key, gain_key = jax.random.split(key)
    gains = best + 2 * jax.random.normal(gain_key, (ENVS, 2))

    def step(carry: Any, index: jax.Array) -> tuple[Any, jax.Array]:
        tape, data = carry
        ctrl = -gains[:, :1] * data.qpos - 0.1 * gains[:, 1:] * data.qvel
        data = jax.vmap(mjx.step, (None, 0))(model, data.replace(ctrl=ctrl))
        reward, last = jnp.cos(data.qpos[:, 0]), jnp.full(ENVS, index == STEPS - 1)
        return (probe.write(tape, data, reward=reward, truncated=last), data), reward

    (tape, _), rewards = jax.lax.scan(step, (tape, reset(reset_key)), jnp.arange(STEPS))
    return tape, gains[rewards.mean(axis=0).argsort()[-ENVS // 8 :]].mean(axis=0), rewards.mean()


zeros = jnp.zeros(ENVS)
tape, best = probe.init(reset(jax.random.key(0)), reward=zeros, truncated=zeros), jnp.zeros(2)
for index in range(options.rounds):
    tape, best, reward = improve(tape, best, jax.random.key(index))
    print(f"round {index}: mean reward {reward:.3f}", flush=True)
print("The worst of the last round:", probe.history(tape).rank("reward", k=1))

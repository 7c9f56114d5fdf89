"""Trainers to attach to, each a program: `python -m tests.support.trainers FORM [OPTION=VALUE]`.

In the plain ones, env `e` at step `k` has the `qpos` `k + e / 1024`, so any read can be checked.
"""

import ast
import contextlib
import functools
import hashlib
import json
import os
import sys
import time

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

import batchstudio as bs
from tests.support.tasks import SLIDER

POLE = """<mujoco><option timestep="0.01"/><worldbody><body><joint name="a" axis="0 1 0"/>
<geom size=".1" pos="0 0 .5" mass="1"/></body></worldbody><actuator><motor joint="a"/></actuator></mujoco>"""
ENVS, DT = 12, 0.1
MODEL = mujoco.MjModel.from_xml_string(SLIDER)


def position(steps, envs):
    return (steps + envs / 1024).astype(np.float32)


def row(step, envs):
    qpos = position(step, envs)
    return {"qpos": qpos[:, None]}, {"reward": -qpos, "done": (step + envs) % 7 == 0}


def loop(probe, stop):
    step = 0
    while not os.path.exists(stop):
        data, channels = row(step, np.arange(ENVS))
        probe.record(data, **channels)
        step += 1
        time.sleep(0.001)


def scan(probe, stop):
    """Runs on all devices, whose envs follow one another."""
    envs = np.arange(ENVS).reshape(jax.device_count(), -1)

    def write(tape, step, envs):
        data, channels = row(step, envs)
        return probe.write(tape, data, **channels), None

    @functools.partial(jax.pmap, axis_name="d", donate_argnums=0, in_axes=(0, 0, None))
    def run(tape, envs, first):
        return jax.lax.scan(functools.partial(write, envs=envs), tape, first + jnp.arange(50))[0]

    tape = jax.pmap(lambda envs: probe.init(row(0, envs)[0], **row(0, envs)[1]))(envs)
    step = 0
    while not os.path.exists(stop):
        tape, step = jax.block_until_ready(run(tape, envs, step)), step + 50
        # It would otherwise take a whole core from the tests that wait beside it.
        time.sleep(0.02)


def heavier(model, rng):
    mass = jax.vmap(lambda key: model.body_mass * jax.random.uniform(key, (), float, 1, 2))(rng)
    in_axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": mass}), in_axes


def pole():
    """Returns a Playground task that compiles several times as fast as any of Playground's own."""
    from mujoco import mjx
    from mujoco_playground import MjxEnv, State

    class Pole(MjxEnv):
        xml_path, action_size = "", 1
        mj_model = mujoco.MjModel.from_xml_string(POLE)
        mjx_model = property(lambda self: self._mjx_model)

        def __init__(self):
            self._ctrl_dt = self._sim_dt = 0.01
            self._mjx_model = mjx.put_model(self.mj_model)

        def reset(self, rng):
            data = mjx.make_data(self.mj_model).replace(qpos=0.1 * jax.random.normal(rng, (1,)))
            zero = jnp.zeros(())
            return State(data, jnp.append(data.qpos, data.qvel), zero, zero, {}, {})

        def step(self, state, action):
            data = mjx.step(self.mjx_model, state.data.replace(ctrl=action))
            obs = jnp.append(data.qpos, data.qvel)
            return state.replace(data=data, obs=obs, reward=jnp.cos(data.qpos[0]))

    return Pole()


def ppo(name=None, gate=None):
    """Prints a digest of the final parameters. Without a name, nothing of ours takes part.

    It trains for four epochs of 200 steps. After two, it waits until the file `gate` exists.
    """
    from brax.training.agents.ppo import networks, train
    from mujoco_playground import wrapper

    def wait_halfway(env_steps, *_):
        if gate and env_steps == total // 2:
            print("halfway", flush=True)
            while not os.path.exists(gate):
                time.sleep(0.2)

    def report(_, metrics):
        if name:
            print("metrics", json.dumps({key: float(v) for key, v in metrics.items()}), flush=True)

    env, total = pole(), 16 * 2 * 800
    wrap = wrapper.wrap_for_brax_training
    if name:
        probe = bs.Probe(env.mj_model, name, history=0.66, log=f"{gate}-run", log_every=160)
        wrap = probe.wrap(wrap, lambda s: {"obs": s.obs})
    else:
        bs.apply_workarounds()
    _, params, _ = train.train(
        env,
        wrap_env_fn=wrap,
        randomization_fn=heavier,
        num_timesteps=total,
        num_evals=3,
        save_checkpoint_path=name and f"{gate}-checkpoints",
        policy_params_fn=wait_halfway,
        progress_fn=report,
        num_resets_per_eval=2,
        episode_length=40,
        action_repeat=2,
        num_envs=16,
        run_evals=False,
        unroll_length=10,
        batch_size=8,
        num_minibatches=2,
        num_updates_per_batch=1,
        normalize_observations=True,
        network_factory=functools.partial(
            networks.make_ppo_networks,
            policy_hidden_layer_sizes=(8,),
            value_hidden_layer_sizes=(8,),
        ),
    )
    digest = hashlib.sha256(b"".join(np.asarray(a).tobytes() for a in jax.tree.leaves(params)))
    print("digest", digest.hexdigest(), flush=True)
    if name:
        probe.close()


if __name__ == "__main__":
    options = dict(word.split("=", 1) for word in sys.argv[2:])
    for key, value in options.items():
        with contextlib.suppress(ValueError, SyntaxError):
            options[key] = ast.literal_eval(value)
    if sys.argv[1] == "ppo":
        ppo()
        ppo("watched", options["gate"])
    else:
        stop = options.pop("stop")
        globals()[sys.argv[1]](bs.Probe(MODEL, history=3.0, dt=DT, **options), stop)
    print(
        "loaded",
        [
            name
            for name in sys.modules
            if "studio." in f"{name}.".replace("batchstudio", "") or "imgui" in name
        ],
    )
    print("finished")

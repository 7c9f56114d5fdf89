"""A task of the usual kind for our quadruped, a network that trots in it, and their recording."""

import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.spatial.transform import Rotation

import batchstudio as bs
from batchstudio.rl.tasks import quadruped
from tests.deployments import networks

ENVS, STEPS = 16, 150
_POSE = np.tile([0.0, 0.8, -1.6], 4)
_ACTION_SCALE = 0.25
# Angular and linear velocity, gravity, command, joint positions and velocities, action and clock.
_SIZES = [3, 3, 3, 2, 1, 12, 12, 12, 2]
_SCALES = np.repeat([0.25, 2, 1, 2, 0.25, 1, 0.05, 1, 1], _SIZES)
_NOISE = np.repeat([0.2, 0.1, 0.05, 0, 0, 0.01, 1.5, 0, 0], _SIZES)


class Task(quadruped.Quadruped):
    """The built-in task, with a flat and noisy observation, and actions around a default pose."""

    def __init__(self):
        super().__init__("mujoco")
        self.component_names = {}

    def reset(self, rng):
        return self._observed(super().reset(rng), jnp.zeros(12))

    def step(self, state, action):
        return self._observed(super().step(state, _POSE + _ACTION_SCALE * action), action)

    def _observed(self, state, action):
        qpos, qvel, info = state.data.qpos, state.data.qvel, state.info
        to_body, angle = (
            Rotation.from_quat(jnp.roll(qpos[3:7], -1)).inv(),
            2 * jnp.pi * info["phase"],
        )
        terms = [qvel[3:6], to_body.apply(qvel[:3])]
        terms += [to_body.apply(jnp.array([0.0, 0.0, -1.0])), info["command"]]
        terms += [qpos[7:] - _POSE, qvel[6:], action, jnp.array([jnp.sin(angle), jnp.cos(angle)])]
        noise = jax.random.uniform(jax.random.fold_in(info["rng"], 9), _NOISE.shape, float, -1, 1)
        return state._replace(obs=(jnp.concatenate(terms) + _NOISE * noise) * _SCALES)


def fitted(seed, hidden):
    """Returns the arguments of `networks.save`, by least squares on the scripted trot."""
    rng, count = np.random.default_rng(seed), 4000
    mean = np.zeros(50)
    mean[[3, 8, 9]] = 0.25, -1, 0.25
    std = np.repeat([0.6, 0.3, 0.1, 0.3, 0.5, 0.15, 3, 0.7, 0.7], _SIZES)
    obs, phase = mean + std * rng.normal(size=(count, 50)), rng.uniform(size=count)
    obs[:, 48], obs[:, 49] = np.sin(2 * np.pi * phase), np.cos(2 * np.pi * phase)
    given = {"command": obs[:, 9:12], "velocity": obs[:, [3, 4, 2]], "phase": phase}
    actions = (np.asarray(jax.jit(jax.vmap(quadruped.trot))(given, None)) - _POSE) / _ACTION_SCALE
    normalised = (obs - mean) / std
    # The trot reads few of the inputs, but a trained network depends on them all.
    actions += normalised @ rng.normal(0, 0.01, (50, 12))
    widths = np.full(50, 0.005)
    widths[[2, 3, 4, 9, 10, 11]], widths[48:] = 0.1, 1.0
    first, bias = widths[:, None] * rng.normal(size=(50, hidden)), rng.normal(size=hidden)
    features = np.tanh(normalised @ first + bias)
    last = np.linalg.solve(features.T @ features + 0.1 * np.eye(hidden), features.T @ actions)
    return first, bias, last, (mean * _SCALES, std * _SCALES)


def write(folder):
    """Writes `run`, its `policy.onnx`, and two files that a user might take for that policy."""
    trained = fitted(0, 256)
    networks.save(folder / "policy.onnx", *trained)
    networks.save(folder / "without_normaliser.onnx", *trained[:3])
    networks.save(folder / "earlier.onnx", *fitted(1, 48))
    task = Task()
    options = {"num_envs": ENVS, "history": STEPS * task.dt, "randomize": True}
    simulation = bs.Simulation(task, backend="mujoco", policy=folder / "policy.onnx", **options)
    simulation.step(STEPS)
    simulation.history.save(folder / "run")


if __name__ == "__main__":
    write(pathlib.Path(sys.argv[1]))

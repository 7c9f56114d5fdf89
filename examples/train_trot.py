"""Stands in for a training run. It writes `trot.onnx`, and the recording `training.zip`.

The network is fitted to the quadruped's scripted trot, which takes seconds.
"""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax.scipy.spatial.transform import Rotation
from onnx import helper, numpy_helper

import batchstudio as bs
from batchstudio.base.env import State
from batchstudio.rl.tasks import quadruped

DEFAULT_POSE, ACTION_SCALE = np.tile([0.0, 0.8, -1.6], 4), 0.25


class Trot(quadruped.Quadruped):
    """The built-in quadruped, with one flat observation, and actions around a default pose."""

    def __init__(self) -> None:
        super().__init__("mujoco")
        self.component_names = {}

    def reset(self, rng: jax.Array) -> State:
        return observed(super().reset(rng))

    def step(self, state: State, action: jax.Array) -> State:
        return observed(super().step(state, DEFAULT_POSE + ACTION_SCALE * action))


def observed(state: State) -> State:
    qpos, qvel, angle = state.data.qpos, state.data.qvel, 2 * jnp.pi * state.info["phase"]
    to_base = Rotation.from_quat(jnp.roll(qpos[3:7], -1)).inv()
    terms = [to_base.apply(qvel[:3]), qvel[3:6], state.info["command"], qpos[7:] - DEFAULT_POSE]
    return state._replace(obs=jnp.concatenate([*terms, jnp.sin(angle[None]), jnp.cos(angle[None])]))


def fitted() -> dict[str, np.ndarray]:
    """Returns the weights of `tanh(obs @ first + bias) @ last`."""
    rng = np.random.default_rng(0)
    obs, phase = 0.4 * rng.normal(size=(4000, 23)), rng.uniform(size=4000)
    obs[:, 21], obs[:, 22] = np.sin(2 * np.pi * phase), np.cos(2 * np.pi * phase)
    given = {"command": obs[:, 6:9], "velocity": obs[:, [0, 1, 5]], "phase": phase}
    actions = (jax.vmap(quadruped.trot)(given, None) - DEFAULT_POSE) / ACTION_SCALE
    widths = np.repeat([0.25, 0.01, 1.4], [9, 12, 2])
    first, bias = widths[:, None] * rng.normal(size=(23, 256)), rng.normal(size=256)
    hidden = np.tanh(obs @ first + bias)
    last = np.linalg.solve(hidden.T @ hidden + 0.1 * np.eye(256), hidden.T @ np.asarray(actions))
    return {"first": first, "bias": bias, "last": last}


nodes = [
    helper.make_node("Gemm", ["obs", "first", "bias"], ["sums"]),
    helper.make_node("Tanh", ["sums"], ["hidden"]),
    helper.make_node("MatMul", ["hidden", "last"], ["actions"]),
]
inputs = [helper.make_tensor_value_info("obs", onnx.TensorProto.FLOAT, [1, 23])]
outputs = [helper.make_tensor_value_info("actions", onnx.TensorProto.FLOAT, [1, 12])]
weights = [numpy_helper.from_array(np.float32(w), name) for name, w in fitted().items()]
graph = helper.make_graph(nodes, "trot", inputs, outputs, weights)
opsets = [helper.make_opsetid("", 17)]
onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), "trot.onnx")

sim = bs.Simulation(Trot(), backend="mujoco", policy="trot.onnx", num_envs=16, randomize=True)
sim.step(200)
sim.history.save("training.zip")

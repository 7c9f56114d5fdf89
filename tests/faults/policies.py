"""Policies for the cases. Each is a function of `[envs, size]` observations and the step's index."""

import numpy as np


def untrained(size, std=1.0, squash=False):
    """Returns RSL-RL's policy before its first update, or with `squash` Brax's."""
    rng = np.random.default_rng(1)

    def act(obs, step):
        noise = std * rng.normal(size=(len(obs), size))
        return np.tanh(0.7 * noise) if squash else noise

    return act


def sampled(policy, std):
    """Returns a policy with the noise that training adds to its actions."""
    rng = np.random.default_rng(2)

    def act(obs, step):
        mean = policy(obs, step)
        return mean + std * rng.normal(size=mean.shape)

    return act


def from_onnx(path):
    """Returns the network in a file, with any number of envs in place of its batch of one."""
    import onnx
    import onnxruntime

    network, options = onnx.load(path), onnxruntime.SessionOptions()
    del network.graph.value_info[:]
    for each in (*network.graph.input, *network.graph.output):
        each.type.tensor_type.shape.dim[0].dim_param = "envs"
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(network.SerializeToString(), options)
    return lambda obs, step: session.run(None, {network.graph.input[0].name: np.float32(obs)})[0]

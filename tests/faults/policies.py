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
    from onnx.reference import ReferenceEvaluator

    network = ReferenceEvaluator(onnx.load(path))

    def act(obs, step):
        with np.errstate(all="ignore"):
            return network.run(None, {network.input_names[0]: np.float32(obs)})[0]

    return act

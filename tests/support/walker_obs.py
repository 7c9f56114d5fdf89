"""The observations that a task would compute for the walker, with Playground's noise."""

import functools

import mujoco
import numpy as np

from tests.support import walker

NOISE = {"speed": 0.1, "gyro": 0.2, "down": 0.05, "angles": 0.03, "rates": 1.5}
"""The half-widths of the uniform noise."""


@functools.cache
def rows(policy="random"):
    """Returns a rollout of the policy `random`, `trot` or `still`. Tests must not change it."""
    actions = walker.trot_actions(100, 10) if policy == "trot" else walker.random_actions(100, 10)
    return walker.rollout(actions * (policy != "still"))


def clean(rows):
    """Returns the terms. The first three are C MuJoCo's own sensors, and so are stale."""
    return {
        "speed": rows["sensors"][..., 3:6],
        "gyro": rows["sensors"][..., :3],
        "down": -rows["imu_xmat"][..., 6:],
        "angles": rows["qpos"][..., 7:] - walker.HOME,
        "rates": rows["qvel"][..., 6:],
        "previous": rows["action"],
        "wish": rows["command"],
    }


def noisy(terms, level=1.0, **widths):
    rng, widths = np.random.default_rng(5), {k: level * v for k, v in NOISE.items()} | widths
    return {
        name: each + widths.get(name, 0) * rng.uniform(-1, 1, each.shape)
        for name, each in terms.items()
    }


def flat(terms):
    return np.dstack(list(terms.values())).astype(np.float32)


def older(values, lag):
    return values[np.maximum(np.arange(len(values)) - lag, 0)]


def world_velocity(rows):
    """Returns the torso's angular velocity in the world's frame."""
    found = np.zeros((*rows["done"].shape, 3))
    for at in np.ndindex(rows["done"].shape):
        mujoco.mju_rotVecQuat(found[at], rows["qvel"][at][3:6], rows["qpos"][at][3:7])
    return found

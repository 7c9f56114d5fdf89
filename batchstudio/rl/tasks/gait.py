"""The quadruped's scripted trot: where each foot should be, and the angles that put it there."""

import jax
import jax.numpy as jnp
import numpy as np

PERIOD = 0.36
"""Seconds per stride. Each diagonal pair of feet is on the ground for half of it."""

# These match models/quadruped.xml, in its order of legs: fl, fr, hl, hr.
_HIPS = np.array([[0.2, 0.12], [0.2, -0.12], [-0.2, 0.12], [-0.2, -0.12]])
_LINK_LENGTH = 0.2

_LEG_PHASE = np.array([0.0, 0.5, 0.5, 0.0])
_HEIGHT = 0.28
_LIFT = 0.08
# The joints' servos lag, so the feet sweep a little faster than the command.
_STRIDE_GAIN = 1.1
_SPEED_FEEDBACK = 0.3
_CATCH_GAIN = 0.1
# Feet set a little behind the hips cancel the backward drift that the bent knees cause.
_STANCE_SHIFT = np.array([-0.015, 0.0])


def trot(obs: dict[str, jax.Array], rng: jax.Array) -> jax.Array:
    """Returns the 12 target angles, in radians, that follow `obs["command"]`."""
    del rng
    command, velocity = obs["command"], obs["velocity"]
    sweep = _STRIDE_GAIN * command + _SPEED_FEEDBACK * (command - velocity)
    hip_velocity = sweep[:2] + sweep[2] * _HIPS[:, ::-1] * np.array([-1.0, 1.0])

    phase = (obs["phase"] + _LEG_PHASE) % 1.0
    swinging = phase >= 0.5
    progress = 2.0 * phase % 1.0
    along = jnp.where(swinging, -0.5 * jnp.cos(jnp.pi * progress), 0.5 - progress)
    lift = jnp.where(swinging, _LIFT * jnp.sin(jnp.pi * progress), 0.0)

    # A foot lands further towards where the body is being thrown, to catch it.
    landed = jnp.where(swinging, progress, 1.0 - progress)
    catch = _CATCH_GAIN * (velocity[:2] - command[:2]) * landed[:, None]
    feet = along[:, None] * hip_velocity * (PERIOD / 2) + catch + _STANCE_SHIFT
    return _joint_angles(feet[:, 0], feet[:, 1], lift - _HEIGHT).ravel()


def _joint_angles(x: jax.Array, y: jax.Array, z: jax.Array) -> jax.Array:
    """Returns `[legs, 3]` roll, hip and knee angles for feet at (x, y, z) from their hips."""
    drop = jnp.hypot(y, z)
    bend = jnp.arccos(jnp.minimum(jnp.hypot(x, drop) / (2 * _LINK_LENGTH), 0.97))
    return jnp.stack([jnp.arctan2(y, -z), bend - jnp.arctan2(x, drop), -2 * bend], axis=-1)

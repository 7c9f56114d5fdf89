"""The `quadruped` task: trot after random velocity commands, and survive random shoves."""

import jax
import jax.numpy as jnp
import numpy as np
from mujoco import mjx

from batchstudio.base.env import State
from batchstudio.rl.tasks import physics

_STRIDE_SECONDS = 0.36
"""Seconds per stride. Each diagonal pair of feet is on the ground for half of it."""

# These match models/quadruped.xml, in its order of legs: fl, fr, hl, hr.
_HIPS = np.array([[0.2, 0.12], [0.2, -0.12], [-0.2, 0.12], [-0.2, -0.12]])
_LINK_LENGTH = 0.2

# The scripted trot.
_LEG_PHASE = np.array([0.0, 0.5, 0.5, 0.0])
_HEIGHT = 0.28
_LIFT = 0.08
# The joints' servos lag, so the feet sweep a little faster than the command.
_STRIDE_GAIN = 1.1
_SPEED_FEEDBACK = 0.3
_CATCH_GAIN = 0.1
# Feet set a little behind the hips cancel the backward drift that the bent knees cause.
_STANCE_SHIFT = np.array([-0.015, 0.0])

# The task.
_COMMAND_LOW = np.array([-0.3, -0.25, -0.9])
_COMMAND_HIGH = np.array([0.8, 0.25, 0.9])
_COMMAND_SECONDS = 4.0
_VELOCITY_NAMES = ("forward", "left", "turn")
_SHOVE_SECONDS = 0.12
_MEAN_SECONDS_BETWEEN_SHOVES = 4.0
_FOOT_FRICTION = (0.3, 1.3)
_TORSO_MASS_SCALE = (0.8, 1.25)
# The height of the torso's up axis below which the robot has fallen: a tilt of 75 degrees.
_FALLEN = 0.26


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
    feet = along[:, None] * hip_velocity * (_STRIDE_SECONDS / 2) + catch + _STANCE_SHIFT
    return _joint_angles(feet[:, 0], feet[:, 1], lift - _HEIGHT).ravel()


class Quadruped(physics.Physics):
    """A four-legged robot whose action is its 12 target joint angles, in radians.

    `info["command"]` is (vx, vy, yaw rate) in the torso's frame. A shove is a horizontal force on
    the torso. It goes into `qfrc_applied`, which leaves `xfrc_applied` to the user's own pushes.
    """

    summary = "Trots after random velocity commands, and is shoved now and then."
    episode_length = 1000
    shove_newtons = (30.0, 120.0)
    controller = staticmethod(trot)

    def __init__(self, backend: str = "mjx") -> None:
        super().__init__(physics.built_in_model("quadruped"), backend, keyframe="stand", substeps=4)
        self.component_names = {
            "obs/command": _VELOCITY_NAMES,
            "obs/velocity": _VELOCITY_NAMES,
            "obs/up": ("x", "y", "z"),
            "obs/joints": [self.mj_model.joint(j).name for j in range(1, self.mj_model.njnt)],
        }

    def randomize(self, model: mjx.Model, rng: jax.Array) -> tuple[mjx.Model, mjx.Model]:
        """Draws the friction of each foot, and the mass of the torso."""
        feet = np.array([self.mj_model.geom(f"foot_{leg}").id for leg in ("fl", "fr", "hl", "hr")])
        torso = self.mj_model.body("torso").id

        def draw(key: jax.Array) -> dict[str, jax.Array]:
            friction_key, mass_key = jax.random.split(key)
            friction = jax.random.uniform(friction_key, (4,), float, *_FOOT_FRICTION)
            scale = jax.random.uniform(mass_key, (), float, *_TORSO_MASS_SCALE)
            return {
                "geom_friction": model.geom_friction.at[feet, 0].set(friction),
                "body_mass": model.body_mass.at[torso].multiply(scale),
            }

        fields = jax.vmap(draw)(rng)
        in_axes = jax.tree.map(lambda _: None, model).tree_replace(dict.fromkeys(fields, 0))
        return model.tree_replace(fields), in_axes

    def reset(self, rng: jax.Array) -> State:
        rng, yaw_key, command_key, phase_key = jax.random.split(rng, 4)
        half_yaw = jax.random.uniform(yaw_key, minval=-jnp.pi / 2, maxval=jnp.pi / 2)
        start = self.start
        heading = jnp.array([jnp.cos(half_yaw), 0.0, 0.0, jnp.sin(half_yaw)])
        info = {
            "rng": rng,
            "command": _random_command(command_key),
            "phase": jax.random.uniform(phase_key),
            "shove_left": jnp.zeros((), int),
        }
        return self._state(start.replace(qpos=start.qpos.at[3:7].set(heading)), info)

    def step(self, state: State, action: jax.Array) -> State:
        rng, when_key, command_key = jax.random.split(state.info["rng"], 3)
        shove_draw, command_draw, angle, strength = jax.random.uniform(when_key, (4,))

        steps_left = state.info["shove_left"]
        begins = (steps_left == 0) & (shove_draw < self.dt / _MEAN_SECONDS_BETWEEN_SHOVES)
        steps_left = jnp.where(begins, round(_SHOVE_SECONDS / self.dt), steps_left)
        weak, strong = self.shove_newtons
        direction = jnp.array([jnp.cos(2 * jnp.pi * angle), jnp.sin(2 * jnp.pi * angle)])
        applied = state.data.qfrc_applied
        shove = jnp.where(begins, (weak + (strong - weak) * strength) * direction, applied[:2])
        applied = applied.at[:2].set(jnp.where(steps_left > 0, shove, 0.0))

        data = self.advance(state.data.replace(ctrl=action, qfrc_applied=applied))

        changes = command_draw < self.dt / _COMMAND_SECONDS
        info = {
            "rng": rng,
            "command": jnp.where(changes, _random_command(command_key), state.info["command"]),
            "phase": (state.info["phase"] + self.dt / _STRIDE_SECONDS) % 1.0,
            "shove_left": jnp.maximum(steps_left - 1, 0),
        }
        return self._state(data, info)

    def _state(self, data: mjx.Data, info: dict[str, jax.Array]) -> State:
        orientation = data.qpos[3:7]
        up = _to_body(orientation, jnp.array([0.0, 0.0, 1.0]))
        velocity = jnp.append(_to_body(orientation, data.qvel[:3])[:2], data.qvel[5])
        error = velocity - info["command"]
        metrics = {"speed_error": jnp.linalg.norm(error[:2]), "turn_error": jnp.abs(error[2])}
        fallen = up[2] < _FALLEN
        tracking = jnp.exp(-4 * metrics["speed_error"] ** 2 - metrics["turn_error"] ** 2)
        obs = {
            "command": info["command"],
            "phase": info["phase"],
            "velocity": velocity,
            "up": up,
            "joints": data.qpos[7:],
        }
        return State(data, obs, jnp.where(fallen, -1.0, tracking), fallen, metrics, info)


def _joint_angles(x: jax.Array, y: jax.Array, z: jax.Array) -> jax.Array:
    """Returns `[legs, 3]` roll, hip and knee angles for feet at (x, y, z) from their hips."""
    drop = jnp.hypot(y, z)
    bend = jnp.arccos(jnp.minimum(jnp.hypot(x, drop) / (2 * _LINK_LENGTH), 0.97))
    return jnp.stack([jnp.arctan2(y, -z), bend - jnp.arctan2(x, drop), -2 * bend], axis=-1)


def _random_command(rng: jax.Array) -> jax.Array:
    return jax.random.uniform(rng, (3,), minval=_COMMAND_LOW, maxval=_COMMAND_HIGH)


def _to_body(orientation: jax.Array, vector: jax.Array) -> jax.Array:
    """Returns a world vector in the frame of a body with that unit quaternion."""
    twice = 2 * jnp.cross(vector, orientation[1:])
    return vector + orientation[0] * twice + jnp.cross(twice, orientation[1:])

"""A quadruped with a randomiser of its own. It has a mistake, which the tutorial finds.

batchstudio --env examples/lopsided.py:Task --randomize --num-envs 64
"""

import jax
import jax.numpy as jnp
from mujoco import mjx

from batchstudio.rl.tasks import quadruped

FRICTION, MASS_SCALE = (0.8, 1.1), (0.9, 1.1)
# A quarter of the robots are a little lopsided: their centre of mass is this far left, in metres.
SHIFT = (0.12, 0.15)


class Task(quadruped.Quadruped):
    """The built-in quadruped, with shoves that are too gentle to knock a sound robot over."""

    shove_newtons = (5.0, 20.0)

    def randomize(self, model: mjx.Model, rng: jax.Array) -> tuple[mjx.Model, mjx.Model]:
        feet, torso = jnp.flatnonzero(self.mj_model.geom_priority), self.mj_model.body("torso").id

        def draw(key: jax.Array) -> dict[str, jax.Array]:
            friction_key, mass_key, shift_key, which_key = jax.random.split(key, 4)
            friction = jax.random.uniform(friction_key, (), float, *FRICTION)
            scale = jax.random.uniform(mass_key, (), float, *MASS_SCALE)
            shift = jax.random.uniform(shift_key, (), float, *SHIFT)
            is_lopsided = jax.random.bernoulli(which_key, 0.25)
            return {
                "geom_friction": model.geom_friction.at[feet, 0].set(friction),
                "body_mass": model.body_mass.at[torso].multiply(scale),
                "body_ipos": model.body_ipos.at[torso, 1].add(is_lopsided * shift),
            }

        fields = jax.vmap(draw)(rng)
        in_axes = jax.tree.map(lambda _: None, model).tree_replace(dict.fromkeys(fields, 0))
        return model.tree_replace(fields), in_axes

"""A randomiser whose range of friction is too wide. docs/tutorial.md tracks that down.

batchstudio --env quadruped --num-envs 64 --randomize examples/grippy_feet.py:randomize
"""

from typing import Any

import jax
import jax.numpy as jnp


def randomize(model: Any, rng: jax.Array) -> tuple[Any, Any]:
    feet = jnp.flatnonzero(model.geom_priority)

    def draw(key: jax.Array) -> dict[str, jax.Array]:
        grip_key, wear_key, mass_key = jax.random.split(key, 3)
        grip = 0.5 * 12 ** jax.random.uniform(grip_key)
        wear = jax.random.uniform(wear_key, feet.shape, minval=0.8)
        heft = jax.random.uniform(mass_key, model.body_mass.shape, minval=0.9, maxval=1.1)
        return {
            "geom_friction": model.geom_friction.at[feet, 0].set(grip * wear),
            "body_mass": model.body_mass * heft,
        }

    fields = jax.vmap(draw)(rng)
    in_axes = jax.tree.map(lambda _: None, model).tree_replace(dict.fromkeys(fields, 0))
    return model.tree_replace(fields), in_axes

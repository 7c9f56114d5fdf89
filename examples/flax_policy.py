"""Brings any Flax policy that was saved with Orbax: restore it, and close over its weights."""

import pathlib
import tempfile
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

import batchstudio as bs


class Controller(nn.Module):
    """Your network. This one is a single layer, from the cartpole's four observations."""

    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        return jnp.tanh(nn.Dense(1, use_bias=False, name="gains")(obs))


def load(folder: pathlib.Path) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """Returns `fn(obs, rng) -> action`. Bound to a name in a file, it serves as `--policy` too."""
    network = Controller()
    # Restoring into a template puts the weights on this machine's device, wherever they were saved.
    template = network.init(jax.random.PRNGKey(0), jnp.zeros(4))
    weights = ocp.StandardCheckpointer().restore(folder.absolute(), template)
    return lambda obs, rng: jnp.asarray(network.apply(weights, obs))


with tempfile.TemporaryDirectory() as scratch:
    saved = pathlib.Path(scratch) / "policy"
    # In place of your training run.
    with ocp.StandardCheckpointer() as writer:
        writer.save(
            saved, {"params": {"gains": {"kernel": jnp.array([[0.4], [4.0], [0.5], [0.8]])}}}
        )
    policy = load(saved)

bs.view(bs.Simulation("cartpole", policy=policy))

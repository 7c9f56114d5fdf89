"""Gives each env its own model, as Playground does: by swapping the task's `_mjx_model`."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from mujoco import mjx

from batchstudio import errors
from batchstudio.history.model import jax_models, playground_internals
from batchstudio.steppers import placement
from batchstudio.steppers.env import Env, Randomize

Fields = dict[str, Any]
"""Fields of a model by their dotted names, such as `body_mass` or `opt.gravity`."""


@dataclasses.dataclass(frozen=True)
class Randomised:
    """A model for each env.

    Attributes:
        base: The `mjx.Model` that they all start from.
        fields: `[num_envs, ...]` for each field that differs between them.
        edited: The fields that are options edited by the user. They are the same in every env.
    """

    base: mjx.Model
    fields: Fields
    edited: frozenset[str] = frozenset()

    @classmethod
    def draw(cls, env: Env, randomize: Randomize | None, num_envs: int, seed: int) -> "Randomised":
        """Calls the randomiser. Without one, every env has the task's own model."""
        if randomize is None:
            return cls(env.mjx_model, {})
        if not playground_internals.can_swap_model(env):
            raise errors.Error(
                "This task cannot be randomised: it has no unwrapped._mjx_model to swap. "
                "Keep its model under that name, and step with it."
            )
        placement.check_states_fit(num_envs, env.mj_model)
        # These keys differ from those of the first reset, or the two draws would be correlated.
        keys = jax.random.split(jax.random.fold_in(jax.random.PRNGKey(seed), 0xD1CE), num_envs)
        with _explained_failure():
            return cls.of_batched(env.mjx_model, *randomize(env.mjx_model, keys), num_envs)

    @classmethod
    def of_batched(
        cls, model: mjx.Model, batched: mjx.Model, in_axes: mjx.Model, num_envs: int
    ) -> "Randomised":
        """Builds it from the nominal `model`, and the two results of a randomiser."""
        fields = jax_models.batched_fields(batched, in_axes)
        nominal = jax_models.by_name(model)
        for name, value in (jax_models.by_name(batched) | fields).items():
            wanted = np.shape(nominal[name])
            if name in fields:
                wanted = (num_envs, *wanted)
            if np.shape(value) != wanted:
                raise errors.Error(
                    f"The randomiser gave {name} the shape {np.shape(value)}, where its in_axes "
                    f"and {num_envs} envs call for {wanted}."
                )
        base = batched.tree_replace({name: nominal[name] for name in fields})
        return cls(
            base, {name: value.astype(nominal[name].dtype) for name, value in fields.items()}
        )

    @classmethod
    def from_numpy(cls, base: mjx.Model, fields: Mapping[str, np.ndarray]) -> "Randomised":
        """Builds it from `[envs, ...]` NumPy arrays, named as the fields of an `MjModel`."""
        own = {}
        for name, leaf in jax_models.by_name(base).items():
            values = fields.get(name.replace("_impl.", ""))
            if values is not None:
                own[name] = np.asarray(values, leaf.dtype).reshape(len(values), *leaf.shape)
        return cls(base, own)

    def model(self, own: Fields) -> mjx.Model:
        """Returns the `mjx.Model` with one env's fields."""
        return self.base.tree_replace(own)

    def applied(self, env: Env, own: Fields) -> contextlib.AbstractContextManager[None]:
        """Gives the task the model with one env's fields. Trace the task inside this block."""
        if not own and self.base is env.mjx_model:
            return contextlib.nullcontext()
        return playground_internals.swapped_model(env, self.model(own))

    def to_numpy(self, nominal: mjx.Model, num_envs: int) -> dict[str, np.ndarray]:
        """Returns a `[num_envs, ...]` NumPy array for each field that differs from `nominal`."""
        same_in_all = jax_models.changed_in_all(nominal, self.base, num_envs)
        own = same_in_all | jax.device_get(self.fields)
        return {name: values for name, values in own.items() if name not in self.edited}


@contextlib.contextmanager
def _explained_failure() -> Iterator[None]:
    try:
        yield
    except errors.Error:
        raise
    except Exception as error:
        raise errors.Error(
            f"The randomiser failed: {errors.describe(error).splitlines()[0]}. "
            "It must be fn(mjx_model, rng[num_envs]) -> (batched model, in_axes)."
        ) from error

"""Gives each env its own model, as Playground does: by swapping the task's `_mjx_model`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from batchstudio import errors
from batchstudio.steppers import memory

Randomize = Callable[[Any, jax.Array], tuple[Any, Any]]
"""`fn(mjx_model, rng[num_envs]) -> (batched model, in_axes)`."""

Fields = dict[str, Any]
"""Fields of a model by their dotted names, such as `body_mass` or `opt.gravity`."""


@dataclasses.dataclass(frozen=True)
class Randomised:
    """A model for each env.

    Attributes:
        base: The `mjx.Model` that they all start from.
        fields: `[num_envs, ...]` for each field that differs between them.
        edited: Those of the fields that are alike in all: options that the user has edited.
    """

    base: Any
    fields: Fields
    edited: frozenset[str] = frozenset()

    @classmethod
    def draw(cls, env: Any, randomize: Randomize | None, num_envs: int, seed: int) -> "Randomised":
        if randomize is None:
            return cls(env.mjx_model, {})
        if not swappable(env):
            raise errors.Error(
                "This task cannot be randomised: it has no unwrapped._mjx_model to swap. "
                "Keep its model under that name, and step with it."
            )
        memory.check_least(num_envs, env.mj_model)
        # Not the keys of the first reset, with which these draws would be correlated.
        keys = jax.random.split(jax.random.fold_in(jax.random.PRNGKey(seed), 0xD1CE), num_envs)
        with _blamed():
            return cls.of_batched(env.mjx_model, *randomize(env.mjx_model, keys), num_envs)

    @classmethod
    def of_batched(cls, model: Any, batched: Any, in_axes: Any, num_envs: int) -> "Randomised":
        """Takes the nominal `mjx.Model`, and what a randomiser has made of it."""
        fields, nominal = batched_fields(batched, in_axes), _by_name(model)
        for name, value in (_by_name(batched) | fields).items():
            wanted = (num_envs,) * (name in fields) + np.shape(nominal[name])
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
    def of_host(cls, base: Any, fields: Mapping[str, np.ndarray]) -> "Randomised":
        """Takes `[envs, ...]` by the names that an `MjModel` has for them."""
        own = {
            name: jnp.asarray(values, leaf.dtype).reshape(len(values), *leaf.shape)
            for name, leaf in _by_name(base).items()
            if (values := fields.get(name.replace("_impl.", ""))) is not None
        }
        return cls(base, own)

    def model(self, own: Fields) -> Any:
        """Returns the `mjx.Model` with one env's fields."""
        return self.base.tree_replace(own)

    @contextlib.contextmanager
    def applied(self, env: Any, own: Fields) -> Iterator[None]:
        """Has the task step with one env's fields, while it is traced."""
        inner = _unwrapped(env)
        if not own and self.base is env.mjx_model:
            yield
            return
        nominal, inner._mjx_model = inner._mjx_model, self.model(own)
        try:
            yield
        finally:
            inner._mjx_model = nominal

    def on_host(self, nominal: Any, num_envs: int) -> dict[str, np.ndarray]:
        """Returns `[num_envs, ...]` for each field that is not as in the `nominal` model."""
        before = _by_name(nominal)
        alike = {
            name: np.broadcast_to(value, (num_envs, *np.shape(value)))
            for name, value in _by_name(self.base).items()
            if value is not before[name] and not np.array_equal(value, before[name], equal_nan=True)
        }
        own = alike | jax.device_get(self.fields)
        return {name: values for name, values in own.items() if name not in self.edited}


def batched_fields(batched: Any, in_axes: Any) -> Fields:
    """Returns `[envs, ...]` for each field that `in_axes` maps over."""
    drawn = _by_name(batched)
    return {name: jnp.moveaxis(drawn[name], axis, 0) for name, axis in _by_name(in_axes).items()}


@contextlib.contextmanager
def _blamed() -> Iterator[None]:
    try:
        yield
    except errors.Error:
        raise
    except Exception as error:
        raise errors.Error(
            f"The randomiser failed: {errors.describe(error).splitlines()[0]}. "
            "It must be fn(mjx_model, rng[num_envs]) -> (batched model, in_axes)."
        ) from error


def swappable(env: Any) -> bool:
    return hasattr(_unwrapped(env), "_mjx_model")


def _unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def _by_name(model: Any) -> Fields:
    leaves = jax.tree.leaves_with_path(model)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}

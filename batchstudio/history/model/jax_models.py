"""Reads the fields of an `mjx.Model`, as a Playground randomiser returns it."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    from mujoco import mjx


def by_name(model: "mjx.Model") -> dict[str, Any]:
    """Returns the model's leaves by their dotted names, such as `opt.gravity`."""
    leaves = jax.tree_util.tree_leaves_with_path(model)
    return {jax.tree_util.keystr(path).removeprefix("."): leaf for path, leaf in leaves}


def batched_fields(batched: "mjx.Model", in_axes: "mjx.Model") -> dict[str, jax.Array]:
    """Returns `[envs, ...]` for each field that `in_axes` maps over."""
    drawn = by_name(batched)
    return {name: jnp.moveaxis(drawn[name], axis, 0) for name, axis in by_name(in_axes).items()}


def changed_in_all(
    nominal: "mjx.Model", changed: "mjx.Model", num_envs: int, but: Collection[str] = ()
) -> dict[str, np.ndarray]:
    """Returns `[num_envs, ...]` for each field that differs between two models, but for `but`."""
    before = by_name(nominal)
    return {
        name: np.broadcast_to(value, (num_envs, *np.shape(value)))
        for name, value in by_name(changed).items()
        if name not in but
        and value is not before[name]
        and not np.array_equal(value, before[name], equal_nan=True)
    }

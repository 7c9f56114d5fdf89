"""The ring on the device, as pure functions over its blocks.

The blocks of a ring are `[capacity, envs, width]` arrays by the name of their type. Step `k` lies
in slot `k % capacity`. A program that writes must have the blocks donated to it, or XLA copies the
whole ring on every call.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from batchstudio.history.schema.layout import Field, Layout, Shaped

Blocks = dict[str, jax.Array]


def layout_of(batched: Mapping[str, Shaped]) -> Layout:
    """Returns the layout of rows that come as `[envs, ...]` arrays."""
    return Layout({name: jax.ShapeDtypeStruct(a.shape[1:], a.dtype) for name, a in batched.items()})


def allocate(layout: Layout, capacity: int, num_envs: int) -> Blocks:
    return {
        dtype: jnp.zeros((capacity, num_envs, width), dtype)
        for dtype, width in layout.widths.items()
    }


def write(
    layout: Layout, blocks: Blocks, slot: jax.Array | int, row: Mapping[str, jax.Array]
) -> Blocks:
    """Puts every env's row, given as `[envs, ...]` arrays, into one slot."""
    written = {}
    for dtype, block in blocks.items():
        columns = [
            row[name].reshape(block.shape[1], -1)
            for name, field in layout.fields.items()
            if field.dtype.name == dtype and row[name].size
        ]
        packed = jnp.concatenate(columns, axis=1)
        written[dtype] = jax.lax.dynamic_update_index_in_dim(block, packed, slot, axis=0)
    return written


def load(layout: Layout, blocks: Blocks, slot: jax.Array, num_envs: int) -> dict[str, jax.Array]:
    """Returns what `write` put into one slot."""
    packed = {
        dtype: jax.lax.dynamic_index_in_dim(block, slot, keepdims=False)
        for dtype, block in blocks.items()
    }
    return {
        name: packed[field.dtype.name][:, field.columns].reshape(num_envs, *field.shape)
        if field.dtype.name in packed
        else jnp.zeros((num_envs, *field.shape), field.dtype)
        for name, field in layout.fields.items()
    }


def gather_rows(layout: Layout, blocks: Blocks, pairs: jax.Array) -> jax.Array:
    """Returns whole rows as `[n, row_bytes]` bytes, so that they need only one transfer.

    `pairs` is `[2, n]`: the slot and the env of each row.
    """
    slots, envs = pairs
    rows = [blocks[dtype][slots, envs] for dtype in layout.widths]
    return jnp.concatenate([row.view(jnp.uint8) for row in rows], axis=1)


def gather_columns(
    kind: tuple[str, int], blocks: Blocks, pairs: jax.Array, start: jax.Array
) -> jax.Array:
    """Returns `[n, width]` of one block's columns, from column `start` on.

    `kind` is the block's name and `width`. `pairs` is `[2, n]`: the slot and the env of each row.
    """
    slots, envs = pairs
    dtype, width = kind
    return blocks[dtype][slots[:, None], envs[:, None], start + jnp.arange(width, dtype=jnp.int32)]


def any_bits(field: Field, blocks: Blocks, first_slot: jax.Array, count: jax.Array) -> jax.Array:
    """Returns the OR of a scalar field over every env, and `count` slots from `first_slot` on."""
    values = blocks[field.dtype.name][:, :, field.start]
    in_range = (jnp.arange(len(values)) - first_slot) % len(values) < count
    return jnp.bitwise_or.reduce(jnp.where(in_range[:, None], values, 0), axis=None)

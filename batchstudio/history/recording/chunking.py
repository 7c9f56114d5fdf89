"""Chooses how a recording's rows are cut into chunks, and how the chunks are grouped into files."""

import math
from typing import NamedTuple

from batchstudio.history.schema.layout import Field

_MIN_BLOCK_STEPS = 4
_MAX_BLOCK_STEPS = 64
_BLOCK_BYTES = 32 << 20
_CHUNK_BYTES = 256 << 10
# A shard is written again, whole, each time that a block is added to it. So it must stay small.
_SHARD_BYTES = 4 << 20
_MAX_SHARD_BYTES = 64 << 20
_MAX_SHARD_BLOCKS = 32

MAX_UNSHARDED_FILES = 256
"""A recording with more chunks than this groups them into shards."""


class Chunking(NamedTuple):
    """The shapes of one `[steps, envs, ...]` array's chunks and shards, and its count of chunks."""

    chunk: tuple[int, ...]
    shard: tuple[int, ...]
    num_chunks: int


def block_steps(num_envs: int, row_bytes: int) -> int:
    """Returns the number of steps in a chunk: a power of two, and smaller if one step is large."""
    fitting = min(max(_BLOCK_BYTES // (num_envs * row_bytes), _MIN_BLOCK_STEPS), _MAX_BLOCK_STEPS)
    return _power_of_two_up_to(fitting)


def of(field: Field, steps: int, envs: int, block: int) -> Chunking:
    """Returns the chunking of a channel that is written `block` steps at a time."""
    block = min(block, steps)
    env_bytes = max(block * math.prod(field.shape) * field.dtype.itemsize, 1)
    chunk_envs = min(_power_of_two_up_to(_CHUNK_BYTES // env_bytes), envs)
    along_steps, along_envs = math.ceil(steps / block), math.ceil(envs / chunk_envs)
    chunk_bytes = chunk_envs * env_bytes
    width = min(max(_MAX_SHARD_BYTES // chunk_bytes, 1), along_envs)
    length = min(max(_SHARD_BYTES // (width * chunk_bytes), 1), _MAX_SHARD_BLOCKS, along_steps)
    return Chunking(
        (block, chunk_envs, *field.shape),
        (length * block, width * chunk_envs, *field.shape),
        along_steps * along_envs if math.prod(field.shape) else 0,
    )


def _power_of_two_up_to(limit: int) -> int:
    return 1 << max(limit.bit_length() - 1, 0)

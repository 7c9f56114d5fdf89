"""The arrays of a ring in this process, and how a program runs on one device's shard of them."""

import contextlib
import functools
from collections.abc import Callable, Hashable

import jax

from batchstudio import errors
from batchstudio.history.ring.device_queue import DeviceQueue, fetched
from batchstudio.history.ring.jax_ring import Blocks
from batchstudio.history.store import Request

RingFunction = Callable[..., jax.Array]
"""`fn(about, blocks, *arguments)`. `about` is static: each value of it compiles a program."""


class RingArrays:
    """The device arrays of a ring, and the queue of the programs that use them.

    Code that donates the arrays must replace them, in a job of the queue or while it is empty.

    Attributes:
        channels: The blocks of the channels.
        resume: The blocks of the extra state that the task needs to continue, in the same slots.
        devices: The number of devices. Each has a consecutive range of the envs.
    """

    def __init__(self, channels: Blocks, devices: int) -> None:
        self.channels = channels
        self.resume: Blocks = {}
        self.queue = DeviceQueue()
        self.devices = devices
        self.capacity: int = next(iter(channels.values())).shape[-3]

    def compiled(
        self, device: int, function: RingFunction, about: Hashable, *arguments: object, resume: bool
    ) -> jax.stages.Compiled:
        """Returns a function compiled for a device's shard. It needs no lock, and runs nothing."""
        blocks = self.resume if resume else self.channels
        types = {name: self._shard_type(block, device) for name, block in blocks.items()}
        given = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), arguments)
        leaves, tree = jax.tree.flatten((types, given))
        return _compiled(function, about, tuple(leaves), tree)

    def run(
        self, device: int, function: RingFunction, about: Hashable, *arguments: object, resume: bool
    ) -> Request:
        """Queues a function on a device's shard. The caller must have acquired the store's lock."""
        program = self.compiled(device, function, about, *arguments, resume=resume)

        def job() -> jax.Array:
            blocks = self.resume if resume else self.channels
            if any(block.is_deleted() for block in blocks.values()):
                raise errors.Error(
                    "This history's tape has been donated. Call probe.history on the newest tape, "
                    "or take a snapshot before the next step."
                )
            shards = {name: self._shard(block, device) for name, block in blocks.items()}
            with _x64_if_needed(shards):
                result = program(shards, arguments)
            result.copy_to_host_async()
            return result

        return fetched(self.queue.read(job))

    def _shard(self, block: jax.Array, device: int) -> jax.Array:
        if self.devices == 1:
            return block
        return sorted(block.addressable_shards, key=lambda shard: shard.index)[device].data

    def _shard_type(self, block: jax.Array, device: int) -> jax.ShapeDtypeStruct:
        """Returns the shape, type and sharding of a shard, even if the block has been donated."""
        shape, sharding = block.shape, block.sharding
        if self.devices > 1:
            indices = sharding.addressable_devices_indices_map(shape)
            owner = sorted(indices, key=lambda each: indices[each] or ())[device]
            shape, sharding = sharding.shard_shape(shape), jax.sharding.SingleDeviceSharding(owner)
        return jax.ShapeDtypeStruct(shape, block.dtype, sharding=sharding)


@functools.lru_cache(maxsize=1024)
def _compiled(
    function: RingFunction,
    about: Hashable,
    leaves: tuple[jax.ShapeDtypeStruct, ...],
    tree: jax.tree_util.PyTreeDef,  # pyright: ignore[reportInvalidTypeForm]
) -> jax.stages.Compiled:
    def on_ring(blocks: Blocks, arguments: tuple[jax.Array, ...]) -> jax.Array:
        # The blocks that `pmap` leaves on a device have a first axis of 1.
        blocks = {name: block.reshape(block.shape[-3:]) for name, block in blocks.items()}
        with jax.named_scope(f"batchstudio.{function.__name__.strip('_')}"):
            return function(about, blocks, *arguments)

    blocks, arguments = tree.unflatten(leaves)
    with _x64_if_needed(blocks):
        return jax.jit(on_ring).lower(blocks, arguments).compile()


def _x64_if_needed(blocks: Blocks) -> contextlib.AbstractContextManager[None]:
    return jax.enable_x64(any(block.dtype.itemsize > 4 for block in blocks.values()))

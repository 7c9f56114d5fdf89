"""A ring of JAX arrays, and how a program runs on one device's shard of them.

On a CPU, JAX returns from a call as soon as the program is queued. On a GPU, a program with a loop
of unknown length, such as a step, returns only when its last iteration has begun. So steps are
started from a separate thread, and reads queue up behind them.
"""

import collections
import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import TypeVar

import jax
import numpy as np

from batchstudio import errors
from batchstudio.base.long_jobs import Worker
from batchstudio.history.ring import libraries, packing
from batchstudio.history.ring.ring_store import RingArrays, RingFunction
from batchstudio.history.schema.row import Layout
from batchstudio.history.store import Request

_MAX_WRITES = 32

_T = TypeVar("_T")
Blocks = dict[str, jax.Array]


def allocate(layout: Layout, capacity: int, num_envs: int) -> Blocks:
    return packing.allocate(libraries.jax(), layout, capacity, num_envs)


def load(layout: Layout, blocks: Blocks, slot: jax.Array, num_envs: int) -> dict[str, jax.Array]:
    """Returns what `packing.write` put into one slot."""
    packed = {
        dtype: jax.lax.dynamic_index_in_dim(block, slot, keepdims=False)
        for dtype, block in blocks.items()
    }
    return {
        name: packed[field.block][:, field.columns].reshape(num_envs, *field.shape)
        if field.block in packed
        else jax.numpy.zeros((num_envs, *field.shape), field.dtype)
        for name, field in layout.fields.items()
    }


class JaxArrays(RingArrays[jax.Array]):
    """The arrays of a ring in JAX, and the queue of the programs that use them.

    Code that donates the arrays must replace them, in a job of the queue or while it is empty.
    """

    compiles = True

    def __init__(self, channels: Blocks, devices: int = 1) -> None:
        super().__init__(channels)
        self.devices = devices
        self.queue = DeviceQueue()

    @property
    def place(self) -> str:
        any_block = next(iter(self.channels.values()))
        kind = next(iter(any_block.sharding.device_set)).device_kind
        return f"{self.devices} x {kind}" if self.devices > 1 else kind

    def wait(self) -> None:
        self.queue.wait()

    def compile(
        self, device: int, function: RingFunction, about: Hashable, *arguments: object, resume: bool
    ) -> jax.stages.Compiled:
        blocks = self.resume if resume else self.channels
        types = {name: self._shard_type(block, device) for name, block in blocks.items()}
        given = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), arguments)
        leaves, tree = jax.tree.flatten((types, given))
        return _compiled(function, about, tuple(leaves), tree)

    def run(
        self, device: int, function: RingFunction, about: Hashable, *arguments: object, resume: bool
    ) -> Request:
        program = self.compile(device, function, about, *arguments, resume=resume)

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
            return jax.numpy.asarray(function(about, blocks, *arguments))

    blocks, arguments = tree.unflatten(leaves)
    with _x64_if_needed(blocks):
        return jax.jit(on_ring).lower(blocks, arguments).compile()


def _x64_if_needed(blocks: Blocks) -> contextlib.AbstractContextManager[None]:
    return jax.enable_x64(any(block.dtype.itemsize > 4 for block in blocks.values()))


class DeviceQueue:
    """Runs jobs one after another. Acquire the store's lock to add one, so the order is defined."""

    def __init__(self) -> None:
        self._worker = Worker("device")
        self._last: Future | None = None
        self._writes: collections.deque[Future] = collections.deque(maxlen=_MAX_WRITES)
        self._failure: Exception | None = None

    def write(self, job: Callable[[], _T]) -> Future[_T]:
        """Queues a job that replaces the ring. If it fails, so do all that follow it."""

        def write() -> _T:
            try:
                return job()
            except Exception as error:
                self._failure = error
                raise

        future = self._queue(write)
        self._writes.append(future)
        return future

    def read(self, job: Callable[[], _T]) -> Future[_T]:
        """Queues a job that only reads the ring, or runs it at once if the queue is empty."""
        if self._last is not None and not self._last.done():
            return self._queue(job)
        self._raise_if_failed()
        future: Future[_T] = Future()
        future.set_result(job())
        return future

    def wait_for_room(self) -> None:
        """Waits while many writes are queued, or Ctrl-C could leave the device hours of work."""
        if len(self._writes) == _MAX_WRITES:
            concurrent.futures.wait([self._writes[0]])

    def wait(self) -> None:
        """Waits for the jobs that are queued now."""
        concurrent.futures.wait([self._last] if self._last else [])
        self._raise_if_failed()

    def _queue(self, job: Callable[[], _T]) -> Future[_T]:
        def run_unless_failed() -> _T:
            self._raise_if_failed()
            return job()

        self._raise_if_failed()
        future = self._last = self._worker.submit(run_unless_failed)
        return future

    def _raise_if_failed(self) -> None:
        if self._failure is not None:
            raise self._failure


def fetched(future: Future[jax.Array]) -> Request:
    """Returns a `Request` for the array that a job returns."""

    def ready() -> bool:
        if not future.done():
            return False
        return bool(future.exception()) or future.result().is_ready()  # pyright: ignore[reportAttributeAccessIssue]

    return Request(lambda: np.asarray(future.result()), ready)

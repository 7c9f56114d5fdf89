"""The arrays of a ring in this process, and how a function runs on them."""

from collections.abc import Callable, Hashable
from typing import Generic

from batchstudio.history.ring import packing
from batchstudio.history.schema.arrays import Array, ArrayT, to_numpy
from batchstudio.history.store import Request, completed

RingFunction = Callable[..., Array]
"""`fn(about, blocks, *arguments)`. In JAX, each value of `about` compiles a program."""


class RingArrays(Generic[ArrayT]):
    """The arrays of a ring. The methods here are for NumPy and PyTorch, which compile nothing.

    Attributes:
        channels: The blocks of the channels.
        resume: The blocks of the extra state that the task needs to continue, in the same slots.
        devices: The number of devices. Each has a consecutive range of the envs.
    """

    def __init__(
        self, channels: dict[str, ArrayT], before_read: Callable[[], None] = lambda: None
    ) -> None:
        """`before_read` writes any rows that the ring's owner has held back."""
        self._before_read = before_read
        self.channels = channels
        self.resume: dict[str, ArrayT] = {}
        self.devices = 1
        self.capacity = next(iter(channels.values())).shape[-3]

    @property
    def place(self) -> str:
        """The names of the devices, for the user."""
        return packing.library_of(self.channels).place

    def wait(self) -> None:
        """Waits until `channels` has the arrays of the newest write."""

    def compiled(
        self, device: int, function: RingFunction, about: Hashable, *arguments: object, resume: bool
    ) -> object:
        """Compiles what `run` would run, and returns the program. It needs no lock."""

    def run(
        self, device: int, function: RingFunction, about: Hashable, *arguments: object, resume: bool
    ) -> Request:
        """Runs or queues a function on a device's shard. The caller must have the store's lock."""
        self._before_read()
        library = packing.library_of(self.channels)
        library.wait()
        with library.computing():
            blocks = self.resume if resume else self.channels
            return completed(to_numpy(function(about, blocks, *arguments)))

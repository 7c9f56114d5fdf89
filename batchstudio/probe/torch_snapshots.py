"""Copies many tensors in each step, with one operation for each type.

PyTorch costs the host microseconds for each operation, however small, and the host is what limits a
trainer on a GPU. Each tensor has a buffer of its own, with one slot for each row of a block. So the
channels are packed only once, as the block is written to the ring.
"""

import collections
from collections.abc import Callable, Mapping

import torch  # pyright: ignore[reportMissingImports]

from batchstudio.history.ring.torch_library import copy_each
from batchstudio.probe.inputs import blank_for

Reader = Callable[[], "torch.Tensor"]
"""Returns a tensor as it is now, with the envs as its first axis."""

Tensors = dict[str, "torch.Tensor"]


class Snapshots:
    """Takes snapshots of a fixed set of tensors.

    Attributes:
        buffers: The snapshots of each tensor, as `[slots, envs, ...]`. It is always the same dict.
    """

    def __init__(
        self, readers: Mapping[str, Reader], envs: int, lost: Callable[[str, Exception], None]
    ) -> None:
        """Takes a first snapshot into a single slot. `lost` is told of each reader that fails.

        One that fails now is left out. One that fails later gives NaN or 0 from then on.
        """
        self._readers = dict(readers)
        self._lost = lost
        self.buffers: Tensors = {}
        groups = collections.defaultdict(list)
        for name, read in readers.items():
            try:
                tensor = read()
                if tensor.shape[0] != envs:
                    raise ValueError(f"its shape is {tuple(tensor.shape)}, for {envs} envs")
            except Exception as error:
                lost(name, error)
                continue
            self.buffers[name] = tensor.detach()[None]
            # On a GPU, one strided tensor would make all of its group be copied one by one.
            groups[tensor.dtype, tensor.is_contiguous()].append(name)
        self._groups: list[list[str]] = list(groups.values())
        self.allocate(1)
        self.take(0)

    # A tensor that is made in inference mode could not be written outside it.
    @torch.inference_mode(False)
    def allocate(self, slots: int) -> None:
        """Replaces the buffers with empty ones that have so many slots."""
        for name, old in self.buffers.items():
            self.buffers[name] = old.new_empty((slots, *old.shape[1:]))
        self._targets = [
            [[self.buffers[name][slot] for name in names] for names in self._groups]
            for slot in range(slots)
        ]

    def take(self, slot: int) -> None:
        for names, targets in zip(self._groups, self._targets[slot], strict=True):
            copy_each(targets, list(map(self._read, names, targets)))

    def _read(self, name: str, target: "torch.Tensor") -> "torch.Tensor":
        try:
            tensor = self._readers[name]()
            if tensor.shape != target.shape:
                raise ValueError(
                    f"its shape was {tuple(target.shape)}, and is {tuple(tensor.shape)}"
                )
        except Exception as error:
            self._lost(name, error)
            tensor = blank = torch.full_like(
                target, blank_for(name) if target.is_floating_point() else 0
            )
            self._readers[name] = lambda: blank
        if tensor.requires_grad or tensor.dtype != target.dtype:
            return tensor.detach().to(target.dtype)
        return tensor


def rows_in(buffers: Tensors, slots: slice) -> Tensors:
    """Returns the snapshots in some slots, as `[slots * envs, ...]` views."""
    return {name: buffer[slots].flatten(0, 1) for name, buffer in buffers.items()}

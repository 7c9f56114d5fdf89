"""Copies many tensors in each step, with one operation for each type.

PyTorch costs the host microseconds for each operation, however small, and the host is what limits a
trainer on a GPU. A snapshot is a row for `Recorder.add`, and `Packing.channels` unpacks such rows.
"""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch  # pyright: ignore[reportMissingImports]

from batchstudio.probe.inputs import blank_for

Reader = Callable[[], "torch.Tensor"]
"""Returns a tensor as it is now, with the envs as its first axis."""

Snapshot = list["torch.Tensor"]
"""A step's tensors side by side, as `[envs, width]` for each type."""

Tensors = dict[str, "torch.Tensor"]


class Packing(NamedTuple):
    """Where each tensor is in a snapshot.

    Attributes:
        shapes: Each tensor's shape for one env.
        groups: The names of the tensors in each of the snapshot's blocks.
    """

    shapes: dict[str, tuple[int, ...]]
    groups: list[list[str]]

    def channels(self, snapshots: Sequence[Snapshot]) -> Tensors:
        """Joins some steps' snapshots. Returns each tensor as a `[steps * envs, ...]` view."""
        found = {}
        for names, steps in zip(self.groups, zip(*snapshots, strict=True), strict=True):
            block = torch.cat(steps)
            pieces = block.split([math.prod(self.shapes[name]) for name in names], dim=1)
            for name, piece in zip(names, pieces, strict=True):
                found[name] = piece.reshape(len(block), *self.shapes[name])
        return {name: found[name] for name in self.shapes}


class Snapshots:
    """Takes snapshots of a fixed set of tensors."""

    def __init__(
        self, readers: Mapping[str, Reader], envs: int, lost: Callable[[str, Exception], None]
    ) -> None:
        """If a reader fails, `lost` is told its name and the error.

        One that fails now is left out. One that fails later gives NaN or 0 from then on.
        """
        self._readers = dict(readers)
        self._envs = envs
        self._lost = lost
        self._first: Tensors = {}
        names_by_type = collections.defaultdict(list)
        for name, read in readers.items():
            try:
                tensor = read()
                if tensor.shape[0] != envs:
                    raise ValueError(f"its shape is {tuple(tensor.shape)}, for {envs} envs")
            except Exception as error:
                lost(name, error)
                continue
            self._first[name] = tensor
            names_by_type[tensor.dtype].append(name)
        shapes = {name: tuple(tensor.shape[1:]) for name, tensor in self._first.items()}
        self.packing = Packing(shapes, list(names_by_type.values()))

    def take(self) -> Snapshot:
        groups = self.packing.groups
        return [torch.cat([self._read(name) for name in names], dim=1) for names in groups]

    def _read(self, name: str) -> "torch.Tensor":
        first = self._first[name]
        try:
            tensor = self._readers[name]()
            if tensor.shape != first.shape:
                raise ValueError(
                    f"its shape was {tuple(first.shape)}, and is {tuple(tensor.shape)}"
                )
        except Exception as error:
            self._lost(name, error)
            tensor = blank = torch.full_like(
                first, blank_for(name) if first.is_floating_point() else 0
            )
            self._readers[name] = lambda: blank
        if tensor.requires_grad:
            tensor = tensor.detach()
        return tensor if tensor.ndim == 2 else tensor.reshape(self._envs, -1)

"""Copies many tensors in each step, with as few operations as a GPU allows.

PyTorch costs the host microseconds for each operation, however small, and the host is what limits a
trainer on a GPU. Each tensor has a buffer of its own, with one slot for each row of a block. So the
channels are packed only once, as the block is written to the ring.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Mapping

import torch  # pyright: ignore[reportMissingImports]

from batchstudio.history.ring.torch_library import copy_each
from batchstudio.probe.inputs import blank_for

Reader = Callable[[], "torch.Tensor"]
"""Returns a tensor as it is now. Its first axis has the envs, or one value for them all."""

Tensors = dict[str, "torch.Tensor"]

Copy = tuple["torch.Tensor", "torch.Tensor"]
"""A target, and a source of the same shape and type."""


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
        # The tensor that each reader gave last, and `_as_words` of it.
        self._sources: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        for name, read in readers.items():
            try:
                tensor = read()
                if tensor.shape[0] not in (1, envs):
                    raise ValueError(f"its shape is {tuple(tensor.shape)}, for {envs} envs")
            except Exception as error:
                lost(name, error)
                continue
            self.buffers[name] = tensor.detach()[None]
        # A GPU copies many tensors at once only if they have one type. Most are float32 already.
        are_whole = all(buffer.nbytes % 4 == 0 for buffer in self.buffers.values())
        self._as_words = functools.partial(_viewed_as, torch.float32 if are_whole else torch.uint8)
        self.allocate(1)
        copy_all(self.copies(0))

    # A tensor that is made in inference mode could not be written outside it.
    @torch.inference_mode(False)
    def allocate(self, slots: int) -> None:
        """Replaces the buffers with empty ones that have so many slots."""
        for name, old in self.buffers.items():
            self.buffers[name] = old.new_empty((slots, *old.shape[1:]))
        self._targets = {
            name: [(target, self._as_words(target)) for target in buffer]
            for name, buffer in self.buffers.items()
        }

    def copies(self, slot: int) -> list[Copy]:
        """Returns what `copy_all` has to copy for a snapshot in that slot."""
        found = []
        for name, targets in self._targets.items():
            target, target_words = targets[slot]
            source = self._read(name, target)
            known, words = self._sources.get(name, (None, source))
            if source is not known:
                words = self._as_words(source)
                self._sources[name] = source, words
            found.append((target if words is source else target_words, words))
        return found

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


def copy_all(copies: Iterable[Copy]) -> None:
    """Makes the copies, with one operation for each type."""
    groups = collections.defaultdict(list)
    for target, source in copies:
        # On a GPU, one strided tensor would make all of its group be copied one by one.
        groups[source.dtype, source.is_contiguous()].append((target, source))
    for group in groups.values():
        copy_each([target for target, _ in group], [source for _, source in group])


def rows_in(buffers: Tensors, slots: slice, envs: int) -> Tensors:
    """Returns the snapshots in some slots, as `[slots * envs, ...]`."""
    rows = {}
    for name, buffer in buffers.items():
        some = buffer if slots == slice(0, len(buffer)) else buffer[slots]
        if some.shape[1] != envs:
            some = some.expand(-1, envs, *some.shape[2:])
        rows[name] = some.flatten(0, 1)
    return rows


def _viewed_as(dtype: "torch.dtype", tensor: "torch.Tensor") -> "torch.Tensor":
    """Views a tensor's bytes as another type, or returns the tensor if that cannot be done."""
    if tensor.dtype == dtype or not tensor.is_contiguous():
        return tensor
    if tensor.storage_offset() * tensor.itemsize % dtype.itemsize:
        return tensor
    # `flatten` would keep any stride that a tensor of one number has, which `view` refuses.
    return tensor.as_strided((tensor.numel(),), (1,)).view(dtype)

"""`StoredPolicy`, a policy from a file whose weights can be swapped for those of its neighbours."""

import abc
import pathlib
from collections.abc import Iterable

import numpy as np

from batchstudio import errors
from batchstudio.steppers.env import Actor


class StoredPolicy(Actor):
    """A checkpoint of Brax's, or an ONNX file.

    Attributes:
        path: The checkpoint in use.
        newest_wanted: Whether the user named its folder, rather than this one checkpoint.
    """

    path: pathlib.Path
    newest_wanted: bool

    @abc.abstractmethod
    def offered(self) -> list[pathlib.Path]:
        """Returns the checkpoints of its kind that are beside it, the oldest first."""

    @abc.abstractmethod
    def load(self, path: pathlib.Path) -> None:
        """Switches to another checkpoint of the same network, from the next step on."""


def check_finite(path: pathlib.Path, weights: Iterable[np.ndarray]) -> None:
    """Raises `Error` if any of a checkpoint's weights is not finite."""
    if count := sum(np.count_nonzero(~np.isfinite(each)) for each in weights):
        raise errors.Error(
            f"The weights of {path} are not finite, with NaN or infinity in {count:,}. "
            "Training had diverged by then, so give an earlier checkpoint."
        )

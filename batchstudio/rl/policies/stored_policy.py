"""`StoredPolicy`, a policy from a file whose weights can be swapped for those of its neighbours."""

import abc
import pathlib
import warnings
from collections.abc import Iterable

import numpy as np

from batchstudio.steppers.task import Actor


class StoredPolicy(Actor):
    """A checkpoint of Brax's, or an ONNX file.

    Attributes:
        path: The checkpoint in use.
        newest_wanted: Whether the user named its folder, rather than this one checkpoint.
        problem: What is wrong with its weights, if anything.
    """

    path: pathlib.Path
    newest_wanted: bool
    problem = ""

    @abc.abstractmethod
    def offered(self) -> list[pathlib.Path]:
        """Returns the checkpoints of its kind that are beside it, the oldest first."""

    @abc.abstractmethod
    def load(self, path: pathlib.Path) -> None:
        """Switches to another checkpoint of the same network, from the next step on."""

    def _check_weights(self, weights: Iterable[np.ndarray]) -> None:
        """Warns if the weights are not finite. The policy still runs, to show what it does."""
        count = sum(np.count_nonzero(~np.isfinite(each)) for each in weights)
        self.problem = ""
        if count:
            self.problem = (
                f"The weights of {self.path} are not finite, with NaN or infinity in {count:,}. "
                "Training had diverged by then, so give an earlier checkpoint."
            )
            warnings.warn(self.problem, stacklevel=4)

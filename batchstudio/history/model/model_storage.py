"""Stores a model so that another version of MuJoCo can load it, in a recording or over a socket.

A model is stored in up to three forms. An MJB is exact, but loads only in its own version. The
named arrays can be rebuilt in any version. The source is kept where it is known, because it also
has what cannot be rebuilt from arrays, such as a flex.
"""

import contextlib
import warnings
from collections.abc import Callable
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.history.model import model_files


class PackedSource(NamedTuple):
    """A model's source as an MJZ, and the fields in which the model differs from it."""

    mjz: np.ndarray
    edits: dict[str, np.ndarray]


def source_of(model: mujoco.MjModel) -> PackedSource | None:
    """Returns the model's source, or None if it is unknown or cannot be packed."""
    with contextlib.suppress(errors.Error, OSError, ValueError, mujoco.FatalError):
        if source := model_files.source_of(model):
            return PackedSource(*model_files.to_mjz(model, source))
    return None


def load(
    mjb: Callable[[], np.ndarray | None],
    arrays: Callable[[], np.ndarray | None],
    source: Callable[[], PackedSource | None],
) -> mujoco.MjModel | None:
    """Returns the model from the best form that this MuJoCo can load, or None if there is none.

    Each argument fetches one form, or returns None if that is missing or damaged. If the result
    lacks a part of the original, a warning names it.
    """
    with contextlib.suppress(ValueError, mujoco.FatalError):
        if (data := mjb()) is not None:
            return model_files.from_mjb(data.tobytes())
    # This is imported late, so that a trainer, which only stores models, does not wait for it.
    from batchstudio.history.model.rebuilder import rebuild

    rebuilt = None
    if (data := arrays()) is not None:
        with contextlib.suppress(errors.Error):
            rebuilt = rebuild(data.tobytes())
    if (rebuilt is None or rebuilt.lost) and (kept := source()) is not None:
        with contextlib.suppress(errors.Error):
            return model_files.from_mjz(kept.mjz.tobytes(), kept.edits)
    if rebuilt is None:
        return None
    if rebuilt.lost:
        warnings.warn(
            f"The model was stored by another version of MuJoCo, and {mujoco.__version__} has "
            f"rebuilt it without: {', '.join(rebuilt.lost)}. To have all of it, give the model's "
            "file with --model.",
            stacklevel=2,
        )
    return rebuilt.model

"""Applies the patches that a training script needs in its dependencies."""

import importlib.util

from batchstudio.probe.trainers import brax_patches
from batchstudio.steppers.engines import warp_patches


def apply_workarounds() -> None:
    """Patches this process so that Brax trains on current JAX, and MJX steps any sensor on Warp.

    Call it in your own training script. A `Simulation` does not need it.
    """
    brax_patches.apply()
    if importlib.util.find_spec("warp"):
        warp_patches.apply()

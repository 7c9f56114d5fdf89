"""All that a training script needs mended in its dependencies."""

import importlib.util

from batchstudio.probe.trainers import brax_patches
from batchstudio.steppers.engines import warp_patches


def apply_workarounds() -> None:
    """Lets Brax train on today's JAX, and MJX step any sensor on Warp, in this process.

    A `Simulation` needs no such call. It is for a training script of your own.
    """
    brax_patches.mend()
    if importlib.util.find_spec("warp"):
        warp_patches.mend()

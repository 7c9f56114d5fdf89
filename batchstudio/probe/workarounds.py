"""Applies the patches that a training script needs in its dependencies."""

import importlib.util

from batchstudio.base import machine


def apply_workarounds() -> None:
    """Patches this process so that Brax trains on current JAX, and MJX steps any sensor on Warp.

    Call it in your own training script. A `Simulation` does not need it.
    """
    if importlib.util.find_spec("jax"):
        from batchstudio.trainers import brax

        brax.restore_put_replicated()
    # The patch of Warp is for the one version of MJX that the full install has.
    if importlib.util.find_spec("warp") and not machine.has_only_probe():
        from batchstudio.steppers.engines import warp_patches

        warp_patches.apply()

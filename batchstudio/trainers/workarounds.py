"""Applies the patches that a JAX training script needs in its dependencies."""

import importlib.util
from collections.abc import Sequence
from typing import Any

from batchstudio.base import machine


def apply_workarounds() -> None:
    """Patches this process so that Brax trains on current JAX, and MJX steps any sensor on Warp.

    Call it in your own training script. A `Simulation` does not need it.
    """
    if importlib.util.find_spec("jax"):
        import jax

        # Brax calls this function, which JAX has dropped.
        if not hasattr(jax, "device_put_replicated"):
            setattr(jax, "device_put_replicated", _put_replicated)  # noqa: B010
    # The patch of Warp is for the one version of MJX that the full install has.
    if importlib.util.find_spec("warp") and not machine.has_only_probe():
        from batchstudio.steppers.engines import warp_patches

        warp_patches.apply()


def _put_replicated(tree: Any, devices: Sequence[Any]) -> Any:
    """Returns each leaf with a leading axis that has one copy on every device."""
    import jax
    import numpy as np

    # Brax's `pmap` calls its axis "i". Under another name, its training epoch would compile twice.
    mesh = jax.sharding.Mesh(np.array(devices), ("i",))
    sharding = jax.NamedSharding(mesh, jax.P("i"))
    return jax.tree.map(
        lambda leaf: jax.device_put(jax.numpy.stack([leaf] * len(devices)), sharding), tree
    )

"""Lets Brax train on a JAX that has dropped `device_put_replicated`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np


def apply() -> None:
    """Adds `jax.device_put_replicated` if it is missing."""
    if not hasattr(jax, "device_put_replicated"):
        setattr(jax, "device_put_replicated", _put_replicated)  # noqa: B010


def _put_replicated(tree: Any, devices: Sequence[Any]) -> Any:
    """Returns each leaf with a leading axis that has one copy on every device."""
    # Brax's `pmap` calls its axis "i". Under another name, its training epoch would compile twice.
    mesh = jax.sharding.Mesh(np.array(devices), ("i",))
    sharding = jax.NamedSharding(mesh, jax.P("i"))
    return jax.tree.map(
        lambda leaf: jax.device_put(jax.numpy.stack([leaf] * len(devices)), sharding), tree
    )

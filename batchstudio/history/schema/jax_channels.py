"""Finds a JAX task's observations and calls the user's `channels=` function, under tracing."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from batchstudio import errors
from batchstudio.errors import user_errors
from batchstudio.history.schema import channels as naming
from batchstudio.history.schema import signals

_State = TypeVar("_State")


def users_channels(
    function: Callable[[_State], Mapping[str, Any]], state: _State, taken: Collection[str]
) -> dict[str, jax.Array]:
    """Calls the user's `channels=` function for one env. A nested dict gives several channels."""
    with user_errors("The channels function"):
        own = function(state)
        channels = {}
        if not isinstance(own, Mapping):
            raise errors.Error(
                f"The channels function returned {type(own).__name__}, not a dict of arrays."
            )
        for name, value in own.items():
            naming.add(channels, str(name), value)
        naming.check_free(own, naming.RESERVED_IN_TASK)
        naming.check_free(channels, taken)
        return {name: jnp.asarray(value) for name, value in channels.items()}


def observations(obs: object) -> dict[str, Any]:
    """Returns the leaves of a task's observation as channels: `obs`, or `obs/<key>` for a dict."""
    return {
        "/".join([signals.OBS, *(jax.tree_util.keystr((key,), simple=True) for key in path)]): leaf
        for path, leaf in jax.tree.leaves_with_path(obs)
    }

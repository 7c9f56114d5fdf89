"""The names of channels: those that every history has, and those made from nested dicts."""

from collections.abc import Mapping
from typing import Any

from batchstudio import errors
from batchstudio.history.schema import state

ALWAYS = (*state.PARTS, "done", "truncated", "episode_step", "health")
"""The channels that every history has."""


def add(channels: dict[str, Any], name: str, value: Any) -> None:
    """Adds a channel. A dict adds one channel for each entry, named `name/key`."""
    if isinstance(value, Mapping):
        for key, entry in value.items():
            add(channels, f"{name}/{key}", entry)
    elif not name:
        raise errors.Error("A channel's name cannot be empty.")
    elif name in channels:
        raise taken(name)
    else:
        channels[name] = value


def taken(name: str) -> errors.Error:
    """Returns the error for a channel name that is already in use."""
    return errors.Error(f"The channel name {name!r} is taken. Give yours another.")

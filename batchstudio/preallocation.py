"""Keeps JAX from taking three quarters of a GPU's memory, which a trainer beside us may need."""

import os


def turn_off() -> None:
    """Has JAX take memory as it needs it, unless JAX has started or the user has said otherwise."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

"""Stops JAX from reserving three quarters of a GPU's memory, which a trainer may need."""

import os


def turn_off() -> None:
    """Makes JAX allocate on demand, unless JAX has started or the user has set the variable."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

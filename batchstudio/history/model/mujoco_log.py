"""Keeps C MuJoCo's warnings out of the terminal, and out of a log file in the user's folder."""

import contextlib
from collections.abc import Iterator

import mujoco


@contextlib.contextmanager
def captured_warnings() -> Iterator[list[str]]:
    """Collects MuJoCo's warnings in a list for the length of a `with` block."""
    messages: list[str] = []
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(messages.append)
    try:
        yield messages
    finally:
        mujoco.set_mju_user_warning(handler)

"""What the debugger's panels and the sim thread say to each other."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mujoco.studio import messages


@dataclasses.dataclass(frozen=True)
class BreakpointsEvent(messages.Event):
    """Replaces the breakpoints."""

    breakpoints: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class JumpEvent(messages.Event):
    """Has the window select the env at a position, once it shows that store."""

    store: Any
    position: int


@dataclasses.dataclass(frozen=True)
class BranchEvent(messages.Event):
    """Shows a branch in place of the batch. It takes the arguments of `branch`."""

    arguments: Mapping[str, Any]
    position: int


@dataclasses.dataclass(frozen=True)
class BranchFailedEvent(messages.Event):
    """Says why there is no branch."""

    text: str


@dataclasses.dataclass(frozen=True)
class BackEvent(messages.Event):
    """Goes back from a branch to where it was made."""

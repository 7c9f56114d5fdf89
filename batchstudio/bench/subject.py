"""The simulation that is measured."""

import functools
import pathlib
from typing import Any

from mujoco import mjx

from batchstudio.api.simulation import Simulation

HUMANOID = pathlib.Path(mjx.__file__).parent / "test_data" / "humanoid" / "humanoid.xml"


class Subject:
    """The user's options, and the simulation that they give once a section asks for it."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options

    @functools.cached_property
    def sim(self) -> Simulation:
        return self.but()

    def but(self, **changes: Any) -> Simulation:
        """Returns a new simulation with some options changed."""
        return Simulation(**self.options | changes)

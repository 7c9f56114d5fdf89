"""What a case is: a function that writes one run, and what `explain` must say of that run.

This file is also imported by the Python that has mjlab.
"""

import dataclasses
import math
import pathlib
from collections.abc import Callable

import numpy as np

from batchstudio.probe import run_log

STRENGTHS = ("blatant", "mild")


@dataclasses.dataclass(frozen=True)
class Site:
    """Where a case writes its run, and where the outside meshes and policies are."""

    folder: pathlib.Path
    menagerie: pathlib.Path | None = None
    policies: pathlib.Path | None = None

    @property
    def checkpoints(self):
        return self.folder.with_suffix(".checkpoints")

    def probe_options(self, dt, rows):
        """Returns the options with which each point of the curves has a clip of `rows` steps."""
        # A slow machine would get more clips than a quick one.
        run_log._EARLY_SECONDS = math.inf
        return {"history": rows * dt, "log": self.folder, "log_every": rows}

    def keep_ring(self, history):
        """Saves the whole ring, so that it can be explained as a history and not as a run."""
        history.save(self.folder.with_suffix(".zip"))


@dataclasses.dataclass(frozen=True)
class Case:
    """One run.

    Attributes:
        name: The run's folder. That of a fault ends in its strength.
        about: What is run, and what is planted.
        kinds: The kinds of finding that name the fault. A healthy run has none.
        naming: A regular expression that the finding's text must contain.
        needs: The outside files that it needs, of "menagerie" and "policies".
        is_quick: Whether it is in the part that the test suite runs.
        write: Writes the run. For a fault it returns the measurement that shows it to be planted.
    """

    name: str
    about: str
    kinds: tuple[str, ...]
    naming: str
    needs: tuple[str, ...]
    is_quick: bool
    write: Callable[[Site], str | None]


class Cases(list):
    """The cases of one file. Its methods are decorators."""

    def healthy(self, needs=(), quick=False):
        def add(write):
            self.append(
                Case(f"healthy_{write.__name__}", _about(write), (), "", needs, quick, write)
            )
            return write

        return add

    def fault(self, kinds, blatant, mild, naming="", needs=(), quick=False):
        """Adds a function of a site and a strength, once for each strength."""

        def add(plant):
            for label, strength in zip(STRENGTHS, (blatant, mild), strict=True):
                about = f"{_about(plant)} Strength: {strength}."

                def write(site, strength=strength):
                    return plant(site, strength)

                name = f"{plant.__name__}_{label}"
                self.append(Case(name, about, tuple(kinds.split()), naming, needs, quick, write))
            return plant

        return add


def _about(function):
    return " ".join(function.__doc__.split())


class Rows(dict):
    """A driver's own copy of what happened, as `[steps, envs, ...]`. No probe has touched it."""

    def add(self, **values):
        for name, value in values.items():
            self.setdefault(name, []).append(np.array(value))

    def stacked(self):
        return {name: np.stack(values) for name, values in self.items()}


class NotPlantedError(Exception):
    """A case's own measurement says that its run is not what the case claims."""


def measured(what, value, above=-math.inf, below=math.inf):
    """Returns a measurement as text, or raises if it is outside its bounds."""
    text = f"{what}: {float(value):.3g}"
    if not above < value < below:
        raise NotPlantedError(f"{text}, which is not between {above} and {below}")
    return text

"""What overlays draw on. It knows no renderer."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

Rgba = Sequence[float]


class Shape(NamedTuple):
    """One shape, in the env's world frame and in metres.

    Attributes:
        kind: `arrow`, `tube` or `sphere`.
        start: Where it begins, or a sphere's centre.
        end: Where it ends: an arrow's tip, or a sphere's centre again.
        radius: Of the shaft, or of the sphere.
        rgba: Its colour, from 0 to 1.
    """

    kind: str
    start: np.ndarray
    end: np.ndarray
    radius: float
    rgba: tuple[float, ...]


class Canvas:
    """Collects shapes.

    Attributes:
        shapes: What has been drawn, in order.
        geom_rgba: `[ngeom, 4]` colours for the model's geoms, or None if no overlay recolours.
    """

    def __init__(self) -> None:
        self.shapes: list[Shape] = []
        self.geom_rgba: np.ndarray | None = None

    def arrow(self, start: ArrayLike, end: ArrayLike, radius: float, rgba: Rgba) -> None:
        self._add("arrow", start, end, radius, rgba)

    def sphere(self, centre: ArrayLike, radius: float, rgba: Rgba) -> None:
        self._add("sphere", centre, centre, radius, rgba)

    def path(self, points: ArrayLike, radius: float, rgba: Rgba) -> None:
        """Draws tubes through `[n, 3]` points."""
        for start, end in itertools.pairwise(np.array(points, float)):
            self.shapes.append(Shape("tube", start, end, radius, tuple(rgba)))

    def _add(self, kind: str, start: ArrayLike, end: ArrayLike, radius: float, rgba: Rgba) -> None:
        # Copied, since a point is often a view into an `MjData` that is about to be reused.
        ends = np.array(start, float), np.array(end, float)
        self.shapes.append(Shape(kind, *ends, float(radius), tuple(rgba)))

"""Hands the overlays' shapes to the viewer, as many as it can draw, beside other plugins' geoms."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchstudio.rendering import geoms

# Studio cuts the list off without a word. Natively, the model's own geoms count too.
_MAX_ON_WEB, _MAX_IN_STUDIO, _MAX_IN_LITE = 1024, 1900, 12_000


class OverlayGeoms:
    """Converts shapes only when they have changed.

    Attributes:
        shortage: What had to be left out, if anything.
    """

    def __init__(self, viewer: Any) -> None:
        self._viewer = viewer
        self._pool: geoms.Pool | None = None
        self._most = _MAX_IN_LITE
        if not hasattr(viewer, "overlay_records"):
            model, on_web = viewer.model, viewer.config.gfx == "web"
            self._most = _MAX_ON_WEB if on_web else max(_MAX_IN_STUDIO - model.ngeom, _MAX_ON_WEB)
            self._pool = geoms.Pool(model, self._most)
        self._groups: Sequence[tuple[np.ndarray, np.ndarray]] = ()
        self._room = -1
        self.shortage = ""

    def set(self, groups: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        """Takes each env's shapes and its shift. The first is the selected env."""
        self._groups, self._room = groups, -1

    def put(self) -> None:
        """Makes our geoms the last in the list, whatever others have done to it."""
        viewer, pool = self._viewer, self._pool
        others = pool.others(viewer.extra_geoms) if pool else viewer.extra_geoms
        if (room := max(self._most - len(others), 0)) != self._room:
            self._room, made = room, geoms.of_shapes(viewer.model, self._fitted(room))
            if pool:
                pool.fill(made)
            else:
                viewer.overlay_records = made
        if pool:
            viewer.extra_geoms[:] = others + pool.filled

    def _fitted(self, room: int) -> np.ndarray:
        """Another env keeps all of its shapes or none, since a part would mislead."""
        (first, shift), *rest = self._groups
        kept, cut, dropped = [(first[:room], shift)], max(len(first) - room, 0), 0
        room -= len(first)
        for shapes, shift in rest:
            if len(shapes) <= room:
                kept.append((shapes, shift))
                room -= len(shapes)
            else:
                dropped += len(shapes) > 0
        missing = [f"{cut:,} of the selected env"] * bool(cut)
        missing += [f"those of {dropped} other env{'s' * (dropped > 1)}"] * bool(dropped)
        said = f"This viewer draws {self._most:,} shapes. Left out: {', and '.join(missing)}."
        self.shortage = said if missing else ""

        table = np.concatenate([shapes.view(np.uint8) for shapes, _ in kept]).view(first.dtype)
        shifts = np.repeat([shift for _, shift in kept], [len(each) for each, _ in kept], axis=0)
        table["start"] += shifts
        table["end"] += shifts
        return table

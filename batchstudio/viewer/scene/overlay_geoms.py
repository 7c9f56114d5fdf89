"""Gives the viewer as many overlay shapes as it can draw, alongside other plugins' geoms."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from batchstudio.overlays import canvas
from batchstudio.rendering import geoms

if TYPE_CHECKING:
    from mujoco.studio import viewer_protocol

# Studio silently drops geoms beyond its limit. In its native window, the model's geoms count too.
_MAX_ON_WEB, _MAX_IN_STUDIO, _MAX_IN_LITE = 1024, 1900, 12_000


class OverlayGeoms:
    """Converts overlay shapes to the viewer's geoms, and does so again only after a change.

    Attributes:
        left_out_note: A message about the shapes that had to be left out, if any.
    """

    def __init__(self, viewer: "viewer_protocol.Viewer") -> None:
        self._viewer = viewer
        self._pool: geoms.Pool | None = None
        self._max_geoms = _MAX_IN_LITE
        if not hasattr(viewer, "overlay_records"):
            model, on_web = viewer.model, viewer.config.gfx == "web"
            self._max_geoms = (
                _MAX_ON_WEB if on_web else max(_MAX_IN_STUDIO - model.ngeom, _MAX_ON_WEB)
            )
            self._pool = geoms.Pool(model, self._max_geoms)
        self._groups: Sequence[tuple[np.ndarray, np.ndarray]] = ()
        self._shadows = geoms.copied([])
        self._room = -1
        self.left_out_note = ""

    def set(self, groups: Sequence[tuple[np.ndarray, np.ndarray]], shadows: np.ndarray) -> None:
        """Sets what to draw.

        Args:
            groups: A `(shapes, shift)` pair for each env, the selected env first.
            shadows: Geom records in the same order, which get the room that the shapes leave.
        """
        self._groups, self._shadows, self._room = groups, shadows, -1

    def put(self) -> None:
        """Puts the overlays' geoms at the end of the viewer's list, after other plugins' geoms."""
        viewer, pool = self._viewer, self._pool
        others = pool.others(viewer.extra_geoms) if pool else viewer.extra_geoms
        room = max(self._max_geoms - len(others), 0)
        if room != self._room:
            # A mesh among `extra_geoms` ends Studio's process, and leaves a browser's scene black.
            records = geoms.of_shapes(viewer.model, self._fitted(room), meshes=pool is None)
            records = canvas.joined([records, self._shadows[: room - len(records)]], records.dtype)
            self._room = room
            if pool:
                pool.fill(records)
            else:
                viewer.overlay_records = records
        if pool:
            viewer.extra_geoms[:] = others + pool.filled

    def _fitted(self, room: int) -> np.ndarray:
        """Returns a table of at most `room` shifted shapes, and sets `left_out_note`.

        Only the selected env may lose some of its shapes. Any other env keeps all of them or
        none, because a part would mislead.
        """
        (first, shift), *rest = self._groups
        kept = [(first[:room], shift)]
        shapes_cut = max(len(first) - room, 0)
        envs_dropped = 0
        room -= len(first)
        for shapes, shift in rest:
            if len(shapes) <= room:
                kept.append((shapes, shift))
                room -= len(shapes)
            elif len(shapes):
                envs_dropped += 1
        missing = []
        if shapes_cut:
            missing.append(f"{shapes_cut:,} of the selected env")
        if envs_dropped:
            noun = "envs" if envs_dropped > 1 else "env"
            missing.append(f"those of {envs_dropped} other {noun}")
        left_out = ", and ".join(missing)
        message = f"This viewer draws {self._max_geoms:,} shapes. Left out: {left_out}."
        self.left_out_note = message if missing else ""

        table = canvas.joined([shapes for shapes, _ in kept], first.dtype)
        shifts = np.repeat([shift for _, shift in kept], [len(each) for each, _ in kept], axis=0)
        table["start"] += shifts
        table["end"] += shifts
        return table

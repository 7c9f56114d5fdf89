"""What we add to the 3D view: overlays, the ring under the selected env, labels and framing."""

import textwrap
from typing import Any

import numpy as np

from batchstudio.overlays.canvas import Canvas, table_of
from batchstudio.viewer.scene.camera import Camera, Screen
from batchstudio.viewer.scene.overlay_geoms import OverlayGeoms
from batchstudio.viewer.ui import status, widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets

_RING_ANGLES = np.linspace(0, 2 * np.pi, 33)
_RING = np.stack([np.cos(_RING_ANGLES), np.sin(_RING_ANGLES), 0 * _RING_ANGLES], axis=1)
_RING_RGBA = (0.2, 0.6, 1.0, 1.0)
_LABEL: widgets.Colour = (0.08, 0.09, 0.11, 0.6)
_NOTICE: widgets.Colour = (0.55, 0.3, 0.02, 0.95)
_BOX = np.array([[x, y, z] for x in (-0.6, 0.6) for y in (-0.6, 0.6) for z in (0, 1)])
_ROUND_THE_ROBOT = (_BOX - [0, 0, 0.5]) * [2, 2, 1]


class Viewport:
    """Draws on the viewer thread, from the latest report alone."""

    def __init__(self, viewer: Any, controls: Controls, *, keep_camera: bool) -> None:
        self._keep_camera = keep_camera
        self._viewer = viewer
        self._controls = controls
        self._camera = Camera(viewer)
        self._overlay_geoms = OverlayGeoms(viewer)
        self._framed: object = None
        self._drawn: object = None
        self._cells: object = None

    def reframe(self) -> None:
        """Brings the whole grid into view on the next frame."""
        self._framed = None

    def draw(self, ui: Widgets, screen: Screen, seconds: float) -> None:
        """Draws one frame, `seconds` after the last."""
        controls, model = self._controls, self._viewer.model
        grid, cells = controls.grid, controls.report.cells
        offsets, footprint = grid.offsets(model).astype(float), grid.footprint(model)
        slots = {
            env: slot for slot, env in enumerate(grid.positions[: len(offsets)]) if env in cells
        }
        if not slots:
            return

        envs, shown_offsets = list(slots), offsets[list(slots.values())]
        crowns = np.array([cells[env].crown for env in envs]) + shown_offsets
        # On a large terrain the camera looks at the selected robot, and otherwise at the grid.
        close_up = (
            controls.selected if footprint.is_terrain and controls.selected in slots else None
        )
        layout = len(offsets), grid.spacing(model), grid.layout.columns, close_up
        if self._keep_camera:
            self._keep_camera, self._framed = False, layout
        if layout != self._framed:
            self._framed = layout
            if close_up is None:
                height = footprint.height + 1.5 * model.stat.meansize
                box = footprint.base + _BOX * [footprint.side, footprint.side, height]
                points = (grid.cells(model)[:, None] + box).reshape(-1, 3)
            else:
                points = crowns[envs.index(close_up)] + footprint.robot_side * _ROUND_THE_ROBOT
            self._camera.frame(points, screen)
        offsets = shown_offsets
        stands = footprint.base + offsets
        if footprint.roams or footprint.is_terrain:
            stands[:, :2] = crowns[:, :2]
        side = footprint.subject_side
        if controls.selected in slots:
            own = envs.index(controls.selected)
            middle = stands[own] + np.array([0.0, 0.0, footprint.height / 2])
            if controls.keyframe_camera.move(middle, offsets[own], side, seconds):
                self._camera.centre(middle, screen)
            if controls.follow and not controls.keyframe_camera.touring:
                self._camera.follow(crowns[own], 0.3 * side, screen)
        if not controls.keyframe_camera.touring:
            self._camera.glide(seconds)
        self._put_geoms(envs, offsets, stands)
        self._label(ui, screen, envs, stands)

    def _put_geoms(self, envs: list[int], offsets: np.ndarray, stands: np.ndarray) -> None:
        """Takes each env's offset in the scene, and the point there on which it stands."""
        controls, model = self._controls, self._viewer.model
        cells, selected = controls.report.cells, controls.selected
        # Studio shifts every extra geom by the active env's offset.
        active = controls.grid.active_offset(model)
        shifts = offsets if active is None else offsets - active
        drawn = id(cells), selected, shifts.tobytes()
        if drawn != self._drawn:
            # The cells are kept, so that their id cannot come to mean others.
            self._drawn, self._cells = drawn, cells
            own, shift, others = Canvas(), np.zeros(3), []
            for slot, env in enumerate(envs):
                if env != selected:
                    others.append((cells[env].shapes, shifts[slot]))
                    continue
                side, shift = controls.grid.footprint(model).subject_side, shifts[slot]
                if len(envs) > 1:
                    ring = stands[slot] - offsets[slot] + 0.62 * side * _RING
                    own.path(ring, 0.01 * side, _RING_RGBA)
                # The selected env's row is not what is on show while a plugin steps it.
                if not controls.report.taken_over:
                    own._blocks.append(cells[env].shapes)
            self._overlay_geoms.set([(table_of(own), shift), *others])
        self._overlay_geoms.put()
        controls.shortage = self._overlay_geoms.shortage

    def _label(self, ui: Widgets, screen: Screen, envs: list[int], stands: np.ndarray) -> None:
        """Labels each env at its feet: over its head, the label would be on the env behind."""
        controls, em, paint = self._controls, ui.em, ui.scene_painter()
        report, selected = controls.report, controls.selected
        pixels = self._camera.project(stands, screen) + np.array([0.0, 0.3 * em])
        ids, strays = controls.store.env_ids[envs].tolist(), screen.strays(pixels).tolist()
        for env, name, (x, y), stray in zip(envs, ids, pixels.tolist(), strays, strict=True):
            if stray > 1:
                continue
            note, colour = status.condition(report.cells[env].channels)
            text = f"{name} {'no data' if env in report.unread else note}".strip()
            fill = colour or (widgets.ACCENT if env == selected else _LABEL)
            half = ui.text_width(text) / 2
            wide, tall = half + em / 3, 0.65 * em
            paint.box((x - wide, y - tall), (x + wide, y + tall), fill, em / 4)
            paint.text((round(x - half), round(y - em / 2)), text, widgets.WHITE)


def announce(ui: Widgets, screen: Screen, text: str) -> None:
    """Shows a notice at the top of the scene."""
    (x, y, width, _), em, paint = screen.clear, ui.em, ui.scene_painter()
    lines = textwrap.wrap(text, max(int(1.5 * width / em), 20), max_lines=4)
    half, middle = max(map(ui.text_width, lines)) / 2, x + width / 2
    bottom = y + (1.8 + 1.2 * len(lines)) * em
    paint.box((middle - half - em, y + em), (middle + half + em, bottom), _NOTICE, em / 3)
    for index, line in enumerate(lines):
        corner = round(middle - half), round(y + (1.5 + 1.2 * index) * em)
        paint.text(corner, line, widgets.WHITE)

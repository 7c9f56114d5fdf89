"""Adds overlays, labels and a ring under the selected env to the 3D view, and aims the camera."""

import textwrap
from collections.abc import Sequence

import numpy as np
from mujoco.studio import viewer_protocol

from batchstudio.history.model import anatomy
from batchstudio.overlays.canvas import Canvas, joined
from batchstudio.rendering import appearance, geoms
from batchstudio.rendering.footprint import Footprint
from batchstudio.viewer.scene.camera import Camera, Screen
from batchstudio.viewer.ui import status, widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Colour, Widgets

_RING_ANGLES = np.linspace(0, 2 * np.pi, 33)
_RING = np.stack([np.cos(_RING_ANGLES), np.sin(_RING_ANGLES), 0 * _RING_ANGLES], axis=1)
_RING_RGBA = (0.2, 0.6, 1.0, 1.0)
_LABEL: Colour = (0.08, 0.09, 0.11, 0.6)
_NOTICE: Colour = (0.55, 0.3, 0.02, 0.95)
_MAX_NOTE_LINES = 8
_BOX = np.array([[x, y, z] for x in (-0.6, 0.6) for y in (-0.6, 0.6) for z in (0, 1)])
_BOX_AROUND_ROBOT = (_BOX - [0, 0, 0.5]) * [4, 4, 1]

# Studio silently drops geoms beyond its limit. In its native window, the model's geoms count too.
_MAX_ON_WEB, _MAX_IN_STUDIO, _MAX_IN_LITE = 1024, 1900, 12_000


class Viewport:
    """Draws the additions to the 3D view, on the viewer thread, from the latest report alone."""

    def __init__(
        self, viewer: viewer_protocol.Viewer, controls: Controls, *, keep_camera: bool
    ) -> None:
        self._keep_camera = keep_camera
        self._viewer = viewer
        self._controls = controls
        self._camera = Camera(viewer)
        self._overlay_geoms = _OverlayGeoms(viewer)
        self._framed_layout: object = None
        self._drawn_key: object = None
        self._drawn_cells: object = None

    @property
    def notes(self) -> list[str]:
        """What the overlays have to say about the selected env, and which shapes are left out."""
        cell = self._controls.report.cells.get(self._controls.selected)
        notes = [*(cell.notes if cell else ()), self._overlay_geoms.left_out_note]
        return [note for note in notes if note]

    def reframe(self) -> None:
        """Brings the whole grid into view on the next frame."""
        self._framed_layout = None

    def draw(self, ui: Widgets, screen: Screen, seconds: float) -> None:
        """Draws one frame, `seconds` after the previous one."""
        controls, model = self._controls, self._viewer.model
        grid, cells = controls.grid, controls.report.cells
        offsets = grid.offsets(model).astype(float)
        slots = {
            env: slot
            for slot, env in enumerate(grid.positions[: len(offsets)])
            if env in cells and not cells[env].is_hidden
        }
        if not slots:
            return
        envs, count, offsets = list(slots), len(offsets), offsets[list(slots.values())]
        robot_tops = np.array([cells[env].label_point for env in envs]) + offsets
        ground_points = np.array([cells[env].ground_point for env in envs]) + offsets
        index = envs.index(controls.selected) if controls.selected in slots else None
        robot_top = None if index is None else robot_tops[index]
        self._frame_new_layout(screen, count, ground_points, robot_top)
        keyframes = controls.keyframe_camera
        if index is not None:
            footprint = Footprint.of(model)
            middle = ground_points[index] + np.array([0.0, 0.0, footprint.subject_height / 2])
            if keyframes.move(middle, offsets[index], footprint.subject_side, seconds):
                self._camera.centre(middle, screen)
            if controls.follow and not keyframes.is_on:
                self._camera.follow(robot_tops[index], 0.3 * footprint.subject_side, screen)
                self._camera.centre_after_zoom(middle, screen)
        if not keyframes.is_on:
            self._camera.glide(seconds)
        self._put_geoms(envs, offsets, ground_points)
        self._draw_labels(ui, screen, envs, ground_points)
        _draw_notes(ui, screen, self.notes)

    def _frame_new_layout(
        self, screen: Screen, count: int, ground_points: np.ndarray, robot_top: np.ndarray | None
    ) -> None:
        """Aims the camera anew if the grid of `count` envs has changed.

        It looks at the grid, but on a large terrain or in a close-up at the selected robot, whose
        top is at `robot_top` if it is shown.
        """
        controls, model = self._controls, self._viewer.model
        grid, footprint = controls.grid, Footprint.of(model)
        is_alone = controls.is_close_up and count == 1
        is_near = footprint.is_terrain or is_alone
        close_up = controls.selected if is_near and robot_top is not None else None
        layout = count, grid.spacing(model), grid.layout.columns, close_up, is_alone
        is_kept = self._keep_camera or layout == self._framed_layout
        self._keep_camera, self._framed_layout = False, layout
        if is_kept:
            return
        if not is_near or robot_top is None:
            height = footprint.height + 1.5 * anatomy.body_size(model)
            box = _BOX * [footprint.side, footprint.side, height]
            # A single env is drawn where it stands.
            bases = grid.cells(model) + footprint.base if grid.nsim > 1 else ground_points
            self._camera.frame((bases[:, None] + box).reshape(-1, 3), screen)
        elif is_alone:
            size = footprint.subject_side, footprint.subject_side, footprint.subject_height
            self._camera.frame(ground_points[0] + _BOX * size, screen, low=True)
        else:
            self._camera.frame(robot_top + footprint.robot_side * _BOX_AROUND_ROBOT, screen)

    def _put_geoms(self, envs: list[int], offsets: np.ndarray, ground_points: np.ndarray) -> None:
        """Gives the viewer the overlays' shapes, and the ring under the selected env.

        Args:
            envs: The positions of the shown envs.
            offsets: The shift from each one's world frame to the scene's.
            ground_points: The point in the scene on which each one stands.
        """
        controls, model = self._controls, self._viewer.model
        cells, selected = controls.report.cells, controls.selected
        # Studio shifts every extra geom by the active env's offset.
        active = controls.grid.active_offset(model)
        shifts = offsets if active is None else offsets - active
        key = id(cells), selected, shifts.tobytes()
        if key != self._drawn_key:
            # Keep a reference to the cells, so that Python cannot reuse their id.
            self._drawn_key, self._drawn_cells = key, cells
            canvas, shift = Canvas(), np.zeros(3)
            if selected in envs:
                slot = envs.index(selected)
                side, shift = Footprint.of(model).subject_side, shifts[slot]
                if len(envs) > 1:
                    ring = ground_points[slot] - offsets[slot] + 0.62 * side * _RING
                    canvas.path(ring, 0.01 * side, _RING_RGBA)
                # While a plugin steps the selected env, the pose on screen is not its row's.
                if not controls.report.stepped_by_plugin:
                    canvas.add_table(cells[selected].shapes)
            others = [
                (cells[env].shapes, shifts[i]) for i, env in enumerate(envs) if env != selected
            ]
            self._overlay_geoms.set([(canvas.table(), shift), *others], self._shadows(envs, shifts))
        self._overlay_geoms.put()

    def _shadows(self, envs: list[int], shifts: np.ndarray) -> np.ndarray:
        """Returns flat shadows where the renderer casts none, the selected env's first."""
        controls, model = self._controls, self._controls.store.origin.models.nominal
        has_real_ones = appearance.has_sun(model) and not getattr(
            self._viewer, "is_software", False
        )
        # The shadow of a raised robot would lie beside other envs.
        if has_real_ones or Footprint.of(self._viewer.model).raised is not None:
            return geoms.copied([])
        report = controls.report
        order = np.argsort(np.array(envs) != controls.selected, kind="stable")
        poses = np.array([report.cells[envs[slot]].caster_poses for slot in order])
        first = int(report.stepped_by_plugin and controls.selected in envs)
        return appearance.shadows(model, poses[first:], shifts[order][first:])

    def _draw_labels(
        self, ui: Widgets, screen: Screen, envs: list[int], ground_points: np.ndarray
    ) -> None:
        """Labels each env at its feet. Over its head, the label would cover the env behind."""
        controls, em, paint = self._controls, ui.em, ui.scene_painter()
        report, selected = controls.report, controls.selected
        pixels = self._camera.project(ground_points, screen) + np.array([0.0, 0.3 * em])
        ids, off_centre = controls.store.env_ids[envs].tolist(), screen.off_centre(pixels).tolist()
        for env, name, (x, y), distance in zip(envs, ids, pixels.tolist(), off_centre, strict=True):
            if distance > 1:
                continue
            note, colour = status.health_label(report.cells[env].channels)
            note = "no data" if env in report.unread else note
            text = f"{name}: {note}" if note else str(name)
            fill = colour or (widgets.ACCENT if env == selected else _LABEL)
            half = ui.text_width(text) / 2
            wide, tall = half + em / 3, 0.65 * em
            paint.box((x - wide, y - tall), (x + wide, y + tall), fill, em / 4)
            paint.text((round(x - half), round(y - em / 2)), text, widgets.WHITE)


class _OverlayGeoms:
    """Converts overlay shapes to the viewer's geoms, and does so again only after a change.

    Attributes:
        left_out_note: A message about the shapes that had to be left out, if any.
    """

    def __init__(self, viewer: viewer_protocol.Viewer) -> None:
        self._viewer = viewer
        self._pool: geoms.Pool | None = None
        self._max_geoms = _MAX_IN_LITE
        if not hasattr(viewer, "overlay_records"):
            in_studio = max(_MAX_IN_STUDIO - viewer.model.ngeom, _MAX_ON_WEB)
            self._max_geoms = _MAX_ON_WEB if viewer.config.gfx == "web" else in_studio
            self._pool = geoms.Pool(viewer.model, self._max_geoms)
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
            records = joined([records, self._shadows[: room - len(records)]], records.dtype)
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

        table = joined([shapes for shapes, _ in kept], first.dtype)
        shifts = np.repeat([shift for _, shift in kept], [len(each) for each, _ in kept], axis=0)
        table["start"] += shifts
        table["end"] += shifts
        return table


def announce(ui: Widgets, screen: Screen, text: str) -> None:
    """Shows a notice at the top of the scene."""
    x, y, width, _ = screen.uncovered
    em, paint = ui.em, ui.scene_painter()
    lines = textwrap.wrap(text, max(int(1.5 * width / em), 20), max_lines=4)
    half, middle = max(map(ui.text_width, lines)) / 2, x + width / 2
    bottom = y + (1.8 + 1.2 * len(lines)) * em
    paint.box((middle - half - em, y + em), (middle + half + em, bottom), _NOTICE, em / 3)
    for index, line in enumerate(lines):
        corner = round(middle - half), round(y + (1.5 + 1.2 * index) * em)
        paint.text(corner, line, widgets.WHITE)


def _draw_notes(ui: Widgets, screen: Screen, notes: list[str]) -> None:
    """Shows lines of text in the lower left corner of the scene."""
    x, y, width, height = screen.uncovered
    em, paint = ui.em, ui.scene_painter()
    letters = max(int(1.8 * width / em), 20)
    lines = [line for note in notes for line in textwrap.wrap(note, letters, max_lines=3)]
    for index, line in enumerate(reversed(lines[:_MAX_NOTE_LINES])):
        left, top = round(x + em / 2), round(y + height - (1.8 + 1.3 * index) * em)
        paint.box((left, top), (left + ui.text_width(line) + em, top + round(1.3 * em)), _LABEL)
        paint.text((left + round(em / 2), top + round(0.15 * em)), line, widgets.WHITE)

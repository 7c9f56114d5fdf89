"""Adds overlays, labels and a ring under the selected env to the 3D view, and aims the camera."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from mujoco.studio import viewer_protocol

from batchstudio.history.model import anatomy
from batchstudio.overlays.canvas import Canvas, SceneLabel, joined
from batchstudio.rendering import appearance, geoms
from batchstudio.rendering.footprint import Footprint
from batchstudio.viewer.scene import tags
from batchstudio.viewer.scene.camera import Camera, Screen
from batchstudio.viewer.ui import status, widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.memo import Memo
from batchstudio.viewer.ui.painter import Drawing
from batchstudio.viewer.ui.widgets import Colour, Widgets

_RING_ANGLES = np.linspace(0, 2 * np.pi, 33)
_RING = np.stack([np.cos(_RING_ANGLES), np.sin(_RING_ANGLES), 0 * _RING_ANGLES], axis=1)
_RING_RGBA = (0.2, 0.6, 1.0, 1.0)
_BOX = np.array([[x, y, z] for x in (-0.6, 0.6) for y in (-0.6, 0.6) for z in (0, 1)])
_BOX_AROUND_ROBOT = (_BOX - [0, 0, 0.5]) * [4, 4, 1]

# Studio silently drops geoms beyond its limit. In its native window, the model's geoms count too.
_MAX_ON_WEB, _MAX_IN_STUDIO, _MAX_IN_LITE = 1024, 1900, 12_000


@dataclasses.dataclass(frozen=True, eq=False)
class _Placed:
    """Where the shown envs are. Points are in the scene's frame.

    Attributes:
        envs: Their positions in `env_ids`.
        selected: The index of the selected one in `envs`, if it is shown.
        offsets: The shift from each one's world frame to the scene's.
        ground_points: The point on which each one stands.
        robot_tops: The point above each one's robot.
        ghosts: The labels of the selected one's ghosts.
        tag_points: `ground_points`, and then the points of `ghosts`.
    """

    envs: list[int]
    selected: int | None
    offsets: np.ndarray
    ground_points: np.ndarray
    robot_tops: np.ndarray
    ghosts: list[SceneLabel]
    tag_points: np.ndarray


class Viewport:
    """Draws the additions to the 3D view, on the viewer thread, from the latest report alone.

    Attributes:
        framed_for: Identifies the scene that the camera is aimed at. If the next batch has the same
            scene, as a model that is loaded again does, it keeps the camera.
    """

    def __init__(
        self, viewer: viewer_protocol.Viewer, controls: Controls, framed_for: object
    ) -> None:
        self.framed_for = framed_for
        self._is_first = True
        self._viewer = viewer
        self._controls = controls
        self._camera = Camera(viewer)
        self._overlay_geoms = _OverlayGeoms(viewer)
        self._framed_layout: object = None
        self._drawn_key: object = None
        self._placed: Memo[_Placed | None] = Memo()
        self._tags: Memo[Drawing] = Memo()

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
        grid = controls.grid
        offsets, positions = grid.offsets(model), grid.positions
        key = controls.report.cells, positions, controls.selected, offsets.tobytes()
        placed = self._placed.get(key, lambda: self._place(positions, offsets.astype(float)))
        if placed is None:
            return
        count, index = len(offsets), placed.selected
        offsets, ground_points, robot_tops = placed.offsets, placed.ground_points, placed.robot_tops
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
        self._put_geoms(placed)
        self._draw_tags(ui, screen, placed)

    def _place(self, positions: list[int], offsets: np.ndarray) -> _Placed | None:
        """Returns where the envs of the grid are, or None if none of their rows has arrived."""
        cells, selected = self._controls.report.cells, self._controls.selected
        slots = {
            env: slot
            for slot, env in enumerate(positions[: len(offsets)])
            if env in cells and not cells[env].is_hidden
        }
        if not slots:
            return None
        envs, offsets = list(slots), offsets[list(slots.values())]
        tops = np.array([cells[env].label_point for env in envs]) + offsets
        feet = np.array([cells[env].ground_point for env in envs]) + offsets
        index = envs.index(selected) if selected in slots else None
        ghosts = [] if index is None else [each for each in cells[selected].labels if each.point]
        points = np.vstack([feet, *(each.point + offsets[index] for each in ghosts)])
        return _Placed(envs, index, offsets, feet, tops, ghosts, points)

    def _frame_new_layout(
        self, screen: Screen, count: int, ground_points: np.ndarray, robot_top: np.ndarray | None
    ) -> None:
        """Aims the camera anew if the grid of `count` envs has changed, or the room for it.

        It looks at the grid, but on a large terrain or in a close-up at the selected robot, whose
        top is at `robot_top` if it is shown.
        """
        controls, model = self._controls, self._viewer.model
        grid, footprint = controls.grid, Footprint.of(model)
        is_alone = controls.is_close_up and count == 1
        is_near = footprint.is_terrain or is_alone
        close_up = controls.selected if is_near and robot_top is not None else None
        layout = count, grid.spacing(model), grid.layout.columns, close_up, is_alone
        # A batch begins with the default grid, even if it has asked for another.
        if self._is_first and count != len(grid.shown_ids()):
            return
        scene = self._viewer.model_path, count, grid.nsim > 1 or is_alone, is_alone
        is_kept = scene == self.framed_for if self._is_first else layout == self._framed_layout
        # A close-up that goes on keeps only its angles, since a banner may have come or gone.
        turns = not (is_kept and self._is_first and is_alone)
        is_new_clip = self._is_first and controls.report.clip is not None
        self._is_first, self.framed_for, self._framed_layout = False, scene, layout
        if is_kept and turns and not self._camera.has_lost_its_fit(screen):
            # A robot that has no cell is somewhere else in each clip.
            if is_new_clip and (grid.nsim == 1 or footprint.is_terrain) and robot_top is not None:
                self._camera.centre(robot_top - [0, 0, footprint.subject_height / 2], screen)
            return
        if not is_near or robot_top is None:
            height = footprint.height + 1.5 * anatomy.body_size(model)
            box = _BOX * [footprint.side, footprint.side, height]
            # A single env is drawn where it stands.
            bases = grid.cells(model) + footprint.base if grid.nsim > 1 else ground_points
            self._camera.frame((bases[:, None] + box).reshape(-1, 3), screen)
        elif is_alone:
            size = footprint.subject_side, footprint.subject_side, footprint.subject_height
            points = np.vstack([ground_points[0] + _BOX * size, robot_top])
            self._camera.frame(points, screen, low=True, turns=turns)
        else:
            self._camera.frame(robot_top + footprint.robot_side * _BOX_AROUND_ROBOT, screen)

    def _put_geoms(self, placed: _Placed) -> None:
        """Gives the viewer the overlays' shapes, and the ring under the selected env."""
        controls, model = self._controls, self._viewer.model
        key = placed, controls.report.stepped_by_plugin
        if key != self._drawn_key:
            self._drawn_key = key
            cells, selected, envs = controls.report.cells, controls.selected, placed.envs
            # Studio shifts every extra geom by the active env's offset.
            active = controls.grid.active_offset(model)
            shifts = placed.offsets if active is None else placed.offsets - active
            canvas, shift = Canvas(), np.zeros(3)
            if (slot := placed.selected) is not None:
                side, shift = Footprint.of(model).subject_side, shifts[slot]
                if len(envs) > 1:
                    ring = placed.ground_points[slot] - placed.offsets[slot] + 0.62 * side * _RING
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

    def _draw_tags(self, ui: Widgets, screen: Screen, placed: _Placed) -> None:
        """Draws the labels and the notes. They are laid out again only if something has moved."""
        controls, notes = self._controls, self.notes
        pixels = self._camera.project(placed.tag_points, screen)

        def lay_out() -> Drawing:
            paint, count = Drawing(ui.imgui), len(placed.envs)
            ids = controls.store.env_ids[placed.envs].tolist()
            texts = [self._tag(*each) for each in zip(placed.envs, ids, strict=True)]
            tags.draw_envs(ui, paint, screen, pixels[:count], texts)
            tags.draw_ghosts(ui, paint, screen, pixels[count:], placed.ghosts)
            tags.draw_notes(ui, paint, screen, notes)
            return paint

        key = placed, pixels.tobytes(), screen, ui.em, notes, controls.report.unread
        ui.scene_painter().replay(self._tags.get(key, lay_out))

    def _tag(self, position: int, env: int) -> tuple[str, Colour]:
        report, is_selected = self._controls.report, position == self._controls.selected
        note, colour = status.health_label(report.cells[position].channels)
        note = "no data" if position in report.unread else note
        plain = widgets.ACCENT if is_selected else tags.PLAIN
        return f"{env}: {note}" if note else str(env), colour or plain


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

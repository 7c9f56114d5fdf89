"""The keyboard's shortcuts with the Help panel that lists them, and the mouse.

The shortcuts are the same in every viewer, and take priority over Studio's own.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np
from mujoco.studio import ux, viewer_protocol, viewer_utils
from mujoco.studio.dear_imgui import dear_imgui

from batchstudio.viewer.events import PullSnapshot
from batchstudio.viewer.panels import overlay_panel
from batchstudio.viewer.scene.camera import Screen
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.memo import Memo
from batchstudio.viewer.ui.widgets import Widgets

# A press that travels further than this, in pixels, is a drag of the camera.
_CLICK_SLACK = 4.0
_KEYS_EMS = 6.4
_ZOOM_PER_NOTCH = 0.05
_MOVES = mujoco.mjtMouse


class Key(NamedTuple):
    """One keyboard shortcut.

    Attributes:
        name: The key's name in Studio's ImGui, with `Shift+` in front if it needs Shift.
        action: The action to take when it is pressed.
        repeats: Whether the action repeats while the key stays down.
        applies: Returns whether the shortcut applies at present. If not, Studio gets the key.
    """

    name: str
    action: Callable[[Controls], object]
    repeats: bool = False
    applies: Callable[[Controls], bool] = lambda _: True


class _Line:
    """One line of the Help panel, and the shortcuts that it describes."""

    def __init__(self, label: str, text: str, *keys: Key) -> None:
        self.label, self.text, self.keys = label, text, keys


def _move(name: str, envs: int = 0, pages: int = 0) -> Key:
    """Returns a shortcut that moves the selection by some envs, or by pages of the grid."""
    return Key(
        name, lambda c: c.select(c.selected + envs + pages * c.grid.shown_nsim), repeats=True
    )


def _steer(name: str, component: int, sign: int) -> Key:
    """Returns a shortcut that changes one component of the command."""
    return Key(name, lambda c: c.steering.nudge(component, sign), True, Controls.can_steer)


def _without_app(name: str, action: Callable[[Controls], None]) -> Key:
    """Returns a shortcut that Studio's app has too, and that is left to it if it is there."""
    return Key(name, action, applies=lambda c: not c.in_studios_app)


def _on_envs(name: str, text: str, action: Callable[[Controls, int | None], None]) -> _Line:
    """Returns the line for an action on the selected env, or with Shift on all envs."""
    on_one = Key(name, lambda c: action(c, c.selected))
    on_all = Key(f"Shift+{name}", lambda c: action(c, None))
    return _Line(name, f"{text} this env; with Shift, all", on_one, on_all)


def _overlay_lines() -> list[_Line]:
    lines = [_Line("6", "Next body colours", Key("N6", Controls.next_colour_mode))]
    for name, (text, digit, _) in overlay_panel.BUILT_IN.items():
        if digit:
            switch = functools.partial(Controls.switch_overlay, name=name)
            lines.append(_Line(digit, text, Key(f"N{digit}", switch)))
    return sorted(lines, key=lambda line: line.label)


_EDITS = "By hand"
_HELP = {
    "Envs": (
        _Line("Click", "Select an env"),
        _Line("Up, Down", "Previous, next env", _move("UpArrow", -1), _move("DownArrow", 1)),
        _Line(
            "PgUp, PgDn",
            "Turn the grid's page",
            _move("PageUp", pages=-1),
            _move("PageDown", pages=1),
        ),
    ),
    "Time": (
        _Line("Space, P", "Pause, play", *(Key(k, Controls.toggle_pause) for k in ("Space", "P"))),
        _Line(
            "Left, Right",
            "One step back, on",
            Key("LeftArrow", Controls.step_back, repeats=True),
            Key("RightArrow", Controls.step_forward, repeats=True),
        ),
        _Line(
            ", and .",
            "Previous, next mark",
            Key("Comma", lambda c: c.jump_to_mark(-1)),
            Key("Period", lambda c: c.jump_to_mark(1)),
        ),
        _Line(
            "With Shift",
            "Left, Right: a run's previous, next clip",
            Key("Shift+LeftArrow", lambda c: c.go_to_clip(-1)),
            Key("Shift+RightArrow", lambda c: c.go_to_clip(1)),
        ),
        _Line(
            "-, =",
            "Slower, faster",
            Key("Minus", Controls.slow_down),
            Key("Equal", Controls.speed_up),
        ),
        _Line(
            "Backspace",
            "Start the batch again, after a question",
            _without_app("Backspace", Controls.reset),
        ),
    ),
    "Overlays": _overlay_lines(),
    _EDITS: (
        _on_envs("R", "Reset", Controls.restart),
        _on_envs("F", "Launch in", lambda c, position: c.launcher_list.fire(position)),
        _Line("Ctrl+right", "Drag to push a body"),
        _Line("Ctrl+left", "Drag to twist it"),
        _Line("W, S", "Command forward, back", _steer("W", 0, 1), _steer("S", 0, -1)),
        _Line("A, D", "Command left, right", _steer("A", 1, 1), _steer("D", 1, -1)),
        _Line("Q, E", "Command a turn", _steer("Q", 2, 1), _steer("E", 2, -1)),
        _Line(
            "X",
            "Hand back to the task",
            Key(
                "X",
                lambda c: c.steering.clear_overrides(),
                applies=lambda c: bool(c.report.overridden),
            ),
        ),
    ),
    "View": (
        _Line("Drag", "Turn the camera"),
        _Line("Right-drag", "Move it"),
        _Line("Wheel", "Zoom"),
        _Line("Z", "This env alone, close up", Key("Z", Controls.toggle_close_up)),
        _Line(
            "[, ], Esc",
            "The model's cameras, the free one",
            _without_app("LeftBracket", lambda c: c.turn_camera(-1)),
            _without_app("RightBracket", lambda c: c.turn_camera(1)),
            _without_app("Escape", lambda c: c.turn_camera(None)),
        ),
        _Line("O", "Orbit, keyframe camera", Key("O", lambda c: c.keyframe_camera.toggle())),
        _Line("K", "Save a view for that", Key("K", lambda c: c.keyframe_camera.save())),
        _Line("F1", "This help", Key("F1", Controls.toggle_panel)),
    ),
}
_KEYS = [key for lines in _HELP.values() for line in lines for key in line.keys]


def press(imgui: Any, controls: Controls) -> bool:
    """Runs the shortcuts pressed in this frame, and returns whether any shortcut's key is down."""
    io = imgui.GetIO()
    taken = False
    if io.KeyCtrl or io.KeyAlt:
        return False
    for code, key in _key_codes(imgui, io.KeyShift):
        if imgui.IsKeyDown(code) and key.applies(controls):
            taken = True
            if imgui.IsKeyPressed(code, key.repeats):
                key.action(controls)
    return taken


@functools.lru_cache(maxsize=4)
def _key_codes(imgui: Any, shifted: bool) -> list[tuple[Any, Key]]:
    """Returns the shortcuts with Shift, or those without, each with its key code in that ImGui."""
    return [
        (getattr(imgui.Key, key.name.removeprefix("Shift+")), key)
        for key in _KEYS
        if key.name.startswith("Shift+") == shifted
    ]


class HelpPanel:
    """The Help panel. Each of its lists is laid out once, as two blocks of text."""

    def __init__(self, controls: Controls) -> None:
        self._headings = [each for each in _HELP if controls.steppable or each != _EDITS]
        self._blocks: Memo[list[tuple[str, str]]] = Memo()

    def draw(self, ui: Widgets) -> None:
        room = ui.room - _KEYS_EMS * ui.em
        blocks = self._blocks.get(
            (room, ui.em), lambda: [_columns(ui, _HELP[each], room) for each in self._headings]
        )
        for heading, (keys, texts) in zip(self._headings, blocks, strict=True):
            ui.heading(heading)
            ui.text(keys, widgets.MUTED)
            ui.same_line(_KEYS_EMS)
            ui.text(texts)

    def close(self) -> None:
        """Does nothing, since it has no job."""


def _columns(ui: Widgets, lines: Sequence[_Line], room: float) -> tuple[str, str]:
    wrapped = [ui.lines(line.text, room) for line in lines]
    keys = (line.label + "\n" * (len(rows) - 1) for line, rows in zip(lines, wrapped, strict=True))
    return "\n".join(keys), "\n".join(row for rows in wrapped for row in rows)


class Mouse:
    """A click selects an env, Ctrl-drag pushes a body, and other drags move the camera."""

    def __init__(self, viewer: viewer_protocol.Viewer, imgui: Any, controls: Controls) -> None:
        self._viewer = viewer
        self._imgui = imgui
        self._controls = controls
        self._pressed_at: np.ndarray | None = None
        self._camera_at_press: mujoco.MjvCamera | None = None
        self._pulling = False
        self._grabbed_body: int | None = None

    def before_studio(self, screen: Screen) -> None:
        """Selects an env on a click, or a body on a Ctrl-click, before Studio reads the mouse."""
        imgui = self._imgui
        io = imgui.GetIO()
        mouse = np.array([io.MousePos.x, io.MousePos.y])
        left, right = imgui.MouseButton.Left, imgui.MouseButton.Right
        if imgui.IsMouseClicked(left) or imgui.IsMouseClicked(right):
            self._pressed_at = None
            if io.KeyCtrl and not io.WantCaptureMouse:
                self._grab(mouse, screen)
                # At a low frame rate, Studio would count the move to the body as a drag, and its
                # force would throw the body. So for this frame, Studio sees no selection.
                perturb = self._viewer.perturb
                self._grabbed_body = perturb.select
                perturb.select = perturb.active = 0
            elif imgui.IsMouseClicked(left) and not io.WantCaptureMouse:
                self._pressed_at = mouse
                self._camera_at_press = copy.copy(self._viewer.camera)
        if self._pressed_at is not None and imgui.IsMouseReleased(left):
            if np.abs(mouse - self._pressed_at).max() <= _CLICK_SLACK:
                self._select(mouse, screen)
            self._pressed_at = None
        # Studio misses the end of a drag that is released over a panel.
        if not imgui.IsAnyMouseDown():
            self._viewer.perturb.active = 0

    def after_studio(self) -> None:
        """Sends the state of a Ctrl-drag to the sim thread, after Studio has updated it."""
        if self._camera_at_press is not None:
            # Studio counts a move in the frame of the press as a drag. The camera would turn, and
            # the release would no longer be on the robot that was clicked.
            for name in ("azimuth", "elevation", "lookat"):
                setattr(self._viewer.camera, name, getattr(self._camera_at_press, name))
            self._camera_at_press = None
        perturb = self._viewer.perturb
        if self._grabbed_body is not None:
            perturb.select = self._grabbed_body
            self._grabbed_body = None
        if perturb.active or self._pulling:
            self._pulling = bool(perturb.active)
            self._viewer.send_to_sim(PullSnapshot(copy.copy(perturb) if perturb.active else None))

    def replaces_studio(self, screen: Screen) -> None:
        """Handles drags and the wheel when Studio's app is not there to do it.

        Studio's code for this cannot be reused, because it reads only Studio's own ImGui.
        """
        viewer, imgui = self._viewer, self._imgui
        io, buttons = imgui.GetIO(), imgui.MouseButton
        if not io.WantCaptureMouse:
            # For each button, the move without Shift and the move with it.
            moves = {
                buttons.Left: (_MOVES.mjMOUSE_ROTATE_V, _MOVES.mjMOUSE_ROTATE_H),
                buttons.Right: (_MOVES.mjMOUSE_MOVE_V, _MOVES.mjMOUSE_MOVE_H),
                buttons.Middle: (_MOVES.mjMOUSE_ZOOM, _MOVES.mjMOUSE_ZOOM),
            }
            active_moves = [
                pair[io.KeyShift] for button, pair in moves.items() if imgui.IsMouseDown(button)
            ]
            # The move to the point where the button goes down is not part of the drag.
            dragging = active_moves and not any(map(imgui.IsMouseClicked, moves))
            if dragging and io.KeyCtrl:
                self._pull(active_moves[0], io.MouseDelta, screen)
            elif dragging:
                delta = io.MouseDelta
                self._move_camera(active_moves[0], delta.x / screen.height, delta.y / screen.height)
            if io.MouseWheel:
                self._move_camera(_MOVES.mjMOUSE_ZOOM, 0.0, _ZOOM_PER_NOTCH * io.MouseWheel)
        viewer_utils.apply_perturb(viewer, viewer.model, viewer.data, self._controls.report.paused)

    def _move_camera(self, move: mujoco.mjtMouse, across: float, down: float) -> None:
        viewer = self._viewer
        # A browser moves its own camera.
        if viewer.client_camera is None:
            mujoco.mjv_moveCamera(viewer.model, move, across, down, viewer.camera)

    def _pull(self, move: mujoco.mjtMouse, delta: dear_imgui.Vec2, screen: Screen) -> None:
        """Moves or rotates the perturbation's target for one frame of a Ctrl-drag."""
        viewer, kinds = self._viewer, mujoco.mjtPertBit
        if viewer.perturb.select <= 0 or move == _MOVES.mjMOUSE_ZOOM:
            return
        camera = copy.copy(viewer.camera)
        offset = viewer.batch.active_offset(viewer.model)
        if offset is not None and camera.type == mujoco.mjtCamera.mjCAMERA_FREE:
            camera.lookat[:] -= offset
        turns = move in (_MOVES.mjMOUSE_ROTATE_V, _MOVES.mjMOUSE_ROTATE_H)
        kind = int(kinds.mjPERT_ROTATE if turns else kinds.mjPERT_TRANSLATE)
        scene = viewer.model, viewer.data, camera, viewer.perturb
        if viewer.perturb.active != kind:
            ux.InitPerturb(*scene, kind)
        width, height = screen.width, screen.height
        ux.MovePerturb(*scene, int(move), delta.x / width, delta.y / height, width / height)

    def _select(self, mouse: np.ndarray, screen: Screen) -> "ux.PickResult | None":
        """Selects the env under the mouse, and returns what was hit in it, if anything."""
        viewer = self._viewer
        x, y = mouse / [screen.width, screen.height]
        aspect = screen.width / screen.height
        hit, position = viewer.batch.pick(
            viewer.model, viewer.data, viewer.camera, x, y, aspect, viewer.vis_options
        )
        # Every env has the same floor, so a hit on it does not identify an env.
        if hit.body <= 0:
            return None
        self._controls.select(position)
        return hit

    def _grab(self, mouse: np.ndarray, screen: Screen) -> None:
        """Selects the body under the mouse for a drag. Studio alone needs a double click first."""
        hit = self._select(mouse, screen)
        if hit is not None:
            data, perturb = self._viewer.data, self._viewer.perturb
            perturb.select = hit.body
            perturb.localpos = (hit.point - data.xpos[hit.body]) @ data.xmat[hit.body].reshape(3, 3)

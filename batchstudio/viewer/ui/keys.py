"""The keyboard shortcuts, and the Help panel that lists them.

The shortcuts are the same in every viewer, and take priority over Studio's own.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets


class Key(NamedTuple):
    """One keyboard shortcut.

    Attributes:
        name: The key's name in Studio's ImGui, with `Shift+` in front if it needs Shift.
        does: The action to take when it is pressed.
        repeats: Whether the action repeats while the key stays down.
        offered: Returns whether the shortcut applies at present. If not, Studio gets the key.
    """

    name: str
    does: Callable[[Controls], object]
    repeats: bool = False
    offered: Callable[[Controls], bool] = lambda _: True


class Line(NamedTuple):
    """One line of the Help panel, and the shortcuts that it describes."""

    label: str
    text: str
    keys: tuple[Key, ...] = ()


def _move(name: str, envs: int = 0, pages: int = 0) -> Key:
    """Returns a shortcut that moves the selection by some envs, or by pages of the grid."""
    return Key(
        name, lambda c: c.select(c.selected + envs + pages * c.grid.shown_nsim), repeats=True
    )


def _steer(increase: str, decrease: str, component: int) -> tuple[Key, ...]:
    """Returns the two shortcuts that change one component of the command."""

    def key(name: str, sign: int) -> Key:
        return Key(
            name,
            lambda c: c.steering.nudge(component, sign),
            repeats=True,
            offered=Controls.can_steer,
        )

    return key(increase, 1), key(decrease, -1)


def _camera(name: str, by: int | None) -> Key:
    return Key(name, lambda c: c.turn_camera(by), offered=lambda c: not c.in_studios_app)


def _overlay(digit: str, text: str, name: str) -> Line:
    return Line(digit, text, (Key(f"N{digit}", lambda c: c.switch_overlay(name)),))


def _on_envs(name: str, text: str, does: Callable[[Controls, int | None], None]) -> Line:
    """Returns the line for an action on the selected env, or with Shift on all envs."""
    keys = Key(name, lambda c: does(c, c.selected)), Key(f"Shift+{name}", lambda c: does(c, None))
    return Line(name, f"{text} this env; with Shift, all", keys)


_EDITS = "By hand"
_HELP = {
    "Envs": (
        Line("Click", "Select an env"),
        Line("Up, Down", "Previous, next env", (_move("UpArrow", -1), _move("DownArrow", 1))),
        Line(
            "PgUp, PgDn",
            "Turn the grid's page",
            (_move("PageUp", pages=-1), _move("PageDown", pages=1)),
        ),
    ),
    "Time": (
        Line(
            "Space, P", "Pause, play", tuple(Key(k, Controls.toggle_pause) for k in ("Space", "P"))
        ),
        Line(
            "Left, Right",
            "One step back, on",
            (
                Key("LeftArrow", Controls.step_back, repeats=True),
                Key("RightArrow", Controls.step_forward, repeats=True),
            ),
        ),
        Line(
            ", and .",
            "Previous, next mark",
            (
                Key("Comma", lambda c: c.jump_to_mark(-1)),
                Key("Period", lambda c: c.jump_to_mark(1)),
            ),
        ),
        Line(
            "With Shift",
            "Left, Right: a run's previous, next clip",
            (
                Key("Shift+LeftArrow", lambda c: c.go_to_clip(-1)),
                Key("Shift+RightArrow", lambda c: c.go_to_clip(1)),
            ),
        ),
        Line(
            "-, =",
            "Slower, faster",
            (Key("Minus", Controls.slow_down), Key("Equal", Controls.speed_up)),
        ),
        Line(
            "Backspace",
            "Start the batch again, after a question",
            (Key("Backspace", Controls.reset, offered=lambda c: not c.in_studios_app),),
        ),
    ),
    "Overlays": (
        _overlay("1", "Contacts", "contacts"),
        _overlay("2", "Hide visual geoms", "hide_visuals"),
        _overlay("3", "Collision geoms", "collision"),
        _overlay("4", "Joints", "joints"),
        _overlay("5", "Props' collision geoms", "props"),
        Line("6", "Next body colours", (Key("N6", Controls.next_colour_mode),)),
        _overlay("7", "Tendons", "tendons"),
        _overlay("8", "Sensors", "sensors"),
    ),
    _EDITS: (
        _on_envs("R", "Reset", Controls.restart),
        _on_envs("F", "Launch in", lambda c, position: c.launcher_list.fire(position)),
        Line("Ctrl+right", "Drag to push a body"),
        Line("Ctrl+left", "Drag to twist it"),
        Line("W, S", "Command forward, back", _steer("W", "S", 0)),
        Line("A, D", "Command left, right", _steer("A", "D", 1)),
        Line("Q, E", "Command a turn", _steer("Q", "E", 2)),
        Line(
            "X",
            "Hand back to the task",
            (
                Key(
                    "X",
                    lambda c: c.steering.clear_overrides(),
                    offered=lambda c: bool(c.report.overridden),
                ),
            ),
        ),
    ),
    "View": (
        Line("Drag", "Turn the camera"),
        Line("Right-drag", "Move it"),
        Line("Wheel", "Zoom"),
        Line("Z", "This env alone, close up", (Key("Z", Controls.toggle_close_up),)),
        Line(
            "[, ], Esc",
            "The model's cameras, the free one",
            (_camera("LeftBracket", -1), _camera("RightBracket", 1), _camera("Escape", None)),
        ),
        Line("O", "Orbit, keyframe camera", (Key("O", lambda c: c.keyframe_camera.toggle()),)),
        Line("K", "Save a view for that", (Key("K", lambda c: c.keyframe_camera.save()),)),
        Line("F1", "This help", (Key("F1", Controls.toggle_panel),)),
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
        if imgui.IsKeyDown(code) and key.offered(controls):
            taken = True
            if imgui.IsKeyPressed(code, key.repeats):
                key.does(controls)
    return taken


@functools.lru_cache(maxsize=4)
def _key_codes(imgui: Any, shifted: bool) -> list[tuple[Any, Key]]:
    """Returns the shortcuts with Shift, or those without, each with its key code in that ImGui."""
    return [
        (getattr(imgui.Key, key.name.removeprefix("Shift+")), key)
        for key in _KEYS
        if key.name.startswith("Shift+") == shifted
    ]


def draw_help(ui: Widgets, controls: Controls) -> None:
    for heading, lines in _HELP.items():
        if heading == _EDITS and not controls.steppable:
            continue
        ui.heading(heading)
        with ui.table(heading, 5.6):
            for line in lines:
                ui.row(line.label, line.text)

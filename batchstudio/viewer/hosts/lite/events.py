"""Feeds glfw's keys and mouse to ImGui.

imgui-bundle's own backend is linked to another copy of glfw than the one that MuJoCo loads.
"""

from typing import Any

import glfw
from imgui_bundle import imgui

# ImGui's names that are not simply glfw's in lower case.
_NAMES = {
    **{name: f"{name}_arrow" for name in ("left", "right", "up", "down")},
    **{f"{side}_control": f"{side}_ctrl" for side in ("left", "right")},
    **{digit: f"_{digit}" for digit in "0123456789"},
    **{f"kp_{digit}": f"keypad{digit}" for digit in "0123456789"},
    "kp_enter": "keypad_enter",
}
_KEYS = {
    code: getattr(imgui.Key, ours)
    for name, code in vars(glfw).items()
    if name.startswith("KEY_")
    and hasattr(imgui.Key, ours := _NAMES.get(name[4:].lower(), name[4:].lower()))
}
_MODIFIERS = {
    imgui.Key.mod_ctrl: {glfw.KEY_LEFT_CONTROL, glfw.KEY_RIGHT_CONTROL},
    imgui.Key.mod_shift: {glfw.KEY_LEFT_SHIFT, glfw.KEY_RIGHT_SHIFT},
    imgui.Key.mod_alt: {glfw.KEY_LEFT_ALT, glfw.KEY_RIGHT_ALT},
}
_AS_PRINTED = {chr(code).lower(): code for code in range(glfw.KEY_A, glfw.KEY_Z + 1)}


def connect(window: Any, dropped: list[str]) -> None:
    """Sends a window's events to the current ImGui context, and its dropped files to a list."""
    io, down = imgui.get_io(), set()

    def on_key(_: Any, code: int, scancode: int, action: int, __: int) -> None:
        # glfw names a key by its place on a US keyboard, but the help names the letter on it.
        code = _AS_PRINTED.get(glfw.get_key_name(code, scancode) or "", code)
        (down.discard if action == glfw.RELEASE else down.add)(code)
        for modifier, codes in _MODIFIERS.items():
            io.add_key_event(modifier, bool(codes & down))
        if code in _KEYS:
            io.add_key_event(_KEYS[code], code in down)

    def on_button(_: Any, button: int, action: int, __: int) -> None:
        if button < 3:
            io.add_mouse_button_event(button, action == glfw.PRESS)

    glfw.set_key_callback(window, on_key)
    glfw.set_mouse_button_callback(window, on_button)
    glfw.set_char_callback(window, lambda _, code: io.add_input_character(code))
    glfw.set_cursor_pos_callback(window, lambda _, x, y: io.add_mouse_pos_event(x, y))
    glfw.set_scroll_callback(window, lambda _, x, y: io.add_mouse_wheel_event(x, y))
    on_drop: Any = lambda _, paths: dropped.extend(paths)  # noqa: E731
    glfw.set_drop_callback(window, on_drop)

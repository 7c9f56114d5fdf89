"""Passes glfw's key and mouse events to ImGui.

imgui-bundle's own glfw backend cannot be used, because it is linked to a different copy of glfw
from the one that MuJoCo loads.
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


def _imgui_name(glfw_name: str) -> str:
    name = glfw_name.removeprefix("KEY_").lower()
    return _NAMES.get(name, name)


# ImGui's key for each of glfw's key codes.
_KEYS = {
    code: getattr(imgui.Key, _imgui_name(name))
    for name, code in vars(glfw).items()
    if name.startswith("KEY_") and hasattr(imgui.Key, _imgui_name(name))
}
_MODIFIERS = {
    imgui.Key.mod_ctrl: {glfw.KEY_LEFT_CONTROL, glfw.KEY_RIGHT_CONTROL},
    imgui.Key.mod_shift: {glfw.KEY_LEFT_SHIFT, glfw.KEY_RIGHT_SHIFT},
    imgui.Key.mod_alt: {glfw.KEY_LEFT_ALT, glfw.KEY_RIGHT_ALT},
}
_LETTER_CODES = {chr(code).lower(): code for code in range(glfw.KEY_A, glfw.KEY_Z + 1)}


def connect(window: "glfw._GLFWwindowPointerT", dropped: list[str]) -> None:
    """Sends a window's events to the current ImGui context, and its dropped files to a list."""
    io = imgui.get_io()
    down: set[int] = set()

    def on_key(
        _: "glfw._GLFWwindowPointerT", code: int, scancode: int, action: int, __: int
    ) -> None:
        # glfw names a key by its place on a US keyboard, but the help names the letter on it.
        code = _LETTER_CODES.get(glfw.get_key_name(code, scancode) or "", code)
        if action == glfw.RELEASE:
            down.discard(code)
        else:
            down.add(code)
        for modifier, codes in _MODIFIERS.items():
            io.add_key_event(modifier, bool(codes & down))
        if code in _KEYS:
            io.add_key_event(_KEYS[code], code in down)

    def on_button(_: "glfw._GLFWwindowPointerT", button: int, action: int, __: int) -> None:
        if button < 3:
            io.add_mouse_button_event(button, action == glfw.PRESS)

    glfw.set_key_callback(window, on_key)
    glfw.set_mouse_button_callback(window, on_button)
    glfw.set_char_callback(window, lambda _, code: io.add_input_character(code))
    glfw.set_cursor_pos_callback(window, lambda _, x, y: io.add_mouse_pos_event(x, y))
    glfw.set_scroll_callback(window, lambda _, x, y: io.add_mouse_wheel_event(x, y))
    on_drop: Any = lambda _, paths: dropped.extend(paths)  # noqa: E731
    glfw.set_drop_callback(window, on_drop)

"""imgui-bundle under the names of Studio's binding, so that each panel is written once."""

import functools
import re
from typing import Any

from imgui_bundle import imgui


@functools.cache
def _snake(name: str) -> str:
    if re.fullmatch(r"N\d", name):
        return f"_{name[1]}"
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


class _Respelled:
    """Reads `SomeName` as `some_name`."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, _snake(name))


class Binding:
    """Names that differ only in their case are found on first use. The rest are below."""

    Vec2 = imgui.ImVec2

    def __getattr__(self, name: str) -> Any:
        if enum := getattr(imgui, f"{name}_", None) or getattr(imgui, name, None):
            found = _Respelled(enum)
        else:
            found = getattr(imgui.internal if "DockBuilder" in name else imgui, _snake(name))
        setattr(self, name, found)
        return found

    def GetIO(self) -> Any:
        return _Respelled(imgui.get_io())

    def GetStyle(self) -> Any:
        return _Respelled(imgui.get_style())

    def GetWindowDrawList(self) -> Any:
        return _Respelled(imgui.get_window_draw_list())

    def GetBackgroundDrawList(self) -> Any:
        return _Respelled(imgui.get_background_draw_list())

    def Image(self, texture: int, size: Any) -> None:
        imgui.image(imgui.ImTextureRef(texture), size)

    def Selectable(self, label: str, selected: bool) -> bool:
        return imgui.selectable(label, selected)[0]

    def MenuItem(self, label: str, shortcut: str, selected: bool) -> bool:
        return imgui.menu_item(label, shortcut, selected)[0]

    def DockBuilderSplitNode(self, node: int, direction: Any, share: float) -> tuple[int, int]:
        return imgui.internal.dock_builder_split_node_py(node, direction, share)[1:]

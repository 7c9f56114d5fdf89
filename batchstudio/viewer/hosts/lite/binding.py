"""Wraps imgui-bundle in the names of Studio's ImGui binding, so each panel is written once."""

import functools
import re
from typing import Any

from imgui_bundle import imgui


@functools.cache
def _snake_case(name: str) -> str:
    if re.fullmatch(r"N\d", name):
        return f"_{name[1]}"
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


class _CamelCaseProxy:
    """Wraps an object so that reading `SomeName` gives its `some_name`."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, _snake_case(name))


class Binding:
    """imgui-bundle, with the interface of Studio's ImGui binding.

    Names that differ only in their case are looked up on first use. The methods below cover the
    other differences.
    """

    Vec2 = imgui.ImVec2

    def __getattr__(self, name: str) -> Any:
        enum = getattr(imgui, f"{name}_", None) or getattr(imgui, name, None)
        if enum:
            found = _CamelCaseProxy(enum)
        else:
            found = getattr(imgui.internal if "DockBuilder" in name else imgui, _snake_case(name))
        setattr(self, name, found)
        return found

    def GetIO(self) -> _CamelCaseProxy:
        return _CamelCaseProxy(imgui.get_io())

    def GetStyle(self) -> _CamelCaseProxy:
        return _CamelCaseProxy(imgui.get_style())

    def GetWindowDrawList(self) -> _CamelCaseProxy:
        return _CamelCaseProxy(imgui.get_window_draw_list())

    def GetBackgroundDrawList(self) -> _CamelCaseProxy:
        return _CamelCaseProxy(imgui.get_background_draw_list())

    def Image(self, texture: int, size: imgui.ImVec2) -> None:
        imgui.image(imgui.ImTextureRef(texture), size)

    def Selectable(self, label: str, selected: bool) -> bool:
        return imgui.selectable(label, selected)[0]

    def MenuItem(self, label: str, shortcut: str, selected: bool) -> bool:
        return imgui.menu_item(label, shortcut, selected)[0]

    def DockBuilderSplitNode(
        self, node: int, direction: imgui.Dir, share: float
    ) -> tuple[int, int]:
        """Splits a dock, and returns the ids of the part in that direction and of the rest."""
        return imgui.internal.dock_builder_split_node_py(node, direction, share)[1:]

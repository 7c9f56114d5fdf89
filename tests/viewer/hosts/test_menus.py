"""The menus of Studio's app in our window."""

from mujoco.studio import messages, plugin
from mujoco.studio.dear_imgui import dear_imgui as imgui

from batchstudio.viewer.hosts import launch
from batchstudio.viewer.options import WindowOptions


class AddsToSimulationMenu(plugin.ViewerPlugin):
    is_on = False

    @messages.handler
    def build(self, _: messages.BuildGuiEvent):
        if self.is_on and imgui.BeginMainMenuBar():
            if imgui.BeginMenu("Simulation"):
                imgui.EndMenu()
            imgui.EndMainMenuBar()


def test_there_is_no_simulation_menu_unless_a_plugin_has_one(show, monkeypatch):
    drawn, begin_menu = [], imgui.BeginMenu

    def noting(label, enabled=True):
        drawn.append(label)
        return begin_menu(label, enabled)

    monkeypatch.setattr(imgui, "BeginMenu", noting)
    monkeypatch.setattr(launch, "own_plugins", lambda factory, options: [])
    users = AddsToSimulationMenu()
    window = show(launch.all_plugins(None, WindowOptions("web", plugins=[users])))
    assert set(drawn) == {"File", "View", "Help"}
    users.is_on = True
    window.frame()
    assert "Simulation" in drawn

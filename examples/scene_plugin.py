"""A scene built in Python, with a slider that builds it again.

batchstudio --viewer studio --plugins examples/scene_plugin.py --reset-noise 3 --hot-reload
"""

import dataclasses

import mujoco
from mujoco.studio import messages, plugin
from mujoco.studio.dear_imgui import dear_imgui as imgui


@dataclasses.dataclass(frozen=True)
class LinksEvent(messages.Event):
    links: int


class Chain(plugin.SimPlugin):
    """A hanging chain with a motor in each link."""

    links = 3

    @messages.handler
    def on_load_model(self, event: messages.LoadModelEvent) -> bool:
        if event.path:
            return False
        spec = mujoco.MjSpec()
        spec.option.timestep = 0.005
        spec.default.geom.contype = 0
        spec.worldbody.add_light(type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL, dir=[0, 0.5, -1])
        spec.worldbody.add_geom(
            type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1], rgba=[0.3, 0.35, 0.4, 1]
        )
        body, drop = spec.worldbody, -0.25 * self.links - 0.2
        for link in range(self.links):
            body, drop = body.add_body(pos=[0, 0, -drop]), 0.25
            body.add_joint(name=f"hinge{link}", axis=[0, 1, 0], damping=0.02, armature=0.005)
            body.add_geom(
                type=mujoco.mjtGeom.mjGEOM_CAPSULE,
                fromto=[0, 0, 0, 0, 0, -drop],
                size=[0.03, 0, 0],
                mass=0.2,
                rgba=[1, 0.4 + 0.4 * (link % 2), 0.1, 1],
            )
            spec.add_actuator(target=f"hinge{link}", trntype=mujoco.mjtTrn.mjTRN_JOINT)
        self.handle.set_model(spec)
        return True

    @messages.handler
    def on_links(self, event: LinksEvent) -> None:
        self.links = event.links
        self.handle.reload()

    @messages.handler
    def on_hot_reload(self, event: messages.HotReloadEvent) -> None:
        if self in event.plugins:
            self.handle.reload()


class ChainPanel(plugin.ViewerPlugin):
    links = Chain.links

    @messages.handler
    def on_build_gui(self, _: messages.BuildGuiEvent) -> None:
        self.submit_hosted_gui("Chain", self.build_gui)

    def build_gui(self) -> None:
        _, self.links = imgui.SliderInt("links", self.links, 1, 8)
        # Each scene takes a compile, so it waits until the slider is let go.
        if imgui.IsItemDeactivatedAfterEdit():
            self.viewer.send_to_sim(LinksEvent(self.links))

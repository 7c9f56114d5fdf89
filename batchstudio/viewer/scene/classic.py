"""Draws Studio's batch grid with MuJoCo's classic renderer, in the current OpenGL context."""

import copy
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np
from mujoco.studio import batch_fields

from batchstudio.rendering import geoms

_MAX_GEOMS = 20_000
_ALL = int(mujoco.mjtCatBit.mjCAT_ALL)
_SOLID = int(mujoco.mjtCatBit.mjCAT_STATIC) | int(mujoco.mjtCatBit.mjCAT_DYNAMIC)
_PLANE = int(mujoco.mjtGeom.mjGEOM_PLANE)
# One floor serves all envs, and a scene has room for the flexes and skins of only one.
_DRAWN_ONCE = [_PLANE, int(mujoco.mjtGeom.mjGEOM_FLEX), int(mujoco.mjtGeom.mjGEOM_SKIN)]


class Renderer:
    """One model's scene and OpenGL resources.

    Attributes:
        model: The active env's.
    """

    def __init__(self, model: Any, *, plain: bool) -> None:
        """`plain` leaves out what software OpenGL is slow at: shadows, mirrors and fine meshes."""
        self.model = model
        self._other = copy.copy(model)
        self._other_data = mujoco.MjData(model)
        self._own_fields: set[str] = set()
        quality = self._other.vis.quality
        if plain:
            quality.shadowsize = quality.offsamples = 0
            quality.numslices, quality.numstacks, quality.numquads = 12, 6, 1
        self.scene = mujoco.MjvScene(model, _MAX_GEOMS)
        for effect in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self.scene.flags[effect] = not plain
        self._records = geoms.records(self.scene)
        self._context = mujoco.MjrContext(self._other, mujoco.mjtFontScale.mjFONTSCALE_100)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_WINDOW, self._context)

    def update(
        self, data: Any, camera: Any, options: Any, perturb: Any, view: Any, extra: Sequence[Any]
    ) -> None:
        """Fills it. `view` is Studio's `BatchView` or None. `extra` records go with `data`."""
        scene = self.scene
        mujoco.mjv_updateScene(self.model, data, options, perturb, camera, _ALL, scene)
        for records in extra:
            self._append(records)
        if view is None:
            return
        offset = view.offsets[view.active_sim]
        active = self._records[: scene.ngeom]
        active["pos"][active["type"] != _PLANE] += offset
        for vertices in (scene.flexvert, scene.flexface, scene.skinvert):
            vertices.reshape(-1, 3)[:] += offset
        if camera.type != mujoco.mjtCamera.mjCAMERA_FREE:
            for eye in scene.camera:
                eye.pos += offset
        for name in self._own_fields - view.model_fields.keys():
            getattr(self._other, name)[:] = getattr(self.model, name)
        self._own_fields = set(view.model_fields)
        batch_fields.clear_sameframe_shortcuts(self._other, view.model_fields)
        for slot in range(view.nsim):
            if slot != view.active_sim:
                self._add_env(view, slot, options)

    def draw(self, rect: Any) -> None:
        mujoco.mjr_render(rect, self.scene, self._context)

    def close(self) -> None:
        self._context.free()

    def _add_env(self, view: Any, slot: int, options: Any) -> None:
        model, data, scene = self._other, self._other_data, self.scene
        for name, values in view.model_fields.items():
            getattr(model, name)[:] = values[slot]
        mujoco.mj_setState(model, data, view.states[slot], view.state_sig)
        mujoco.mj_kinematics(model, data)
        if model.ntendon:
            mujoco.mj_comPos(model, data)
            mujoco.mj_tendon(model, data)
        first = scene.ngeom
        mujoco.mjv_addGeoms(model, data, options, mujoco.MjvPerturb(), _SOLID, scene)
        added = self._records[first : scene.ngeom]
        added = added[(added["type"][:, None] != _DRAWN_ONCE).all(axis=1)]
        added["pos"] += view.offsets[slot]
        scene.ngeom = first
        self._append(added)

    def _append(self, records: np.ndarray) -> None:
        first = self.scene.ngeom
        self.scene.ngeom = min(first + len(records), _MAX_GEOMS)
        self._records[first : self.scene.ngeom] = records[: self.scene.ngeom - first]

"""Draws Studio's batch grid with MuJoCo's classic renderer, in the current OpenGL context."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING

import mujoco
import numpy as np
from mujoco.studio import batch_fields

from batchstudio.rendering import appearance, geoms

if TYPE_CHECKING:
    from mujoco.studio import batch

_MAX_GEOMS = 20_000
_ALL = int(mujoco.mjtCatBit.mjCAT_ALL)
_SOLID = int(mujoco.mjtCatBit.mjCAT_STATIC) | int(mujoco.mjtCatBit.mjCAT_DYNAMIC)
_PLANE = int(mujoco.mjtGeom.mjGEOM_PLANE)
# One floor serves all envs, and a scene has room for the flexes and skins of only one.
_DRAWN_ONCE = [_PLANE, int(mujoco.mjtGeom.mjGEOM_FLEX), int(mujoco.mjtGeom.mjGEOM_SKIN)]


class Renderer:
    """Owns the `MjvScene` and the OpenGL resources for one model.

    Attributes:
        model: The model of the active (selected) env.
    """

    def __init__(self, model: mujoco.MjModel, *, plain: bool) -> None:
        """Creates the scene and its OpenGL resources.

        Args:
            model: The model of the active env.
            plain: Whether to leave out what software OpenGL is slow at: shadows, reflections
                and fine meshes.
        """
        self.model = model
        # The envs that are not active take turns to use this model and data.
        self._other_model = copy.copy(model)
        self._other_data = mujoco.MjData(model)
        self._overwritten_fields: set[str] = set()
        quality = self._other_model.vis.quality
        if plain:
            quality.shadowsize = quality.offsamples = 0
            quality.numslices, quality.numstacks, quality.numquads = 12, 6, 1
        self.scene = mujoco.MjvScene(model, _MAX_GEOMS)
        for effect in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self.scene.flags[effect] = not plain
        self._records = geoms.records(self.scene)
        self._context = mujoco.MjrContext(self._other_model, mujoco.mjtFontScale.mjFONTSCALE_100)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_WINDOW, self._context)

    def update(
        self,
        data: mujoco.MjData,
        camera: mujoco.MjvCamera,
        options: mujoco.MjvOption,
        perturb: mujoco.MjvPerturb,
        view: "batch.BatchView | None",
        extra: Sequence[np.ndarray],
    ) -> None:
        """Fills the scene for one frame.

        `data` is the active env's state, and `extra` has arrays of geom records that move with
        that env. `view` has the other envs of the grid, or is None if there is no grid.
        """
        scene = self.scene
        mujoco.mjv_updateScene(self.model, data, options, perturb, camera, _ALL, scene)
        appearance.limit_exposure(scene)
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
        for name in self._overwritten_fields - view.model_fields.keys():
            getattr(self._other_model, name)[:] = getattr(self.model, name)
        self._overwritten_fields = set(view.model_fields)
        batch_fields.clear_sameframe_shortcuts(self._other_model, view.model_fields)
        for slot in range(view.nsim):
            if slot != view.active_sim:
                self._add_env(view, slot, options)

    def draw(self, rect: mujoco.MjrRect) -> None:
        mujoco.mjr_render(rect, self.scene, self._context)

    def close(self) -> None:
        self._context.free()

    def _add_env(self, view: "batch.BatchView", slot: int, options: mujoco.MjvOption) -> None:
        """Adds the geoms of an env that is not the active one, at its place in the grid."""
        model, data, scene = self._other_model, self._other_data, self.scene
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

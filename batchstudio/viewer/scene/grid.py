"""The grid of shown envs: where each one is placed, and how the classic renderer draws them."""

import copy
import functools
import math
from collections.abc import Sequence

import mujoco
import numpy as np
from mujoco.studio import batch, batch_fields

from batchstudio.rendering import appearance, geoms
from batchstudio.rendering.footprint import Footprint
from batchstudio.viewer import studio_internals
from batchstudio.viewer.ui.memo import Memo

# The size of a cell, in sides of the footprint. A robot that moves around needs more room,
# because it also turns, and swings its limbs as it falls. So does a mounted arm, which is measured
# without the objects that a trainer puts around it.
_CELL_SIZE, _ROAMING_CELL_SIZE = 1.35, 1.9

_ALL = int(mujoco.mjtCatBit.mjCAT_ALL)
_SOLID = int(mujoco.mjtCatBit.mjCAT_STATIC) | int(mujoco.mjtCatBit.mjCAT_DYNAMIC)
_PLANE = int(mujoco.mjtGeom.mjGEOM_PLANE)
# One floor serves all envs, and a scene has room for the flexes and skins of only one.
_DRAWN_ONCE = [_PLANE, int(mujoco.mjtGeom.mjGEOM_FLEX), int(mujoco.mjtGeom.mjGEOM_SKIN)]


class Grid(studio_internals.PlacedBatch):
    """A grid with cells for the shown envs only. Studio's has one for every env of the batch."""

    @property
    def enabled(self) -> bool:
        """Whether there is an env to draw. Studio would take a batch of one for no batch.

        A browser gets an env's own colours and sizes, and the overlays', only as part of a batch.
        """
        return self.nstates > 0

    def spacing(self, model: mujoco.MjModel) -> float:
        if self.layout.spacing >= 0:
            return float(self.layout.spacing)
        footprint = Footprint.of(model)
        needs_room = footprint.roams or footprint.carrier is not None
        return footprint.side * (_ROAMING_CELL_SIZE if needs_room else _CELL_SIZE)

    def cells(self, model: mujoco.MjModel) -> np.ndarray:
        """Returns the `[shown, 3]` origins of the cells, in reading order when seen from -y."""
        count = max(self.nstates, 1)
        return _cells(
            count, self.layout.columns or math.ceil(math.sqrt(count)), self.spacing(model)
        )

    def offsets(self, model: mujoco.MjModel) -> np.ndarray:
        states, layout = self.shown_states, self.layout
        poses = None if states is None else states.tobytes()
        # The model gets the selected env's own values in place.
        rest = model.qpos0.tobytes(), model.body_pos.tobytes()
        key = model, rest, self.nsim, poses, layout.spacing, layout.columns
        return self._kept_offsets.get(key, lambda: self._compute_offsets(model))

    @functools.cached_property
    def _kept_offsets(self) -> Memo[np.ndarray]:
        return Memo()

    def _compute_offsets(self, model: mujoco.MjModel) -> np.ndarray:
        # A batch of one env is drawn where it stands.
        if self.nsim == 1 or self.shown_states is None:
            return np.zeros((1, 3), np.float32)
        footprint = Footprint.of(model)
        if footprint.is_shared:
            return np.zeros((max(self.nstates, 1), 3), np.float32)
        moved = footprint.displacements(model, self.shown_states)
        return (self.cells(model) - moved).astype(np.float32)


@functools.lru_cache(maxsize=1)
def _cells(count: int, columns: int, spacing: float) -> np.ndarray:
    down, across = np.divmod(np.arange(count), columns)
    return spacing * np.stack([across, -down, 0 * down], axis=1)


class ClassicRenderer:
    """Owns the `MjvScene` and the OpenGL resources for one model.

    Attributes:
        model: The model of the active (selected) env.
    """

    def __init__(self, model: mujoco.MjModel, *, is_software: bool) -> None:
        """`is_software` leaves out shadows, reflections and fine meshes, which are slow there."""
        self.model = model
        # The envs that are not active take turns to use this model and data.
        self._other_model = copy.copy(model)
        self._other_data = mujoco.MjData(model)
        self._overwritten_fields: set[str] = set()
        quality = self._other_model.vis.quality
        if is_software:
            quality.shadowsize = quality.offsamples = 0
            quality.numslices, quality.numstacks, quality.numquads = 12, 6, 1
        self.scene = mujoco.MjvScene(model, geoms.MAX_GEOMS)
        for effect in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self.scene.flags[effect] = not is_software
        self._records = geoms.records(self.scene)
        self._context = mujoco.MjrContext(self._other_model, mujoco.mjtFontScale.mjFONTSCALE_100)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_WINDOW, self._context)

    def update(
        self,
        data: mujoco.MjData,
        camera: mujoco.MjvCamera,
        options: mujoco.MjvOption,
        perturb: mujoco.MjvPerturb,
        view: batch.BatchView | None,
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
            geoms.append(scene, self._records, records)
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

    def _add_env(self, view: batch.BatchView, slot: int, options: mujoco.MjvOption) -> None:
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
        geoms.append(scene, self._records, added)

"""Renders a frame's picture, depth or masks, with no display and independently of the viewport."""

import importlib
import os
import sys
from typing import Any

import mujoco
import numpy as np
from mujoco.rendering.classic import gl_context

from batchstudio import errors
from batchstudio.base import patching
from batchstudio.history.base_history import Frame
from batchstudio.history.model import anatomy
from batchstudio.history.model.models import Models
from batchstudio.history.schema import labels, state
from batchstudio.overlays import poses, surfaces
from batchstudio.overlays.canvas import Canvas
from batchstudio.rendering import appearance, geoms
from batchstudio.rendering.footprint import Footprint

MODES = ("rgb", "depth", "instance", "semantic")
FOLLOW = "follow"
BACKGROUND = -1
_AZIMUTH, _ELEVATION = 115.0, -20.0


def camera_names(model: mujoco.MjModel) -> list[str]:
    """Returns the names of the model's cameras, and then `follow` unless the model has that name.

    A camera with no name is listed by its id.
    """
    own = labels.names_or_ids(model, "camera")
    return own if FOLLOW in own else [*own, FOLLOW]


class Capture:
    """An offscreen renderer.

    It owns an OpenGL context, so the same thread must create, use and close it.
    """

    def __init__(self, models: Models, width: int, height: int) -> None:
        self._models = models
        self._appearance = appearance.AppearanceModel(models)
        self._model = model = self._appearance.model
        model.vis.global_.offwidth, model.vis.global_.offheight = width, height
        self._aspect = width / height
        try:
            with patching.replaced(gl_context, "GLContext", _context_class()):
                self._renderer = mujoco.Renderer(model, height, width, geoms.MAX_GEOMS)
        except Exception as error:
            raise errors.Error(
                f"There is no OpenGL to render with ({errors.describe(error).splitlines()[0]}). "
                "Install EGL: sudo apt install libegl1 libgl1-mesa-dri"
            ) from error
        self._records = geoms.records(self._renderer.scene)

    def render(
        self, frame: Frame, camera: str, mode: str, canvas: Canvas | None = None
    ) -> np.ndarray:
        """Renders a frame. The canvas is drawn only in the `rgb` mode.

        Returns:
            `[H, W, 3]` bytes for `rgb`, `[H, W]` metres for `depth`, and `[H, W]` ids for a mask.
        """
        renderer, model = self._renderer, self._model
        canvas = canvas if canvas is not None and mode == "rgb" else Canvas()
        self._appearance.apply(frame, canvas)

        renderer.disable_depth_rendering()
        renderer.disable_segmentation_rendering()
        if mode == "depth":
            renderer.enable_depth_rendering()
        elif mode != "rgb":
            renderer.enable_segmentation_rendering()
        index = camera_names(model).index(camera)
        renderer.update_scene(
            frame.data, index if index < model.ncam else self._follow_camera(frame)
        )
        scene = renderer.scene
        appearance.limit_exposure(scene)
        # A floor has nothing below it to shade, and its shadow on itself shows as speckles.
        own = self._records[: scene.ngeom]
        own["castshadow"][own["type"] == int(mujoco.mjtGeom.mjGEOM_PLANE)] = 0
        geoms.append(scene, self._records, geoms.of_shapes(frame.model, canvas.table()))
        picture = renderer.render()
        return picture if mode in ("rgb", "depth") else self._ids(picture, mode)

    def close(self) -> None:
        self._renderer.close()

    def _ids(self, segmentation: np.ndarray, mode: str) -> np.ndarray:
        """Converts MuJoCo's (object id, object type) for each pixel to a body id or a class."""
        model, ids = self._model, np.full(segmentation.shape[:2], BACKGROUND, np.int32)
        for kind, bodies in (
            (mujoco.mjtObj.mjOBJ_GEOM, model.geom_bodyid),
            (mujoco.mjtObj.mjOBJ_SITE, model.site_bodyid),
        ):
            own = segmentation[..., 1] == int(kind)
            table = bodies if mode == "instance" else anatomy.of(self._models.nominal).kind[bodies]
            ids[own] = table[segmentation[..., 0][own]]
        return ids

    def _follow_camera(self, frame: Frame) -> mujoco.MjvCamera:
        """Returns a camera that follows a mobile robot, or else shows the whole scene."""
        model, footprint = self._model, Footprint.of(self._models.nominal)
        camera = mujoco.MjvCamera()
        torso = anatomy.torso(model)
        side = footprint.side
        camera.lookat[:] = footprint.base + np.array([0.0, 0.0, 0.5 * footprint.height])
        is_drawable = not frame.channels["health"] & state.DIVERGED
        if footprint.carrier is not None and is_drawable:
            camera.lookat[:2] = footprint.ground_point(model, frame.data)[:2]
        floating_base = footprint.is_mobile and model.tree_dofnum.max() > 6
        if (floating_base or footprint.roams) and is_drawable:
            camera.lookat[:2] = frame.data.xpos[torso, :2]
            if not footprint.roams:
                own = model.body_treeid == model.body_treeid[torso]
                side = 1.5 * np.ptp(np.cumsum(model.body_pos[own][1:], axis=0), axis=0).max()
                side = max(side, 5 * anatomy.body_size(model))
                camera.lookat[2] = frame.data.xpos[torso, 2]
        camera.distance = 2.0 * side / min(self._aspect, 1.0)
        camera.azimuth, camera.elevation = _AZIMUTH, _ELEVATION
        return camera


def legend(model: mujoco.MjModel, mode: str) -> dict[str, Any]:
    """Returns what each id of a mask stands for, and its colour in a picture."""
    names = poses.body_names(model) if mode == "instance" else anatomy.of(model).kind_names
    pairs = enumerate(zip(names, _palette(model, mode).tolist(), strict=False))
    ids = {str(index): {"name": name, "rgb": rgb} for index, (name, rgb) in pairs}
    return {"mode": mode, "background": BACKGROUND, "ids": ids}


def coloured(model: mujoco.MjModel, picture: np.ndarray, mode: str) -> np.ndarray:
    """Converts a picture of any mode to `[H, W, 3]` bytes to display. Near depths are bright."""
    if mode == "rgb":
        return picture
    if mode == "depth":
        grey = 255 / (1 + (picture / (2 * model.stat.extent)) ** 2)
        return np.repeat(np.nan_to_num(grey).astype(np.uint8)[..., None], 3, axis=-1)
    return _palette(model, mode)[picture]


def _palette(model: mujoco.MjModel, mode: str) -> np.ndarray:
    """Returns the colour of each id, as the overlay of that name (key 6) paints it.

    The last colour is the background's.
    """
    kinds = np.arange(len(anatomy.of(model).kind_names))
    seeds = surfaces.instance_seeds(model) if mode == "instance" else surfaces.semantic_seeds(kinds)
    rgb = [surfaces.rgba(seed)[:3] for seed in seeds.tolist()]
    return np.round(255 * np.array([*rgb, (0, 0, 0)])).astype(np.uint8)


def _context_class() -> type:
    """Returns the OpenGL context class: EGL's on Linux, unless `MUJOCO_GL` is set.

    MuJoCo's default needs a display, and MuJoCo has made its choice before we can ask for EGL.
    """
    if os.environ.get("MUJOCO_GL") or sys.platform != "linux":
        return gl_context.GLContext
    return importlib.import_module("mujoco.egl").GLContext

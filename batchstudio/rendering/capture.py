"""Pictures, depth and masks of a frame, with no display. They owe nothing to the viewport."""

import copy
import importlib
import os
import sys
from typing import Any
from unittest import mock

import mujoco
import numpy as np
from mujoco.rendering.classic import gl_context

from batchstudio import errors
from batchstudio.history.frame import Frame
from batchstudio.history.model.models import Models
from batchstudio.history.schema import state
from batchstudio.overlays import anatomy, colours, past, subject
from batchstudio.overlays.canvas import Canvas, table_of
from batchstudio.rendering import appearance, geoms
from batchstudio.rendering.footprint import Footprint

MODES = ("rgb", "depth", "instance", "semantic")
FOLLOW = "follow"
BACKGROUND = -1
_MAX_GEOMS = 20_000
_AZIMUTH, _ELEVATION = 115.0, -20.0


def camera_names(model: Any) -> list[str]:
    """A camera with no name goes by its number. Ours comes last, unless the model has its name."""
    own = [model.camera(camera).name or str(camera) for camera in range(model.ncam)]
    return own + [FOLLOW] * (FOLLOW not in own)


class Capture:
    """Owns an OpenGL context, so one thread makes it, uses it and closes it."""

    def __init__(self, models: Models, width: int, height: int) -> None:
        self._models, self._footprint = models, Footprint.of(models.nominal)
        self._model = model = copy.copy(models.nominal)
        model.vis.global_.offwidth, model.vis.global_.offheight = width, height
        self._aspect, self._changed = width / height, set()
        try:
            with mock.patch.object(gl_context, "GLContext", _context_class()):
                self._renderer = mujoco.Renderer(model, height, width, _MAX_GEOMS)
        except Exception as error:
            raise errors.Error(
                f"There is no OpenGL to render with ({errors.describe(error).splitlines()[0]}). "
                "Install EGL: sudo apt install libegl1 libgl1-mesa-dri"
            ) from error
        self._records = geoms.records(self._renderer.scene)

    def shoot(self, frame: Frame, camera: str, mode: str, canvas: Canvas | None = None) -> Any:
        """Returns `[H, W, 3]` bytes, `[H, W]` metres or `[H, W]` ids. Only `rgb` has overlays."""
        renderer, model = self._renderer, self._model
        canvas = canvas if canvas is not None and mode == "rgb" else Canvas()
        fields = appearance.of(self._models, [frame.env], [canvas._appearance])
        for name in self._changed | fields.keys():
            getattr(model, name)[:] = (
                fields[name][0] if name in fields else getattr(frame.model, name)
            )
        self._changed = set(fields)

        renderer.disable_depth_rendering()
        renderer.disable_segmentation_rendering()
        if mode == "depth":
            renderer.enable_depth_rendering()
        elif mode != "rgb":
            renderer.enable_segmentation_rendering()
        index = camera_names(model).index(camera)
        renderer.update_scene(frame.data, index if index < model.ncam else self._following(frame))
        scene = renderer.scene
        # A floor has nothing below it to shade, and would speckle itself.
        own = self._records[: scene.ngeom]
        own["castshadow"][own["type"] == int(mujoco.mjtGeom.mjGEOM_PLANE)] = 0
        shapes = geoms.of_shapes(frame.model, table_of(canvas))[: _MAX_GEOMS - scene.ngeom]
        self._records[scene.ngeom :][: len(shapes)] = shapes
        scene.ngeom += len(shapes)
        picture = renderer.render()
        return picture if mode in ("rgb", "depth") else self._ids(picture, mode)

    def close(self) -> None:
        self._renderer.close()

    def _ids(self, things: np.ndarray, mode: str) -> np.ndarray:
        model, ids = self._model, np.full(things.shape[:2], BACKGROUND, np.int32)
        for kind, bodies in (
            (mujoco.mjtObj.mjOBJ_GEOM, model.geom_bodyid),
            (mujoco.mjtObj.mjOBJ_SITE, model.site_bodyid),
        ):
            own = things[..., 1] == int(kind)
            table = bodies if mode == "instance" else anatomy.of(self._models.nominal).kind[bodies]
            ids[own] = table[things[..., 0][own]]
        return ids

    def _following(self, frame: Frame) -> Any:
        """Keeps to a robot that can go places, and otherwise takes in the whole scene."""
        model, footprint, camera = self._model, self._footprint, mujoco.MjvCamera()
        torso, side = subject.torso(model), footprint.side
        camera.lookat[:] = footprint.base + np.array([0.0, 0.0, 0.5 * footprint.height])
        free = model.body_dofnum[torso] == 6 and model.tree_dofnum.max() > 6
        if (free or footprint.roams) and not frame.channels["health"] & state.DIVERGED:
            camera.lookat[:2] = frame.data.xpos[torso, :2]
            if not footprint.roams:
                own = model.body_treeid == model.body_treeid[torso]
                side = 1.5 * np.ptp(np.cumsum(model.body_pos[own][1:], axis=0), axis=0).max()
                side, camera.lookat[2] = (
                    max(side, 5 * model.stat.meansize),
                    frame.data.xpos[torso, 2],
                )
        camera.distance = 2.0 * side / min(self._aspect, 1.0)
        camera.azimuth, camera.elevation = _AZIMUTH, _ELEVATION
        return camera


def legend(model: Any, mode: str) -> dict[str, Any]:
    """Returns what each id of a mask stands for, and its colour in a picture."""
    names = past.body_names(model) if mode == "instance" else anatomy.of(model).kind_names
    pairs = enumerate(zip(names, _palette(model, mode).tolist(), strict=False))
    ids = {str(index): {"name": name, "rgb": rgb} for index, (name, rgb) in pairs}
    return {"mode": mode, "background": BACKGROUND, "ids": ids}


def coloured(model: Any, picture: np.ndarray, mode: str) -> np.ndarray:
    """Returns any mode as `[H, W, 3]` bytes for people. In `depth`, near is bright."""
    if mode == "rgb":
        return picture
    if mode == "depth":
        grey = 255 / (1 + (picture / (2 * model.stat.extent)) ** 2)
        return np.repeat(np.nan_to_num(grey).astype(np.uint8)[..., None], 3, axis=-1)
    return _palette(model, mode)[picture]


def _palette(model: Any, mode: str) -> np.ndarray:
    """Returns the colours that key 6 paints, by id. The last is the background's."""
    kinds = np.arange(len(anatomy.of(model).kind_names))
    seeds = colours.instance_seeds(model) if mode == "instance" else colours.semantic_seeds(kinds)
    rgb = [colours.rgba(seed)[:3] for seed in seeds.tolist()]
    return np.round(255 * np.array([*rgb, (0, 0, 0)])).astype(np.uint8)


def _context_class() -> Any:
    """MuJoCo's default needs a display, and it has chosen before we can ask for EGL."""
    if os.environ.get("MUJOCO_GL") or sys.platform != "linux":
        return gl_context.GLContext
    return importlib.import_module("mujoco.egl").GLContext

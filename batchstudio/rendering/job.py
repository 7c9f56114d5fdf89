"""Renders steps of a history to an array or a file, for `render` and the window's Save button."""

import contextlib
import dataclasses
import json
import math
import pathlib
import warnings
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np

from batchstudio import errors
from batchstudio.analysis.checks.registry import NOTE
from batchstudio.analysis.history import History
from batchstudio.base import long_jobs, validation
from batchstudio.history import region
from batchstudio.history.base_history import Frame
from batchstudio.history.region import Indices, span
from batchstudio.history.schema import state
from batchstudio.overlays.registry import Choice
from batchstudio.rendering import capture, video
from batchstudio.rendering.legend import on_picture
from batchstudio.rendering.video import Frames, Playback

_PAGE_SUFFIX = ".html"
_SUFFIXES = (*video.SUFFIXES, _PAGE_SUFFIX)
DEFAULT_SIZE = 640, 480

_MAX_PAGE_FRAMES = 50_000
_MAX_SIDE_PIXELS = 8192
_MIN_TILE_PIXELS = 8

# Upper bounds, for the check that the result fits in memory.
_ARRAY_BYTES_PER_PIXEL = 4
_GIF_BYTES_PER_PIXEL = 2


class RenderJob:
    """The pictures of one call of `render`. The constructor checks the arguments."""

    def __init__(
        self,
        history: History,
        envs: Indices,
        steps: Indices,
        overlays: Iterable[str] | Choice,
        mode: str = "rgb",
        camera: str | None = None,
        size: tuple[int, int] = DEFAULT_SIZE,
    ) -> None:
        self._history = history
        self._mode = mode
        self._choice = Choice.parse(overlays)
        self._models = history.store.origin.models
        self.model = self._models.nominal
        validation.names_among("mode", [mode], capture.MODES)
        if self._choice.names and mode != "rgb":
            raise errors.Error(f"Overlays work only in the mode rgb, not in {mode}.")
        self._camera = capture.FOLLOW if camera is None else str(camera)
        validation.names_among("camera", [self._camera], capture.camera_names(self.model))
        ids, self._has_own_envs = history.store.env_ids, envs is not None
        self._envs = (
            ids[:1] if envs is None else ids[region.positions_of(history.store, envs)]
        ).tolist()
        self._steps = region.checked_steps(history.store, steps)
        if not self._envs or not len(self._steps):
            raise errors.Error(
                f"No env or no step is selected. The history has the steps {span(history.steps)}."
            )
        if np.shape(size) != (2,):
            raise errors.Error(f"The size must be (width, height), not {size!r}.")
        self._columns = math.ceil(math.sqrt(len(self._envs)))
        counts = self._columns, math.ceil(len(self._envs) / self._columns)
        self._size = [
            validation.whole_number(
                f"The {side}", length, _MIN_TILE_PIXELS * count, _MAX_SIDE_PIXELS
            )
            for side, length, count in zip(("width", "height"), size, counts, strict=True)
        ]
        self._tile = [length // count for length, count in zip(self._size, counts, strict=True)]

    @property
    def _frame_seconds(self) -> float:
        strides = np.abs(np.diff(self._steps))
        return self._history.dt * max(float(np.median(strides)) if len(strides) else 1, 1)

    def as_array(self) -> np.ndarray:
        size = _ARRAY_BYTES_PER_PIXEL * len(self._steps) * math.prod(self._size)
        validation.check_room("The pictures", size, "Give a file to write them to.")
        with contextlib.closing(self._pictures()) as pictures:
            first = next(pictures)
            frames = np.empty((len(self._steps), *first.shape), first.dtype).view(Frames)
            frames[0] = first
            for index, picture in enumerate(pictures, 1):
                frames[index] = picture
        frames.playback = Playback(self.model, self._mode, self._frame_seconds)
        return frames

    def save(self, path: pathlib.Path, *, force: bool) -> None:
        """Writes the kind of file that the suffix names. It appears only once it is complete."""
        legend = path.with_suffix(".json") if self._mode in ("instance", "semantic") else None
        validation.names_among("kind of file", [path.suffix.lower()], _SUFFIXES)
        with contextlib.ExitStack() as files:
            if legend:
                text = json.dumps(capture.legend(self.model, self._mode), indent=2)
                files.enter_context(validation.replacing(legend, force)).write_text(text)
            self._write(files.enter_context(validation.replacing(path, force)))

    def _write(self, path: pathlib.Path) -> None:
        suffix = path.suffix.lower()
        if suffix == _PAGE_SUFFIX:
            self._write_page(path)
            return
        if suffix == ".png":
            self._steps = self._steps[-1:]
        if suffix == ".gif":
            self._steps = self._steps[:: video.gif_stride(self._frame_seconds)]
            size = _GIF_BYTES_PER_PIXEL * len(self._steps) * math.prod(self._size)
            validation.check_room("The GIF", size, "Write an MP4, or fewer steps.")
        with contextlib.closing(self._pictures()) as exact:
            shown = (capture.coloured(self.model, each, self._mode) for each in exact)
            video.write(
                path, exact if suffix == ".npy" else shown, len(self._steps), self._frame_seconds
            )

    def _write_page(self, path: pathlib.Path) -> None:
        if self._mode != "rgb" or self._camera != capture.FOLLOW:
            raise errors.Error(
                "A page is in 3D, so it takes no mode and no camera. Leave them out."
            )
        validation.require_extra("html", "A page", "viser", "mjviser")
        from batchstudio.rendering import document, page

        history = self._history
        findings = history.explain()
        named = {env: f"env {env}" for env in self._envs}
        if not self._has_own_envs:
            named = document.telling_envs(history, [f.env for f in findings if f.severity != NOTE])
            self._envs = list(named)
        if (count := len(self._steps) * len(self._envs)) > _MAX_PAGE_FRAMES:
            raise errors.Error(
                f"A page can have {_MAX_PAGE_FRAMES:,} envs times steps, and this would have "
                f"{count:,}. Give fewer envs or steps, or a stride."
            )
        scene = page.as_html(self._frames(), self._choice, self._frame_seconds, [*named.values()])
        title = f"{history.store.origin.task}, steps {span(self._steps)}"
        text = document.with_caption(scene, title, [dataclasses.asdict(each) for each in findings])
        path.write_text(text, encoding="utf-8")

    def _frames(self) -> Iterator[list[Frame]]:
        """Yields the envs' frames, for one step after another."""
        diverged: set[int] = set()
        with long_jobs.counting("Rendering", len(self._steps)) as advance:
            for step in self._steps.tolist():
                frames = [self._history.frame(env, step) for env in self._envs]
                for frame in frames:
                    if frame.channels["health"] & state.DIVERGED and frame.env not in diverged:
                        diverged.add(frame.env)
                        text = f"Env {frame.env} has diverged at step {step}"
                        warnings.warn(f"{text}, and cannot be drawn there.", stacklevel=2)
                yield frames
                advance(1)

    def _pictures(self) -> Generator[np.ndarray, None, None]:
        width, height = self._tile
        with contextlib.closing(capture.Capture(self._models, width, height)) as renderer:
            for frames in self._frames():
                whole: Any = None
                canvases = [self._choice.draw(frame) for frame in frames]
                for index, (frame, canvas) in enumerate(zip(frames, canvases, strict=True)):
                    tile = renderer.render(frame, self._camera, self._mode, canvas)
                    if whole is None:
                        far = self.model.vis.map.zfar * self.model.stat.extent
                        blank = {"rgb": 0, "depth": far}.get(self._mode, capture.BACKGROUND)
                        whole = np.full((*self._size[::-1], *tile.shape[2:]), blank, tile.dtype)
                    row, column = divmod(index, self._columns)
                    whole[row * height :, column * width :][:height, :width] = tile
                yield on_picture(whole, (label for each in canvases for label in each.labels))

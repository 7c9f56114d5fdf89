"""`render`, which makes pictures, depth maps, masks and pages of a history without a display."""

import contextlib
import json
import math
import os
import pathlib
import tempfile
import warnings
from collections.abc import Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import tqdm

from batchstudio import checks, errors
from batchstudio.history import indices
from batchstudio.history.frame import Frame
from batchstudio.history.history import History, history_of
from batchstudio.history.indices import Indices, span
from batchstudio.history.schema import state
from batchstudio.overlays.registry import Choice
from batchstudio.rendering import capture, video
from batchstudio.rendering.frames import Frames, Playback

if TYPE_CHECKING:
    from batchstudio.api.simulation import Simulation

_PAGE_SUFFIX = ".html"
_MAX_PAGE_FRAMES = 50_000
_MAX_SIDE_PIXELS = 8192
_MIN_TILE_PIXELS = 8

# Upper bounds, for the check that the result fits in memory.
_ARRAY_BYTES_PER_PIXEL = 4
_GIF_BYTES_PER_PIXEL = 2


def render(
    source: "History | Simulation",
    out: str | os.PathLike[str] | None = None,
    *,
    envs: Indices = None,
    steps: Indices = None,
    mode: str = "rgb",
    overlays: Iterable[str] = (),
    camera: str | None = None,
    size: tuple[int, int] = (640, 480),
    force: bool = False,
) -> np.ndarray | None:
    """Renders steps of a history as an array `[steps, H, W(, 3)]`, or to the file `out`.

    Args:
        source: A `History` or a `Simulation`.
        out: A `.png`, `.mp4` or `.gif`, or `.npy` for exact values. A mask's legend is written
            beside it, as `.json`. An `.html` is a page that plays in 3D, whose viewer chooses the
            camera and the size. With `out`, the result is None.
        envs: The envs to show, as tiles of one picture. The default is the first env.
        steps: The steps to show. The default is all. A PNG shows the last of them.
        mode: `rgb` in bytes, `depth` in metres, or `instance` or `semantic` ids.
        overlays: Names of overlays and any `setting=value`, for `rgb`.
        camera: The name of a camera in the model. The default camera follows the robot.
        size: The width and height of the whole picture.
        force: Whether an existing file may be replaced.
    """
    history = history_of(source)
    if history.trainer is not None:
        history = history.snapshot(history.env_ids[:1] if envs is None else envs)
    path = None if out is None else pathlib.Path(out).expanduser()
    job = _RenderJob(history, envs, steps, mode, overlays, camera, size)
    if path is None:
        return job.as_array()
    legend = path.with_suffix(".json") if mode in ("instance", "semantic") else None
    checks.names_among("kind of file", [path.suffix.lower()], [*video.SUFFIXES, _PAGE_SUFFIX])
    for each in filter(None, (path, legend)):
        if each.is_dir() or (os.path.lexists(each) and not force):
            raise errors.exists(each)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
            draft = pathlib.Path(folder, f"draft{path.suffix}").absolute()
            job.write(draft)
            os.replace(draft, path)
        if legend:
            legend.write_text(json.dumps(capture.legend(job.model, mode), indent=2))
    except OSError as error:
        raise errors.Error(f"Cannot write {path}: {error.strerror or error}.") from error


class _RenderJob:
    """The pictures of one call of `render`. The constructor checks the arguments."""

    def __init__(
        self,
        history: History,
        envs: Indices,
        steps: Indices,
        mode: str,
        overlays: Iterable[str],
        camera: str | None,
        size: tuple[int, int],
    ) -> None:
        self._history = history
        self._mode = mode
        self._choice = Choice.parse(overlays)
        self.model = history.store.origin.models.nominal
        checks.names_among("mode", [mode], capture.MODES)
        if self._choice.names and mode != "rgb":
            raise errors.Error(f"Overlays work only in the mode rgb, not in {mode}.")
        self._camera = capture.FOLLOW if camera is None else str(camera)
        checks.names_among("camera", [self._camera], capture.camera_names(self.model))
        ids = history.store.env_ids
        self._envs = (
            ids[:1] if envs is None else ids[indices.positions(history.store, envs)]
        ).tolist()
        self._steps = indices.checked_steps(history.store, steps)
        if not self._envs or not len(self._steps):
            raise errors.Error(
                f"No env or no step is selected. The history has the steps {span(history.steps)}."
            )
        if np.shape(size) != (2,):
            raise errors.Error(f"The size must be (width, height), not {size!r}.")
        self._columns = math.ceil(math.sqrt(len(self._envs)))
        counts = self._columns, math.ceil(len(self._envs) / self._columns)
        self._size = [
            checks.whole_number(f"The {side}", length, _MIN_TILE_PIXELS * count, _MAX_SIDE_PIXELS)
            for side, length, count in zip(("width", "height"), size, counts, strict=True)
        ]
        self._tile = [length // count for length, count in zip(self._size, counts, strict=True)]

    @property
    def _frame_seconds(self) -> float:
        strides = np.abs(np.diff(self._steps))
        return self._history.dt * max(float(np.median(strides)) if len(strides) else 1, 1)

    def as_array(self) -> np.ndarray:
        size = _ARRAY_BYTES_PER_PIXEL * len(self._steps) * math.prod(self._size)
        checks.check_room("The pictures", size, "Give a file to write them to.")
        with contextlib.closing(self._pictures()) as pictures:
            first = next(pictures)
            frames = np.empty((len(self._steps), *first.shape), first.dtype).view(Frames)
            frames[0] = first
            for index, picture in enumerate(pictures, 1):
                frames[index] = picture
        frames.playback = Playback(self.model, self._mode, self._frame_seconds)
        return frames

    def write(self, path: pathlib.Path) -> None:
        suffix = path.suffix.lower()
        if suffix == _PAGE_SUFFIX:
            self._write_page(path)
            return
        if suffix == ".png":
            self._steps = self._steps[-1:]
        if suffix == ".gif":
            self._steps = self._steps[:: video.gif_stride(self._frame_seconds)]
            size = _GIF_BYTES_PER_PIXEL * len(self._steps) * math.prod(self._size)
            checks.check_room("The GIF", size, "Write an MP4, or fewer steps.")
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
        if (count := len(self._steps) * len(self._envs)) > _MAX_PAGE_FRAMES:
            raise errors.Error(
                f"A page can have {_MAX_PAGE_FRAMES:,} envs times steps, and this would have "
                f"{count:,}. Give fewer envs or steps, or a stride."
            )
        checks.require_extra("html", "A page", "viser", "mjviser")
        from batchstudio.rendering import page

        models = self._history.store.origin.models
        page.write(path, models, self._frames(), self._choice, self._frame_seconds)

    def _frames(self) -> Iterator[list[Frame]]:
        """Yields the envs' frames, for one step after another."""
        diverged: set[int] = set()
        for step in tqdm.tqdm(self._steps.tolist(), unit="frame", disable=None, delay=2):
            frames = [self._history.frame(env, step) for env in self._envs]
            for frame in frames:
                if frame.channels["health"] & state.DIVERGED and frame.env not in diverged:
                    diverged.add(frame.env)
                    text = (
                        f"Env {frame.env} has diverged at step {step}, and cannot be drawn there."
                    )
                    warnings.warn(text, stacklevel=2)
            yield frames

    def _pictures(self) -> Generator[np.ndarray, None, None]:
        width, height = self._tile
        models = self._history.store.origin.models
        with contextlib.closing(capture.Capture(models, width, height)) as renderer:
            for frames in self._frames():
                whole: Any = None
                for index, frame in enumerate(frames):
                    tile = renderer.render(
                        frame, self._camera, self._mode, self._choice.draw(frame)
                    )
                    if whole is None:
                        far = self.model.vis.map.zfar * self.model.stat.extent
                        blank = {"rgb": 0, "depth": far}.get(self._mode, capture.BACKGROUND)
                        whole = np.full((*self._size[::-1], *tile.shape[2:]), blank, tile.dtype)
                    row, column = divmod(index, self._columns)
                    whole[row * height :, column * width :][:height, :width] = tile
                yield whole

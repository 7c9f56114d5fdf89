"""Writes pictures as PNG, GIF, MP4 or `.npy`, and shows them in a notebook."""

import base64
import contextlib
import itertools
import math
import os
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import imageio_ffmpeg
import mujoco
import numpy as np
from PIL import Image

from batchstudio.rendering import capture

SUFFIXES = (".png", ".mp4", ".gif", ".npy")
# Browsers slow down a GIF whose frames are shorter than this. GIF times are in 1/100 s.
_GIF_SECONDS = 0.02


def gif_stride(seconds: float) -> int:
    """Returns how many steps of that length make one frame of a GIF."""
    return math.ceil(_GIF_SECONDS / seconds - 1e-6)


def write(path: pathlib.Path, pictures: Iterator[np.ndarray], count: int, seconds: float) -> None:
    """Writes `count` pictures that are `seconds` apart, in the format of the path's suffix.

    The pictures must be RGB bytes, except for `.npy`.
    """
    first, suffix = next(pictures), path.suffix.lower()
    if suffix == ".png":
        Image.fromarray(first).save(path)
    elif suffix == ".gif":
        times = np.diff(np.round(np.arange(count + 1) * seconds * 100)) * 10
        rest = map(Image.fromarray, pictures)
        Image.fromarray(first).save(
            path, save_all=True, append_images=rest, duration=times.tolist(), loop=0
        )
    elif suffix == ".npy":
        with path.open("wb") as file:
            header = np.lib.format.header_data_from_array_1_0(first)
            np.lib.format.write_array_header_1_0(file, header | {"shape": (count, *first.shape)})
            file.writelines(each.tobytes() for each in itertools.chain([first], pictures))
    else:
        height, width = first.shape[:2]
        _write_video(path, itertools.chain([first], pictures), (width, height), seconds)


def _write_video(
    path: pathlib.Path, pictures: Iterator[np.ndarray], size: tuple[int, ...], seconds: float
) -> None:
    encoder = imageio_ffmpeg.write_frames(
        str(path),
        size,
        fps=1 / seconds,  # pyright: ignore[reportArgumentType]
        quality=7,
        macro_block_size=1,
        ffmpeg_log_level="error",
        # Common video players need an even width and height.
        output_params=["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-movflags", "+faststart"],
    )
    with contextlib.closing(encoder):
        # Without this, imageio starts ffmpeg by a fork, which JAX's threads make unsafe.
        os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")
        encoder.send(None)
        for picture in pictures:
            encoder.send(np.ascontiguousarray(picture))


class Playback(NamedTuple):
    """What a notebook needs to display rendered pictures.

    Attributes:
        model: The model, which gives a depth map its scale and a mask its colours.
        mode: The mode in which the pictures were rendered.
        seconds: The time between two pictures, or None if the array has no step axis.
    """

    model: mujoco.MjModel
    mode: str
    seconds: float | None


class Frames(np.ndarray):
    """Rendered pictures that a notebook can display.

    One step or a slice of the steps can be displayed too. The result of a computation on it is a
    plain array.
    """

    playback: Playback | None = None

    def __getitem__(self, index: Any) -> Any:
        part: Any = super().__getitem__(index)
        playback = self.playback
        if playback and playback.seconds and isinstance(index, int | slice):
            seconds = playback.seconds * abs(index.step or 1) if isinstance(index, slice) else None
            part.playback = playback._replace(seconds=seconds)
        return part

    def __array_wrap__(
        self,
        array: np.ndarray,
        context: tuple[np.ufunc, tuple[Any, ...], int] | None = None,
        return_scalar: bool = False,
    ) -> Any:
        return np.asarray(array)[()]

    def _repr_html_(self) -> str | None:
        if self.playback is None or not self.size:
            return None
        model, mode, seconds = self.playback
        shots = np.asarray(self) if seconds else np.asarray(self)[None]
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "frames.mp4" if len(shots) > 1 else "frame.png")
            pictures = (capture.coloured(model, each, mode) for each in shots)
            write(path, pictures, len(shots), seconds or 0)
            text = base64.b64encode(path.read_bytes()).decode()
        if len(shots) == 1:
            return f'<img src="data:image/png;base64,{text}">'
        return f'<video controls autoplay loop muted src="data:video/mp4;base64,{text}"></video>'

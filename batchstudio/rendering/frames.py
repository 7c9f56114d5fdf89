"""The array that `render` returns, which a notebook shows as a video or a picture."""

import base64
import pathlib
import tempfile
from typing import Any, NamedTuple

import mujoco
import numpy as np

from batchstudio.rendering import capture, video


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
            video.write(path, pictures, len(shots), seconds or 0)
            text = base64.b64encode(path.read_bytes()).decode()
        if len(shots) == 1:
            return f'<img src="data:image/png;base64,{text}">'
        return f'<video controls autoplay loop muted src="data:video/mp4;base64,{text}"></video>'

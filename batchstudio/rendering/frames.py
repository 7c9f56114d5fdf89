"""The array that `render` returns, which a notebook shows as a video or a picture."""

import base64
import pathlib
import tempfile
from typing import Any

import mujoco
import numpy as np

from batchstudio.rendering import capture, video


class Frames(np.ndarray):
    """Rendered pictures that a notebook can display.

    One step or a slice of the steps can be displayed too. The result of a computation on it is a
    plain array.
    """

    _played: tuple[mujoco.MjModel, str, float | None] | None = None
    """The model, the mode, and the seconds between pictures, which is None with no step axis."""

    def __getitem__(self, index: Any) -> Any:
        part: Any = super().__getitem__(index)
        model, mode, seconds = self._played or (None, "", None)
        if seconds and isinstance(index, int | slice):
            seconds = seconds * abs(index.step or 1) if isinstance(index, slice) else None
            part._played = model, mode, seconds
        return part

    def __array_wrap__(
        self,
        array: np.ndarray,
        context: tuple[np.ufunc, tuple[Any, ...], int] | None = None,
        return_scalar: bool = False,
    ) -> Any:
        return np.asarray(array)[()]

    def _repr_html_(self) -> str | None:
        if self._played is None or not self.size:
            return None
        model, mode, seconds = self._played
        shots = np.asarray(self) if seconds else np.asarray(self)[None]
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "frames.mp4" if len(shots) > 1 else "frame.png")
            pictures = (capture.coloured(model, each, mode) for each in shots)
            video.write(path, pictures, len(shots), seconds or 0)
            text = base64.b64encode(path.read_bytes()).decode()
        if len(shots) == 1:
            return f'<img src="data:image/png;base64,{text}">'
        return f'<video controls autoplay loop muted src="data:video/mp4;base64,{text}"></video>'

"""`render`, which makes pictures, depth maps, masks and pages of a history without a display."""

import os
import pathlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from batchstudio import errors
from batchstudio.analysis.history import History, history_of
from batchstudio.api import pages
from batchstudio.api.runs import Clip, Run
from batchstudio.evaluation.report import Evaluation
from batchstudio.history.region import Indices
from batchstudio.rendering.job import DEFAULT_SIZE, RenderJob

if TYPE_CHECKING:
    from batchstudio.api.simulation import Simulation


def render(
    source: "History | Simulation | Clip | Run | Evaluation",
    out: str | os.PathLike[str] | None = None,
    *,
    envs: Indices = None,
    steps: Indices = None,
    mode: str = "rgb",
    overlays: Iterable[str] = (),
    camera: str | None = None,
    size: tuple[int, int] = DEFAULT_SIZE,
    force: bool = False,
) -> np.ndarray | None:
    """Renders steps of a history as an array `[steps, H, W(, 3)]`, or to the file `out`.

    Args:
        source: A `History`, a `Simulation` or a run's clip. A `Run` or an `Evaluation` becomes a
            page with its findings and plots, and takes only `out` and `force`.
        out: A `.png`, `.mp4` or `.gif`, or `.npy` for exact values. A mask's legend is written
            beside it, as `.json`. An `.html` is a page that plays in 3D, whose viewer chooses the
            camera and the size. With `out`, the result is None.
        envs: The envs to show, as tiles of one picture. The default is the first env, but a
            page shows those of the findings.
        steps: The steps to show. The default is all. A PNG shows the last of them.
        mode: `rgb` in bytes, `depth` in metres, or `instance` or `semantic` ids.
        overlays: Names of overlays and any `setting=value`, for `rgb`.
        camera: The name of a camera in the model. The default camera follows the robot.
        size: The width and height of the whole picture.
        force: Whether an existing file may be replaced.
    """
    if isinstance(source, Run | Evaluation):
        if (
            out is None
            or envs is not None
            or steps is not None
            or overlays
            or mode != "rgb"
            or camera
        ):
            raise errors.Error(
                "The page of a run or a report takes only a file to write. To choose envs, steps "
                "or overlays, give one of its clips."
            )
        return pages.write(source, pathlib.Path(out).expanduser(), force=force)
    history = history_of(source)
    if history.trainer is not None:
        history = history.snapshot(history.env_ids[:1] if envs is None else envs)
    job = RenderJob(history, envs, steps, overlays, mode, camera, size)
    if out is None:
        return job.as_array()
    job.save(pathlib.Path(out).expanduser(), force=force)

"""Logs to a run of Weights & Biases. Its own variables, such as `WANDB_MODE`, apply."""

import html
import os
import pathlib
from collections.abc import Mapping

import wandb

from batchstudio import errors
from batchstudio.api.publishing.follower import PREFIX
from batchstudio.history.runs.entries import TRAIN_STEP


class WeightsAndBiases:
    """A `Board` that is a new run there."""

    video_suffix = ".mp4"

    def __init__(self, project: str | None, run: pathlib.Path) -> None:
        self.published: set[str] = set()
        name = errors.printable(os.environ.get("WANDB_NAME", run.name))
        try:
            self._run = wandb.init(project=project, name=name)
        except wandb.Error as error:
            raise errors.Error(f"Cannot log to Weights & Biases. {error}") from error
        # Its own steps may only grow, and a video comes later than the curves of later steps.
        self._run.define_metric(f"{PREFIX}/*", step_metric=TRAIN_STEP)

    def add_scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({TRAIN_STEP: step, **values})

    def add_video(self, step: int, name: str, path: pathlib.Path, caption: str) -> None:
        self._run.log({TRAIN_STEP: step, name: wandb.Video(str(path), caption, format="mp4")})

    def add_text(self, step: int, name: str, text: str) -> None:
        self._run.log({TRAIN_STEP: step, name: wandb.Html(f"<p>{html.escape(text)}</p>")})

    def flush(self) -> None:
        """Does nothing, since its own process stores what has been logged."""

    def close(self) -> None:
        self._run.finish()

"""Logs to a run of Weights & Biases. Its own variables, such as `WANDB_MODE`, apply."""

import html
import os
import pathlib
import secrets
from collections.abc import Mapping, Set

import wandb

from batchstudio import errors
from batchstudio.api.publishing.follower import PREFIX
from batchstudio.history.run_folder import TRAIN_STEP

# A requeue script, a sweep or the trainer itself sets these for the trainer's run. The last one
# names the trainer's background process, which ends before we have published its last clips.
_TRAINERS_VARIABLES = (
    "WANDB_RUN_ID",
    "WANDB_RESUME",
    "WANDB_RESUME_FROM",
    "WANDB_FORK_FROM",
    "WANDB_SWEEP_ID",
    "WANDB_SWEEP_PARAM_PATH",
    "WANDB_LAUNCH",
    "WANDB_SERVICE",
)


class WeightsAndBiases:
    """A `Board` that is a new run there. It leaves the trainer's own run alone."""

    video_suffix = ".mp4"

    def __init__(self, project: str | None, run: pathlib.Path) -> None:
        self.published: set[str] = set()
        name = errors.printable(os.environ.get("WANDB_NAME", run.name))
        hidden = {each: os.environ.pop(each) for each in _TRAINERS_VARIABLES if each in os.environ}
        try:
            # The arguments are for a process in which W&B has read the variables already.
            self._run = wandb.init(
                project=project,
                name=name,
                id=secrets.token_hex(4),
                resume="never",
                reinit="create_new",
                settings=wandb.Settings(
                    # On SageMaker it would get the trainer's id.
                    sagemaker_disable=True,
                    # The link `latest-run` stays the trainer's.
                    symlink=False,
                    # The system monitor would repeat the trainer's, and opens a socket in /tmp.
                    x_disable_stats=True,
                ),
            )
        except wandb.Error as error:
            raise errors.Error(f"Cannot log to Weights & Biases. {error}") from error
        finally:
            os.environ.update(hidden)
        # Its own steps may only grow, and a video comes later than the curves of later steps.
        self._run.define_metric(f"{PREFIX}/*", step_metric=TRAIN_STEP)

    def begin(self, keys: Set[str]) -> None:
        """Does nothing, since a new run has nothing to go on from."""

    def add_scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({TRAIN_STEP: step, **values})

    def add_video(self, step: int, name: str, path: pathlib.Path, caption: str) -> None:
        self._run.log({TRAIN_STEP: step, name: wandb.Video(str(path), caption, format="mp4")})

    def add_text(self, step: int, name: str, text: str) -> None:
        self._run.log({TRAIN_STEP: step, name: wandb.Html(f"<p>{html.escape(text)}</p>")})

    def commit(self, key: str) -> None:
        self.published.add(key)

    def close(self) -> None:
        self._run.finish()

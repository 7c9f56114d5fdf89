"""`batchstudio publish`."""

import argparse
import contextlib
import os
import pathlib
import sys

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.cli import arguments

SUMMARY = "Log a run's curves, videos and findings to TensorBoard or W&B, as it trains."


def add_options(parser: arguments.Parser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="the folder that --log or log= writes")
    add("--tensorboard", metavar="DIR", help="write TensorBoard's event files there")
    add("--wandb", nargs="?", const="", metavar="PROJECT", help="log to Weights & Biases")
    add("--once", action="store_true", help="publish what is there now, and do not wait for more")
    add("--no-videos", action="store_true", help="leave out the videos, which need EGL")


def run(parsed: argparse.Namespace) -> None:
    if parsed.tensorboard is None and parsed.wandb is None:
        raise errors.Error("Say where to publish: --tensorboard DIR, --wandb, or both.")
    for extra in ("tensorboard", "wandb"):
        if getattr(parsed, extra) is not None:
            validation.require_extra(extra, f"--{extra}", extra)
    # Leave the GPU's memory to the trainer.
    os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    from batchstudio.api.runs import Run

    source = Run(parsed.run)
    from batchstudio.api.publishing.follower import Board, Follower

    boards: list[Board] = []
    with contextlib.ExitStack() as closing, arguments.sigterm_as_interrupt():
        if parsed.tensorboard is not None:
            from batchstudio.api.publishing.tensorboard_board import TensorBoard

            boards.append(TensorBoard(pathlib.Path(parsed.tensorboard).expanduser()))
            closing.callback(boards[-1].close)
        if parsed.wandb is not None:
            from batchstudio.api.publishing.wandb_board import WeightsAndBiases

            boards.append(WeightsAndBiases(parsed.wandb or None, source.path))
            closing.callback(boards[-1].close)
        if source.reader.read().is_live and not parsed.once:
            print("Following the run until its trainer ends.", file=sys.stderr, flush=True)
        Follower(source, boards, with_videos=not parsed.no_videos).publish(follow=not parsed.once)

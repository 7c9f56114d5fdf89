"""The commands that write files: `record`, `save`, `render` and `publish`."""

import argparse
import contextlib
import os
import pathlib
import re
import shlex
import signal
import sys
from collections.abc import Iterator

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.cli import arguments, output

RECORD_SUMMARY = "Step a batch with no window, and write it to a recording."
SAVE_SUMMARY = "Write a clip of a run, or any other source, with its model as one file to send."
RENDER_SUMMARY = (
    "Write pictures, a video or a 3D page of a recording, or the page of a run or a report."
)
PUBLISH_SUMMARY = "Log a run's curves, videos and findings to TensorBoard or W&B, as it trains."


def add_record_options(parser: arguments.Parser) -> None:
    parser.add_argument("--steps", type=int, required=True, metavar="N", help="writes rows 0 to N")
    _add_output(parser, "RUN.zarr", "the folder to write", "all")
    arguments.add_simulation(parser)


def record(parsed: argparse.Namespace) -> output.Printout:
    path = pathlib.Path(parsed.out).expanduser()
    _check_record(parsed, path)
    from batchstudio.api import simulation
    from batchstudio.base.recipe import Recipe

    recipe = Recipe(**arguments.simulation(parsed))
    with _sigterm_as_interrupt():
        simulation.record(recipe, path, parsed.steps, parsed.envs, force=parsed.force)
    errors.say(f"Done. To see it: batchstudio replay {shlex.quote(parsed.out)}", sys.stderr)
    return _written(parsed.out, range(parsed.steps + 1), parsed.envs)


def _check_record(parsed: argparse.Namespace, path: pathlib.Path) -> None:
    """Refuses what needs no JAX to be refused."""
    validation.whole_number("--steps", parsed.steps, 0)
    arguments.check_simulation(parsed)
    validation.envs_to_record(parsed.envs, getattr(parsed, "num_envs", None))
    from batchstudio.history.recording import drafts

    drafts.check_name(path)
    # Several hosts write into one folder, and only JAX knows which this one is.
    if parsed.distributed is None:
        drafts.check_target(path, parsed.force)


def add_save_options(parser: arguments.Parser) -> None:
    arguments.add_source(parser)
    _add_output(parser, "FILE.zip", "the file to write, or a folder that ends in .zarr", "all")
    parser.add_argument(
        "--step",
        type=int,
        metavar="N",
        help="of a run, the clip nearest to it (default: the newest incident, or else clip)",
    )


def save(parsed: argparse.Namespace) -> output.Printout:
    from batchstudio.api import sending, sources
    from batchstudio.api.runs import Run

    source = sending.clip_at(parsed.source, parsed.model) or arguments.run_or_source(parsed)
    if isinstance(source, Run):
        source = sending.clip_near(source, parsed.step)
    elif parsed.step is not None:
        raise errors.Error("--step chooses a clip of a run. Give a run's folder, or leave it out.")
    with _sigterm_as_interrupt():
        what = sending.save(source, parsed.out, parsed.envs, force=parsed.force)
    errors.say(f"Wrote {what}. To see it: batchstudio replay {shlex.quote(parsed.out)}", sys.stderr)
    saved = sources.open(pathlib.Path(parsed.out))
    return _written(parsed.out, saved.steps, saved.env_ids)


def add_render_options(parser: arguments.Parser) -> None:
    arguments.add_source(parser)
    _add_output(parser, "FILE", ".png, .mp4, .gif, .html, or .npy for exact values", "the first")
    add = parser.add_argument
    add(
        "--steps", type=arguments.steps, metavar="A:B[:STRIDE]", help="B is left out (default: all)"
    )
    add("--mode", default="rgb", metavar="rgb|depth|instance|semantic", help="default: rgb")
    add("--overlays", default="", metavar="A,B", help="names, and any SETTING=VALUE")
    add("--camera", metavar="NAME", help="one of the model's (default: follow the robot)")
    add("--size", type=_size, default=(640, 480), metavar="WxH", help="default: 640x480")


def render(parsed: argparse.Namespace) -> output.Printout:
    from batchstudio.api import sending

    source = sending.clip_at(parsed.source, parsed.model) or arguments.any_source(parsed)
    from batchstudio.api import rendering

    present = getattr(getattr(source, "history", source), "steps", range(sys.maxsize))
    steps = parsed.steps and arguments.steps_in(parsed.steps, present)
    given = {name: getattr(parsed, name) for name in ("envs", "mode", "overlays", "camera", "size")}
    with _sigterm_as_interrupt():
        rendering.render(source, parsed.out, steps=steps, force=parsed.force, **given)
    return output.Printout({"path": _absolute(parsed.out)})


def _size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)[x\N{MULTIPLICATION SIGN}](\d+)", text.lower().replace(" ", ""))
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not WxH, such as 640x480")
    return int(match[1]), int(match[2])


def add_publish_options(parser: arguments.Parser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="the folder that --log or log= writes")
    add("--tensorboard", metavar="DIR", help="write TensorBoard's event files there")
    add("--wandb", nargs="?", const="", metavar="PROJECT", help="log to Weights & Biases")
    add("--once", action="store_true", help="publish what is there now, and do not wait for more")
    add("--no-videos", action="store_true", help="leave out the videos, which need EGL")
    output.add_json(parser)
    arguments.add_checks(parser)


def publish(parsed: argparse.Namespace) -> output.Printout:
    if parsed.tensorboard is None and parsed.wandb is None:
        raise errors.Error("Say where to publish: --tensorboard DIR, --wandb, or both.")
    for extra in ("tensorboard", "wandb"):
        if getattr(parsed, extra) is not None:
            validation.require_extra(extra, f"--{extra}", extra)
    # Leave the GPU's memory to the trainer.
    os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    arguments.load_checks(parsed)
    from batchstudio.api.runs import Run

    source = Run(parsed.run)
    from batchstudio.api.publishing import Board, Follower, TensorBoard, WeightsAndBiases

    boards: list[Board] = []
    with contextlib.ExitStack() as closing, _sigterm_as_interrupt():
        if parsed.tensorboard is not None:
            boards.append(TensorBoard(pathlib.Path(parsed.tensorboard).expanduser()))
            closing.callback(boards[-1].close)
        if parsed.wandb is not None:
            boards.append(WeightsAndBiases(parsed.wandb or None, source.path))
            closing.callback(boards[-1].close)
        if source.reader.read().is_live and not parsed.once:
            print("Following the run until its trainer ends.", file=sys.stderr, flush=True)
        Follower(source, boards, with_videos=not parsed.no_videos).publish(follow=not parsed.once)
    index = source.reader.read()
    return output.Printout(
        {
            "run": str(source.path),
            "num_points": len(index.points),
            "num_clips": len(index.clips),
            "tensorboard": parsed.tensorboard and _absolute(parsed.tensorboard),
            "wandb": parsed.wandb,
        }
    )


def _add_output(parser: arguments.Parser, metavar: str, what: str, envs: str) -> None:
    """Adds `--out`, `--force`, `--envs` and `--json`. `what` and `envs` go into the help text."""
    parser.add_argument("--out", required=True, metavar=metavar, help=what)
    parser.add_argument("--force", action="store_true", help="replace it if it exists")
    parser.add_argument("--envs", type=arguments.envs, metavar="0,3,8:12", help=f"default: {envs}")
    output.add_json(parser, "what was written")


def _written(path: str, steps: range, envs: list[int] | None) -> output.Printout:
    """Describes a recording. `envs` is None if it has the whole batch."""
    rows = {"first_step": steps.start, "num_steps": len(steps), "env_ids": envs and sorted({*envs})}
    return output.Printout({"path": _absolute(path), **rows})


def _absolute(path: str) -> str:
    return str(pathlib.Path(path).expanduser().absolute())


@contextlib.contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """Treats SIGTERM as Ctrl-C, so that the output stays valid when a cluster ends the job."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)

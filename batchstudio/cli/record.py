"""`batchstudio record`."""

import argparse
import pathlib
import shlex
import sys

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.cli import arguments

SUMMARY = "Step a batch with no window, and write it to a recording."


def add_options(parser: arguments.Parser) -> None:
    parser.add_argument("--steps", type=int, required=True, metavar="N", help="writes rows 0 to N")
    arguments.add_output(parser, "RUN.zarr", "the folder to write", "all")
    arguments.add_simulation(parser)


def run(parsed: argparse.Namespace) -> None:
    path = pathlib.Path(parsed.out).expanduser()
    _check(parsed, path)
    from batchstudio.api import simulation
    from batchstudio.steppers.recipe import Recipe

    recipe = Recipe(**arguments.simulation(parsed))
    with arguments.sigterm_as_interrupt():
        simulation.record(recipe, path, parsed.steps, parsed.envs, force=parsed.force)
    errors.say(f"Done. To see it: batchstudio replay {shlex.quote(parsed.out)}", sys.stderr)


def _check(parsed: argparse.Namespace, path: pathlib.Path) -> None:
    """Refuses what needs no JAX to be refused."""
    validation.whole_number("--steps", parsed.steps, 0)
    arguments.check_simulation(parsed)
    validation.envs_to_record(parsed.envs, getattr(parsed, "num_envs", None))
    from batchstudio.history.recording import writer

    writer.check_name(path)
    # Several hosts write into one folder, and only JAX knows which this one is.
    if parsed.distributed is None:
        writer.check_target(path, parsed.force)

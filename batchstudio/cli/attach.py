"""`batchstudio attach`."""

import argparse
import contextlib
import os
import sys

from batchstudio import errors
from batchstudio.cli import arguments

SUMMARY = "Show a running trainer."

_TIMEOUT_SECONDS = 5.0


def add_options(parser: arguments.Parser) -> None:
    add = parser.add_argument
    add("name", nargs="?", metavar="[NAME]", help="or the path of a socket (default: the only one)")
    add("--model", metavar="FILE", help="in place of the trainer's, for another version of MuJoCo")
    arguments.add_window(parser)


def run(parsed: argparse.Namespace) -> None:
    # Leave the GPU's memory to the trainer. Contacts and branches are computed on the CPU.
    os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    window = arguments.window(parsed)
    from batchstudio.api import trainers
    from batchstudio.history.model import model_files
    from batchstudio.link.client import BusyError

    sockets = trainers.find(parsed.name)
    name = ", ".join(sockets)
    if len(sockets) > 1:
        errors.say(f"Joining the ranks {name}. To see only one, give its name.", sys.stderr)
    model = parsed.model and model_files.resolve(parsed.model)
    from batchstudio.api.source_factory import SourceFactory
    from batchstudio.viewer.hosts import launch

    window = launch.prepare(window)
    factory = None
    said_waiting = False
    while factory is None:
        with contextlib.suppress(BusyError):
            factory = SourceFactory(trainers.attach(sockets, model, _TIMEOUT_SECONDS))
        if factory is None and not said_waiting:
            said_waiting = True
            errors.say(f"Waiting for {name} to step. It may be compiling.", sys.stderr)
    launch.run(factory, window)

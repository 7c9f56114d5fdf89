"""The commands that open the window: `view`, `replay` and `attach`."""

import argparse
import contextlib
import os
import sys

from batchstudio import errors
from batchstudio.cli import arguments, explain

VIEW_SUMMARY = "Step a batch and show it."
REPLAY_SUMMARY = "Scrub a recording, a whole run, or someone's rollout."
ATTACH_SUMMARY = "Show a running trainer."

_ATTACH_TIMEOUT_SECONDS = 5.0


def add_view_options(parser: arguments.Parser) -> None:
    arguments.add_simulation(parser)
    arguments.add_window(parser)


def view(parsed: argparse.Namespace) -> None:
    arguments.check_simulation(parsed)
    window = arguments.window(parsed)
    from batchstudio.api.simulation import Simulation
    from batchstudio.api.source_factory import SourceFactory
    from batchstudio.base.recipe import Recipe
    from batchstudio.viewer import user_plugins
    from batchstudio.viewer.hosts import launch

    window = launch.prepare(window)
    options = arguments.simulation(parsed)
    # A plugin's scene replaces the default task, which then need not be compiled.
    defer_compile = "task" not in options and user_plugins.may_have_scene(window.plugins)
    source = Recipe(**options) if defer_compile else Simulation(**options)
    launch.run(SourceFactory(source), window)


def add_replay_options(parser: arguments.Parser) -> None:
    arguments.add_source(parser)
    parser.add_argument(
        "--ghost", metavar="B", help="a second recording or run, to lay over the first"
    )
    explain.add_against(parser)
    arguments.add_window(parser)


def replay(parsed: argparse.Namespace) -> None:
    window = arguments.window(parsed)
    source = arguments.run_or_source(parsed)
    ghost = None if parsed.ghost is None else arguments.run_or_source(parsed, parsed.ghost)
    from batchstudio.analysis.history import History

    if isinstance(source, History):
        source.store.origin.models.nominal  # noqa: B018  (raises before JAX is loaded)
    findings = explain.mismatches(parsed, source)
    from batchstudio.api.source_factory import SourceFactory
    from batchstudio.viewer.hosts import launch

    launch.run(SourceFactory(source, ghost, findings), launch.prepare(window))


def add_attach_options(parser: arguments.Parser) -> None:
    add = parser.add_argument
    add("name", nargs="?", metavar="[NAME]", help="or the path of a socket (default: the only one)")
    add("--model", metavar="FILE", help="in place of the trainer's, for another version of MuJoCo")
    arguments.add_window(parser)


def attach(parsed: argparse.Namespace) -> None:
    # Leave the GPU's memory to the trainer. Contacts and branches are computed on the CPU.
    os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    window = arguments.window(parsed)
    from batchstudio.api import sources, trainers
    from batchstudio.link import address
    from batchstudio.link.client import BusyError

    model = parsed.model and sources.model_of(parsed.model)
    sockets = trainers.wait_for(parsed.name, lambda text: errors.say(text, sys.stderr))
    from batchstudio.api.source_factory import SourceFactory
    from batchstudio.viewer.hosts import launch

    window = launch.prepare(window)
    factory = None
    job, said_waiting = parsed.name or address.without_rank(next(iter(sockets))), False
    while factory is None:
        # More of its ranks may have come meanwhile.
        sockets = trainers.find(job) or sockets
        with contextlib.suppress(BusyError):
            factory = SourceFactory(trainers.attach(sockets, model, _ATTACH_TIMEOUT_SECONDS))
        if factory is None and not said_waiting:
            said_waiting = True
            errors.say(f"Waiting for {job} to step. It may be compiling.", sys.stderr)
    if len(sockets) > 1:
        ranks = ", ".join(sockets)
        errors.say(f"Joining the ranks {ranks}. To see only one, give its name.", sys.stderr)
    launch.run(factory, window)

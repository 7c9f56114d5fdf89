"""`batchstudio view`."""

import argparse

from batchstudio.cli import arguments

SUMMARY = "Step a batch and show it."


def add_options(parser: arguments.Parser) -> None:
    arguments.add_simulation(parser)
    arguments.add_window(parser)


def run(parsed: argparse.Namespace) -> None:
    arguments.check_simulation(parsed)
    window = arguments.window(parsed)
    from batchstudio.api.simulation import Simulation
    from batchstudio.api.source_factory import SourceFactory
    from batchstudio.steppers.recipe import Recipe
    from batchstudio.viewer import user_plugins
    from batchstudio.viewer.hosts import launch

    window = launch.prepare(window)
    options = arguments.simulation(parsed)
    # A plugin's scene replaces the default task, which then need not be compiled.
    defer_compile = "task" not in options and user_plugins.may_have_scene(window.plugins)
    source = Recipe(**options) if defer_compile else Simulation(**options)
    launch.run(SourceFactory(source), window)

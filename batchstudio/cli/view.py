"""`batchstudio view`."""

import argparse
import dataclasses

from batchstudio.cli import arguments

SUMMARY = "Step a batch and show it."


def add_options(parser: arguments.Parser) -> None:
    arguments.add_simulation(parser)
    arguments.add_window(parser)


def run(parsed: argparse.Namespace) -> None:
    from batchstudio import api
    from batchstudio.viewer import hosts

    window = hosts.prepare(arguments.window(parsed))
    api.view(api.Simulation(**arguments.simulation(parsed)), **dataclasses.asdict(window))

"""`batchstudio envs`."""

import argparse
import textwrap

from batchstudio import errors
from batchstudio.cli import arguments

SUMMARY = "List the tasks on offer."


def add_options(parser: arguments.Parser) -> None:
    pass


def run(parsed: argparse.Namespace) -> None:
    from batchstudio.history.model import playground_internals
    from batchstudio.rl.tasks import task_loader

    print("Built in:")
    for name, task in task_loader.BUILT_IN.items():
        print(f"  {name:12}{task.summary}")
    suites = playground_internals.task_names()
    for suite, names in suites.items():
        needs = "" if suite == "dm_control_suite" else " (downloads meshes on first use)"
        print(f"\nPlayground, {suite}{needs}:")
        print(textwrap.indent(textwrap.fill("  ".join(names), 96), "  "))
    if not suites:
        print(f"\nFor MuJoCo Playground's tasks: {errors.install_command('playground')}")
    print(
        "\n--env also takes a model file (XML, URDF, MJZ, MJB), module:factory or file.py:factory."
    )

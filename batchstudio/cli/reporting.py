"""The commands that print a report: `compare` and `envs`."""

import argparse
import textwrap

from batchstudio import errors
from batchstudio.cli import arguments, output

COMPARE_SUMMARY = "Say how a second run, report, recording or log differs from the first."
ENVS_SUMMARY = "List the tasks on offer."


def add_compare_options(parser: arguments.Parser) -> None:
    add = parser.add_argument
    add("a", metavar="A", help="a run, a report, a recording, a trainer's name, a rollout or a log")
    add("b", metavar="B", help="the one to compare with it")
    arguments.add_reading(parser)
    arguments.add_checks(parser)
    output.add_json(parser)


def compare(parsed: argparse.Namespace) -> output.Printout:
    from batchstudio.api import comparing

    arguments.load_checks(parsed)
    a, b = (arguments.any_source(parsed, path) for path in (parsed.a, parsed.b))
    comparison = comparing.compare(a, b)  # pyright: ignore[reportCallIssue, reportArgumentType]
    return output.Printout(comparison.to_json(), str(comparison))


def envs(_: argparse.Namespace) -> output.Printout:
    from batchstudio.history.model import playground_internals
    from batchstudio.rl.tasks import task_loader

    built_in = {name: task.summary for name, task in task_loader.BUILT_IN.items()}
    suites = {suite: list(names) for suite, names in playground_internals.task_names().items()}
    lines = ["Built in:", *(f"  {name:12}{summary}" for name, summary in built_in.items())]
    for suite, names in suites.items():
        needs = "" if suite == "dm_control_suite" else " (downloads meshes on first use)"
        lines.append(f"\nPlayground, {suite}{needs}:")
        lines.append(textwrap.indent(textwrap.fill("  ".join(names), 96), "  "))
    if not suites:
        lines.append(f"\nFor MuJoCo Playground's tasks: {errors.install_command('playground')}")
    lines.append(
        "\n--env also takes a model file (XML, URDF, MJZ, MJB), module:factory or file.py:factory."
    )
    return output.Printout({"built_in": built_in, "playground": suites}, "\n".join(lines))

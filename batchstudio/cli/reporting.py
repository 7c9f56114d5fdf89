"""The commands that print a report: `info`, `compare` and `envs`."""

import argparse
import pathlib
import textwrap

from batchstudio import errors
from batchstudio.cli import arguments

INFO_SUMMARY = "Say what a recording, a run or a trainer holds."
COMPARE_SUMMARY = "Say how a second recording of the same envs differs from the first."
ENVS_SUMMARY = "List the tasks on offer."


def add_info_options(parser: arguments.Parser) -> None:
    arguments.add_source(parser)
    parser.add_argument("--json", action="store_true", help="print it as JSON")


def info(parsed: argparse.Namespace) -> None:
    from batchstudio.api.runs import Run
    from batchstudio.history import summary
    from batchstudio.history.runs import run_summary
    from batchstudio.history.schema import json_text

    source = arguments.run_or_source(parsed)
    if isinstance(source, Run):
        found, as_lines = run_summary.summary_of(source.reader.read()), run_summary.summary_lines
    else:
        source.store.check()
        found, as_lines = summary.of(source.store), summary.lines
        if source.trainer is not None:
            found["paused_by"] = source.trainer.paused_by
    if parsed.json:
        print(json_text.for_output(found))
        return
    for name, text in as_lines(found).items():
        wrapped = textwrap.wrap(text, 90, break_long_words=False, break_on_hyphens=False)
        errors.say(f"{name:10}" + ("\n" + " " * 10).join(wrapped))


def add_compare_options(parser: arguments.Parser) -> None:
    add = parser.add_argument
    add("a", metavar="A", help="a recording, a trainer's name, or a rollout")
    add("b", metavar="B", help="the one to compare with it")
    arguments.add_reading(parser)
    add("--json", action="store_true", help="print it as JSON")


def compare(parsed: argparse.Namespace) -> None:
    from batchstudio.analysis import compare as comparing
    from batchstudio.history.runs import run_index
    from batchstudio.history.schema import json_text

    for path in (parsed.a, parsed.b):
        if run_index.is_run(pathlib.Path(path).expanduser()):
            raise errors.Error(
                f"{path} is a run. Give one of its clips, whose files `batchstudio info --json` "
                "lists."
            )
    a, b = (arguments.source(parsed, path) for path in (parsed.a, parsed.b))
    comparison = comparing.compare(a, b)
    errors.say(json_text.for_output(comparison.to_json()) if parsed.json else comparison)


def envs(_: argparse.Namespace) -> None:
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

"""`batchstudio evaluate` and `branch`, which can both work inside the user's training command."""

import argparse
import dataclasses
import json
import os
import pathlib
import shlex
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from batchstudio import errors
from batchstudio.base import machine, validation
from batchstudio.cli import arguments, child, output
from batchstudio.trainers import launch

if TYPE_CHECKING:
    from batchstudio.evaluation.report import Evaluation
    from batchstudio.history.setup import TrainingSetup

EVALUATE_SUMMARY = "Measure how well a policy does, where it breaks, and what it relies on."
BRANCH_SUMMARY = "Run a recorded moment again in the trainer's own env, with any checkpoint."

_OF_BOTH_FORMS = "num_envs", "seed"
_NUM_ENVS = "default: 128 on a CPU, 64 for mjlab there, and 1024 on a GPU"
_EXAMPLE = "batchstudio evaluate --checkpoint model_500.pt -- train Mjlab-Velocity-Flat-Unitree-Go1"


def add_evaluate_options(parser: arguments.Parser) -> None:
    add = parser.add_argument
    add("run", nargs="?", metavar="[RUN]", help="a run; with no command, prints the one to use")
    add("--checkpoint", metavar="PATH", help="a .pt file, an Orbax folder, or a folder of them")
    add("--out", default="report", metavar="DIR", help="the report's folder (default: report)")
    add("--force", action="store_true", help="replace a report that is there")
    add(
        "--conditions",
        action="append",
        metavar="A,B",
        help="friction, mass, gain, high_gain, delay, noise, push (default: all), none, "
        "NAME=MILD:HARD, or a field such as 'dof_damping[knee]*=1:10'",
    )
    add("--seconds", type=float, default=5.0, help="for which each value is tried (default: 5)")
    output.add_json(parser, "the report")
    arguments.add_simulation(parser, but=("history", "obs", "devices"), num_envs=_NUM_ENVS)
    parser.add_optional_command()


def evaluate(parsed: argparse.Namespace) -> output.Printout:
    from batchstudio.evaluation import conditions, report

    conditions.parse(parsed.conditions)
    validation.positive("--seconds", parsed.seconds)
    if parsed.run is not None and not parsed.command:
        return _offer_to_evaluate(parsed)
    folder = pathlib.Path(parsed.out).expanduser()
    report.check_target(folder, parsed.force)
    found = (_evaluate_in_trainer if parsed.command else _evaluate_here)(parsed, folder)
    return output.Printout(found.to_json(), f"{found}\n\nThe page is {folder / report.PAGE}.")


def _evaluate_here(parsed: argparse.Namespace, folder: pathlib.Path) -> "Evaluation":
    if parsed.checkpoint is not None:
        if "task" not in parsed or parsed.checkpoint.endswith(".pt"):
            raise errors.Error(f"Give the command that trained it after --, as in: {_EXAMPLE}")
        if "policy" in parsed:
            raise errors.Error("Give --checkpoint or --policy, and not both.")
        parsed.policy = parsed.checkpoint
    machine.require_full_install("Without a training command after --, evaluate")
    arguments.check_simulation(parsed)
    from batchstudio.api import evaluating

    given = {name: getattr(parsed, name) for name in ("conditions", "seconds", "force")}
    return evaluating.evaluate(out=folder, **given, **arguments.simulation(parsed))


def _evaluate_in_trainer(parsed: argparse.Namespace, folder: pathlib.Path) -> "Evaluation":
    from batchstudio.evaluation.report import Evaluation

    given = arguments.simulation(parsed)
    if others := [key for key in given if key not in _OF_BOTH_FORMS and given[key] != {}]:
        flag = {"task": "env", "settings": "set"}.get(others[0], others[0].replace("_", "-"))
        raise errors.Error(
            f"The command after -- brings the task and its network. Leave out --{flag}, and give "
            "the weights as --checkpoint."
        )
    checkpoint = parsed.checkpoint or (parsed.run and _about_run(parsed.run)[1])
    if not checkpoint:
        raise errors.Error(f"Say which weights to evaluate, as in: {_EXAMPLE}")
    job = {"conditions": parsed.conditions, "seconds": parsed.seconds}
    _in_trainer("evaluate", parsed, checkpoint, job)
    from batchstudio.api import pages

    found = Evaluation(folder)
    pages.add_to_report(found)
    return found


def _about_run(path: str) -> tuple["TrainingSetup", str | None]:
    """Returns how a run was set up, and its newest checkpoint if it knows one."""
    from batchstudio.analysis import progress
    from batchstudio.api.runs import Run

    index = Run(path).reader.read()
    return index.setup, progress.checkpoint_before(index, sys.maxsize)


def _offer_to_evaluate(parsed: argparse.Namespace) -> output.Printout:
    """A run's command is only printed. A run may come from anyone, so it runs no code by itself."""
    setup, newest = _about_run(parsed.run)
    if not setup.command:
        raise errors.Error(
            f"The run {parsed.run} has not kept its command. Give it, as in: {_EXAMPLE}"
        )
    words = ["evaluate", "--checkpoint", parsed.checkpoint or newest or "CHECKPOINT"]
    words += [word for each in parsed.conditions or () for word in ("--conditions", each)]
    given = _changed(parsed, out="report", force=False, seconds=5.0, num_envs=None, seed=None)
    command = setup.offer([*words, *given])
    text = (
        f"To evaluate it, check this command, and run it where it was trained, in {setup.folder}:"
    )
    return output.Printout({"command": command, "folder": setup.folder}, f"{text}\n{command}")


def _changed(parsed: argparse.Namespace, **defaults: object) -> Iterator[str]:
    """Yields the words of those options that the user has set."""
    for name, default in defaults.items():
        if (value := getattr(parsed, name, default)) != default:
            yield f"--{name.replace('_', '-')}"
            yield from [] if value is True else [str(value)]


def add_branch_options(parser: arguments.Parser) -> None:
    add = parser.add_argument
    add("source", metavar="CLIP", help="a clip, a recording, or a run that has the env and step")
    add("--env", type=int, required=True, metavar="N", help="the env's index in the whole batch")
    add("--step", type=int, required=True, metavar="N", help="the step that becomes row 0")
    add("--out", default="branch.zip", metavar="FILE.zip", help="default: branch.zip")
    add("--force", action="store_true", help="replace it if it exists")
    add("--checkpoint", metavar="PATH", help="the weights that act (default: the recorded actions)")
    add("--num-envs", type=int, default=1, metavar="N", help="copies of the env (default: 1)")
    add("--noise", type=float, default=0.0, metavar="S", help="Gaussian, on each copy's qvel")
    add("--seed", type=int, default=0, metavar="S", help="default: 0")
    output.add_json(parser)
    parser.add_optional_command()


def branch(parsed: argparse.Namespace) -> output.Printout:
    from batchstudio.api import sending
    from batchstudio.evaluation.rerun import Moment, Rerun
    from batchstudio.history.recording import drafts

    validation.not_negative("--noise", parsed.noise)
    source = str(pathlib.Path(parsed.source).expanduser().absolute())
    rows = sending.rows_with(source, parsed.env, parsed.step)
    step = Moment.of(rows, parsed.env, parsed.step, bool(parsed.checkpoint)).step
    if not parsed.command:
        given = _changed(parsed, out="branch.zip", force=False, num_envs=1, noise=0.0, seed=0)
        offer = rows.setup.offer_to_branch(
            parsed.source, parsed.env, step, parsed.checkpoint, *given
        )
        raise errors.Error(f"Give the training command after --. For these rows, that is: {offer}")
    drafts.check_target(pathlib.Path(parsed.out).expanduser(), parsed.force)
    job = {"source": source, "env": parsed.env, "step": step, "noise": parsed.noise}
    result = Rerun(**_in_trainer("branch", parsed, parsed.checkpoint, job))
    data = {"path": os.path.abspath(os.path.expanduser(parsed.out)), **dataclasses.asdict(result)}
    seeing = f"To see it beside the original: batchstudio replay {shlex.quote(parsed.out)}"
    return output.Printout(data, f"{result}\n{seeing}")


def _in_trainer(
    name: str, parsed: argparse.Namespace, checkpoint: str | None, job: Mapping[str, Any]
) -> Any:
    """Starts the user's command, and returns the result of the job that it does for us."""
    if checkpoint and not os.path.exists(checkpoint := os.path.expanduser(checkpoint)):
        raise errors.Error(f"The checkpoint {checkpoint} does not exist. Check the path.")
    count = getattr(parsed, "num_envs", None)
    given = {
        "checkpoint": checkpoint and os.path.abspath(checkpoint),
        "num_envs": None if count is None else validation.whole_number("--num-envs", count, 1),
        "seed": validation.whole_number("--seed", getattr(parsed, "seed", 0), 0, 2**32 - 1),
        "out": os.path.abspath(os.path.expanduser(parsed.out)),
        "force": parsed.force,
    }
    # The script's own code before it trains still runs, and may start W&B.
    environment = os.environ | {"WANDB_MODE": "disabled"}
    with launch.new_report_file() as file, child.noting_signals() as signals:
        own = launch.Launch(
            parsed.command, name, {}, file, [*launch.entry_points()], job={**given, **job}
        )
        # The trainers print tables of their configs, which are not our result.
        with output.stdout_to_stderr():
            status = child.run(own.command, own.added_to(environment), signals, lambda: None)
        results, causes = own.reports(launch.RESULT_REPORT), own.reports(launch.ERROR_REPORT)
    if results:
        return json.loads(results[0])
    if signals:
        raise KeyboardInterrupt
    ending = f"failed with status {status}" if status else "ended"
    raise errors.Error(
        causes[0]
        if causes
        else f"The command {ending} before it came to train with mjlab and RSL-RL, or with Brax."
    )

"""`batchstudio run`."""

import argparse
import contextlib
import functools
import os
import pathlib
import sys
import tempfile

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.cli import arguments, child, explain
from batchstudio.trainers.launch import INCIDENT, WATCHED, Launch, entry_points, known_trainers

SUMMARY = "Run an unchanged mjlab or Brax training command, with a probe in it."

_EXAMPLE = "batchstudio run -- train Mjlab-Velocity-Flat-Unitree-Go1"


def add_options(parser: arguments.Parser) -> None:
    add = parser.add_argument
    add("--name", default="trainer", help="the name to give to `attach` (default: trainer)")
    add("--history", type=float, metavar="SECONDS", help="how much to keep (default: 5)")
    add("--log", metavar="DIR", help="keep the whole run there: curves, clips and incidents")
    add("--log-every", type=int, metavar="N", help="steps between two points (default: 2000)")
    add("--log-limit", type=_bytes, metavar="BYTES", help="such as 5e8 (default: 2 GiB)")
    add("--incidents", metavar="DIR", help="save the past of an env that turns unhealthy there")
    add("--when", metavar="CONDITION", help='a further cause of incidents, such as "reward < -1"')
    add("--no-obs", action="store_true", help="check the observations, but do not record them")
    arguments.add_checks(parser)
    parser.add_command("the training command")


def run(parsed: argparse.Namespace) -> None:
    if not parsed.command:
        raise errors.Error(f"Give a training command after --, as in: {_EXAMPLE}")
    # The imports below may add to it.
    environment = dict(os.environ)
    options = _probe_options(parsed)
    _check_name(parsed.name)
    if parsed.checks and parsed.log is None:
        raise errors.Error("--checks examines the run's log. Give --log a folder too.")
    arguments.load_checks(parsed)
    if parsed.log is not None:
        _make_run(pathlib.Path(str(options["log"])))
    with tempfile.TemporaryDirectory(prefix="batchstudio-run-") as folder:
        modules = list(entry_points())
        launch = Launch(parsed.command, parsed.name, options, f"{folder}/reports", modules)
        print_incidents = functools.partial(_print_incidents, launch, [])
        status = child.run(parsed.command, launch.added_to(environment), print_incidents)
        print_incidents()
        reports = launch.reports()
    if not reports:
        _say(
            "the command made no env that batchstudio knows, so nothing was recorded. "
            f"{known_trainers()} For another trainer, add a batchstudio.Probe to the script, or "
            "write a batchstudio.Adapter."
        )
    for report in reports:
        if report != WATCHED:
            _say(f"an env was not recorded. {report}")
    if parsed.checks:
        _print_findings(str(options["log"]))
    child.exit_like(status)


def _print_incidents(launch: Launch, printed: list[str]) -> None:
    """Prints the incidents that the command has reported since, and adds them to `printed`."""
    for text in launch.reports(INCIDENT)[len(printed) :]:
        printed.append(text)
        # The command goes on if the terminal has gone, and so must this process.
        with contextlib.suppress(OSError):
            _say(text)


def _print_findings(log: str) -> None:
    from batchstudio.api.runs import Run

    _say(f"the findings of {log}:")
    try:
        explain.print_findings(Run(log).explain(), sys.stderr)
    except errors.Error as error:
        # The exit status stays the command's.
        _say(f"the log cannot be examined. {error}")


def _probe_options(parsed: argparse.Namespace) -> dict[str, str | float]:
    """Returns the options for `Probe`. It checks them now, and not minutes into the command."""
    options: dict[str, str | float] = {}
    if parsed.no_obs:
        options["obs"] = False
    if parsed.history is not None:
        options["history"] = validation.not_negative("--history", parsed.history)
    if parsed.incidents is not None:
        folder = pathlib.Path(parsed.incidents).expanduser().absolute()
        if folder.exists() and not folder.is_dir():
            raise errors.Error(f"--incidents needs a folder, and {folder} is a file.")
        options["incidents"] = str(folder)
    options |= _log_options(parsed)
    if parsed.when is not None:
        if parsed.incidents is None and parsed.log is None:
            raise errors.Error(
                "--when says what is an incident. Give --incidents or --log a folder too."
            )
        from batchstudio.history import conditions

        conditions.parse(parsed.when, None, None)
        options["when"] = parsed.when
    return options


def _log_options(parsed: argparse.Namespace) -> dict[str, str | float]:
    """Returns the options of the log, after checking them."""
    given = {"log_every": parsed.log_every, "log_limit": parsed.log_limit}
    given = {name: value for name, value in given.items() if value is not None}
    if parsed.log is None:
        if given:
            raise errors.Error(
                "--log-every and --log-limit are for a log. Give --log a folder too."
            )
        return {}
    from batchstudio.probe.settings import ProbeOptions

    path = pathlib.Path(parsed.log).expanduser().absolute()
    ProbeOptions(parsed.name, log=path, **given)
    return {"log": str(path), **given}


def _make_run(path: pathlib.Path) -> None:
    """Makes the run's folder now, so that `publish` can follow it while the trainer starts."""
    from batchstudio.history import run_folder

    try:
        run_folder.create(path)
    except OSError as error:
        raise errors.Error(f"Cannot write the log {path}: {error.strerror}.") from error


def _bytes(text: str) -> int:
    try:
        return round(float(text))
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"{text!r} is no number of bytes, such as 5e8") from None


def _check_name(name: str) -> None:
    from batchstudio.link import address

    address.file_name(name)


def _say(text: str) -> None:
    errors.say(f"batchstudio: {text}", sys.stderr)

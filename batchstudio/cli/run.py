"""`batchstudio run`."""

import argparse
import contextlib
import errno
import functools
import os
import pathlib
import shlex
import sys
import threading

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.cli import arguments, child, explain
from batchstudio.trainers.launch import (
    INCIDENT_REPORT,
    LOG_REPORT,
    WATCHED,
    Launch,
    entry_points,
    known_trainers,
    new_report_file,
)

SUMMARY = "Run an unchanged mjlab or Brax training command, with a probe in it."

_EXAMPLE = "batchstudio run -- train Mjlab-Velocity-Flat-Unitree-Go1"
_DISK_PATIENCE_SECONDS = 3.0
# These may pass, and the probe tries again.
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


def add_options(parser: arguments.Parser) -> None:
    add = parser.add_argument
    add("--name", default="trainer", help="the name to give to `attach` (default: trainer)")
    add("--history", type=float, metavar="SECONDS", help="how much to keep (default: up to 5)")
    add("--log", metavar="DIR", help="keep or resume the run there (default: batchstudio-runs/)")
    add("--no-log", action="store_true", help="keep no curves, clips and incidents")
    add("--log-every", type=int, metavar="N", help="steps between two points (default: 2000)")
    add("--log-limit", type=_bytes, metavar="BYTES", help="such as 5e8 (default: 2 GiB)")
    add("--incidents", metavar="DIR", help="save the past of an env that turns unhealthy there")
    add("--when", metavar="CONDITION", help='a further cause of incidents, such as "reward < -1"')
    add("--no-obs", action="store_true", help="check the observations, but do not record them")
    add("--images", action="store_true", help="record the images of cameras too")
    arguments.add_checks(parser)
    parser.add_command("the training command")


def run(parsed: argparse.Namespace) -> None:
    if not parsed.command:
        raise errors.Error(f"Give a training command after --, as in: {_EXAMPLE}")
    # The imports below may add to it.
    environment = dict(os.environ)
    options = _probe_options(parsed)
    _check_name(parsed.name)
    arguments.load_checks(parsed)
    _prepare_folders(options.get("log") if parsed.log else None, options.get("incidents"))
    from batchstudio.probe.settings import this_rank

    with new_report_file() as report_file:
        launch = Launch(
            parsed.command,
            parsed.name,
            options,
            report_file,
            modules=list(entry_points()),
            has_default_log=not parsed.log,
            has_rank=this_rank().total > 1,
        )
        print_incidents = functools.partial(_print_incidents, launch, [])
        status = child.run(parsed.command, launch.added_to(environment), print_incidents)
        print_incidents()
        reports, logs = launch.reports(), launch.reports(LOG_REPORT)
    if not reports:
        _say(
            "the command made no env that batchstudio knows, so nothing was recorded. "
            f"{known_trainers()} For another trainer, add a batchstudio.Probe to the script, or "
            "write a batchstudio.Adapter."
        )
    for report in reports:
        if report != WATCHED:
            _say(f"an env was not recorded. {report}")
    for log in logs:
        _say(f"to see the run: batchstudio replay {shlex.quote(log)}")
    if parsed.checks:
        # A script's own probe may have written to the folder of --log.
        named = [str(options["log"])] if parsed.log else []
        for log in logs or named:
            _print_findings(log)
    child.exit_like(status)


def _print_incidents(launch: Launch, printed: list[str]) -> None:
    """Prints the incidents that the command has reported since, and adds them to `printed`."""
    for text in launch.reports(INCIDENT_REPORT)[len(printed) :]:
        printed.append(text)
        _say(text)


def _print_findings(log: str) -> None:
    from batchstudio.api.runs import Run

    _say(f"the findings of {log}:")
    try:
        run = Run(log)
        explain.print_report(run, run.explain(), sys.stderr)
    except errors.Error as error:
        # The exit status stays the command's.
        _say(f"the log cannot be examined. {error}")


def _probe_options(parsed: argparse.Namespace) -> dict[str, str | float]:
    """Returns the options for `Probe`. It checks them now, and not minutes into the command."""
    options: dict[str, str | float] = {}
    if parsed.no_obs:
        options["obs"] = False
    if parsed.images:
        options["images"] = True
    if parsed.history is not None:
        options["history"] = validation.not_negative("--history", parsed.history)
    if parsed.incidents is not None:
        options["incidents"] = str(pathlib.Path(parsed.incidents).expanduser().absolute())
    options |= _log_options(parsed)
    if parsed.when is not None:
        if parsed.incidents is None and parsed.no_log:
            raise errors.Error(
                "--when says what is an incident. Give --incidents a folder, or leave out --no-log."
            )
        from batchstudio.history import conditions

        conditions.parse(parsed.when, None, None)
        options["when"] = parsed.when
    return options


def _log_options(parsed: argparse.Namespace) -> dict[str, str | float]:
    """Returns the options of the log, after checking them."""
    given = {"log_every": parsed.log_every, "log_limit": parsed.log_limit}
    given = {name: value for name, value in given.items() if value is not None}
    if parsed.no_log:
        if given or parsed.log or parsed.checks:
            raise errors.Error(
                "--log, --log-every, --log-limit and --checks need a log. Leave out --no-log."
            )
        return {}
    from batchstudio.probe.settings import ProbeOptions, absolute
    from batchstudio.trainers import default_log

    path = absolute(parsed.log) if parsed.log else default_log.new_path()
    ProbeOptions(parsed.name, log=path, **given)
    return {"log": str(path), **given}


def _prepare_folders(log: object, incidents: object) -> None:
    """Checks the folders that the user has named, unless their disk is full or hangs.

    The log's is made now, so that `publish` can follow it while the trainer starts.
    """
    from batchstudio.history.runs import run_folder

    refusals: list[errors.Error] = []

    def prepare() -> None:
        try:
            if isinstance(incidents, str) and os.path.isfile(incidents):
                raise errors.Error(f"--incidents needs a folder, and {incidents} is a file.")
            if isinstance(log, str):
                run_folder.check_target(pathlib.Path(log))
                run_folder.create(pathlib.Path(log))
        except errors.Error as error:
            refusals.append(error)
        except OSError as error:
            if error.errno not in _DISK_FAULTS:
                refusals.append(errors.Error(f"Cannot write the log {log}: {error.strerror}."))

    thread = threading.Thread(target=prepare, daemon=True)
    thread.start()
    thread.join(_DISK_PATIENCE_SECONDS)
    if refusals:
        raise refusals[0]


def _bytes(text: str) -> int:
    try:
        return round(float(text))
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"{text!r} is no number of bytes, such as 5e8") from None


def _check_name(name: str) -> None:
    from batchstudio.link import address

    address.file_name(name)


def _say(text: str) -> None:
    # The command goes on if the terminal has gone or its file is full, and so must this process.
    with contextlib.suppress(OSError):
        errors.say(f"batchstudio: {text}", sys.stderr)

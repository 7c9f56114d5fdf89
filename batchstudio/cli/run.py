"""`batchstudio run`."""

import argparse
import contextlib
import errno
import json
import os
import pathlib
import shlex
import sys
import threading
from collections.abc import Mapping

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.cli import arguments, child, output, run_record
from batchstudio.cli.live_findings import LiveFindings, Outcome
from batchstudio.trainers.launch import (
    FAILURE_REPORT,
    INCIDENT_REPORT,
    LOG_REPORT,
    PROBE_REPORT,
    WATCHED,
    Launch,
    ProbeReport,
    entry_points,
    known_trainers,
    new_report_file,
)

SUMMARY = "Run an unchanged training command, and say what is wrong with it."

_EXAMPLE = "batchstudio run -- train Mjlab-Velocity-Flat-Unitree-Go1"
_DISK_PATIENCE_SECONDS = 3.0
# The wait for the last examination. After a signal, a container is killed within 10 seconds.
_SUMMARY_SECONDS, _SUMMARY_SECONDS_AFTER_SIGNAL = 30.0, 8.0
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
    add("--record", metavar="FILE", help="record a deployment script there, as .zarr or .zip")
    add("--force", action="store_true", help="replace the file of --record if it exists")
    arguments.add_checks(parser)
    output.add_json(parser, "the summary")
    parser.add_command("the training command, or with --record the script's")


def run(parsed: argparse.Namespace) -> None:
    if parsed.record is not None:
        run_record.run(parsed, _say)
    if parsed.force:
        raise errors.Error("--force replaces the file of --record. Give that, or leave it out.")
    if not parsed.command:
        raise errors.Error(f"Give a training command after --, as in: {_EXAMPLE}")
    # The imports below may add to it.
    environment = dict(os.environ)
    options = _probe_options(parsed)
    _check_name(parsed.name)
    diverted = output.stdout_to_stderr if parsed.json else contextlib.nullcontext
    with diverted():
        arguments.load_checks(parsed)
    _prepare_folders(options.get("log") if parsed.log else None, options.get("incidents"))
    from batchstudio.probe.settings import this_rank

    with new_report_file() as report_file, child.noting_signals() as signals:
        launch = Launch(
            parsed.command,
            parsed.name,
            options,
            report_file,
            modules=list(entry_points()),
            has_default_log=not parsed.log,
            has_rank=this_rank().total > 1,
        )
        live = LiveFindings(parsed.checks, environment, _say_apart)
        with contextlib.closing(live), diverted():
            status = _follow(launch, environment, signals, live)
        _print_summary(launch, live, status, parsed.json)
    child.exit_like(status)


def _follow(
    launch: Launch, environment: Mapping[str, str], signals: list[int], live: LiveFindings
) -> int:
    """Runs the command, prints its incidents and findings, and returns its status."""
    incidents: list[str] = []

    def print_incidents() -> None:
        for text in launch.reports(INCIDENT_REPORT)[len(incidents) :]:
            incidents.append(text)
            _say_apart(text)

    def poll() -> None:
        print_incidents()
        live.poll(launch.reports(PROBE_REPORT))

    status = child.run(launch.command, launch.added_to(environment), signals, poll)
    print_incidents()
    count = len(signals)
    seconds = _SUMMARY_SECONDS_AFTER_SIGNAL if count else _SUMMARY_SECONDS
    live.finish(launch.reports(PROBE_REPORT), seconds, lambda: len(signals) > count)
    return status


def _print_summary(launch: Launch, live: LiveFindings, status: int, as_json: bool) -> None:
    """Of several ranks that have a `run` each, all but the first print only their own problems."""
    probes = [ProbeReport(*json.loads(each)) for each in launch.reports(PROBE_REPORT)]
    known = {each.log or each.name: Outcome(each.name, each.log) for each in probes}
    results = list((known | live.outcomes).values())
    # An env that never stepped, as one that is made only to be looked at, needs no summary.
    results = [each for each in results if each.steps and each.steps[1] >= 0] or results[:1]
    for each in results:
        lines = [each.heading, each.text, _shortfall(each, live.problem)]
        _say_apart("\n".join([f"summary of {each.log or each.trainer}", *filter(None, lines)]))
    problems = _problems(launch)
    for text in problems:
        _say(text)
    logs = [*launch.reports(LOG_REPORT), *(each.log for each in results if each.log)]
    for log in map(shlex.quote, dict.fromkeys(logs if probes else ())):
        _say(f"to see the run: batchstudio replay {log}")
    if as_json:
        first, *others = (
            {
                "log": each.log,
                "progress": each.progress,
                "findings": each.steps and each.findings,
                "shortfall": _shortfall(each, live.problem) or None,
            }
            for each in results or [Outcome("", next(iter(logs), None))]
        )
        data = {"status": status, **first, "others": others, "problems": problems}
        # The exit status stays the command's, even if nobody reads this.
        with contextlib.suppress(OSError):
            output.Printout(data | {"incidents": launch.reports(INCIDENT_REPORT)}).show(True)


def _shortfall(outcome: Outcome, problem: str) -> str:
    """Returns sentences that say which steps were not examined and why, or "" if all were."""
    if not outcome.trainer:
        return "Nothing was examined."
    if outcome.log and outcome.steps and not (problem or outcome.error):
        return ""
    why = "With no log, a trainer can be examined only while it runs."
    if problem or outcome.error:
        why = f"The last examination did not finish. {outcome.error or problem}"
    what = f"Nothing after step {outcome.steps[1]:,}" if outcome.steps else "Nothing"
    fix = f" To do it now: batchstudio explain {shlex.quote(outcome.log)}" if outcome.log else ""
    return f"{what} was examined. {why}{fix}"


def _problems(launch: Launch) -> list[str]:
    """Returns what has kept an env, or a part of one, from being recorded."""
    if not (reports := launch.reports()):
        return [
            "the command made no env that batchstudio knows, so nothing was recorded. "
            f"{known_trainers()} For a single env of Gymnasium, or one that is named as if for "
            "evaluation, add batchstudio.watch(env) to the script. For another trainer, add a "
            "batchstudio.Probe, or write a batchstudio.Adapter. For a deployment script, give "
            "--record FILE."
        ]
    failures = sorted(map(json.loads, launch.reports(FAILURE_REPORT)))
    return [
        *(f"an env was not recorded. {each}" for each in reports if each != WATCHED),
        *{
            job: f"the probe failed at least {count:,} times to {job}. {cause}"
            for job, count, cause in failures
        }.values(),
    ]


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
        if given or parsed.log:
            raise errors.Error("--log, --log-every and --log-limit need a log. Leave out --no-log.")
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


def _say(text: str, before: str = "") -> None:
    # The command goes on if the terminal has gone or its file is full, and so must this process.
    with contextlib.suppress(OSError):
        # One write keeps the command's own output out of the line.
        sys.stderr.write(errors.printable(f"{before}batchstudio: {text}\n"))
        sys.stderr.flush()


def _say_apart(text: str) -> None:
    """Begins a new line first, since the command may have left one open, as a progress bar does."""
    _say(text, before="\n")

"""`batchstudio run --record`, which records a deployment script."""

import argparse
import contextlib
import os
import pathlib
import shlex
import tempfile
from collections.abc import Callable
from typing import Any, NoReturn

from batchstudio import errors
from batchstudio.cli import child, output
from batchstudio.trainers import launch

EXAMPLE = "batchstudio run --record deploy.zarr -- python deploy.py"

_FOR_TRAINING = (
    *("history", "log", "log_every", "log_limit"),
    *("incidents", "when", "no_obs", "images", "checks"),
)


def run(parsed: argparse.Namespace, say: Callable[[str], None]) -> NoReturn:
    """Runs the script, writes its rows once it has ended, and ends as it did."""
    if not parsed.command:
        raise errors.Error(f"Give the script's command after --, as in: {EXAMPLE}")
    for name in _FOR_TRAINING:
        if (value := getattr(parsed, name)) is not False and value not in (None, [], ()):
            option = name.replace("_", "-")
            raise errors.Error(f"--{option} is for training, and not for --record. Leave it out.")
    # The import below may add to it.
    environment = dict(os.environ)
    from batchstudio.history.recording import drafts

    path = pathlib.Path(parsed.record).expanduser()
    drafts.check_target(path, parsed.force)
    with (
        launch.new_report_file() as report_file,
        child.noting_signals() as signals,
        tempfile.TemporaryDirectory(prefix="batchstudio-", ignore_cleanup_errors=True) as folder,
    ):
        modules = list(launch.entry_points(launch.DEPLOYMENTS))
        given = launch.Launch(parsed.command, "script", {}, report_file, modules, journals=folder)
        with output.stdout_to_stderr() if parsed.json else contextlib.nullcontext():
            status = child.run(given.command, given.added_to(environment), signals, lambda: None)
        result = _save(pathlib.Path(folder), path, parsed.force, given.reports(), say)
    if parsed.json:
        # The exit status stays the command's, even if nobody reads this.
        with contextlib.suppress(OSError):
            output.Printout({"status": status, **result}).show(True)
    child.exit_like(status)


def _save(
    folder: pathlib.Path,
    path: pathlib.Path,
    force: bool,
    failures: list[str],
    say: Callable[[str], None],
) -> dict[str, Any]:
    """Writes the recording, says what has come of it, and returns the same for the JSON."""
    from batchstudio.trainers.deployment import rows

    try:
        saved = rows.save(folder, path, force)
    except errors.Error as error:
        problem = f"nothing was recorded. {failures[0] if failures else error}"
        say(problem)
        return {"path": None, "rows": 0, "problems": [problem]}
    problems = [f"the recording may end before the script did. {each}" for each in failures[:1]]
    if saved.others:
        problems.append(f"the calls of {' and '.join(saved.others)} were left out.")
    calls = "1 call" if saved.rows == 1 else f"{saved.rows:,} calls"
    say(f"recorded {calls} of {saved.policy}, at {1 / saved.dt:.4g} Hz, in {path}")
    for each in problems:
        say(each)
    command = f"batchstudio explain {shlex.quote(str(path))} --against RUN"
    say(f"to hold it against training: {command}")
    return {"path": os.path.abspath(path), "rows": saved.rows, "problems": problems}

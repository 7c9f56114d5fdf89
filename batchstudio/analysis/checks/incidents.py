"""Lists a run's incidents that have no fault to show, such as those of the probe's `when=`."""

from collections.abc import Iterator

from batchstudio.analysis.checks.dropped import dropped
from batchstudio.analysis.checks.not_finite import not_finite
from batchstudio.analysis.checks.registry import WARNING, Finding, LoggedRun, check, readable
from batchstudio.history.runs.run_folder import INCIDENT


@check(of="run", order=4)
def incident(run: LoggedRun) -> Iterator[Finding]:
    for clip in (each for each in run.clips if each.files.why == INCIDENT):
        history = next(readable([clip]), None)
        if history is not None and not (not_finite(history, None) or any(dropped(history, None))):
            env, step = clip.files.envs[0], clip.files.step
            channel = "incident" if "incident" in history.channels else None
            what = "met the probe's condition" if channel else "had an incident"
            text = f"Env {env} {what} at step {step:,}."
            yield Finding("incident", WARNING, text, env, step, channel)

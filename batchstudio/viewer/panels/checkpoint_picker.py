"""The part of the Batch panel that chooses a checkpoint."""

import pathlib

from batchstudio.viewer.events import CheckpointEvent, CheckpointsSnapshot, CompareEvent
from batchstudio.viewer.ui.widgets import Widgets


def draw(ui: Widgets, state: CheckpointsSnapshot) -> CheckpointEvent | CompareEvent | None:
    """Draws the picker, and returns the event for what the user has just chosen, if anything."""
    ui.heading("Policy")
    newest_first = state.offered[::-1]
    picked = ui.choice("checkpoint", _name(state.current), list(map(_name, newest_first)), 12.5)
    ui.tip(str(state.current))
    following = ui.checkbox("newest", "Follow the newest", state.following)
    others = [path for path in newest_first if path != state.current]
    if others:
        second = ui.choice("second", "Compare with...", list(map(_name, others)), 12.5)
        ui.tip("Runs the batch from its start with both, and draws the second as a ghost")
        if second is not None:
            return CompareEvent(others[second])
    ui.error(state.problem)
    if picked is not None:
        return CheckpointEvent(newest_first[picked])
    if following != state.following:
        return CheckpointEvent(None if following else state.current)
    return None


def _name(path: pathlib.Path) -> str:
    return f"after {int(path.name):,} steps" if path.name.isdecimal() else path.name

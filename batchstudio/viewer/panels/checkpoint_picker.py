"""The part of the Batch panel that chooses a checkpoint."""

import pathlib

from batchstudio.viewer.events import CheckpointEvent, CheckpointsSnapshot
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Widgets


def draw(ui: Widgets, state: CheckpointsSnapshot) -> CheckpointEvent | None:
    """Draws the picker, and returns the event for what the user has just chosen, if anything."""
    ui.heading("Policy")
    newest_first = state.offered[::-1]
    picked = ui.choice("checkpoint", _name(state.current), list(map(_name, newest_first)), 12.5)
    ui.tip(str(state.current))
    following = ui.checkbox("newest", "Follow the newest", state.following)
    if state.problem:
        ui.text(state.problem, widgets.DANGER, wrap=True)
    if picked is not None:
        return CheckpointEvent(newest_first[picked])
    if following != state.following:
        return CheckpointEvent(None if following else state.current)
    return None


def _name(path: pathlib.Path) -> str:
    return f"after {int(path.name):,} steps" if path.name.isdecimal() else path.name

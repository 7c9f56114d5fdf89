"""The banner at the top of the Batch panel while a branch is shown."""

from batchstudio.history.history import Hit
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets


class BranchBanner:
    """Shows which env and step a branch started from, and how many of its copies have failed.

    Attributes:
        query: Finds the failures of the copies.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self.query: BackgroundQuery[list[Hit]] = BackgroundQuery(rest=0.3)

    def draw(self, ui: Widgets) -> None:
        controls, store = self._controls, self._controls.store
        parent = store.origin.parent
        if parent is None:
            return
        ui.text(f"Branch of env {parent.env}, step {parent.first_step:,}", widgets.ACCENT)
        copy_failures = self.query.poll(
            None, controls.history.failures, (store.revision, store.steps)
        )
        if copy_failures is not None:
            seconds = (len(store.steps) - 1) * store.origin.dt
            colour = widgets.WARNING if copy_failures else None
            # With no task to end an episode, a fall goes unnoticed.
            verb = "diverged" if parent.replayed_steps else "failed"
            ui.text(
                f"{len(copy_failures):,} of {controls.num_envs:,} {verb} in {seconds:.1f} s.",
                colour,
            )
            survived = parent.seconds_to_failure()
            outcome = "did not fail" if survived is None else f"failed after {survived:.1f} s"
            ui.text(f"The original, drawn as a ghost, {outcome}.", widgets.MUTED, wrap=True)
        if parent.note:
            ui.text(parent.note.partition(" To run")[0], widgets.MUTED, wrap=True)
        if controls.report.can_go_back and ui.button(f"{widgets.PREVIOUS} Back to the original"):
            controls.go_back()
        ui.imgui.Separator()

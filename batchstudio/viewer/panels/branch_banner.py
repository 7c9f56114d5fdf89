"""The head of the Batch panel while a branch is on show."""

from batchstudio.history.history import History, Hit
from batchstudio.viewer.background_query import BackgroundQuery
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets


class BranchBanner:
    """Says what a branch is of, and how it has fared.

    Attributes:
        query: Its result is the copies' failures, and the original's.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self.query: BackgroundQuery[tuple[list[Hit], list[Hit]]] = BackgroundQuery(rest=0.3)

    def draw(self, ui: Widgets) -> None:
        controls, store = self._controls, self._controls.store
        if (parent := store.origin.parent) is None:
            return
        first = parent.rows.steps[0]
        ui.text(f"Branch of env {parent.rows.env_ids[0]}, step {first:,}", widgets.ACCENT)
        found = self.query.poll(
            None,
            lambda: (controls.history.failures(), History(parent.rows).failures()),
            (store.revision, store.steps),
        )
        if found is not None:
            seconds = (len(store.steps) - 1) * store.origin.dt
            colour = widgets.WARNING if found[0] else None
            # With no task to end an episode, a fall goes unnoticed.
            fate = "diverged" if parent.replayed else "failed"
            ui.text(
                f"{len(found[0]):,} of {controls.num_envs:,} {fate} in {seconds:.1f} s.", colour
            )
            then = [
                f"failed after {(hit.step - first) * parent.rows.origin.dt:.1f} s"
                for hit in found[1]
            ]
            ui.text(
                f"The original, drawn as a ghost, {[*then, 'did not fail'][0]}.",
                widgets.MUTED,
                wrap=True,
            )
        if parent.note:
            ui.text(parent.note.partition(" To run")[0], widgets.MUTED, wrap=True)
        if controls.report.can_go_back and ui.button(f"{widgets.PREVIOUS} Back to the original"):
            controls.go_back()
        ui.imgui.Separator()

"""The Debug panel: breakpoints, causes, branches and the cross-check."""

from batchstudio.analysis.cross_check import CrossCheck, cross_check
from batchstudio.link.clips import ClipStore
from batchstudio.viewer.background_query import BackgroundQuery
from batchstudio.viewer.panels.branch_form import BranchForm
from batchstudio.viewer.panels.causes_view import Causes
from batchstudio.viewer.panels.chart import COLOURS, Chart, Curves, Series
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets


class DebugPanel:
    """Each part is offered where the source allows it.

    Attributes:
        checking: Its result is the last cross-check, of which env, and its curves.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self.causes, self.form = Causes(controls), BranchForm(controls)
        self.checking: BackgroundQuery[tuple[CrossCheck, int, Curves]] = BackgroundQuery()
        self._chart, self._scrolls = Chart(), False

    def cross_check(self) -> None:
        history, env, step = (
            self._controls.history,
            self._controls.selected_env,
            self._controls.report.step,
        )

        def job() -> tuple[CrossCheck, int, Curves]:
            found = cross_check(history, env, step)
            series = (
                Series("gap", found.gap[1:], COLOURS[0]),
                Series("gap in one step", found.step_gap[1:], COLOURS[1]),
            )
            return found, env, Curves(found.steps[1:], series, logarithmic=True)

        self.checking.result, self._scrolls = None, True
        self.checking.start(job)

    def draw(self, ui: Widgets) -> None:
        controls, store = self._controls, self._controls.store
        if controls.steppable or isinstance(store, ClipStore):
            controls.breakpoints.draw(ui)
        if store.origin.models.fields and store.origin.parent is None:
            self.causes.draw(ui)
        self.form.draw(ui, self.causes.found)
        tip = "Repeats the selected env's inputs from the cursor, in double precision"
        if ui.button("Cross-check in C MuJoCo", tip, enabled=not self.checking.busy):
            self.cross_check()
        done = not self.checking.busy
        if self.checking.problem:
            ui.text(self.checking.problem, widgets.DANGER, wrap=True)
        elif self.checking.result:
            self._checked(ui, *self.checking.result)
        if self._scrolls and done:
            self._scrolls = False
            ui.imgui.SetScrollHereY(1.0)

    def close(self) -> None:
        self.causes.query.close()
        self.checking.close()

    def _checked(self, ui: Widgets, found: CrossCheck, env: int, curves: Curves) -> None:
        ui.text(f"Env {env}. {found.verdict}", wrap=True)
        if (
            step := self._chart.draw(ui, "gaps", curves, self._controls.report.step, 6)
        ) is not None:
            self._controls.seek(step)
        for index, each in enumerate(curves.series):
            if index:
                ui.same_line()
            ui.text(each.name, each.colour)

"""The Debug panel: breakpoints, causes, branches and the cross-check."""

from batchstudio.analysis.cross_check.comparison import CrossCheck, cross_check
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.panels.branch_form import BranchForm
from batchstudio.viewer.panels.causes_view import Causes
from batchstudio.viewer.panels.chart import COLOURS, Chart, Curves, Series
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets


class DebugPanel:
    """The Debug panel. It shows only the parts that the source of the rows supports.

    Attributes:
        checking: Runs the cross-check. Its result is the check, the env, and the curves to plot.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self.causes = Causes(controls)
        self.form = BranchForm(controls)
        self.checking: BackgroundQuery[tuple[CrossCheck, int, Curves]] = BackgroundQuery()
        self._chart = Chart()
        self._should_scroll = False

    def cross_check(self) -> None:
        """Starts a cross-check of the selected env from the cursor, in the background."""
        history = self._controls.history
        env = self._controls.selected_env
        step = self._controls.report.step

        def job() -> tuple[CrossCheck, int, Curves]:
            found = cross_check(history, env, step)
            series = (
                Series("gap", found.gap[1:], COLOURS[0]),
                Series("gap in one step", found.step_gap[1:], COLOURS[1]),
            )
            return found, env, Curves(found.steps[1:], series, logarithmic=True)

        self.checking.result = None
        self._should_scroll = True
        self.checking.start(job)

    def draw(self, ui: Widgets) -> None:
        controls, store = self._controls, self._controls.store
        if controls.steppable or controls.trainer is not None:
            controls.breakpoints.draw(ui)
        if controls.num_envs > 1 and store.origin.parent is None:
            self.causes.draw(ui)
        self.form.draw(ui, self.causes.in_model)
        tip = "Repeats the selected env's inputs from the cursor, in double precision"
        if ui.button("Cross-check in C MuJoCo", tip, enabled=not self.checking.busy):
            self.cross_check()
        done = not self.checking.busy
        if self.checking.problem:
            ui.text(self.checking.problem, widgets.DANGER, wrap=True)
        elif self.checking.result:
            self._draw_cross_check(ui, *self.checking.result)
        if self._should_scroll and done:
            self._should_scroll = False
            ui.imgui.SetScrollHereY(1.0)

    def close(self) -> None:
        self.causes.query.close()
        self.checking.close()

    def _draw_cross_check(self, ui: Widgets, found: CrossCheck, env: int, curves: Curves) -> None:
        ui.text(f"Env {env}. {found.verdict}", wrap=True)
        step = self._chart.draw(ui, "gaps", curves, self._controls.report.step, 6)
        if step is not None:
            self._controls.seek(step)
        for index, each in enumerate(curves.series):
            if index:
                ui.same_line()
            ui.text(each.name, each.colour)

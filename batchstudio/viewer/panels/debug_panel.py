"""The Debug panel: breakpoints, causes, branches and the cross-check."""

from batchstudio.analysis.cross_check.comparison import CrossCheck, cross_check
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.panels.branch_form import BranchForm
from batchstudio.viewer.panels.causes_view import Causes
from batchstudio.viewer.panels.chart import COLOURS, Chart, Curves, Series
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets
from batchstudio.viewer.ui.workspace import Checked


class DebugPanel:
    """The Debug panel. It shows only the parts that the source of the rows supports.

    Attributes:
        checking: Runs the cross-check.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self.causes = Causes(controls)
        self.form = BranchForm(controls)
        self.checking: BackgroundQuery[None] = BackgroundQuery()
        self._chart = Chart(controls.store.origin.dt)
        self._plotted: tuple[CrossCheck, Curves] | None = None
        self._asked_about: tuple[int, int] | None = None
        self._should_scroll = False

    @property
    def checked(self) -> CrossCheck | None:
        """The last cross-check, if it is of the selected env and its rows have not changed."""
        controls = self._controls
        last = controls.workspace.cross_checks.get(controls.store)
        about = controls.selected_env, controls.store.revision
        return last.found if last and (last.env, last.revision) == about else None

    def cross_check(self) -> None:
        """Starts a cross-check of the selected env from the cursor, in the background."""
        controls, store = self._controls, self._controls.store
        env, step, revision = controls.selected_env, controls.report.step, store.revision
        # Newer rows would take the place of these.
        controls.seek(step)

        def job() -> None:
            found = cross_check(controls.history, env, step)
            controls.workspace.cross_checks[store] = Checked(found, env, revision)

        controls.workspace.cross_checks.pop(store, None)
        self._should_scroll, self._asked_about = True, (env, revision)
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
        if self._asked_about == (controls.selected_env, store.revision):
            ui.error(self.checking.problem)
        if (found := self.checked) is not None:
            self._draw_cross_check(ui, found)
        if self._should_scroll and done:
            self._should_scroll = False
            ui.imgui.SetScrollHereY(1.0)

    def close(self) -> None:
        self.causes.query.close()
        self.checking.close()

    def _draw_cross_check(self, ui: Widgets, found: CrossCheck) -> None:
        if self._plotted is None or self._plotted[0] is not found:
            series = (
                Series("gap", found.gap[1:], COLOURS[0]),
                Series("gap in one step", found.step_gap[1:], COLOURS[1]),
            )
            self._plotted = found, Curves(found.steps[1:], series, logarithmic=True)
        _, curves = self._plotted
        ui.text(f"Env {self._controls.selected_env}. {found.verdict}", wrap=True)
        step = self._chart.draw(ui, "gaps", curves, self._controls.report.step, 6)
        if step is not None:
            self._controls.seek(step)
        for index, each in enumerate(curves.series):
            if index:
                ui.same_line()
            ui.text(each.name, each.colour)

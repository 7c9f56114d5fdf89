"""The part of the Debug panel that shows which randomised parameters set the failing envs apart."""

import dataclasses

import numpy as np

from batchstudio.analysis import causes
from batchstudio.history.history import History
from batchstudio.history.model.models import Models
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.panels.chart import COLOURS
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets

_MAX_LISTED = 4
_MAX_DOTS = 150


@dataclasses.dataclass(frozen=True, eq=False)
class CauseSearch:
    """The result of one search for causes.

    Attributes:
        models: The models that were searched.
        study: Every env's randomised parameters.
        fails: Whether each env failed, by its position in `env_ids`.
        causes: The parameters that stand out in the failing envs.
    """

    models: Models
    study: causes.Study
    fails: np.ndarray
    causes: list[causes.Cause]


class Causes:
    """Lists the likely causes of failure, and draws a scatter plot of the chosen one.

    An env counts as failing if its task ended an episode, or it diverged, in the history.

    Attributes:
        chosen: The index of the cause in the scatter plot.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self.query: BackgroundQuery[CauseSearch] = BackgroundQuery(rest=1.0)
        self.chosen = 0
        # The corners of the dots in each of the two bands, and what they were made for.
        self._dots: list[tuple[list[object], list[object]]] = []
        self._dots_key: tuple[CauseSearch, causes.Cause, tuple[float, ...]] | None = None

    @property
    def found(self) -> list[causes.Cause]:
        return self.query.result.causes if self.query.result else []

    def draw(self, ui: Widgets) -> None:
        controls, store = self._controls, self._controls.store
        ui.heading("What set them apart")
        search = self.query.poll(
            None, lambda: self._find(controls.history), (store.revision, store.steps)
        )
        if self.query.problem or search is None:
            ui.text(self.query.problem or "Looking...", widgets.MUTED, wrap=True)
            return
        failing, tried = search.fails.sum(), len(search.study.places)
        summary = f"{failing:,} of {len(search.fails):,} envs failed."
        if failing and not search.causes:
            summary += f" None of {tried:,} randomised parameters stands out."
        ui.text(summary, widgets.MUTED, wrap=True)
        self.chosen = min(self.chosen, max(len(search.causes) - 1, 0))
        for index, cause in enumerate(search.causes[:_MAX_LISTED]):
            if ui.item(
                f"cause{index}", [(0.7, ui.fitted(cause.name, ui.room))], index == self.chosen
            ):
                self.chosen = index
            ui.tip(str(cause))
        if search.causes:
            self._scatter(ui, search, search.causes[self.chosen])

    def _find(self, history: History) -> CauseSearch:
        store, before = history.store, self.query.result
        models, newest = store.origin.models, store.steps[-1]
        first_failures = {hit.env: hit.step for hit in history.failures()}
        fails = np.isin(store.env_ids, list(first_failures))
        # A study takes long to prepare, and stays valid for as long as no model changes.
        if before is not None and not models.changes and before.models is models:
            if np.array_equal(before.fails, fails):
                return before
            study = before.study
        else:
            steps = causes.steps_to_compare(store.env_ids, newest, first_failures)
            study = causes.Study(models, store.env_ids, steps)
        return CauseSearch(models, study, fails, study.causes(np.flatnonzero(fails)))

    def _scatter(self, ui: Widgets, search: CauseSearch, cause: causes.Cause) -> None:
        """Plots each env's value of one parameter from left to right.

        The failing envs are in the upper band. Within a band, the height only keeps dots apart.
        """
        values = search.study.table[:, search.study.places.index((cause.field, cause.where))]
        low, high = values.min(), values.max()
        area, paint = ui.area("scatter", 3.6), ui.painter()
        corner, size = (area.x, area.y), (area.width, area.height)
        paint.box(
            corner, (area.x + area.width, area.y + area.height), widgets.faded(ui.ink, 0.06), 3
        )

        def pixels(envs: np.ndarray) -> np.ndarray:
            band_tops = np.where(search.fails[envs], 0.1, 0.6)
            # Multiples of the golden ratio spread the dots evenly over the band.
            down = band_tops + 0.3 * (envs * 0.618 % 1)
            across = 0.02 + 0.96 * (values[envs] - low) / (high - low)
            return corner + np.column_stack([across, down]) * size

        groups = [np.flatnonzero(search.fails == fails)[:_MAX_DOTS] for fails in (False, True)]
        key = search, cause, area.rect
        if self._dots_key != key:
            half = ui.em / 9
            self._dots = [
                (paint.points(pixels(group) - half), paint.points(pixels(group) + half))
                for group in groups
            ]
            self._dots_key = key
        for corners, colour in zip(self._dots, (widgets.MUTED, COLOURS[1]), strict=True):
            paint.boxes(*corners, colour)
        selected_dot = pixels(np.array([self._controls.selected]))[0].tolist()
        paint.disc(selected_dot, ui.em / 4, widgets.ACCENT)
        if area.hovered:
            envs = np.concatenate(groups)
            near = int(envs[np.linalg.norm(pixels(envs) - area.mouse, axis=1).argmin()])
            ui.popup(f"env {self._controls.store.env_ids[near]}: {widgets.number(values[near])}")
            if area.clicked:
                self._controls.jump(near)
        ui.text(widgets.number(low), widgets.MUTED)
        ui.hint(widgets.number(high))
        # A cause prints as "NAME: failing X, others Y".
        _, _, means = str(cause).rpartition(": ")
        failing, _, others = means.partition(", ")
        ui.text(failing, COLOURS[1])
        ui.same_line()
        ui.text(others, widgets.MUTED)

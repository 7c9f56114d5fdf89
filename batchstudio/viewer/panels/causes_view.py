"""The part of the Debug panel that says what set the failing envs apart."""

import dataclasses
import functools

import numpy as np

from batchstudio.analysis import causes
from batchstudio.history.history import History, store_of
from batchstudio.viewer.background_query import BackgroundQuery
from batchstudio.viewer.panels.chart import COLOURS
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets

_LISTED, _MAX_DOTS = 4, 150


@dataclasses.dataclass(frozen=True, eq=False)
class Finding:
    """`fails` is by position."""

    study: causes.Study
    fails: np.ndarray
    causes: list[causes.Cause]


class Causes:
    """An env fails if its task ended an episode or it diverged, within the steps that are held.

    Attributes:
        chosen: The index of the cause in the scatter plot.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self.query: BackgroundQuery[Finding] = BackgroundQuery(rest=1.0)
        self.chosen = 0
        self._dots: tuple[object, list[tuple[list[object], list[object]]]] = None, []

    @property
    def found(self) -> list[causes.Cause]:
        return self.query.result.causes if self.query.result else []

    def draw(self, ui: Widgets) -> None:
        controls, store = self._controls, self._controls.store
        ui.heading("What set them apart")
        finding = self.query.poll(
            None, lambda: self._find(controls.history), (store.revision, store.steps)
        )
        if self.query.problem or finding is None:
            ui.text(self.query.problem or "Looking...", widgets.MUTED, wrap=True)
            return
        failing, tried = finding.fails.sum(), len(finding.study.places)
        said = f"{failing:,} of {len(finding.fails):,} envs failed."
        if failing and not finding.causes:
            said += f" None of {tried:,} randomised parameters stands out."
        ui.text(said, widgets.MUTED, wrap=True)
        self.chosen = min(self.chosen, max(len(finding.causes) - 1, 0))
        for index, cause in enumerate(finding.causes[:_LISTED]):
            if ui.item(
                f"cause{index}", [(0.7, ui.fitted(cause.name, ui.room))], index == self.chosen
            ):
                self.chosen = index
            ui.tip(str(cause))
        if finding.causes:
            self._scatter(ui, finding, finding.causes[self.chosen])

    @functools.cached_property
    def _study(self) -> causes.Study:
        return causes.Study(self._controls.store.origin.models, self._controls.store.env_ids)

    def _find(self, history: History) -> Finding:
        study, before = self._study, self.query.result
        fails = np.isin(store_of(history).env_ids, [hit.env for hit in history.failures()])
        if before is not None and np.array_equal(before.fails, fails):
            return before
        return Finding(study, fails, study.causes(np.flatnonzero(fails)))

    def _scatter(self, ui: Widgets, finding: Finding, cause: causes.Cause) -> None:
        """The failing envs are in the upper band. Within a band, the height means nothing."""
        values = finding.study.table[:, finding.study.places.index((cause.field, cause.where))]
        area, paint, (low, high) = (
            ui.area("scatter", 3.6),
            ui.painter(),
            (values.min(), values.max()),
        )
        paint.box(
            area[:2], (area.x + area.width, area.y + area.height), widgets.faded(ui.ink, 0.06), 3
        )

        def pixels(envs: np.ndarray) -> np.ndarray:
            heights = 0.1 + 0.5 * ~finding.fails[envs] + 0.3 * (envs * 0.618 % 1)
            shares = np.column_stack([0.02 + 0.96 * (values[envs] - low) / (high - low), heights])
            return area[:2] + shares * area[2:4]

        groups = [np.flatnonzero(finding.fails == fails)[:_MAX_DOTS] for fails in (False, True)]
        if self._dots[0] != (key := (finding, cause, area[:4])):
            half = ui.em / 9
            self._dots = (
                key,
                [(paint.points(pixels(g) - half), paint.points(pixels(g) + half)) for g in groups],
            )
        for corners, colour in zip(self._dots[1], (widgets.MUTED, COLOURS[1]), strict=True):
            paint.boxes(*corners, colour)
        own = pixels(np.array([self._controls.selected]))[0].tolist()
        paint.disc(own, ui.em / 4, widgets.ACCENT)
        if area.hovered:
            envs = np.concatenate(groups)
            near = int(envs[np.linalg.norm(pixels(envs) - area.mouse, axis=1).argmin()])
            ui.popup(f"env {self._controls.store.env_ids[near]}: {widgets.number(values[near])}")
            if area.clicked:
                self._controls.jump(near)
        ui.text(widgets.number(low), widgets.MUTED)
        ui.hint(widgets.number(high))
        failing, _, others = str(cause).rpartition(": ")[2].partition(", ")
        ui.text(failing, COLOURS[1])
        ui.same_line()
        ui.text(others, widgets.MUTED)

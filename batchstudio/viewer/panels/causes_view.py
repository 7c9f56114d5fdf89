"""The part of the Debug panel that shows which parameters set a group of envs apart."""

import dataclasses
import math

import numpy as np

from batchstudio.analysis import causes
from batchstudio.history import region
from batchstudio.history.model.models import Models
from batchstudio.history.store import Query
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.panels.chart import COLOURS
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets

FAILED, WORST, BEST, SHOWN = GROUPS = (
    "the envs that failed",
    "the heat map's worst tenth",
    "the heat map's best tenth",
    "the envs in the grid",
)
_MAX_LISTED = 4
_MAX_DOTS = 150


@dataclasses.dataclass(frozen=True, eq=False)
class CauseSearch:
    """The result of one search for causes.

    Attributes:
        models: The models that were searched.
        with_rows: Whether the commands and the starting states were searched too.
        study: Every env's parameters.
        in_group: Whether each env is in the group, by its position in `env_ids`.
        causes: The parameters that stand out in the group.
    """

    models: Models
    with_rows: bool
    study: causes.Study
    in_group: np.ndarray
    causes: list[causes.Cause]


class Causes:
    """Lists what sets a group of envs apart, and draws a scatter plot of the chosen cause.

    Attributes:
        group: One of `GROUPS`.
        chosen: The index of the cause in the scatter plot.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self.query: BackgroundQuery[CauseSearch] = BackgroundQuery(rest=1.0)
        self.group = FAILED
        self.chosen = 0
        # The corners of the dots in each of the two bands, and what they were made for.
        self._dots: list[tuple[list[object], list[object]]] = []
        self._dots_key: tuple[CauseSearch, causes.Cause, tuple[float, ...]] | None = None

    @property
    def in_model(self) -> list[causes.Cause]:
        """The causes that a branch can change."""
        found = self.query.result.causes if self.query.result and not self.query.problem else []
        return [cause for cause in found if cause.in_model]

    def draw(self, ui: Widgets) -> None:
        controls, store = self._controls, self._controls.store
        ui.heading("What set them apart")
        if (picked := ui.choice("group", self.group, GROUPS, ui.room / ui.em)) is not None:
            self.group = GROUPS[picked]
        # The commands and the starts are read from every env's rows, for which a batch would wait.
        with_rows, members = controls.is_still and controls.readable is None, self._members()
        way = controls.way_to_all_envs if controls.trainer else "Pause for that."
        hint = "" if with_rows else f"Commands and starting states need every env's rows. {way}"
        if not with_rows and not store.origin.models.fields:
            ui.text(f"The envs have one model. {hint}", widgets.MUTED, wrap=True)
            return
        search = self.query.poll(
            (self.group, with_rows),
            lambda: self._find(members, with_rows),
            (store.revision, store.steps, members),
        )
        if self.query.problem or search is None:
            ui.text(self.query.problem or "Looking...", widgets.MUTED, wrap=True)
            return
        ui.text(f"{self._summary(search)} {hint}", widgets.MUTED, wrap=True)
        self.chosen = min(self.chosen, max(len(search.causes) - 1, 0))
        for index, cause in enumerate(search.causes[:_MAX_LISTED]):
            if ui.item(
                f"cause{index}", [(0.7, ui.fitted(cause.name, ui.room))], index == self.chosen
            ):
                self.chosen = index
            ui.tip(cause.name)
        if search.causes:
            self._scatter(ui, search, search.causes[self.chosen])

    def _members(self) -> list[int] | None:
        """Returns the positions of the group's envs, or None for those that failed."""
        ranking = self._controls.ranking
        tenth = math.ceil(len(ranking) / 10)
        groups = {WORST: ranking[:tenth], BEST: ranking[::-1][:tenth]}
        if self.group == SHOWN:
            return sorted(self._controls.report.cells)
        return None if self.group == FAILED else sorted(groups[self.group].tolist())

    def _summary(self, search: CauseSearch) -> str:
        count, total = int(search.in_group.sum()), len(search.in_group)
        text = f"{count:,} of {total:,} envs{' failed' if self.group == FAILED else ''}."
        if search.causes or not 0 < count < total:
            return text
        none = f"{text} None of {len(search.study.parameters):,} parameters stands out."
        return search.study.too_few(search.in_group) or none

    def _find(self, members: list[int] | None, with_rows: bool) -> CauseSearch:
        store, before = self._controls.store, self.query.result
        store.warm(*[Query.ROWS] if with_rows else [])
        first_failures = {hit.env: hit.step for hit in self._controls.history.failures()}
        with region.everything(store) as whole:
            models, steps = store.origin.models, causes.steps_to_compare(whole, first_failures)
            of_rows = causes.of_rows(whole, steps) if with_rows else []
        in_group = np.isin(whole.envs, list(first_failures))
        if members is not None:
            in_group = np.isin(whole.positions, members)
        # A study takes long to prepare. One of the models alone stays valid until a model changes.
        is_same = before and before.models is models and not (before.with_rows or models.changes)
        if before is None or with_rows or not is_same:
            study = causes.Study([*causes.of_models(models, whole.envs, steps), *of_rows])
        elif np.array_equal(before.in_group, in_group):
            return before
        else:
            study = before.study
        return CauseSearch(models, with_rows, study, in_group, study.causes(in_group))

    def _scatter(self, ui: Widgets, search: CauseSearch, cause: causes.Cause) -> None:
        """Plots each env's value of one parameter from left to right.

        The group is in the upper band. Within a band, the height only keeps dots apart.
        """
        values = search.study.values_of(cause)
        low, high, is_known = np.nanmin(values), np.nanmax(values), np.isfinite(values)
        area, paint = ui.area("scatter", 3.6), ui.painter()
        corner, size = (area.x, area.y), (area.width, area.height)
        paint.box(
            corner, (area.x + area.width, area.y + area.height), widgets.faded(ui.ink, 0.06), 3
        )

        def pixels(envs: np.ndarray) -> np.ndarray:
            band_tops = np.where(search.in_group[envs], 0.1, 0.6)
            # Multiples of the golden ratio spread the dots evenly over the band.
            down = band_tops + 0.3 * (envs * 0.618 % 1)
            across = 0.02 + 0.96 * (values[envs] - low) / (high - low)
            return corner + np.column_stack([across, down]) * size

        groups = [
            np.flatnonzero(is_known & each)[:_MAX_DOTS]
            for each in (~search.in_group, search.in_group)
        ]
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
        if is_known[self._controls.selected]:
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
        own, others = cause.means_text()
        ui.text(f"{'failing' if self.group == FAILED else 'these'} {own}", COLOURS[1])
        ui.same_line()
        ui.text(f"others {others}", widgets.MUTED)

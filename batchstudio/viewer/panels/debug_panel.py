"""The Debug panel: breakpoints, causes, branches and the cross-check."""

import dataclasses
import math

import numpy as np

from batchstudio import errors
from batchstudio.analysis import causes
from batchstudio.analysis.causes import Cause
from batchstudio.analysis.cross_check import CrossCheck, cross_check
from batchstudio.base import validation
from batchstudio.history import episodes, measures, region
from batchstudio.history.model.models import Models
from batchstudio.history.store import Query
from batchstudio.link.live_clips import RankQuery
from batchstudio.link.trainer_controls import Availability, order
from batchstudio.rl.tasks import playground
from batchstudio.steppers.engines import backends
from batchstudio.steppers.task import live_task
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.panels.chart import COLOURS, Chart, Curves, Series
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets
from batchstudio.viewer.ui.workspace import KeptCrossCheck

FAILED, WORST, BEST, SHOWN = GROUPS = (
    "the envs that failed",
    "the heat map's worst tenth",
    "the heat map's best tenth",
    "the envs in the grid",
)
_MAX_CAUSES = 4
_CAUSES_EMS = 10.5
_MAX_DOTS = 150

_COPY_COUNTS = (1, 16, 64, 256, 1024)
_VALUE_COLUMN_EMS = 4.2


class DebugPanel:
    """The Debug panel. It shows only the parts that the source of the rows supports.

    Attributes:
        checking: Runs the cross-check.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self.causes = CausesView(controls)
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
            controls.workspace.cross_checks[store] = KeptCrossCheck(found, env, revision)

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


@dataclasses.dataclass(frozen=True, eq=False)
class CauseSearch:
    """The result of one search for causes.

    Attributes:
        models: The models that were searched.
        with_rows: Whether the commands and the starting states were searched too.
        positions: The envs that were compared, by their positions in `env_ids`.
        study: Their parameters.
        in_group: Whether each of them is in the group.
        causes: The parameters that stand out in the group.
    """

    models: Models
    with_rows: bool
    positions: np.ndarray
    study: causes.Study
    in_group: np.ndarray
    causes: list[Cause]


class CausesView:
    """Lists what sets a group of envs apart, and draws a scatter plot of the chosen cause.

    Attributes:
        group: One of `GROUPS`.
        chosen: The index of the cause in the scatter plot.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self.query: BackgroundQuery[CauseSearch | None] = BackgroundQuery(rest=1.0)
        self.group = FAILED
        self.chosen = 0
        # The corners of the dots in each of the two bands, and what they were made for.
        self._dots: list[tuple[list[object], list[object]]] = []
        self._dots_key: tuple[CauseSearch, Cause, tuple[float, ...]] | None = None

    @property
    def in_model(self) -> list[Cause]:
        """The causes that a branch can change."""
        found = self.query.result.causes if self.query.result and not self.query.problem else []
        return [cause for cause in found if cause.in_model]

    def draw(self, ui: Widgets) -> None:
        controls, store = self._controls, self._controls.store
        ui.heading("What set them apart")
        if (picked := ui.choice("group", self.group, GROUPS, ui.room / ui.em)) is not None:
            self.group = GROUPS[picked]
        # The commands and the starts are read from every env's rows, for which a batch would wait.
        with_rows, members = controls.is_paused and controls.readable is None, self._members()
        way = controls.way_to_all_envs if controls.trainer else "Pause for that."
        hint = "" if with_rows else f"Commands and starting states need every env's rows. {way}"
        if not with_rows and not store.origin.models.fields:
            ui.note(f"The envs have one model. {hint}")
            return
        search = self.query.poll(
            (self.group, with_rows),
            lambda: self._find(members, with_rows),
            (store.revision, store.steps, members, controls.takes_clips),
        )
        # It has a fixed height, so that the branch's form stays in place when a result comes.
        with ui.column("causes", 0, _CAUSES_EMS):
            self._draw_search(ui, search, hint)

    def _draw_search(self, ui: Widgets, search: CauseSearch | None, hint: str) -> None:
        if self.query.problem or search is None:
            ui.note(self.query.problem or "Looking...")
            return
        ui.note(f"{self._summary(search)} {hint}")
        self.chosen = min(self.chosen, max(len(search.causes) - 1, 0))
        for index, cause in enumerate(search.causes[:_MAX_CAUSES]):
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

    def _find(self, members: list[int] | None, with_rows: bool) -> CauseSearch | None:
        store, before = self._controls.store, self.query.result
        failures = RankQuery(measures.FAILED, "max", len(store.env_ids), highest=True)
        if order(store, failures) is Availability.COMING:
            return None
        store.warm(*[Query.ROWS] if with_rows else [])
        first_failures = {hit.env: hit.step for hit in self._controls.history.failures()}
        group = list(first_failures) if members is None else store.env_ids[members]
        with region.everything(store) as whole:
            whole = causes.envs_to_compare(whole, group)
            models, steps = store.origin.models, causes.steps_to_compare(whole, first_failures)
            of_rows = causes.of_rows(whole, steps) if with_rows else []
        in_group = np.isin(whole.envs, group)
        # A study takes long to prepare. One of the models alone stays valid until a model changes.
        is_same = before and before.models is models and not (before.with_rows or models.changes)
        if (
            not (before and is_same and np.array_equal(before.positions, whole.positions))
            or with_rows
        ):
            study = causes.Study([*causes.of_models(models, whole.envs, steps), *of_rows])
        elif np.array_equal(before.in_group, in_group):
            return before
        else:
            study = before.study
        return CauseSearch(
            models, with_rows, whole.positions, study, in_group, study.causes(in_group)
        )

    def _scatter(self, ui: Widgets, search: CauseSearch, cause: Cause) -> None:
        """Plots each env's value of one parameter from left to right.

        The group is in the upper band. Within a band, the height only keeps dots apart.
        """
        values = search.study.values_of(cause)
        low, high, is_known = np.nanmin(values), np.nanmax(values), np.isfinite(values)
        area, paint = ui.area("scatter", 3.6), ui.painter()
        corner, size = (area.x, area.y), (area.width, area.height)
        paint.background(area, widgets.faded(ui.text_colour, 0.06))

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
        is_selected = is_known & (search.positions == self._controls.selected)
        for dot in pixels(np.flatnonzero(is_selected)).tolist():
            paint.disc(dot, ui.em / 4, widgets.ACCENT)
        if area.hovered:
            envs = np.concatenate(groups)
            near = int(envs[np.linalg.norm(pixels(envs) - area.mouse, axis=1).argmin()])
            position = int(search.positions[near])
            env = self._controls.store.env_ids[position]
            ui.popup(f"env {env}: {widgets.number(values[near])}")
            if area.clicked:
                self._controls.jump(position)
        ui.text(widgets.number(low), widgets.MUTED)
        ui.hint(widgets.number(high))
        own, others = cause.means_text()
        ui.text(f"{'failing' if self.group == FAILED else 'these'} {own}", COLOURS[1])
        ui.same_line()
        ui.text(f"others {others}", widgets.MUTED)


class BranchForm:
    """The form that sets up a branch.

    Attributes:
        settings: The values that the user has entered.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self.settings = controls.workspace.branch
        self.offer = playground.offer_of(controls.store.origin)
        self._own_backend = backends.to_branch_on(controls.store.origin)
        self._needs_task = live_task(controls.store.origin) is None

    @property
    def backend(self) -> str:
        return self.settings.backend or self._own_backend

    def step_before_end(self) -> int | None:
        """Returns a step to offer in place of the cursor's, if an episode ends at the cursor."""
        controls = self._controls
        cell, step = controls.report.cells.get(controls.selected), controls.report.step
        if cell is None or not cell.channels["done"]:
            return None
        earlier = episodes.step_before_end(controls.store, step, int(cell.channels["episode_step"]))
        return earlier if earlier < step else None

    def take_offer(self) -> None:
        assert self.offer is not None
        self.settings.task, self.settings.policy = self.offer.task, self.offer.checkpoint

    def submit(self, causes: list[Cause], step: int | None = None) -> None:
        """Branches from `step`, or else from the cursor."""
        controls, settings = self._controls, self.settings
        try:
            arguments = {
                "num_envs": settings.num_envs,
                "noise": _parse_noise(settings.noise) if settings.num_envs > 1 else 0.0,
                "policy": settings.policy.strip() or None,
                "task": (settings.task.strip() or None) if self._needs_task else None,
                "backend": self.backend,
                "options": _parse_options(settings.options),
                "fields": self._fields(causes if settings.use_others_values else []),
            }
        except errors.Error as error:
            controls.branch_problem = str(error)
            return
        controls.branch(arguments, controls.report.step if step is None else step)

    def draw(self, ui: Widgets, causes: list[Cause]) -> None:
        controls, settings = self._controls, self.settings
        engines = list(backends.ENGINES)
        ui.heading("Run it again")
        _label(ui, "Copies")
        picked = ui.choice("copies", str(settings.num_envs), list(map(str, _COPY_COUNTS)), 4.4)
        if picked is not None:
            settings.num_envs = _COPY_COUNTS[picked]
        ui.same_line()
        if (picked := ui.choice("engine", self.backend, engines, 5.6)) is not None:
            settings.backend = engines[picked]
        same = "the same" if controls.store.resume else "none: replay"
        fields = {
            "noise": ("", "The standard deviation of the noise on each copy's qvel"),
            "policy": (same, "zero, random, a checkpoint folder, file.onnx or file.py:function"),
            "task": (same, "Needed where it is not built in: a name or file.py:factory"),
            "options": ("gravity=0 0 -5", "Other values of model.opt, with ; between them"),
        }
        setup = controls.store.origin.setup
        hidden = {"noise": settings.num_envs == 1, "policy": setup.is_of_mjlab}
        hidden["task"] = setup.is_of_mjlab or not self._needs_task
        for name, (hint, tip) in fields.items():
            if not hidden.get(name):
                _label(ui, name.capitalize())
                text, _ = ui.field(name, getattr(settings, name), 0, hint)
                setattr(settings, name, text)
                ui.tip(tip)
        if self.offer is not None and settings.task != self.offer.task:
            tip = f"Fills in {self.offer.task}, and {self.offer.checkpoint or 'no checkpoint'}"
            if ui.button("Use the run's task and policy", tip):
                self.take_offer()
        if controls.store.origin.parent is None and controls.store.origin.models.fields:
            ui.imgui.BeginDisabled(not causes)
            settings.use_others_values = ui.checkbox(
                "use_others_values", "With the others' values", settings.use_others_values
            )
            ui.imgui.EndDisabled()
            ui.tip("Sets each parameter that stands out, if any does, to its mean in the others")
        step = self.step_before_end()
        if step is None:
            step = controls.report.step
        else:
            ui.note("The episode ends here. To run its end again:")
        if ui.button(f"Branch from step {step:,}###branch", "Of the selected env"):
            self.submit(causes, step)
        ui.error(controls.branch_problem)
        if setup.is_of_mjlab and controls.store.origin.parent is None:
            ui.note("That replays the physics. To run mjlab's task, with any checkpoint:")
            place = str(getattr(controls.store, "folder", "CLIP"))
            ui.text(setup.offer_to_branch(place, controls.selected, step, "MODEL.pt"), wrap=True)

    def _fields(self, causes: list[Cause]) -> dict[str, np.ndarray]:
        """Returns the selected env's model fields, with each cause set to the other envs' mean."""
        controls = self._controls
        models = controls.store.origin.models
        env_fields = models.fields_of(controls.selected_env, controls.report.step)
        causes = [each for cause in causes for each in (cause, *cause.copies)]
        fields = {cause.field: np.array(env_fields[cause.field]) for cause in causes}
        for cause in causes:
            fields[cause.field][cause.where] = cause.others
        return fields


def _label(ui: Widgets, text: str) -> None:
    ui.label(text)
    ui.same_line(_VALUE_COLUMN_EMS)


def _parse_noise(text: str) -> float:
    try:
        return validation.not_negative("The noise", float(text.replace(",", ".").strip() or 0))
    except ValueError:
        raise errors.Error(f"The noise must be a number, not {text!r}.") from None


def _parse_options(text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in text.split(";") if part.strip()]
    if not all(equals for _, equals, _ in pairs):
        raise errors.Error("Write options as NAME=VALUE, with ; between them.")
    return {name.strip(): value for name, _, value in pairs}

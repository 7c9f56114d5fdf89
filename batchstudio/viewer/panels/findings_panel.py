"""The Findings panel: what `explain` has to say. A click shows one in the scene and the plots."""

import dataclasses
import functools

import numpy as np

from batchstudio import errors
from batchstudio.analysis.checks import examination, run_examination
from batchstudio.analysis.checks.evidence import Lines
from batchstudio.analysis.checks.registry import NOTE, SEVERITIES, Finding
from batchstudio.analysis.wording import counted
from batchstudio.base import validation
from batchstudio.history import search
from batchstudio.history.region import span
from batchstudio.history.ring.totals import EPISODE_LENGTH
from batchstudio.history.runs import fine_curves
from batchstudio.overlays import registry
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.panels import run_chart
from batchstudio.viewer.panels.evidence_view import SEVERITY_COLOURS
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets

# ImGui draws a hidden tab too while it is being docked, and an examination takes time.
_DOCKING_FRAMES = 4
# The channel that shows in a clip's rows what one of the run's own curves shows.
_CHANNELS_OF_CURVES = {fine_curves.FAILED: "episode_step", EPISODE_LENGTH: "episode_step"}


@dataclasses.dataclass(eq=False)
class Examined:
    """The result of one examination.

    Attributes:
        steps: The words for the steps that were examined.
        scope: Sentences on what was left out, if anything.
        findings: Those of the rows on show, with those of the run's own checks that are about them.
        of_run: The other findings of the run's own checks, if there is a run.
        of_curves: The keys of all findings of the run's own checks.
    """

    steps: str = ""
    scope: str = ""
    findings: list[Finding] = dataclasses.field(default_factory=list)
    of_run: list[Finding] = dataclasses.field(default_factory=list)
    of_curves: set[str] = dataclasses.field(default_factory=set)
    is_complete: bool = False

    @functools.cached_property
    def sections(self) -> dict[str, tuple[list[Finding], list[Finding]]]:
        """For each severity, its findings here and those elsewhere in the run."""

        def having(severity: str, some: list[Finding]) -> list[Finding]:
            return [each for each in some if each.severity == severity and not each.is_left_out]

        return {
            name: (having(name, self.findings), having(name, self.of_run)) for name in SEVERITIES
        }

    @functools.cached_property
    def left_out(self) -> list[Finding]:
        return [each for each in (*self.findings, *self.of_run) if each.is_left_out]

    @functools.cached_property
    def has_alarms(self) -> bool:
        return any(each.severity != NOTE for each in (*self.findings, *self.of_run))


class FindingsPanel:
    """The Findings panel. It examines the history when it is first shown, and at each pause.

    Attributes:
        examined: The newest examination that has ended. It stays on show during the next.
        shows_notes: Whether the notes are unfolded.
        chosen: The finding that was clicked last.
        problem: Why its plot or its overlay cannot be shown, if that is so.
        only_selected: Whether the findings are only of the selected env.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self.query: BackgroundQuery[None] = BackgroundQuery(rest=0.5)
        self.examined = Examined()
        self.chosen: Finding | None = None
        self.only_selected = self.shows_notes = False
        self._moment: object = None
        self.problem = ""
        self._frames_drawn = 0
        self._added_overlay: str | None = None
        # Until the first finding is shown by itself: the env and step at which the window waits.
        self._waiting_at: tuple[int, int] | None = None
        self._has_arrived = False
        self._followed: Finding | None = None

    def open_on_first(self) -> None:
        """Goes to the last step, which is an incident's, and in `update` to the first finding."""
        controls = self._controls
        clip, ids = controls.report.clip, controls.store.env_ids
        position = int(np.searchsorted(ids, clip.envs[0])) if clip else controls.selected
        self._waiting_at = position, controls.store.steps[-1]
        controls.jump(*self._waiting_at)

    def update(self) -> None:
        """Call it in every frame, also while the panel is hidden."""
        controls = self._controls
        marked = None if controls.run is None else controls.run.finding
        if marked is not None and marked is not self._followed:
            # The strip has gone to its clip, its env and its step, or is on its way there.
            self._followed = marked
            self._show_evidence(marked, marked.step is None or self._is_in_clip(marked))
        if self._waiting_at is None:
            return
        if self._waiting_at == (controls.selected, controls.report.step):
            self._has_arrived = True
            self._poll()
            if (found := self.examined.findings) and not found[0].is_left_out:
                self._waiting_at = None
                self.show(found[0])
        elif self._has_arrived:
            # A user who has begun to look around is left alone.
            self._waiting_at = None

    def show(self, finding: Finding) -> None:
        """Goes to a finding's env and step, with the plot and the overlay that show it."""
        controls, ids = self._controls, self._controls.store.env_ids
        position = controls.selected
        if finding.env is not None and finding.env in ids:
            position = int(np.searchsorted(ids, finding.env))
        foci = (each.focus for each in finding.exhibits if isinstance(each, Lines))
        step = next(foci, None) if finding.step is None else finding.step
        controls.jump(position, step if step in controls.report.steps else None)
        self._show_evidence(finding)

    def click(self, finding: Finding) -> None:
        """Shows a finding of these rows, or puts one of the run on its strip."""
        strip = self._controls.run
        if strip is not None and finding in self.examined.of_run:
            strip.show_finding(finding)
            self._followed = strip.finding
            self._show_evidence(finding, is_in_rows=finding.step is None)
            return
        self.show(finding)
        if strip is not None:
            # Without a step, the strip opens no other clip.
            channel = finding.channel if finding.key in self.examined.of_curves else None
            strip.show_finding(dataclasses.replace(finding, step=None, channel=channel))
            self._followed = strip.finding

    def draw(self, ui: Widgets) -> None:
        controls = self._controls
        if controls.num_envs > 1 and controls.report.findings is None:
            self.only_selected = ui.checkbox("only", "Only the selected env", self.only_selected)
        self._frames_drawn += 1
        if self._frames_drawn > _DOCKING_FRAMES:
            self._poll()
        examined = self.examined
        # What comes and goes with a job has a line of its own, or is below the findings.
        ui.text(examined.steps, widgets.MUTED)
        if self.query.busy or not (examined.is_complete or self.query.problem):
            ui.hint("Stopped" if self.query.is_stopped else "Looking...")
        elif not (controls.is_paused or controls.store.fixed):
            ui.hint("Pause for newer")
            ui.tip("Pause to examine the newest steps.")
        widgets.progress_bar(ui, "findings", self.query)
        if examined.is_complete and not examined.has_alarms:
            ui.text("No fault or warning was found.", wrap=True)
        for severity, (here, elsewhere) in examined.sections.items():
            if (here or elsewhere) and self._draw_heading(ui, severity, len(here) + len(elsewhere)):
                self._draw_cards(ui, severity, here)
                if elsewhere:
                    ui.text("Elsewhere in the run", widgets.MUTED)
                    self._draw_cards(ui, f"{severity}_of_run", elsewhere)
        # That nothing was found is a claim, and comes with what was not examined.
        if self.shows_notes or not examined.has_alarms or not any(examined.sections[NOTE]):
            for note in examined.left_out:
                ui.note(note.text)
        if examined.scope:
            ui.note(examined.scope)
        ui.error(self.query.problem)

    def close(self) -> None:
        self.query.close()

    def _poll(self) -> None:
        controls, store = self._controls, self._controls.store
        if controls.is_paused:
            self._moment = store.revision, store.steps
        env = controls.selected_env if self.only_selected else None
        self.query.poll((env, self._moment), lambda: self._examine(env))

    def _examine(self, env: int | None) -> None:
        controls, among = self._controls, self._controls.readable
        if (given := controls.report.findings) is not None:
            steps = f"Steps {span(controls.store.steps)}"
            scope = "These are the findings of --against, or of findings=. No other check has run."
            self.examined = Examined(steps, scope, list(given), is_complete=True)
            return
        of_rows = examination.Examination(controls.history, env, among)
        scope = ""
        if env is None and among is not None and len(among) < controls.num_envs:
            scope += f" Only the clip's {len(among)} envs. {controls.way_to_all_envs}"
        if controls.store.origin.has_ghost:
            scope += " The ghost is not examined. Open it alone for its findings."
        examined = Examined(f"Steps {span(of_rows.steps)}", scope.strip())
        run = None if controls.run is None else controls.run.run
        results = [] if run is None else run_examination.of_run(run, env)
        here = [(check, list(filter(self._is_in_clip, found))) for check, found in results]
        examined.of_run = [
            each for each in examination.in_order(results) if not self._is_in_clip(each)
        ]
        examined.of_curves = {each.key for _, found in results for each in found}
        is_improving = run is not None and run_examination.is_improving(run)
        examined.findings = of_rows.findings(here, is_improving)
        examined.is_complete = True
        self.examined = examined

    def _is_in_clip(self, finding: Finding) -> bool:
        """Returns whether a finding of the run is about the clip on show."""
        clip, store = self._controls.report.clip, self._controls.store
        if clip is None or finding.step is None:
            return False
        # A slow dip may have begun before the rows of its clip.
        if clip.dip is not None and finding.step == clip.dip.step:
            return True
        return finding.step in store.steps and finding.env in (None, *store.env_ids)

    def _show_evidence(self, finding: Finding, is_in_rows: bool = True) -> None:
        """Shows a finding's plots and its overlay, and takes those of the last one away."""
        self.chosen, self.problem = finding, ""
        self.shows_notes |= finding.severity == NOTE
        if not is_in_rows:
            finding = dataclasses.replace(finding, overlay=None, evidence=())
        self._want_plot(finding)
        # A user's check may name a channel or an overlay that is not there.
        for show in (*[self._show_plot] * is_in_rows, self._show_overlay):
            try:
                show(finding)
            except errors.Error as error:
                self.problem = str(error).partition(" Choose from")[0]

    def _show_plot(self, finding: Finding) -> None:
        store, channel, component = self._controls.store, finding.channel, finding.component
        strip = self._controls.run
        is_curve = strip is not None and channel in run_chart.names_of(strip.index)
        if is_curve and channel not in store.layout.fields:
            channel = _CHANNELS_OF_CURVES.get(channel or "")
        if channel is None:
            return
        field = store.layout.fields.get(channel)
        given = store.origin.given_names(channel, field.shape) if field else []
        # If names are due, the plot finds this one in the background.
        if not (isinstance(component, str) and store.origin.inferred.are_due(channel, given)):
            measure = search.measure_of(store, channel, component)
            component = component if measure.size == 1 else None
            # A plot takes no index from the end.
            component = measure.component if isinstance(component, int) else component
        self._want_plot(finding, channel, component)

    def _want_plot(
        self, finding: Finding, channel: str | None = None, component: str | int | None = None
    ) -> None:
        self._controls.wanted_plot = channel, component, finding

    def _show_overlay(self, finding: Finding) -> None:
        """Switches a finding's overlay on, in place of the one that the last finding added."""
        controls, overlay = self._controls, finding.overlay
        validation.names_among("overlay", [overlay] if overlay else [], registry.names())
        if overlay != self._added_overlay:
            if self._added_overlay:
                controls.switch_overlay(self._added_overlay, False)
            self._added_overlay = None if overlay in controls.overlays.names else overlay
        if overlay:
            controls.switch_overlay(overlay, True)

    def _draw_heading(self, ui: Widgets, severity: str, count: int) -> bool:
        """Draws the heading of one severity, and returns whether its findings are to follow."""
        words = counted(count, severity)
        if severity != NOTE:
            ui.heading(words)
            return True
        verb = "Hide" if self.shows_notes else "Show"
        tip = "A note is true and worth knowing, but no problem."
        self.shows_notes ^= ui.button(f"{verb} {words}###notes", tip, width=ui.room / ui.em)
        return self.shows_notes

    def _draw_cards(self, ui: Widgets, key: str, findings: list[Finding]) -> None:
        chosen = self.chosen and (self.chosen.key, self.chosen.text)
        room = ui.room - ui.em
        for index, finding in enumerate(findings):
            is_chosen = (finding.key, finding.text) == chosen
            title = ui.fitted(finding.title or finding.kind, room, keep_end=False)
            colour = SEVERITY_COLOURS[finding.severity]
            if ui.card(f"{key}{index}", title, finding.text, colour, is_chosen):
                self.click(finding)
            if ui.imgui.IsItemHovered():
                ui.tip(self._tip(finding))
            if is_chosen:
                ui.error(self.problem)

    def _tip(self, finding: Finding) -> str:
        tip, step = f"A {finding.severity}.", finding.step
        if finding in self.examined.of_run:
            return tip if step is None else f"{tip} Open the clip nearest to step {step:,}."
        places = [] if finding.env is None else [f"env {finding.env}"]
        if step in self._controls.report.steps:
            places.append(f"step {step:,}")
        tip += f" Go to {', '.join(places)}." if places else ""
        has_left = step is not None and step not in self._controls.report.steps
        return f"{tip} Its step has left the history." if has_left else tip

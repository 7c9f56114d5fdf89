"""The Findings panel: what `explain` has to say. A click shows one in the scene and the plots."""

import dataclasses

import numpy as np

from batchstudio import errors
from batchstudio.analysis.checks import examination, run_examination
from batchstudio.analysis.checks.registry import FAULT, NOTE, WARNING, Finding
from batchstudio.base import validation
from batchstudio.history import search
from batchstudio.history.region import span
from batchstudio.overlays import registry
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets

# ImGui draws a hidden tab too while it is being docked, and an examination takes time.
_DOCKING_FRAMES = 4
_COLOURS = {FAULT: widgets.DANGER, WARNING: widgets.WARNING, NOTE: widgets.ACCENT}


@dataclasses.dataclass(eq=False)
class Examined:
    """The result of one examination.

    Attributes:
        findings: Those of the rows on show.
        of_run: The other findings of the run's own checks, if there is a run.
    """

    scope: str = ""
    findings: list[Finding] = dataclasses.field(default_factory=list)
    of_run: list[Finding] = dataclasses.field(default_factory=list)
    is_complete: bool = False


class FindingsPanel:
    """The Findings panel. It examines the history when it is first shown, and at each pause.

    Attributes:
        examined: The newest examination.
        chosen: The finding that was clicked last.
        problem: Why its plot or its overlay cannot be shown, if that is so.
        only_selected: Whether the findings are only of the selected env.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self.query: BackgroundQuery[None] = BackgroundQuery(rest=0.5)
        self.examined = Examined()
        self.chosen: Finding | None = None
        self.only_selected = False
        self._moment: object = None
        self.problem = ""
        self._frames_drawn = 0
        self._added_overlay: str | None = None
        # While an incident is being opened: the env and step at which the window waits.
        self._waiting_at: tuple[int, int] | None = None
        self._has_arrived = False

    def open_incident(self) -> None:
        """Goes to an incident's step, and later, in `update`, to its first finding."""
        controls = self._controls
        clip, ids = controls.report.clip, controls.store.env_ids
        position = int(np.searchsorted(ids, clip.envs[0])) if clip else controls.selected
        self._waiting_at = position, controls.store.steps[-1]
        controls.jump(*self._waiting_at)

    def update(self) -> None:
        """Call it in every frame, also while the panel is hidden."""
        controls = self._controls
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
        self.chosen, self.problem = finding, ""
        position = controls.selected
        if finding.env is not None and finding.env in ids:
            position = int(np.searchsorted(ids, finding.env))
        controls.jump(position, finding.step if finding.step in controls.report.steps else None)
        # A user's check may name a channel or an overlay that is not there.
        for show in (self._show_plot, self._show_overlay):
            try:
                show(finding)
            except errors.Error as error:
                self.problem = str(error).partition(" Choose from")[0]

    def draw(self, ui: Widgets) -> None:
        controls = self._controls
        if controls.num_envs > 1:
            self.only_selected = ui.checkbox("only", "Only the selected env", self.only_selected)
        self._frames_drawn += 1
        if self._frames_drawn > _DOCKING_FRAMES:
            self._poll()
        examined = self.examined
        ui.text(examined.scope, widgets.MUTED, wrap=True)
        if not controls.is_paused and not self.query.busy:
            ui.text("Pause to examine the newest steps.", widgets.MUTED, wrap=True)
        findings = examined.findings
        notes = [each for each in findings if each.is_left_out]
        for index, finding in enumerate(each for each in findings if each not in notes):
            if self._draw_card(ui, f"finding{index}", finding):
                self.show(finding)
            ui.tip(self._tip(finding))
            if finding is self.chosen:
                ui.error(self.problem)
        widgets.progress_bar(ui, "findings", self.query)
        if self.query.problem:
            ui.error(self.query.problem)
        elif self.query.busy and not self.query.meter.what:
            ui.text("Looking...", widgets.MUTED)
        elif examined.is_complete and all(each.severity == NOTE for each in findings):
            ui.text("No fault or warning was found.")
        for note in notes:
            ui.text(note.text, widgets.MUTED, wrap=True)
        if examined.of_run:
            self._draw_of_run(ui, examined.of_run)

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
        of_rows = examination.Examination(controls.history, env, among)
        scope = f"Steps {span(of_rows.steps)}."
        if env is None and among is not None and len(among) < controls.num_envs:
            scope += f" Only the clip's {len(among)} envs. {controls.way_to_all_envs}"
        if controls.store.origin.has_ghost:
            scope += " The ghost is not examined. Open it alone for its findings."
        self.examined = examined = Examined(scope)
        run = None if controls.run is None else controls.run.run
        results = [] if run is None else run_examination.of_run(run, env)
        here = [(check, list(filter(self._is_in_clip, found))) for check, found in results]
        examined.of_run = [
            each for each in examination.in_order(results) if not self._is_in_clip(each)
        ]
        is_improving = run is not None and run_examination.is_improving(run)
        examined.findings = of_rows.findings(here, is_improving)
        examined.is_complete = True

    def _is_in_clip(self, finding: Finding) -> bool:
        """Returns whether a finding of the run is about the clip on show."""
        clip, store = self._controls.report.clip, self._controls.store
        if clip is None or finding.step is None:
            return False
        # A slow dip may have begun before the rows of its clip.
        if clip.dip is not None and finding.step == clip.dip.step:
            return True
        return finding.step in store.steps and finding.env in (None, *store.env_ids)

    def _show_plot(self, finding: Finding) -> None:
        store, channel = self._controls.store, finding.channel
        if channel is not None:
            field = store.layout.fields.get(channel)
            given = store.origin.given_names(channel, field.shape) if field else []
            if isinstance(finding.component, str) and store.origin.inferred.are_due(channel, given):
                # The plot finds the name in the background.
                self._controls.wanted_plot = channel, finding.component
                return
            measure = search.measure_of(store, channel, finding.component)
            component = finding.component if measure.size == 1 else None
            # A plot takes no index from the end.
            component = measure.component if isinstance(component, int) else component
            self._controls.wanted_plot = channel, component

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

    def _draw_of_run(self, ui: Widgets, findings: list[Finding]) -> None:
        strip = self._controls.run
        assert strip is not None
        ui.heading("Elsewhere in the run")
        for index, finding in enumerate(findings):
            is_clicked = self._draw_card(ui, f"of_run{index}", finding)
            if finding.step is not None:
                ui.tip(f"Open the clip nearest to step {finding.step:,}")
                if is_clicked:
                    strip.open_event(finding.step)

    def _draw_card(self, ui: Widgets, key: str, finding: Finding) -> bool:
        title, colour = finding.title or finding.kind, _COLOURS[finding.severity]
        return ui.card(key, title, finding.text, colour, finding == self.chosen)

    def _tip(self, finding: Finding) -> str:
        places = [] if finding.env is None else [f"env {finding.env}"]
        if finding.step in self._controls.report.steps:
            places.append(f"step {finding.step:,}")
        tip = f"A {finding.severity}." + (f" Go to {', '.join(places)}." if places else "")
        has_left = finding.step is not None and finding.step not in self._controls.report.steps
        return f"{tip} Its step has left the history." if has_left else tip

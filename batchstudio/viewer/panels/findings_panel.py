"""The Findings panel: what `explain` has to say. A click shows one in the scene and the plots."""

import dataclasses

import numpy as np

from batchstudio.analysis.checks import dips
from batchstudio.analysis.checks.examination import Examination
from batchstudio.analysis.checks.registry import Finding
from batchstudio.history.region import span
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Widgets

# The title of each kind of finding, and the overlay that shows it.
_KINDS = {
    "not_finite": ("Not finite", ""),
    "dip": ("Dip", "trail"),
    "dropped": ("Dropped by the engine", "contacts"),
    "saturation": ("At a force limit", "joints"),
    "joint_limit": ("At a joint limit", "joints"),
    "penetration": ("Deep contact", "contacts"),
    "chatter": ("Chatter", "joints"),
    "termination": ("Ended early", "trail"),
    "reward_term": ("Low reward", "trail"),
    "cause": ("What set them apart", "trail"),
}
# ImGui draws a hidden tab too while it is being docked, and an examination may compile.
_DOCKING_FRAMES = 4
_GRAVE = ("not_finite", "dropped")


@dataclasses.dataclass(eq=False)
class Examined:
    """The result of one examination. It fills up meanwhile, so that the gravest show at once."""

    scope: str = ""
    findings: list[Finding] = dataclasses.field(default_factory=list)
    left_out: list[str] = dataclasses.field(default_factory=list)
    is_complete: bool = False


class FindingsPanel:
    """The Findings panel. It examines the history when it is first shown, and at each pause.

    Attributes:
        examined: The newest examination.
        chosen: The finding that was clicked last.
        only_selected: Whether the findings are only of the selected env.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self.query: BackgroundQuery[None] = BackgroundQuery(rest=0.5)
        self.examined = Examined()
        self.chosen: Finding | None = None
        self.only_selected = False
        self._moment: object = None
        self._frames_drawn = 0
        self._added_overlay = ""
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
            if self.examined.findings:
                self._waiting_at = None
                self.show(self.examined.findings[0])
        elif self._has_arrived:
            # A user who has begun to look around is left alone.
            self._waiting_at = None

    def show(self, finding: Finding) -> None:
        """Goes to a finding's env and step, with the plot and the overlay that show it."""
        controls = self._controls
        self.chosen = finding
        position = int(np.searchsorted(controls.store.env_ids, finding.env))
        controls.jump(position, finding.step if finding.step in controls.report.steps else None)
        if finding.channel is not None:
            controls.wanted_plot = finding.channel, finding.component
        _, overlay = _KINDS[finding.kind]
        if overlay != self._added_overlay:
            if self._added_overlay:
                controls.switch_overlay(self._added_overlay, False)
            self._added_overlay = "" if overlay in controls.overlays.names else overlay
        if overlay:
            controls.switch_overlay(overlay, True)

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
        for index, finding in enumerate(list(examined.findings)):
            self._draw_finding(ui, f"finding{index}", finding)
        widgets.progress_bar(ui, "findings", self.query)
        if self.query.problem:
            ui.error(self.query.problem)
        elif self.query.busy and not self.query.meter.what:
            ui.text("Looking...", widgets.MUTED)
        elif examined.is_complete and not examined.findings:
            ui.text("Nothing was found.")
        for sentence in list(examined.left_out):
            ui.text(sentence, widgets.MUTED, wrap=True)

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
        examination = Examination(controls.store, env, among)
        scope = f"Steps {span(examination.steps)}."
        if env is None and among is not None and len(among) < controls.num_envs:
            scope += f" Only the clip's {len(among)} envs. {controls.way_to_all_envs}"
        if controls.store.origin.has_ghost:
            scope += " The ghost is not examined. Open it alone for its findings."
        self.examined = examined = Examined(scope, left_out=examination.left_out)
        if (clip := controls.report.clip) is not None and clip.dip is not None and env is None:
            examined.findings.append(dips.finding(clip.dip))
        for finding in examination.findings():
            examined.findings.append(finding)
        examined.is_complete = True

    def _draw_finding(self, ui: Widgets, key: str, finding: Finding) -> None:
        title, _ = _KINDS[finding.kind]
        colour = widgets.DANGER if finding.kind in _GRAVE else widgets.WARNING
        if ui.card(key, title, finding.text, colour, finding == self.chosen):
            self.show(finding)
        is_kept = finding.step in self._controls.report.steps
        step = f"step {finding.step:,}" if is_kept else "but its step has left the history"
        ui.tip(f"Go to env {finding.env}, {step}")

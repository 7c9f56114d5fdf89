"""The strip above the timeline: a run's curve from start to end, with marks for its clips."""

import bisect
import sys
import textwrap
import time
from collections.abc import Callable
from typing import NamedTuple

from mujoco.studio import viewer_protocol

from batchstudio.analysis.checks import dips
from batchstudio.analysis.checks.registry import Finding, LoggedRun
from batchstudio.history.origin import tags_text
from batchstudio.history.ring.totals import EPISODE_LENGTH
from batchstudio.history.runs import fine_curves, run_folder
from batchstudio.history.runs.run_index import ClipFiles, RunIndex
from batchstudio.viewer.events import BackEvent, ClipEvent, Report
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.panels import run_chart
from batchstudio.viewer.panels.chart import COLOURS, Chart, Curves
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Area, Colour, Widgets

HEIGHT_EMS = 8.6
_CHART_EMS, _MARKS_EMS = 5.0, 1.1
_POLL_SECONDS = 2.0
# A click this near to a sag is meant for it.
_REACH_EMS = 0.4
# The colour and the radius, in ems, of each kind of clip. The later ones are drawn on top.
_MARKS = {
    run_folder.PERIODIC: (widgets.MUTED, 0.18),
    run_folder.DIP: (widgets.WARNING, 0.32),
    run_folder.INCIDENT: (widgets.DANGER, 0.32),
}
_CURVE_OF_SIGNAL = {
    run_folder.FAILURES: fine_curves.FAILED,
    run_folder.EPISODE_LENGTH: EPISODE_LENGTH,
}


class _Dot(NamedTuple):
    """The mark of a clip, or else of a resume or a missing rank. Its place and size are pixels."""

    x: float
    radius: float
    colour: Colour
    clip: ClipFiles | None
    text: str = ""


class RunStrip:
    """Shows a run, and asks for its clips. It outlasts the panels, which each clip makes anew.

    Attributes:
        run: The run.
        index: What the run had when it was last read.
        name: The curve that is shown.
    """

    def __init__(
        self,
        viewer: viewer_protocol.Viewer,
        run: LoggedRun,
        ask: Callable[[Callable[[], None]], None],
    ) -> None:
        """`ask` takes an action that replaces the rows on show, once the user has agreed."""
        self._viewer, self._ask = viewer, ask
        self.run = run
        self.query: BackgroundQuery[RunIndex] = BackgroundQuery()
        self.index = RunIndex()
        self.name = ""
        self._chart = Chart()
        self._curves: Curves | None = None
        self._names: list[str] = []
        self._curves_name = ""
        self._dots: list[_Dot] = []
        self._dots_key: object = None
        # The clips, in the order in which the keys go through them.
        self._clips: list[ClipFiles] = []
        self._pressed_step: int | None = None
        # The clip that was asked for last, which may still be loading.
        self._wanted: ClipFiles | None = None
        self._shown: ClipFiles | None = None

    def update(self, report: Report) -> None:
        """Call it in every frame, also while the strip is hidden."""
        index = self.query.poll(None, self.run.reader.read, time.monotonic() // _POLL_SECONDS)
        if index is not None and index is not self.index:
            self._curves = self._dots_key = None
            self.index, self._clips = index, sorted(index.clips, key=_order)
        if report.clip is not self._shown and report.store.origin.parent is None:
            self._shown = report.clip
            self._wanted = report.clip and (self._wanted or report.clip)
            if report.clip is not None and (dip := report.clip.dip) is not None:
                self.name = _CURVE_OF_SIGNAL.get(dip.signal, "reward")

    def open(self, clip: ClipFiles | None, step: int | None = None) -> None:
        """Shows a clip on its worst env. With a `step`, it waits there."""
        if clip is not None:
            self._ask(lambda: self._request(clip, step))

    def open_event(self, step: int) -> None:
        """Shows the clip of the dip that begins at a step, or else the nearest clip."""
        noticed = {dip.noticed for dip in self.index.dips if dip.step == step}
        own = [c for c in self._clips if c.why == run_folder.DIP and c.step in noticed]
        self.open(own[0] if own else self.index.nearest_clip(step))

    def show_finding(self, finding: Finding) -> None:
        """Shows a finding's curve, if the run has it, and opens the clip nearest to its step."""
        if finding.channel in run_chart.names_of(self.index):
            self.name = finding.channel
        if finding.step is not None:
            self.open_event(finding.step)

    def _open_near(self, step: int, reach: float) -> None:
        """Goes to the deepest sag within `reach` steps, or else as near to the step as it can."""
        if sag := run_chart.deepest_sag(self.index, self.name, step, reach):
            self.open(sag, sag.focus)
        elif clip := self.index.nearest_clip(step):
            self.open(clip, step if step in clip.steps else run_chart.sag_of(clip))

    def _request(self, clip: ClipFiles, step: int | None) -> None:
        self._wanted = clip
        self._viewer.send_to_sim(ClipEvent(clip, step))

    def neighbour(self, by: int) -> ClipFiles | None:
        """Returns the next clip (`by=1`) or the previous one (-1). A trainer comes after all."""
        here = (sys.maxsize, False, 0) if self._wanted is None else _order(self._wanted)
        place = bisect.bisect_left(self._clips, here, key=_order) - 1
        if by > 0:
            place = bisect.bisect_right(self._clips, here, key=_order)
        return self._clips[place] if 0 <= place < len(self._clips) else None

    def draw(self, ui: Widgets, report: Report) -> None:
        curves = self._current_curves()
        self._draw_buttons(ui, report, curves)
        cursor = report.step if report.store.origin.parent is None else -1
        corner, width = ui.imgui.GetCursorScreenPos(), max(ui.room, 1)
        step = self._chart.draw(ui, "run", curves if self.name else None, cursor, _CHART_EMS)
        if self.query.result is not None and not self.name:
            text = "The run has no point yet." if self.index.is_live else "The run has no curves."
            ui.painter().text((corner.x + ui.em / 2, corner.y + ui.em / 3), text, widgets.MUTED)
        if step is not None and step != self._pressed_step:
            reach = _REACH_EMS * ui.em / width * curves.steps[-1]
            self._open_near(step, max(reach, curves.steps.step))
        self._pressed_step = step
        self._draw_marks(ui, curves.steps)

    def close(self) -> None:
        self.query.close()

    def _draw_buttons(self, ui: Widgets, report: Report, curves: Curves) -> None:
        for by, icon, tip in (
            (-1, widgets.PREVIOUS, "The previous clip (Shift+Left)"),
            (1, widgets.NEXT, "The next clip (Shift+Right)"),
        ):
            clip = self.neighbour(by)
            if ui.button(f"{icon}###clip{by}", tip, width=2.2, enabled=clip is not None):
                self.open(clip)
            ui.same_line()
        if self.name:
            self.name = ui.select("curve", self.name, self._names, 12)
            ui.tip("The 5th, 50th and 95th percentile over the envs are grey")
            ui.same_line()
        for line in (each for each in curves.series if each.name):
            ui.label(f"{line.name}  ", line.colour)
            ui.tip("Its worst value among the steps of each column")
            ui.same_line()
        if report.clip is not None and report.can_go_back:
            if ui.button("Back to the trainer"):
                self._viewer.send_to_sim(BackEvent())
            ui.same_line()
        if self.query.problem:
            ui.label(self.query.problem, widgets.DANGER)
        elif report.clip is None:
            ui.label("Click the run to open a clip.", widgets.MUTED)
        else:
            ui.label(_title(report.clip), _MARKS[report.clip.why][0])
            ui.same_line()
            tags = dict(report.clip.tags)
            tags.pop("checkpoint", None)
            ui.label(ui.fitted(tags_text(tags), ui.room), widgets.MUTED)
            ui.tip(tags_text(report.clip.tags, "\n"))

    def _draw_marks(self, ui: Widgets, steps: range) -> None:
        area, paint = ui.area("clips", _MARKS_EMS), ui.painter()
        middle = area.y + area.height / 2
        top = area.y - _CHART_EMS * ui.em - ui.imgui.GetStyle().ItemSpacing.y
        if self._dots_key != (key := (area.rect, ui.em, steps)):
            self._dots_key, self._dots = key, _dots_of(self.index, area, ui.em, steps)
        for dip in self.index.dips:
            left, right = (_x_of(step, area, steps) for step in (dip.step, dip.last))
            paint.box((left - 1, top), (right + 1, middle), widgets.faded(widgets.WARNING, 0.25))
        if self._wanted is not None:
            x = _x_of(self._wanted.focus, area, steps, ui.em / 2)
            paint.disc((x, middle), 0.5 * ui.em, widgets.ACCENT)
        for x, radius, colour, clip, _ in self._dots:
            if clip is None:
                paint.box((x - 0.5, top), (x + 0.5, middle), colour)
                paint.box((x - radius, middle - radius), (x + radius, middle + radius), colour)
            else:
                paint.disc((x, middle), radius, colour)
        if self._dots and (area.hovered or area.clicked):
            # A large mark is hit wherever it is drawn, even among many small ones.
            dot = min(self._dots, key=lambda dot: abs(dot.x - area.mouse[0]) - 2 * dot.radius)
            ui.popup(_description(dot.clip) if dot.clip else textwrap.fill(dot.text, 70))
            if area.clicked and dot.clip:
                self.open(dot.clip, run_chart.sag_of(dot.clip))

    def _current_curves(self) -> Curves:
        if self._curves is None or self._curves_name != self.name:
            self._names = run_chart.names_of(self.index)
            self.name = self.name or next(iter(self._names), "")
            self._curves = run_chart.curves_of(self.index, self.name)
            self._curves_name = self.name
        return self._curves


def _x_of(step: int, area: Area, steps: range, margin: float = 0.0) -> float:
    return area.x + min(max(area.width * step / steps[-1], margin), area.width - margin)


def _dots_of(index: RunIndex, area: Area, em: float, steps: range) -> list[_Dot]:
    """Returns the marks, in the order in which they are drawn."""
    dots: dict[tuple[str, float], _Dot] = {}
    for why, (colour, ems) in _MARKS.items():
        # A long run has more clips than pixels. Of those in one place, the worst stands for all.
        for clip in sorted((c for c in index.clips if c.why == why), key=lambda c: c.score):
            x = _x_of(clip.focus, area, steps, em / 2)
            dots.setdefault((why, x // (ems * em)), _Dot(x, ems * em, colour, clip))
    for mark in index.marks:
        x, colour = _x_of(mark.step, area, steps), widgets.DANGER if mark.is_warning else COLOURS[2]
        dots[mark.text, x] = _Dot(x, 0.25 * em, colour, None, mark.text)
    # The marks of dips and incidents go on top, since they can be clicked.
    return sorted(dots.values(), key=lambda dot: dot.radius)


def _order(clip: ClipFiles) -> tuple[int, bool, int]:
    # A periodic clip may turn out to be a dip's while it is on show.
    return clip.step, clip.why == run_folder.INCIDENT, clip.envs[0]


def _title(clip: ClipFiles) -> str:
    if clip.dip is not None:
        return f"Dip from step {clip.dip.step:,}"
    if clip.why == run_folder.PERIODIC:
        return f"Clip up to step {clip.step:,}"
    return f"{clip.why.capitalize()} at step {clip.focus:,}"


def _description(clip: ClipFiles) -> str:
    if clip.dip is None:
        return _title(clip)
    return f"{_title(clip)}\n{textwrap.fill(dips.finding_of(clip.dip).text, 70)}"

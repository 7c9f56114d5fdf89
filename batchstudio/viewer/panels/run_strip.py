"""The strip above the timeline: a run's curve from start to end, with marks for its clips."""

import sys
import textwrap
import time
from collections.abc import Callable

import numpy as np
from mujoco.studio import viewer_protocol

from batchstudio.analysis.checks import dips
from batchstudio.analysis.checks.registry import LoggedRun
from batchstudio.history import run_folder, run_index
from batchstudio.history.ring.totals import EPISODE_LENGTH
from batchstudio.history.run_index import ClipFiles, RunIndex
from batchstudio.history.schema.channels import REWARD_TERMS
from batchstudio.viewer.events import BackEvent, ClipEvent, Report
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.panels.chart import Chart, Curves, Series
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Widgets

HEIGHT_EMS = 8.6
_CHART_EMS, _MARKS_EMS = 5.0, 1.1
_POLL_SECONDS = 2.0
_MIN_SAMPLES = 400
# The colour and the radius, in ems, of each kind of clip. The later ones are drawn on top.
_MARKS = {
    run_folder.PERIODIC: (widgets.MUTED, 0.18),
    run_folder.DIP: (widgets.WARNING, 0.32),
    run_folder.INCIDENT: (widgets.DANGER, 0.32),
}


class RunStrip:
    """Shows a run, and asks for its clips. It outlasts the panels, which each clip makes anew.

    Attributes:
        run: The run.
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
        self.name = ""
        self._chart = Chart()
        self._curves: Curves | None = None
        self._names: list[str] = []
        self._curves_key: object = None
        # The clip that was asked for last, which may still be loading.
        self._wanted: ClipFiles | None = None
        self._shown: ClipFiles | None = None

    @property
    def index(self) -> RunIndex:
        return self.query.result or RunIndex()

    def update(self, report: Report) -> None:
        """Call it in every frame, also while the strip is hidden."""
        self.query.poll(None, self.run.reader.read, time.monotonic() // _POLL_SECONDS)
        if report.clip is not self._shown and report.store.origin.parent is None:
            self._shown = report.clip
            self._wanted = report.clip and (self._wanted or report.clip)
            if report.clip is not None and (dip := report.clip.dip) is not None:
                self.name = "reward" if dip.signal == run_folder.REWARD else EPISODE_LENGTH

    def open(self, clip: ClipFiles | None) -> None:
        if clip is not None and clip != self._wanted:
            self._ask(lambda: self._request(clip))

    def _request(self, clip: ClipFiles) -> None:
        self._wanted = clip
        self._viewer.send_to_sim(ClipEvent(clip))

    def neighbour(self, by: int) -> ClipFiles | None:
        """Returns the next clip (`by=1`) or the previous one (-1). A trainer comes after all."""
        here = (sys.maxsize, "", 0) if self._wanted is None else _order(self._wanted)
        if by > 0:
            return min((c for c in self.index.clips if _order(c) > here), key=_order, default=None)
        return max((c for c in self.index.clips if _order(c) < here), key=_order, default=None)

    def draw(self, ui: Widgets, report: Report) -> None:
        curves = self._current_curves()
        self._draw_buttons(ui, report)
        cursor = report.step if report.store.origin.parent is None else -1
        corner = ui.imgui.GetCursorScreenPos()
        step = self._chart.draw(ui, "run", curves if self.name else None, cursor, _CHART_EMS)
        if self.query.result is not None and not self.name:
            text = "The run has no point yet." if self.index.is_live else "The run has no curves."
            ui.painter().text((corner.x + ui.em / 2, corner.y + ui.em / 3), text, widgets.MUTED)
        if step is not None:
            self.open(self.index.nearest_clip(step))
        self._draw_marks(ui, curves.steps)

    def close(self) -> None:
        self.query.close()

    def _draw_buttons(self, ui: Widgets, report: Report) -> None:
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
            ui.tip("The 5th, 50th and 95th percentile over the envs")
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
            ui.label(ui.fitted(run_index.tags_text(tags), ui.room), widgets.MUTED)
            ui.tip(run_index.tags_text(report.clip.tags, "\n"))

    def _draw_marks(self, ui: Widgets, steps: range) -> None:
        area, paint, index = ui.area("clips", _MARKS_EMS), ui.painter(), self.index
        middle, margin = area.y + area.height / 2, ui.em / 2

        def x_of(step: int) -> float:
            x = area.x + area.width * step / steps[-1]
            return min(max(x, area.x + margin), area.x + area.width - margin)

        for dip in index.dips:
            top = area.y - _CHART_EMS * ui.em - ui.imgui.GetStyle().ItemSpacing.y
            low, high = (x_of(dip.step) - 1, top), (x_of(dip.last) + 1, middle)
            paint.box(low, high, widgets.faded(widgets.WARNING, 0.35))
        if self._wanted is not None:
            paint.disc((x_of(self._wanted.step), middle), 0.5 * ui.em, widgets.ACCENT)
        # A long run has more clips than pixels, so each pixel is drawn once.
        marks = {(c.why, round(x_of(c.step))): c for c in reversed(index.clips)}
        for why, (colour, radius) in _MARKS.items():
            for x in (x for kind, x in marks if kind == why):
                paint.disc((x, middle), radius * ui.em, colour)
        if marks and (area.hovered or area.clicked):
            # A large mark is hit wherever it is drawn, even among many small ones.
            nearest = min(
                marks, key=lambda m: abs(m[1] - area.mouse[0]) - 2 * _MARKS[m[0]][1] * ui.em
            )
            ui.popup(self._description(marks[nearest]))
            if area.clicked:
                self.open(marks[nearest])

    def _description(self, clip: ClipFiles) -> str:
        if clip.dip is None:
            return _title(clip)
        return f"{_title(clip)}\n{textwrap.fill(dips.finding_of(clip.dip).text, 70)}"

    def _current_curves(self) -> Curves:
        """Returns the chosen curve at evenly spaced steps. A point stands for all it covers."""
        index = self.index
        last = max([1, *(each.step for each in (*index.points[-1:], *index.clips[-1:]))])
        key = self.name, len(index.points), last
        if self._curves is None or key != self._curves_key:
            self._names = sorted(index.curve_names, key=_place_in_list)
            self.name = self.name or next(iter(self._names), "")
            stride = max(last // max(_MIN_SAMPLES, 2 * len(index.points)), 1)
            steps = range(last % stride, last + 1, stride)
            values = np.vstack([index.curve(self.name), np.full((1, 3), np.nan)])
            bands = values[np.searchsorted(index.steps, steps)]
            median = Series("", bands[:, 1], widgets.ACCENT)
            self._curves = Curves(steps, [median], bands)
            self._curves_key = self.name, len(index.points), last
        return self._curves


def _order(clip: ClipFiles) -> tuple[int, str, int]:
    return clip.step, clip.why, clip.envs[0]


def _title(clip: ClipFiles) -> str:
    if clip.dip is not None:
        return f"Dip of the {clip.dip.signal} from step {clip.dip.step:,}"
    if clip.why == run_folder.PERIODIC:
        return f"Clip up to step {clip.step:,}"
    return f"{clip.why.capitalize()} at step {clip.focus:,}"


def _place_in_list(name: str) -> tuple[bool, ...]:
    """Sorts the reward first, and then the episodes' length and the reward's terms."""
    return name != "reward", name != EPISODE_LENGTH, not name.startswith(REWARD_TERMS)

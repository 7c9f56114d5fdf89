"""The strip above the timeline: a run's curves from start to end, its findings and its clips."""

import bisect
import pathlib
import sys
import time
from collections.abc import Callable

from mujoco.studio import viewer_protocol

from batchstudio.analysis.checks.registry import Finding, LoggedRun
from batchstudio.analysis.checks.run_examination import RunExamination
from batchstudio.analysis.run_axis import RunPair
from batchstudio.history.origin import tags_text
from batchstudio.history.ring.totals import BIN_STEPS, EPISODE_LENGTH
from batchstudio.history.runs import fine_curves, run_folder
from batchstudio.history.runs.run_index import ClipFiles, RunIndex
from batchstudio.viewer.events import BackEvent, ClipEvent, Report
from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.panels import run_chart, run_lanes
from batchstudio.viewer.panels.run_lanes import Lanes
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Area, Widgets

HEIGHTS_EMS = _OF_INCIDENTS, _OF_RUN = 7.6, 13.4
"""A folder of incidents has no curves, and needs less room than a run."""
# The lanes and their marks take all the height that these two leave.
_BUTTONS_EMS, _TIMELINE_EMS = 2.2, 4.9
_MAX_CURVES = 8
_POLL_SECONDS = 2.0
# A click this near to a sag is meant for it.
_REACH_EMS = 0.4
_CURVE_OF_SIGNAL = {
    run_folder.FAILURES: fine_curves.FAILED,
    run_folder.EPISODE_LENGTH: EPISODE_LENGTH,
}


class RunStrip:
    """Shows a run, and asks for its clips. It outlasts the panels, which each clip makes anew.

    Attributes:
        run: The run.
        height_ems: The least height of the strip.
        index: What the run had when it was last read.
        findings: What `explain` says of the run, once that is known.
        finding: The finding whose mark is highlighted, if any.
        lanes: Where the curves and the marks were last drawn.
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
        self.height_ems = _OF_RUN if run_folder.is_marked(run.reader.path) else _OF_INCIDENTS
        self._runs = [run, run.ghost] if isinstance(run, RunPair) else [run]
        self._run_names = run.names if isinstance(run, RunPair) else []
        self.query: BackgroundQuery[list[RunIndex]] = BackgroundQuery()
        self.examining: BackgroundQuery[list[Finding]] = BackgroundQuery()
        self._examination = RunExamination(run)
        self.index = RunIndex()
        self._indices = [self.index]
        self._contents: object = None
        self.findings: list[Finding] = []
        self.finding: Finding | None = None
        self._offered: list[str] = []
        self._defaults: list[str] = []
        self._chosen: list[str] | None = None
        # The curve of the last finding or dip, which is shown until the next.
        self._evidence = ""
        self.lanes: Lanes | None = None
        self._lanes_key: object = None
        # The clips, in the order in which the keys go through them.
        self._clips: list[ClipFiles] = []
        self._pressed_at: float | None = None
        # The clip that was asked for last, which may still be loading.
        self._wanted: ClipFiles | None = None
        self._shown: ClipFiles | None = None

    @property
    def names(self) -> list[str]:
        """The curves that are shown, from the top."""
        chosen = self._defaults if self._chosen is None else self._chosen
        is_extra = self._evidence in self._offered and self._evidence not in chosen
        return [self._evidence, *chosen] if is_extra else chosen

    def add(self, name: str) -> None:
        self._chosen = [*(each for each in self.names if each != name), name]

    def remove(self, name: str) -> None:
        self._chosen, self._evidence = [each for each in self.names if each != name], ""

    def update(self, report: Report) -> None:
        """Call it in every frame, also while the strip is hidden."""
        indices = self.query.poll(None, self._read, time.monotonic() // _POLL_SECONDS)
        if indices is not None and indices is not self._indices:
            self._take(indices)
        if self._contents is not None:
            self.findings = self.examining.poll(None, self._examine, self._contents) or []
        if report.clip is not self._shown and report.store.origin.parent is None:
            self._shown = report.clip
            self._wanted = report.clip and (self._wanted or report.clip)
            if report.clip and (dip := report.clip.dip) and self.finding is None:
                self._evidence = _CURVE_OF_SIGNAL.get(dip.signal, "reward")

    def open(self, clip: ClipFiles | None, step: int | None = None) -> None:
        """Shows a clip on its first env, which is its worst. With a `step`, it waits there."""
        if clip is not None:
            self.finding = None
            self._ask(lambda: self._request(clip, step))

    def show_finding(self, finding: Finding) -> None:
        """Highlights a finding's mark, shows its curve, and opens the clip nearest to its step."""
        step, env = finding.step, finding.env
        if step is not None and (clip := self._clip_of(finding, step)) is not None:
            if env is not None and env in clip.read_envs():
                clip = clip._replace(envs=[env, *(each for each in clip.envs if each != env)])
            # A dip is plainest at its deepest, where its clip opens.
            self.open(clip, step if step in clip.steps and finding.kind != "dip" else clip.focus)
        # The run's own finding may say more, and knows its step even if this one does not.
        alike = (f for f in self.findings if f.key == finding.key and finding.text in f.text)
        self.finding = (
            next(alike, None) if step is None and finding not in self.findings else finding
        )
        self._evidence = finding.channel or ""

    def neighbour(self, by: int) -> ClipFiles | None:
        """Returns the next clip (`by=1`) or the previous one (-1). A trainer comes after all."""
        here = (sys.maxsize, False, ()) if self._wanted is None else _order(self._wanted)
        place = bisect.bisect_left(self._clips, here, key=_order) - 1
        if by > 0:
            place = bisect.bisect_right(self._clips, here, key=_order)
        return self._clips[place] if 0 <= place < len(self._clips) else None

    def draw(self, ui: Widgets, report: Report) -> None:
        self._draw_buttons(ui, report)
        spare = ui.imgui.GetContentRegionAvail().y / ui.em - _TIMELINE_EMS
        area = ui.area("run", max(spare, self.height_ems - _BUTTONS_EMS))
        paint, names, ink = ui.painter(), self.names, ui.text_colour
        key = area.rect, ui.em, ink, self._contents, names, self.findings
        if self.lanes is None or self._lanes_key != key:
            self._lanes_key = key
            self.lanes = Lanes(ui, area, self._indices, names, self.findings)
        lanes = self.lanes
        lanes.draw(paint, self._wanted, self.finding)
        if report.store.origin.parent is None:
            x = lanes.x_of(report.step)
            paint.box((x, lanes.top), (x + 1, lanes.bottom), widgets.faded(ink, 0.7))
        if self.query.result is not None and not self._offered:
            text = "No curves yet." if self.index.is_live else "No curves."
            paint.text((area.x + ui.em / 2, lanes.top + ui.em / 3), text, widgets.MUTED)
        if area.hovered or area.pressed:
            self._follow_mouse(ui, area, lanes)
        if not area.pressed:
            self._pressed_at = None

    def close(self) -> None:
        self.query.close()
        self.examining.close()

    def _read(self) -> list[RunIndex]:
        return [each.reader.read() for each in self._runs]

    def _examine(self) -> list[Finding]:
        return [each for each in self._examination.findings() if not each.is_left_out]

    def _take(self, indices: list[RunIndex]) -> None:
        """Takes what has been read. Nothing is computed again unless a run has changed."""
        self._indices, self.index = indices, indices[0]
        contents = [
            (len(each.points), each.is_live, each.marks, [(c.paths, c.why) for c in each.clips])
            for each in indices
        ]
        if contents != self._contents:
            self._contents, self._clips = contents, sorted(self.index.clips, key=_order)
            self._offered = list(dict.fromkeys(n for i in indices for n in run_chart.names_of(i)))
            self._defaults = run_chart.defaults_among(self._offered)

    def _clip_of(self, finding: Finding, step: int) -> ClipFiles | None:
        """Returns the clip that best shows a finding. Several may have its step."""
        if finding.kind == "dip":
            noticed = {dip.noticed for dip in self.index.dips if dip.step == step}
            if own := [c for c in self._clips if c.why == run_folder.DIP and c.step in noticed]:
                return own[0]
        having = [c for c in self._clips if step in c.steps or step == c.step]
        having.sort(key=lambda c: (c.step != finding.values.get("clip_step", step), c.score))
        with_env = (c for c in having if finding.env is None or finding.env in c.read_envs())
        return next(with_env, None) or self.index.nearest_clip(step)

    def _request(self, clip: ClipFiles, step: int | None) -> None:
        self._wanted = clip
        self._viewer.send_to_sim(ClipEvent(clip, step))

    def _follow_mouse(self, ui: Widgets, area: Area, lanes: Lanes) -> None:
        (x, y), name = area.mouse, lanes.name_at(area.mouse[1])
        if dot := lanes.dot_at(x, y):
            ui.popup(dot.describe())
            if area.clicked and dot.clip:
                self.open(dot.clip, run_chart.sag_of(dot.clip))
            elif area.clicked and (own := dot.findings):
                place = own.index(self.finding) + 1 if self.finding in own else 0
                self.show_finding(own[place % len(own)])
        elif name and x >= lanes.left:
            ui.popup(lanes.describe(x))
            if area.pressed and x != self._pressed_at:
                self._pressed_at, step = x, lanes.step_at(x)
                reach = abs(
                    lanes.step_at(x + _REACH_EMS * ui.em) - lanes.step_at(x - _REACH_EMS * ui.em)
                )
                self._open_near(name, step, max(reach / 2, BIN_STEPS))
        elif name and self._pressed_at is None:
            ui.popup(f"Remove {name}" if lanes.is_cross(x) else name)
            if area.clicked and lanes.is_cross(x):
                self.remove(name)

    def _open_near(self, name: str, step: int, reach: float) -> None:
        """Goes to a curve's deepest sag within `reach` steps, or else nearest to the step."""
        if sag := run_chart.deepest_sag(self.index, name, step, reach):
            self.open(sag, sag.focus)
        elif clip := self.index.nearest_clip(step):
            self.open(clip, step if step in clip.steps else run_chart.sag_of(clip))

    def _draw_buttons(self, ui: Widgets, report: Report) -> None:
        for by, icon, tip in (
            (-1, widgets.PREVIOUS, "The previous clip (Shift+Left)"),
            (1, widgets.NEXT, "The next clip (Shift+Right)"),
        ):
            clip = self.neighbour(by)
            if ui.button(f"{icon}###clip{by}", tip, width=2.2, enabled=clip is not None):
                self.open(clip)
            ui.same_line()
        names = self.names
        if len(names) < min(len(self._offered), _MAX_CURVES):
            others = [name for name in self._offered if name not in names]
            if (picked := ui.choice("curve", "Add a curve", others, 8.5)) is not None:
                self.add(others[picked])
            ui.same_line()
        if report.clip is not None and report.can_go_back:
            if ui.button("Back to the trainer"):
                self._viewer.send_to_sim(BackEvent())
            ui.same_line()
        self._draw_legend(ui)
        if problem := self.query.problem or self.examining.problem:
            ui.label(problem, widgets.DANGER)
        elif report.clip is None:
            ui.label("Click the run to open a clip.", widgets.MUTED)
        else:
            ui.label(run_lanes.title_of(report.clip), run_lanes.CLIP_MARKS[report.clip.why][0])
            ui.tip(tags_text(report.clip.tags, "\n"))
            if self.examining.result is None:
                ui.same_line()
                ui.label("Looking for findings...", widgets.MUTED)

    def _draw_legend(self, ui: Widgets) -> None:
        room = ui.room / 2 - ui.em
        for name, colour, run in zip(
            self._run_names, run_lanes.RUN_COLOURS, self._runs, strict=False
        ):
            ui.label(f"{ui.fitted(name, room)}  ", colour)
            ui.tip(
                f"{run.reader.path}"
                + "\nThe findings and the clips are of this run." * (run is self.run)
            )
            ui.same_line()
        for name, colour in self.lanes.legend.items() if self.lanes else ():
            ui.label(f"{name}  ", colour)
            ui.tip("Its worst value in each column. The envs' 5, 50 and 95% are grey.")
            ui.same_line()


def _order(clip: ClipFiles) -> tuple[int, bool, tuple[pathlib.Path, ...]]:
    # A periodic clip may turn out to be a dip's while it is on show.
    return clip.step, clip.why == run_folder.INCIDENT, clip.paths[:1]

"""Lays out a run's curves one above another on one x axis, with its findings and its clips."""

import dataclasses
import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from batchstudio.analysis import progress, run_axis
from batchstudio.analysis.checks import dips
from batchstudio.analysis.checks.registry import FAULT, NOTE, SEVERITIES, WARNING, Finding
from batchstudio.history.runs import run_folder
from batchstudio.history.runs.run_index import ClipFiles, RunIndex
from batchstudio.viewer.panels import chart, run_chart
from batchstudio.viewer.panels.chart import COLOURS, ChartShapes, Curves, Scale
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Area, Colour, Painter, Widgets

RUN_COLOURS = COLOURS[0], COLOURS[3]
"""The colours of a run and of its ghost. Orange and red are for the marks."""
CLIP_MARKS = {
    run_folder.PERIODIC: (widgets.MUTED, 0.18),
    run_folder.DIP: (widgets.WARNING, 0.32),
    run_folder.INCIDENT: (widgets.DANGER, 0.32),
}
"""The colour and the radius, in ems, of each kind of clip. The later ones are drawn on top."""
_FINDING_MARKS = {
    FAULT: (widgets.DANGER, 0.48),
    WARNING: (widgets.WARNING, 0.48),
    NOTE: (widgets.ACCENT, 0.24),
}
# The columns on the left, for a curve's cross, its name and its scale, and a row of marks.
_CROSS_EMS, _NAME_EMS, _SCALE_EMS, _ROW_EMS = 1.2, 9.5, 4.0, 1.1
# In a strip narrower than this, a curve's scale goes under its name.
_NARROW_EMS, _NARROW_NAME_EMS = 40, 7.8
_MAX_LISTED, _TIP_WIDTH = 6, 70


class Dot(NamedTuple):
    """The mark of a clip, of some findings, or of a resume. Its place and size are pixels."""

    x: float
    radius: float
    colour: Colour
    clip: ClipFiles | None = None
    findings: Sequence[Finding] = ()
    text: str = ""

    def describe(self) -> str:
        if self.clip is not None:
            dip = self.clip.dip
            text = (
                "" if dip is None else "\n" + textwrap.fill(dips.finding_of(dip).text, _TIP_WIDTH)
            )
            return title_of(self.clip) + text
        if not self.findings:
            return textwrap.fill(self.text, _TIP_WIDTH)
        first, *others = (f"{f.title or f.kind} ({f.severity})" for f in self.findings)
        lines = [first, textwrap.fill(self.findings[0].text, _TIP_WIDTH)]
        if others:
            lines += ["", "Click again for the others here:", *others[:_MAX_LISTED]]
        if len(others) > _MAX_LISTED:
            lines.append(f"and {len(others) - _MAX_LISTED:,} more")
        return "\n".join(lines)


class Lanes:
    """The pixels of the strip, which are computed once for its contents and its size.

    Attributes:
        left: Where the curves begin. Their names are to the left of it.
        top: Where the first lane begins. The findings' marks are above it.
        bottom: Where the last lane ends. The clips' marks and the axis are below it.
    """

    def __init__(
        self,
        ui: Widgets,
        area: Area,
        indices: Sequence[RunIndex],
        names: Sequence[str],
        findings: Sequence[Finding],
    ) -> None:
        """`indices` has the run, and then its ghost if it has one."""
        em = self._em = ui.em
        self._area, self._indices = area, indices
        self._axes = run_axis.axes_of(*indices)
        self._first = min(float(axis.counts[0]) for axis in self._axes)
        self._span = max(float(axis.counts[-1]) for axis in self._axes) - self._first
        self._is_narrow = area.width < _NARROW_EMS * em
        margin = _CROSS_EMS + (_NARROW_NAME_EMS if self._is_narrow else _NAME_EMS + _SCALE_EMS)
        self.left = area.x + margin * em
        self._width = max(area.x + area.width - em / 2 - self.left, 1)
        self.top, self.bottom = area.y + _ROW_EMS * em, area.y + area.height - (_ROW_EMS + 1) * em
        self._lane_height = (self.bottom - self.top) / max(len(names), 1)
        self._curves = {name: _curves_of(indices, name) for name in names}
        self._findings, self._clips = self._marks_of_findings(findings), self._marks_of_clips()
        self._shapes = ChartShapes(ui)
        self._add_axis(ui)
        self._add_events()
        for place, name in enumerate(names):
            self._add_lane(ui, name, self.top + place * self._lane_height)

    def x_of(self, step: int) -> float:
        return float(self._xs(step))

    def step_at(self, x: float, run: int = 0) -> int:
        return self._axes[run].step_at(self._count_at(x))

    def place_of(self, finding: Finding) -> float:
        """Returns the x of a finding's mark. One that has no step is at the run's end."""
        step = finding.step
        return self.x_of(run_axis.last_step(self._indices[0]) if step is None else step)

    def name_at(self, y: float) -> str:
        """Returns the curve at a height, or "" if there is none."""
        names, place = list(self._curves), math.floor((y - self.top) / self._lane_height)
        return names[place] if 0 <= place < len(names) else ""

    def is_cross(self, x: float) -> bool:
        return x < self._area.x + _CROSS_EMS * self._em

    def dot_at(self, x: float, y: float) -> Dot | None:
        """Returns the mark that the mouse means, if it is in a row of marks."""
        if x < self.left - self._em / 2 or self.top <= y < self.bottom:
            return None
        near = [dot for dot in self._findings if abs(dot.x - x) < self._em]
        # A large mark is hit wherever it is drawn, even among many small ones.
        dots = near if y < self.top else self._clips
        return min(dots, key=lambda dot: abs(dot.x - x) - 2 * dot.radius, default=None)

    def describe(self, x: float) -> str:
        """Returns where in training a pixel is, and each curve's value there in each run."""
        count, steps = self._count_at(x), [self.step_at(x, run) for run in range(len(self._axes))]
        has = [axis.counts[0] <= count <= axis.counts[-1] for axis in self._axes]
        run = has.index(True) if any(has) else 0
        place, when = f"step {steps[run]:,}", progress.when(self._indices[run], steps[run])
        lines = [place if when == place else f"{when} ({place})"]
        for name, of_runs in self._curves.items():
            values = [
                _value_at(curves, step) if is_there else "none"
                for curves, step, is_there in zip(of_runs, steps, has, strict=True)
            ]
            lines.append(f"{name}: {' / '.join(values)}")
        return "\n".join(lines)

    def draw(self, paint: Painter, clip: ClipFiles | None, finding: Finding | None) -> None:
        """Draws everything, with a ring around the marks of one clip and of one finding."""
        em = self._em
        above, below = self.top - _ROW_EMS * em / 2, self.bottom + _ROW_EMS * em / 2
        self._shapes.draw(paint)
        if clip is not None:
            paint.disc((self.x_of(clip.focus), below), 0.5 * em, widgets.ACCENT)
        for x, radius, colour, of_clip, _, _ in self._clips:
            if of_clip is None:
                paint.box((x - radius, below - radius), (x + radius, below + radius), colour)
            else:
                paint.disc((x, below), radius, colour)
        for dot in self._findings:
            paint.disc((dot.x, above), dot.radius, dot.colour)
            if dot.text:
                paint.text(
                    (round(dot.x - 0.17 * em), round(above - em / 2)), dot.text, widgets.WHITE
                )
        if finding is not None:
            x, colour = self.place_of(finding), _FINDING_MARKS[finding.severity][0]
            paint.disc((x, above), 0.75 * em, widgets.faded(colour, 0.4))
            paint.box((x - 1, self.top), (x + 1, self.bottom), colour)

    def _xs(self, steps: ArrayLike, run: int = 0) -> np.ndarray:
        return (
            self.left + self._width * (self._axes[run].count_at(steps) - self._first) / self._span
        )

    def _count_at(self, x: float) -> float:
        return self._first + self._span * min(max((x - self.left) / self._width, 0), 1)

    def _add_lane(self, ui: Widgets, name: str, top: float) -> None:
        shapes, em, of_runs = self._shapes, self._em, self._curves[name]
        bottom, scale = top + self._lane_height, Scale.of(*of_runs)
        middle = (top + bottom - em) / 2
        lane = self._area.x, top + 1, self.left + self._width, bottom - 1
        shapes.add_boxes(lane, widgets.faded(ui.text_colour, 0.06))
        shapes.add_text(self._area.x + em / 4, middle, widgets.REMOVE)
        x, labels = self._area.x + _CROSS_EMS * em, scale.labels()
        room, has_two_lines = self.left - x - em / 4, self._lane_height >= 1.9 * em
        if not self._is_narrow:
            heights = [bottom - em - 1, top + 1]
            if len(labels) == 1 or not has_two_lines:
                labels, heights = [" to ".join(labels)], [middle]
            for text, y in zip(labels, heights, strict=True):
                shapes.add_text(self.left - ui.text_width(text) - em / 3, y, text)
            room -= max(map(ui.text_width, labels)) + em / 2
        elif has_two_lines:
            shapes.add_text(x, middle + em / 2, " to ".join(labels))
            middle -= em / 2
        title = name + " (log)" * scale.logarithmic
        if ui.text_width(title) > room:
            title = ui.fitted(title.rpartition("/")[2], room)
        shapes.add_text(x, middle, title, ui.text_colour)
        for run, curves in reversed(list(enumerate(of_runs))):
            shapes.add_curves(curves, self._xs(curves.steps, run), scale, top + 3, bottom - 3)

    def _add_axis(self, ui: Widgets) -> None:
        shapes, em, last = self._shapes, self._em, self._first + self._span
        y, unit = self.bottom + _ROW_EMS * em, self._axes[0].unit
        for text, height in (("findings", self._area.y), ("clips", self.bottom), (unit, y)):
            shapes.add_text(self.left - ui.text_width(text) - em, height, text)
        widest = ui.text_width(f"{last:,.0f}") + 2 * em
        interval, grid = round(chart.round_interval(max(self._span * widest / self._width, 1))), []
        for count in range(math.ceil(self._first / interval) * interval, int(last) + 1, interval):
            x, text = (
                round(self.left + self._width * (count - self._first) / self._span),
                f"{count:,}",
            )
            width, right = ui.text_width(text), self._area.x + self._area.width
            shapes.add_text(min(max(x - width / 2, self.left - em / 3), right - width), y, text)
            grid.append((x, self.top, x + 1, self.bottom))
        shapes.add_boxes(grid, widgets.faded(ui.text_colour, 0.08))

    def _add_events(self) -> None:
        """Shades the dips, and draws a line at each fault, warning and resume."""
        add, top, bottom = self._shapes.add_boxes, self.top, self.bottom
        spans = [self._xs([dip.step, dip.last]) for dip in self._indices[0].dips]
        add([(a - 1, top, b + 1, bottom) for a, b in spans], widgets.faded(widgets.WARNING, 0.15))
        for dot in (each for each in (*self._findings, *self._clips) if each.text):
            add((round(dot.x), top, round(dot.x) + 1, bottom), widgets.faded(dot.colour, 0.7))

    def _marks_of_findings(self, findings: Sequence[Finding]) -> list[Dot]:
        """Returns the marks, the most severe last. Findings that would overlap share one."""
        places: dict[float, list[Finding]] = {}
        for each in sorted(findings, key=lambda each: SEVERITIES.index(each.severity)):
            x = self.place_of(each)
            near = next((other for other in places if abs(other - x) < 0.7 * self._em), x)
            places.setdefault(near, []).append(each)
        dots = []
        for x, own in reversed(places.items()):
            colour, ems = _FINDING_MARKS[own[0].severity]
            dots.append(Dot(x, ems * self._em, colour, None, own, "!" * (own[0].severity != NOTE)))
        return dots

    def _marks_of_clips(self) -> list[Dot]:
        """Returns the marks of the clips and the resumes, in the order in which they are drawn."""
        index, em, dots = self._indices[0], self._em, dict[tuple[str, float], Dot]()
        for why, (colour, ems) in CLIP_MARKS.items():
            # A long run has more clips than pixels. In each place, the worst stands for all.
            clips = sorted((c for c in index.clips if c.why == why), key=lambda c: c.score)
            for clip, x in zip(clips, self._xs([c.focus for c in clips]).tolist(), strict=True):
                dots.setdefault((why, x // (ems * em)), Dot(x, ems * em, colour, clip))
        for mark in index.marks:
            x, colour = self.x_of(mark.step), widgets.DANGER if mark.is_warning else COLOURS[2]
            dots[mark.text, x] = Dot(x, 0.25 * em, colour, text=mark.text)
        # The marks of dips and incidents go on top, since they can be clicked.
        return sorted(dots.values(), key=lambda dot: dot.radius)

    @property
    def legend(self) -> dict[str, Colour]:
        """The colour of each line that has a name."""
        lines = (line for of_runs in self._curves.values() for line in of_runs[0].series)
        return {line.name: line.colour for line in lines if line.name}


def title_of(clip: ClipFiles) -> str:
    if clip.dip is not None:
        return f"Dip from step {clip.dip.step:,}"
    if clip.why == run_folder.PERIODIC:
        return f"Clip up to step {clip.step:,}"
    return f"{clip.why.capitalize()} at step {clip.focus:,}"


def _curves_of(indices: Sequence[RunIndex], name: str) -> list[Curves]:
    """Returns a curve of each run. Two runs have only one line each, so that they can be read."""
    found = [run_chart.curves_of(index, name) for index in indices]
    if len(found) == 1:
        return found
    is_positive = not any((each.series[0].values <= 0).any() for each in found)
    logarithmic = is_positive and any(each.logarithmic for each in found)
    lines = (
        each.series[0]._replace(name="", colour=c)
        for each, c in zip(found, RUN_COLOURS, strict=True)
    )
    return [
        dataclasses.replace(each, series=[line], bands=None, logarithmic=logarithmic)
        for each, line in zip(found, lines, strict=True)
    ]


def _value_at(curves: Curves, step: int) -> str:
    value = curves.series[0].values[min(round(step / curves.steps.step), len(curves.steps) - 1)]
    return "none" if np.isnan(value) else widgets.number(value)

"""Draws what a check has computed to prove its finding: lines of one env, and dots of many."""

from typing import Any

import numpy as np

from batchstudio.analysis.checks.evidence import EnvValues, Exhibit, Lines, Spread
from batchstudio.analysis.checks.registry import FAULT, NOTE, WARNING
from batchstudio.viewer.panels.chart import COLOURS, Chart, Curves, Series
from batchstudio.viewer.panels.legend import Legend
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.controls import Controls
from batchstudio.viewer.ui.widgets import Area, Colour, Widgets

SEVERITY_COLOURS = {FAULT: widgets.DANGER, WARNING: widgets.WARNING, NOTE: widgets.ACCENT}

_CHART_EMS, _BAND_EMS = 7.5, 2.4
_DOT_EMS, _RING_EMS = 0.14, 0.4
# Steps of this size fill a band evenly, whatever the number of dots.
_GOLDEN = 0.618034


class LinesView:
    """Draws `Lines`. They stay those of the finding's env, whichever env is selected."""

    def __init__(self, controls: Controls, lines: Lines) -> None:
        self._controls = controls
        self._title = f"{lines.title} (env {lines.env})"
        series = [
            Series(name, values, COLOURS[at % len(COLOURS)])
            for at, (name, values) in enumerate(lines.values.items())
        ]
        for name, level in lines.levels.items():
            series.append(Series(name, np.full(len(lines.steps), level), widgets.MUTED))
        self.curves = Curves(
            lines.steps, series, logarithmic=lines.is_logarithmic, marks_gaps=False
        )
        self._chart = Chart(controls.store.origin.dt)
        self._legend = Legend(self._chart)

    def draw(self, ui: Widgets, key: str) -> None:
        cursor = self._controls.report.step
        ui.text(self._title, wrap=True)
        if (step := self._chart.draw(ui, key, self.curves, cursor, _CHART_EMS)) is not None:
            self._controls.seek(step)
        self._legend.draw(ui, key, self.curves, cursor, len(self.curves.series))


class SpreadView:
    """Draws a `Spread`: a band for each group, with a dot for each env. A click selects that env.

    The value runs from left to right. Within a band, the height only keeps the dots apart.
    """

    def __init__(self, controls: Controls, spread: Spread) -> None:
        self._controls, self._title = controls, spread.title
        groups = [_known(each) for each in spread.groups]
        values = np.concatenate([each.values for each in groups])
        low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)
        digits = widgets.digits_to_tell_apart(low, high)
        self._ends = widgets.number(low, digits), widgets.number(high, digits)
        self.bands = [
            _Band(group, COLOURS[1] if at == 0 else widgets.MUTED, low, high, digits)
            for at, group in enumerate(groups)
            if len(group.envs)
        ]
        self._caption = -1, ""

    @property
    def caption(self) -> str:
        """The words for the mark of the selected env."""
        if self._caption[0] != (env := self._controls.selected_env):
            own = [band.text(at) for band in self.bands for at in band.dots_of(env)]
            words = f": {', '.join(own)}" if own else " is not among them"
            self._caption = env, f"Env {env}{words}"
        return self._caption[1]

    def draw(self, ui: Widgets, key: str) -> None:
        controls = self._controls
        ui.text(self._title, wrap=True)
        for at, band in enumerate(self.bands):
            env = band.draw(ui, f"{key}band{at}", controls.selected_env)
            if env is not None and env in controls.store.env_ids:
                controls.jump(int(np.searchsorted(controls.store.env_ids, env)))
        ui.text(self._ends[0], widgets.MUTED)
        ui.hint(self._ends[1])
        ui.text(ui.fitted(self.caption, ui.room, keep_end=False), COLOURS[0])


class _Band:
    """One group's dots, with a line at their mean and a ring around the selected env's."""

    def __init__(
        self, group: EnvValues, colour: Colour, low: float, high: float, digits: int
    ) -> None:
        self.group, self._colour, self._digits = group, colour, digits
        mean = group.values.mean()
        self._label = f"{group.name} ({len(group.envs):,}): mean {widgets.number(mean, digits)}"
        values = np.append(group.values, mean)
        shares = (values - low) / (high - low) if high > low else np.full(len(values), 0.5)
        self._shares = np.column_stack([shares, (0.5 + _GOLDEN * np.arange(len(values))) % 1])
        self._layout_key: object = None
        self._pixels = np.zeros((0, 2))
        self._corners: list[list[Any]] = []
        self._rings: list[list[float]] = []
        self._mean_x = 0.0

    def dots_of(self, env: int) -> list[int]:
        return np.flatnonzero(self.group.envs == env).tolist()

    def text(self, dot: int) -> str:
        return widgets.number(self.group.values[dot], self._digits)

    def draw(self, ui: Widgets, key: str, selected: int) -> int | None:
        """Draws it, and returns the env whose dot was clicked, if any."""
        ui.text(self._label, self._colour, wrap=True)
        area, paint, em = ui.area(key, _BAND_EMS), ui.painter(), ui.em
        if self._layout_key != (layout_key := (area.rect, em, selected)):
            self._layout_key = layout_key
            self._lay_out(ui, area, selected)
        paint.background(area, widgets.faded(ui.text_colour, 0.06))
        paint.boxes(self._corners[0], self._corners[1], self._colour)
        paint.box((self._mean_x, area.y), (self._mean_x + 1, area.y + area.height), ui.text_colour)
        for centre in self._rings:
            paint.disc(centre, _RING_EMS * em, COLOURS[0])
            paint.disc(centre, _RING_EMS * em / 2, widgets.WHITE)
        if not (area.hovered or area.clicked):
            return None
        nearest = int(np.linalg.norm(self._pixels - area.mouse, axis=1).argmin())
        env = int(self.group.envs[nearest])
        ui.popup(f"Env {env}: {self.text(nearest)}")
        return env if area.clicked else None

    def _lay_out(self, ui: Widgets, area: Area, selected: int) -> None:
        margin, size = _RING_EMS * ui.em, np.array([area.width, area.height])
        pixels = (np.array([area.x, area.y]) + margin + self._shares * (size - 2 * margin)).round()
        self._pixels, self._mean_x = pixels[:-1], float(pixels[-1, 0])
        self._rings = self._pixels[self.dots_of(selected)].tolist()
        # Dots that would cover each other are drawn once.
        radius = max(round(_DOT_EMS * ui.em), 1)
        apart = self._pixels[np.unique(self._pixels // (2 * radius), axis=0, return_index=True)[1]]
        self._corners = [ui.painter().points(apart + by) for by in (-radius, radius)]


def view_of(controls: Controls, exhibit: Exhibit) -> LinesView | SpreadView:
    if isinstance(exhibit, Lines):
        return LinesView(controls, exhibit)
    return SpreadView(controls, exhibit)


def _known(group: EnvValues) -> EnvValues:
    is_known = np.isfinite(group.values)
    return EnvValues(group.name, group.envs[is_known], group.values[is_known].astype(float))

"""The list of a chart's lines and their values. Its text is made again only when it changes."""

from typing import NamedTuple

from batchstudio.viewer.panels.chart import Chart, Curves, Series
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Colour, Widgets

_ROW_EMS = 1.2


class _Row(NamedTuple):
    """A line and its ghost. The label is the name, shortened to fit."""

    name: str
    label: str
    colour: Colour
    own: Series | None
    ghost: Series | None


class Legend:
    """Lists a chart's lines, with their values under the mouse or else at the cursor.

    It keeps its height while there are no curves, so that nothing moves when they come.
    """

    def __init__(self, chart: Chart) -> None:
        self._chart = chart
        self._rows: list[_Row] = []
        self._has_dashes = False
        self._rows_key: object = None
        # The text of each row's value, and its width in pixels.
        self._values: list[tuple[str, float]] = []
        self._index: int | None = None
        self._notes: list[str] = []

    def draw(self, ui: Widgets, key: str, curves: Curves | None, cursor: int, count: int) -> None:
        """Draws it. `count` is the number of rows to leave room for until there are curves."""
        if curves is not None and self._rows_key != (rows_key := (curves, ui.room, ui.em)):
            self._rows_key, self._index, self._notes = rows_key, None, list(curves.notes)
            self._lay_out(ui, curves)
        if self._has_dashes:
            ui.text("Dashed: the ghost", widgets.MUTED)
            ui.hint("own / ghost")
        area = ui.area(f"{key}legend", max(len(self._rows), count) * _ROW_EMS)
        if curves is not None and ui.imgui.IsItemVisible():
            index = self._chart.hovered
            if index is None:
                index = (cursor - curves.steps.start) // curves.steps.step
            if self._index != (index := min(max(index, 0), len(curves.steps) - 1)):
                texts = [self._value(row, index, curves.marks_gaps) for row in self._rows]
                self._index, self._values = index, [(text, ui.text_width(text)) for text in texts]
            paint, height = ui.painter(), _ROW_EMS * ui.em
            for at, (row, (text, width)) in enumerate(zip(self._rows, self._values, strict=True)):
                y = round(area.y + at * height)
                paint.text((area.x, y), row.label, row.colour)
                paint.text((area.x + area.width - width, y), text, widgets.MUTED)
                if area.hovered and y <= area.mouse[1] < y + height and len(curves.series) > 1:
                    self._chart.emphasised = row.name
        for note in self._notes:
            ui.note(note)

    def _lay_out(self, ui: Widgets, curves: Curves) -> None:
        own = {each.name: each for each in curves.series if not each.ghost_of}
        ghosts = {each.ghost_of: each for each in curves.series if each.ghost_of}
        colours = {each.ghost_of or each.name: each.colour for each in curves.series}
        self._has_dashes = bool(ghosts)
        room = ui.room - (9.5 if ghosts else 4.5) * ui.em
        self._rows = [
            _Row(name, ui.fitted(name, room), colour, own.get(name), ghosts.get(name))
            for name, colour in colours.items()
        ]

    def _value(self, row: _Row, index: int, is_gap_bad: bool) -> str:
        lines = (row.own, row.ghost) if self._has_dashes else (row.own,)
        texts = (widgets.number(each.values[index]) if each else "none" for each in lines)
        return " / ".join("none" if text == "nan" and not is_gap_bad else text for text in texts)

"""Shows how far a panel's long job has come, with a button that stops it."""

from typing import TypeVar

from batchstudio.viewer.jobs import BackgroundQuery
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Widgets

_T = TypeVar("_T")
# A shorter job shows nothing, or the panel would jump with each one.
_MIN_SECONDS = 1.0
_BUTTON_EMS = 3.4


def draw(ui: Widgets, key: str, query: BackgroundQuery[_T]) -> None:
    meter = query.meter
    if query.is_stopped:
        if ui.button(f"Go on###{key}go", width=_BUTTON_EMS):
            query.run_again()
        ui.same_line()
        ui.text("Stopped.", widgets.MUTED)
    elif meter.what and query.seconds_busy > _MIN_SECONDS:
        first = "" if meter.fraction else ". The first time, it may have to compile."
        ui.text(meter.what + first, widgets.MUTED, wrap=True)
        if ui.button(f"Stop###{key}stop", width=_BUTTON_EMS):
            query.stop()
        ui.same_line()
        area, paint = ui.area(f"{key}bar", 1.3), ui.painter()
        top, bottom = area.y + 0.35 * area.height, area.y + 0.75 * area.height
        for share, colour in ((1.0, widgets.faded(ui.ink, 0.15)), (meter.fraction, widgets.ACCENT)):
            paint.box((area.x, top), (area.x + share * area.width, bottom), colour, 2)

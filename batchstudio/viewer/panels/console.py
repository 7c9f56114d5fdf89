"""The Console panel of the lite window. Studio's app has its own."""

import collections
import logging
from typing import Any

from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Widgets

ID = "batchstudio.console"
_KEPT = 200


class Console(logging.Handler):
    """Keeps what is logged, and opens when that is an error."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: collections.deque[tuple[str, int]] = collections.deque(maxlen=_KEPT)
        self._opens = self._scrolls = False

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append((self.format(record), record.levelno))
        self._opens |= record.levelno >= logging.ERROR
        self._scrolls = True
        # Python prints to stderr only while there is no handler, and this one must not end that.
        if logging.lastResort and logging.getLogger().handlers == [self]:
            logging.lastResort.handle(record)

    def submit(self, viewer: Any, ui: Widgets) -> None:
        panel = viewer.submit_hosted_gui(
            f"Console###{ID}", lambda: self._draw(ui), default_open=False
        )
        if self._opens and panel.open:
            ui.imgui.SetWindowFocus(panel.name)
        panel.open, self._opens = panel.open or self._opens, False

    def _draw(self, ui: Widgets) -> None:
        if ui.button("Clear", enabled=bool(self._lines)):
            self._lines.clear()
        for text, level in list(self._lines):
            colour = widgets.DANGER if level >= logging.ERROR else None
            ui.text(text, widgets.WARNING if level == logging.WARNING else colour, wrap=True)
        if self._scrolls:
            self._scrolls = False
            ui.imgui.SetScrollHereY(1.0)

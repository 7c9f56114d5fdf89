"""The Console panel of the lite window. Studio's app has its own."""

import collections
import logging
from typing import TYPE_CHECKING

from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Widgets

if TYPE_CHECKING:
    from mujoco.studio import viewer_protocol

ID = "batchstudio.console"
_MAX_LINES = 200


class Console(logging.Handler):
    """A logging handler that shows records in a panel, and opens the panel on an error."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: collections.deque[tuple[str, int]] = collections.deque(maxlen=_MAX_LINES)
        self._should_open = self._should_scroll = False

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append((self.format(record), record.levelno))
        self._should_open |= record.levelno >= logging.ERROR
        self._should_scroll = True
        # Python logs to stderr only when there is no handler. Adding this one must not stop that.
        if logging.lastResort and logging.getLogger().handlers == [self]:
            logging.lastResort.handle(record)

    def submit(self, viewer: "viewer_protocol.Viewer", ui: Widgets) -> None:
        """Submits the panel to the viewer for this frame."""
        panel = viewer.submit_hosted_gui(
            f"Console###{ID}", lambda: self._draw(ui), default_open=False
        )
        if self._should_open and panel.open:
            ui.imgui.SetWindowFocus(panel.name)
        panel.open, self._should_open = panel.open or self._should_open, False

    def _draw(self, ui: Widgets) -> None:
        if ui.button("Clear", enabled=bool(self._lines)):
            self._lines.clear()
        for text, level in list(self._lines):
            colour = widgets.DANGER if level >= logging.ERROR else None
            ui.text(text, widgets.WARNING if level == logging.WARNING else colour, wrap=True)
        if self._should_scroll:
            self._should_scroll = False
            ui.imgui.SetScrollHereY(1.0)

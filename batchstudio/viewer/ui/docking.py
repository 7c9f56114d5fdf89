"""Docks the panels when Studio's app is not there: in the lite window, and with `--minimal`."""

import collections
import contextlib
import logging
from collections.abc import Iterator, Mapping

import platformdirs
from mujoco.studio import messages, plugin, ux, viewer_protocol

from batchstudio.viewer.panels import run_strip
from batchstudio.viewer.ui import widgets
from batchstudio.viewer.ui.widgets import Widgets

Rect = tuple[float, float, float, float]

TIMELINE = "batchstudio.timeline"
TIMELINE_EMS = 7.2
_LEFT_EMS, _RIGHT_EMS, _STATUS_EMS = 15.5, 16.5, 1.6
# ImGuiDockNodeFlags_DockSpace, which is internal to ImGui and not in Studio's binding.
_DOCK_SPACE = 1 << 10

_MAX_CONSOLE_LINES = 200


class Docking:
    """An ImGui dockspace around the scene, with a menu, a status line and a console.

    Attributes:
        status: The text of the status line.
        uncovered: The (x, y, width, height) of the area that no docked panel covers.
    """

    def __init__(
        self, viewer: viewer_protocol.Viewer, ui: Widgets, docks: Mapping[str, str], minimal: bool
    ) -> None:
        """Sets up the docks.

        Args:
            viewer: The viewer whose panels are docked.
            ui: The widgets to draw with.
            docks: For each panel's id, the side on which it first appears.
            minimal: Whether to leave out the menu, the status line and the console.
        """
        self._viewer = viewer
        self._ui = ui
        self._docks = docks
        self._minimal = minimal
        self.status = ""
        self.uncovered: Rect | None = None
        self._dock_area: Rect = 0.0, 0.0, 1.0, 1.0
        self._nodes: dict[str, int] = {}
        self._console = None if minimal else _Console()
        if self._console is not None:
            logging.getLogger().addHandler(self._console)

    def close(self) -> None:
        if self._console is not None:
            logging.getLogger().removeHandler(self._console)

    def begin(self) -> None:
        """Lays out the frame, before any plugin draws."""
        imgui, em = self._ui.imgui, self._ui.em
        size = imgui.GetIO().DisplaySize
        top, status_height = (
            (0.0, 0.0) if self._minimal else (imgui.GetFrameHeight(), _STATUS_EMS * em)
        )
        self._dock_area = 0.0, top, size.x, max(size.y - top - status_height, 1.0)
        self._begin_fixed("##docks", self._dock_area, 0.0, "NoBackground", "NoBringToFrontOnFocus")
        root, flags = imgui.GetID("docks"), imgui.DockNodeFlags
        if not imgui.DockBuilderGetNode(root):
            self._split(root)
        open_middle = int(flags.PassthruCentralNode) | int(flags.NoDockingOverCentralNode)
        imgui.DockSpace(root, imgui.Vec2(0, 0), open_middle)
        imgui.End()
        if self._console is not None:
            self._begin_fixed(
                "##status", (0.0, size.y - status_height, size.x, status_height), 0.3 * em
            )
            self._ui.text(self.status)
            imgui.End()
            self._console.submit(self._viewer, self._ui)

    def draw_panels(self, event: messages.HostGuiEvent) -> None:
        """Draws each open panel in its dock, and updates `uncovered`."""
        imgui = self._ui.imgui
        panels = event.claim_all()
        uncovered = self._dock_area
        if not self._minimal:
            self._menus(panels)
        for panel in panels:
            if not panel.open:
                continue
            wide = panel.shape_hint is plugin.GuiShapeHint.WIDE
            side = self._docks.get(panel.id, "bottom" if wide else "right")
            if node := self._node(side):
                imgui.SetNextWindowDockID(node, imgui.Cond.FirstUseEver)
            # With no menu, a panel that was closed could not be brought back.
            closable = not self._minimal or panel.id in self._docks.keys() - {TIMELINE}
            expanded, still_open = imgui.Begin(panel.name, True if closable else None)
            panel.open = bool(still_open) or not closable
            if expanded and imgui.IsWindowDocked():
                corner, size = imgui.GetWindowPos(), imgui.GetWindowSize()
                uncovered = _beside(uncovered, (corner.x, corner.y, size.x, size.y))
            if expanded:
                event.build(panel)
            imgui.End()
        self.uncovered = uncovered

    def _begin_fixed(self, name: str, rect: Rect, padding: float, *more_flags: str) -> None:
        """Begins an ImGui window that has no title bar and cannot be moved or docked."""
        imgui = self._ui.imgui
        names = ("NoDecoration", "NoMove", "NoDocking", "NoSavedSettings", "NoFocusOnAppearing")
        flags = sum(int(getattr(imgui.WindowFlags, each)) for each in (*names, *more_flags))
        x, y, width, height = rect
        imgui.SetNextWindowPos(imgui.Vec2(x, y))
        imgui.SetNextWindowSize(imgui.Vec2(width, height))
        imgui.PushStyleVar(imgui.StyleVar.WindowPadding, imgui.Vec2(2 * padding, padding))
        imgui.PushStyleVar(imgui.StyleVar.WindowRounding, 0.0)
        imgui.PushStyleVar(imgui.StyleVar.WindowBorderSize, 0.0)
        imgui.Begin(name, None, flags)
        imgui.PopStyleVar(3)

    def _split(self, root: int) -> None:
        """Makes the default layout, with a placeholder window by which to find each side again."""
        imgui, em = self._ui.imgui, self._ui.em
        _, _, width, height = self._dock_area
        rest = imgui.DockBuilderAddNode(root, _DOCK_SPACE)
        imgui.DockBuilderSetNodeSize(root, imgui.Vec2(width, height))
        for side, direction, fraction in (
            ("left", imgui.Dir.Left, _LEFT_EMS * em / width),
            ("bottom", imgui.Dir.Down, TIMELINE_EMS * em / height),
            ("right", imgui.Dir.Right, _RIGHT_EMS * em / (width - _LEFT_EMS * em)),
        ):
            node, rest = imgui.DockBuilderSplitNode(rest, direction, min(abs(fraction), 0.45))
            imgui.DockBuilderDockWindow(f"##{side}", node)
            self._nodes[side] = node
        imgui.DockBuilderFinish(root)

    def _node(self, side: str) -> int:
        """Returns the id of a side's dock. In a saved layout, only its placeholder has that id."""
        imgui = self._ui.imgui
        if side not in self._nodes:
            imgui.Begin(f"##{side}", None, int(imgui.WindowFlags.NoFocusOnAppearing))
            self._nodes[side] = imgui.GetWindowDockID()
            imgui.End()
        return self._nodes[side]

    def _menus(self, panels: tuple[messages.HostedGui, ...]) -> None:
        imgui = self._ui.imgui
        if imgui.BeginMainMenuBar():
            if imgui.BeginMenu("File"):
                if imgui.MenuItem("Quit", "", False):
                    self._viewer.dispatch(messages.ExitEvent())
                imgui.EndMenu()
            if imgui.BeginMenu("Panels"):
                for panel in panels:
                    panel.open ^= imgui.MenuItem(panel.name, "", panel.open)
                imgui.EndMenu()
            imgui.EndMainMenuBar()


class _Console(logging.Handler):
    """A logging handler that shows records in a panel, and opens the panel on an error."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: collections.deque[tuple[str, int]] = collections.deque(
            maxlen=_MAX_CONSOLE_LINES
        )
        self._should_open = self._should_scroll = False

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append((self.format(record), record.levelno))
        self._should_open |= record.levelno >= logging.ERROR
        self._should_scroll = True
        # Python logs to stderr only when there is no handler. Adding this one must not stop that.
        if logging.lastResort and logging.getLogger().handlers == [self]:
            logging.lastResort.handle(record)

    def submit(self, viewer: viewer_protocol.Viewer, ui: Widgets) -> None:
        """Submits the panel to the viewer for this frame."""
        panel = viewer.submit_hosted_gui(
            "Console###batchstudio.console", lambda: self._draw(ui), default_open=False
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


def make_room_for_run(ui: Widgets, strip_ems: float) -> None:
    """Resizes the dock of the Timeline panel, which is being drawn, for a run's strip or for none.

    A size that the user has chosen is kept, if the panel fits in it.
    """
    imgui, size = ui.imgui, ui.imgui.GetWindowSize()
    height, *ours = ((TIMELINE_EMS + each) * ui.em for each in (strip_ems, *run_strip.HEIGHTS_EMS))
    is_chosen = all(abs(size.y - each) >= 2 for each in ours)
    fits = size.y >= height - 1 or not strip_ems
    if abs(size.y - height) >= 2 and not (is_chosen and fits) and imgui.IsWindowDocked():
        imgui.DockBuilderSetNodeSize(imgui.GetWindowDockID(), imgui.Vec2(size.x, height))


def layout_path(name: str) -> str:
    """Returns the file in which a window remembers its layout."""
    return str(platformdirs.user_config_path("batchstudio", ensure_exists=True) / f"{name}.ini")


@contextlib.contextmanager
def studio_layout() -> Iterator[None]:
    """Loads and then saves Studio's theme and the layout, for a Studio window that has no app."""
    path, theme = layout_path("minimal"), ux.load_theme()
    ux.load_settings(path, theme)
    ux.setup_theme(theme)
    yield
    ux.save_settings(theme, path)


def _beside(room: Rect, panel: Rect) -> Rect:
    """Returns the largest part of `room` that lies to one side of `panel`."""
    x, y, width, height = room
    left, top, panel_width, panel_height = panel
    right, bottom = max(left + panel_width, x), max(top + panel_height, y)
    sides = (
        (x, y, min(left - x, width), height),
        (x, y, width, min(top - y, height)),
        (right, y, x + width - right, height),
        (x, bottom, width, y + height - bottom),
    )
    return max(sides, key=_area)


def _area(rect: Rect) -> float:
    _, _, width, height = rect
    return max(width, 0) * max(height, 0)

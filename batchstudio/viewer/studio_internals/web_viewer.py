"""Studio's web viewer, changed to draw and send only what a browser needs.

`web_page.js` is the page's half of these changes.
"""

import math
import pathlib
import socket
import threading
import time
import urllib.parse
from collections.abc import Awaitable, Callable
from typing import cast

import numpy as np
from mujoco.studio import messages, web_viewer
from mujoco.studio.web import web_server
from websockets.asyncio.server import Server, ServerConnection

# A page that draws sends input several times in this time, even when nobody touches it.
_SILENT_BROWSER_SECONDS = 1.0
_SILENT_FRAME_SECONDS = 1 / 60
# A browser on software OpenGL may be silent for a second or two between its frames.
_STALE_OVERLAY_SECONDS = 3.0
_AT_REST_AFTER_SECONDS = 1.0
# The page says that the server is gone if states stop coming, so frames go on at this pace.
_FRAME_AT_REST_SECONDS = 0.1

Serve = Callable[..., Awaitable[Server]]
"""The `serve` function of `websockets`."""

_STUDIOS_SCRIPT = b'<script async src="web_client.js'
_STUDIOS_ICON = b'href="favicon.ico'
# No state of Studio's begins with this.
_DELTA_TAG = b"diff"


class _Activity:
    """Notes when the browser last sent input, and when its input or the scene last changed."""

    def __init__(self) -> None:
        self._input = self._state = b""
        self._input_at = self._changed_at = -math.inf
        self._changed = threading.Event()

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._input_at

    def note_input(self, message: bytes) -> None:
        """Takes a message of the browser's, on the server's thread."""
        self._input_at = time.monotonic()
        if message != self._input:
            self._input, self._changed_at = message, self._input_at
            self._changed.set()

    def note_state(self, state: bytes) -> None:
        if state != self._state:
            self._state, self._changed_at = state, time.monotonic()

    def wait_if_at_rest(self) -> None:
        """Waits for one slow frame if nothing has changed of late. New input ends the wait."""
        self._changed.clear()
        if time.monotonic() - self._changed_at > _AT_REST_AFTER_SECONDS:
            self._changed.wait(_FRAME_AT_REST_SECONDS)


class _WatchedUi:
    """Passes the web server's calls on to Studio's UI, and notes the browser's input."""

    def __init__(self, ui: web_server.UiSession, activity: _Activity) -> None:
        self._ui, self._activity = ui, activity

    def push_input(self, message: bytes) -> bool:
        is_input = self._ui.push_input(message)
        self._activity.note_input(message)
        return is_input

    def __getattr__(self, name: str) -> object:
        return getattr(self._ui, name)


class WebViewer(web_viewer.WebViewer):
    """Studio's web viewer, except that it draws only for a browser that is itself drawing.

    A page sends input as it draws. Studio goes on drawing when that stops, for a hidden tab, a
    hung browser or a dead tunnel, and a trainer would then stay paused for nobody.

    Each frame costs traffic, so it draws slowly while neither the input nor the scene changes.
    It also does not announce the first model as a model change.
    """

    _drawn_time = 0.0

    def _create_server(self) -> web_server.WebServer:
        server = super()._create_server()
        self._activity = _Activity()
        server.ui = cast(web_server.UiSession, _WatchedUi(self._headless_ui, self._activity))
        return server

    def prepare_next_frame(self) -> bool:
        self._activity.wait_if_at_rest()
        if self._activity.silent_seconds < _SILENT_BROWSER_SECONDS:
            return super().prepare_next_frame()
        time.sleep(_SILENT_FRAME_SECONDS)
        return False

    def _publish_state(self, *, has_ui_frame: bool = False) -> None:
        geoms = self.extra_geoms
        is_stale = self._activity.silent_seconds > _STALE_OVERLAY_SECONDS
        if has_ui_frame:
            self._drawn_time = self.data.time
        elif is_stale and self.data.time != self._drawn_time:
            # Overlays are made as a frame is drawn. A second tab would see them left behind.
            self.extra_geoms = []
        try:
            super()._publish_state(has_ui_frame=has_ui_frame)
        finally:
            self.extra_geoms = geoms
        if self._web_server is not None:
            self._activity.note_state(self._web_server._state_payload or b"")

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_post_model(self, event: messages.PostModelEvent) -> None:
        self._update_model()


def patch_server(
    listen: Callable[[str, int], socket.socket], wrap: Callable[[Serve], Serve]
) -> None:
    """Makes Studio open its port with `listen`, serve with `wrap(serve)`, and print no address."""
    web_server.bind_public_socket = listen
    web_server.__dict__["serve"] = wrap(web_server.serve)
    web_viewer._print_url_banner = lambda host, port: None


def with_script(html: bytes, token: str) -> bytes:
    """Returns a page with our script before Studio's, or as it is if it does not run Studio.

    The files that the page's tags name get the token here. Our script adds it to other requests.
    """
    for link in (_STUDIOS_SCRIPT, _STUDIOS_ICON):
        html = html.replace(link, link + f"?token={token}".encode())
    script = pathlib.Path(__file__).with_name("web_page.js").read_bytes()
    return html.replace(_STUDIOS_SCRIPT, b"<script>" + script + b"</script>" + _STUDIOS_SCRIPT)


def delta(state: bytes, previous: bytes) -> bytes:
    """Returns the message that gives `state` to a page that has `previous`.

    It is the tag alone for an equal state. For one of the same length, the tag is followed by the
    XOR of the two, whose runs of zeros the WebSocket compresses. Any other state is sent whole.
    """
    if state == previous:
        return _DELTA_TAG
    if len(state) != len(previous):
        return state
    changes = np.frombuffer(state, np.uint8) ^ np.frombuffer(previous, np.uint8)
    return _DELTA_TAG + changes.tobytes()


class DeltaConnection(ServerConnection):
    """A connection that sends each state as a `delta`, if the page has asked for that.

    Studio sends the whole scene with every frame, at about 200 bytes for each shape of an overlay.
    """

    _previous_state = b""

    async def send(self, message: object, text: bool | None = None) -> None:
        if isinstance(message, bytes) and self._wants_deltas():
            previous, self._previous_state = self._previous_state, message
            message = delta(message, previous)
        # `websockets` 13 has no `text`, and Studio never gives it.
        await super().send(cast(str | bytes, message))

    def _wants_deltas(self) -> bool:
        url = urllib.parse.urlsplit(self.request.path if self.request else "")
        return url.path == "/state" and "deltas" in urllib.parse.parse_qs(url.query)

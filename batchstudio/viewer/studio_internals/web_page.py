"""The server's half of our additions to Studio's web page. `web_page.js` is the page's half."""

import importlib.resources
import socket
import urllib.parse
from collections.abc import Awaitable, Callable
from typing import cast

import numpy as np
from mujoco.studio import web_viewer
from mujoco.studio.web import web_server
from websockets.asyncio.server import Server, ServerConnection

Serve = Callable[..., Awaitable[Server]]
"""The `serve` function of `websockets`."""

_STUDIOS_SCRIPT = b'<script async src="web_client.js'
_STUDIOS_ICON = b'href="favicon.ico'
# No state of Studio's begins with this.
_DELTA_TAG = b"diff"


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
    script = (
        importlib.resources.files(__name__.rpartition(".")[0]).joinpath("web_page.js").read_bytes()
    )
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

"""Counts the bytes between Chromium and the web viewer, as an SSH tunnel would carry them.

Give it a command that starts paused: `python -m tests.web_traffic replay run.zarr`.
"""

import contextlib
import pathlib
import shutil
import socket
import sys
import tempfile
import threading
import time

from playwright.sync_api import sync_playwright

from tests.support import running

_SETTLING_SECONDS, _MEASURED_SECONDS = 15, 10
# The server sends as fast as the page draws. In software that is far slower than on a user's GPU.
_DRAW_NOTHING = """
const gl = WebGL2RenderingContext.prototype;
for (const name of Object.getOwnPropertyNames(gl))
  if (/^(draw(Range)?(Elements|Arrays)|blitFramebuffer|clear$|clearBuffer)/.test(name)) gl[name] = () => {};
"""


_RATE = """async () => {
  let frames = 0;
  for (const end = performance.now() + 1000; performance.now() < end; frames++)
    await new Promise(requestAnimationFrame);
  return frames;
}"""


class Tunnel:
    """Forwards a port to the viewer's, and adds up the bytes of both directions."""

    def __init__(self, viewer_port):
        self._viewer_port = viewer_port
        self._server = socket.create_server(("127.0.0.1", 0))
        self._sizes = []
        threading.Thread(target=self._accept, daemon=True).start()

    def port(self):
        return self._server.getsockname()[1]

    def kilobytes_in(self, seconds, begin=lambda: None):
        before = len(self._sizes)
        begin()
        time.sleep(seconds)
        return sum(self._sizes[before:]) / 1000

    def _accept(self):
        while True:
            ends = (
                self._server.accept()[0],
                socket.create_connection(("127.0.0.1", self._viewer_port)),
            )
            for pair in (ends, ends[::-1]):
                threading.Thread(target=self._forward, args=pair, daemon=True).start()

    def _forward(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self._sizes.append(len(data))
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)


def main(words):
    with (
        tempfile.TemporaryDirectory() as folder,
        running.Command(pathlib.Path(folder), *words, "--viewer=web") as command,
        sync_playwright() as playwright,
        # A profile on disk, since a private window's cache has no room for a large model.
        playwright.chromium.launch_persistent_context(
            f"{folder}/profile",
            executable_path=shutil.which("chromium"),
            args=running.CHROMIUM_FLAGS,
        ) as chromium,
    ):
        tunnel, page = Tunnel(command.port()), chromium.pages[0]
        page.add_init_script(_DRAW_NOTHING)
        page.goto(f"http://localhost:{tunnel.port()}/{command.query()}")
        time.sleep(_SETTLING_SECONDS)
        paused = tunnel.kilobytes_in(_MEASURED_SECONDS) / _MEASURED_SECONDS
        print(
            f"Paused and untouched: {paused:,.1f} kB/s, at {page.evaluate(_RATE)} frames a second"
        )
        reloaded = tunnel.kilobytes_in(_MEASURED_SECONDS, page.reload)
        print(f"A reload and the next {_MEASURED_SECONDS} s: {reloaded:,.0f} kB")
        page.keyboard.press("Space", delay=100)
        playing = tunnel.kilobytes_in(3) / 3
        print(f"Playing: {playing:,.0f} kB/s")


if __name__ == "__main__":
    main(sys.argv[1:])

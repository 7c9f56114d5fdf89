"""Counts the bytes between Chromium and the web viewer, as an SSH tunnel would carry them.

Give it a command that starts paused: `python -m tests.web_traffic replay run.zarr`.
"""

import contextlib
import pathlib
import socket
import sys
import tempfile
import threading
import time

from tests.support import running

_SETTLING_SECONDS, _MEASURED_SECONDS = 20, 10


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
        running.browser(tunnel := Tunnel(command.port())) as user,
    ):
        time.sleep(_SETTLING_SECONDS)
        paused = tunnel.kilobytes_in(_MEASURED_SECONDS) / _MEASURED_SECONDS
        print(f"Paused and untouched: {paused:,.1f} kB/s")
        reloaded = tunnel.kilobytes_in(_MEASURED_SECONDS, user._page.reload)
        print(f"A reload and the next {_MEASURED_SECONDS} s: {reloaded:,.0f} kB")
        user.key("Space")
        playing = tunnel.kilobytes_in(3) / 3
        print(f"Playing: {playing:,.0f} kB/s")


if __name__ == "__main__":
    main(sys.argv[1:])

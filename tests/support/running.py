"""The real command in its own process, on a virtual screen or in a headless browser."""

import contextlib
import io
import json
import os
import pathlib
import re
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
from PIL import Image, ImageGrab

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
STARTUP = ROOT / "tests" / "support" / "startup"
# MJX imports Warp wherever it is installed, which doubles the time that a process takes to start.
WITHOUT_WARP = {"BATCHSTUDIO_TEST_WITHOUT_WARP": "1"}


def until(probe, what, seconds=120, every=0.2):
    """Polls until `probe` gives something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        assert time.monotonic() < deadline, f"Timed out waiting for {what}."
        time.sleep(every)
    return found


class Command:
    """`python -m batchstudio`, or another Python program, with its output in a file.

    It runs as if Warp were not installed, unless `warp` is true.
    """

    def __init__(self, folder, *words, program=("-m", "batchstudio"), warp=False, **environment):
        if not warp:
            environment |= WITHOUT_WARP
        self.folder, self._log = folder, folder / "output.txt"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                # Tests that run in the background would pass on "ignore" for Ctrl-C.
                ["env", "--default-signal=INT", sys.executable, *program, *map(str, words)],
                stdout=log,
                stderr=log,
                cwd=ROOT,
                env=os.environ | {"HOME": str(folder)} | environment,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        print(self.output)

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, pattern):
        def search():
            assert self.process.poll() is None, self.output
            return re.search(pattern, self.output)

        return until(search, pattern, 300)

    def port(self):
        return int(self.wait_for(r"http://localhost:(\d+)/")[1])

    def query(self):
        """Returns the end of the web viewer's address, which has its token."""
        return self.wait_for(r"http://localhost:\d+/(\?token=\w+)\n")[1]

    def interrupt(self, how=signal.SIGINT):
        """Presses Ctrl-C, and returns the exit status."""
        self.process.send_signal(how)
        return self.process.wait(60)


@contextlib.contextmanager
def virtual_display():
    # Otherwise it resets after each screenshot, and refuses a window that opens just then.
    command = [
        "Xvfb",
        "-noreset",
        "-displayfd",
        "1",
        "-screen",
        "0",
        "1280x800x24",
        "-nolisten",
        "tcp",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            yield f":{int(server.stdout.readline())}"
        finally:
            server.terminate()


class Window(Command):
    """The command with a plugin that notes each frame, so that a user need not guess its pace."""

    def __init__(self, folder, *words, **environment):
        self._frames = folder / "frames.jsonl"
        self._frames.touch()
        plugin = "--plugins", ROOT / "tests" / "support" / "frame_log.py"
        environment |= {"BATCHSTUDIO_TEST_FRAMES": str(self._frames)}
        super().__init__(folder, *words, *plugin, **environment)

    def _lines(self):
        # The last line may be half written.
        return self._frames.read_text().split("\n")[:-1]

    def _until(self, probe, what):
        # A click may be the one that closes the window.
        until(lambda: self.process.poll() is not None or probe(), what, every=0.03)

    def wait_for_frame(self, test, what):
        """Waits until the newest frame's note passes a test."""
        self._until(lambda: any(test(json.loads(line)) for line in self._lines()[-1:]), what)

    def wait_frames(self, count):
        """Waits until `count` more frames have begun."""
        goal = len(self._lines()) + count
        self._until(lambda: len(self._lines()) >= goal, "the window to draw")


class _User:
    """Moves and presses the mouse, and waits each time until the window has seen it."""

    def __init__(self, window):
        self.window = window

    def move(self, x, y):
        self._move(round(x), round(y))
        self.window.wait_for_frame(
            lambda frame: np.allclose(frame["mouse"], (x, y), atol=2), "the mouse to arrive"
        )

    def button(self, down, name="left"):
        self._button(down, name)
        self.window.wait_for_frame(
            lambda frame: (name in frame["held"]) == down, "the button to be seen"
        )

    def click(self, x, y):
        self.move(x, y)
        self.button(True)
        self.button(False)

    def settle(self):
        """Waits until a frame that began after this call is on the screen."""
        self.window.wait_frames(2)


class Desktop(_User):
    """A user at an X display. One who only looks needs no `Window`."""

    def __init__(self, display, window=None):
        super().__init__(window)
        self._display = display

    def xdotool(self, *words):
        environment = os.environ | {"DISPLAY": self._display}
        return subprocess.check_output(["xdotool", *map(str, words)], env=environment, text=True)

    def look(self):
        return np.asarray(ImageGrab.grab(xdisplay=self._display).convert("RGB"), np.int16)

    def key(self, name):
        self.xdotool("key", {"Space": "space", "Enter": "Return"}.get(name, name))

    def _move(self, x, y):
        self.xdotool("mousemove", x, y)

    def _button(self, down, name):
        self.xdotool("mousedown" if down else "mouseup", {"left": 1, "right": 3}[name])


# Studio's server sends at most this many states before the page has confirmed one.
_MAX_STATES_IN_FLIGHT = 8
_COUNT_STATES = """
window.states = 0;
window.WebSocket = class extends WebSocket {
  constructor(...given) {
    super(...given);
    if (new URL(this.url).pathname == "/state")
      this.addEventListener("message", ({data}) => window.states += typeof data != "string");
  }
};
"""


class Browser(_User):
    """A user at a page."""

    def __init__(self, page, window):
        super().__init__(window)
        self._page = page

    def look(self):
        shot = Image.open(io.BytesIO(self._page.screenshot())).convert("RGB")
        return np.asarray(shot.resize((1280, 800), Image.Resampling.NEAREST), np.int16)

    def key(self, name):
        self._page.keyboard.press(name, delay=100)

    def move(self, x, y):
        super().move(x, y)
        # The page turns its own camera in a drag, until a state from the server says that the
        # mouse is over a panel. Older states may still be on their way.
        super().settle()
        goal = self._page.evaluate("window.states") + _MAX_STATES_IN_FLIGHT + 1
        self._page.wait_for_function(f"window.states >= {goal}")
        self._draw_twice()

    def settle(self):
        super().settle()
        self._draw_twice()

    def _draw_twice(self):
        for _ in range(2):
            self._page.evaluate("new Promise(requestAnimationFrame)")

    def _move(self, x, y):
        self._page.mouse.move(x, y)

    def _button(self, down, name):
        (self._page.mouse.down if down else self._page.mouse.up)(button=name)


CHROMIUM_FLAGS = [
    "--enable-unsafe-swiftshader",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextlib.contextmanager
def browser(window):
    # `make gpu WITH=python3` imports this file with a Python that may lack Playwright.
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS
        )
        # Half the pixels each way, since they are all drawn in software.
        page = chromium.new_page(viewport={"width": 1280, "height": 800}, device_scale_factor=0.5)
        page.set_default_timeout(120_000)
        page.add_init_script(_COUNT_STATES)
        page.goto(f"http://localhost:{window.port()}/{window.query()}")
        yield Browser(page, window)
        chromium.close()

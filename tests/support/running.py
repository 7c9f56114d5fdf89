"""The real command in its own process, on a virtual screen or in a headless browser."""

import contextlib
import io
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
from playwright.sync_api import sync_playwright

ROOT = pathlib.Path(__file__).parents[2]


def until(probe, what, seconds=120):
    """Polls until `probe` gives something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        assert time.monotonic() < deadline, f"Timed out waiting for {what}."
        time.sleep(0.2)
    return found


class Command:
    """`python -m batchstudio`, or another Python program, with its output in a file."""

    def __init__(self, folder, *words, program=("-m", "batchstudio"), **environment):
        self._log = folder / "output.txt"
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


def insist(user, act, probe, what):
    """Acts again, more slowly, until it has worked: a window loses a click that fits in one frame."""
    for _ in range(4):
        act()
        deadline = time.monotonic() + user.reaction
        while time.monotonic() < deadline:
            if probe():
                return
            time.sleep(0.2)
        user.patience *= 2
    until(probe, what, 30)


class Desktop:
    """A user at an X display."""

    patience, reaction = 1, 18

    def __init__(self, display):
        self._display = display

    def xdotool(self, *words):
        environment = os.environ | {"DISPLAY": self._display}
        return subprocess.check_output(["xdotool", *map(str, words)], env=environment, text=True)

    def look(self):
        return np.asarray(ImageGrab.grab(xdisplay=self._display).convert("RGB"), int)

    def move(self, x, y):
        self.xdotool("mousemove", round(x), round(y))

    def button(self, down):
        self.xdotool("mousedown" if down else "mouseup", 1)

    def key(self, name):
        self.xdotool("key", {"Space": "space", "Enter": "Return"}.get(name, name))

    def settle(self):
        time.sleep(0.8 * self.patience)


class Browser:
    """A user at a page."""

    patience, reaction = 1, 90

    def __init__(self, page):
        self._page = page

    def look(self):
        shot = Image.open(io.BytesIO(self._page.screenshot())).convert("RGB")
        return np.asarray(shot.resize((1280, 800), Image.Resampling.NEAREST), int)

    def move(self, x, y):
        self._page.mouse.move(float(x), float(y))

    def button(self, down):
        (self._page.mouse.down if down else self._page.mouse.up)()

    def key(self, name):
        self._page.keyboard.press(name, delay=100)

    def settle(self):
        """Waits out a round trip. Before it, a drag on a panel would turn the camera."""
        for _ in range(4 * self.patience):
            self._page.evaluate("new Promise(requestAnimationFrame)")
            time.sleep(0.1)


@contextlib.contextmanager
def browser(port):
    flags = [
        "--enable-unsafe-swiftshader",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        # Half the pixels each way, since they are all drawn in software.
        page = chromium.new_page(viewport={"width": 1280, "height": 800}, device_scale_factor=0.5)
        page.set_default_timeout(120_000)
        page.goto(f"http://localhost:{port}/")
        yield Browser(page)
        chromium.close()

"""A user's whole path, judged by the pixels alone, in the native window and in a browser."""

import itertools

import numpy as np
import pytest

from tests.support import running
from tests.support.running import until

pytestmark = pytest.mark.slow

# Software OpenGL draws several times as fast without anti-aliasing and ambient occlusion.
# For the same reason, no floor fills the picture.
PLAIN = """
<visual><quality offsamples="0"/></visual>
<custom>
  <numeric name="filament.ao.enabled" data="0"/><numeric name="filament.aa.fxaa" data="0"/>
</custom>
"""
# Each of four orange balls rises within a second from the floor, and then stays up.
LIFTS = f"""
<mujoco>
  {PLAIN}
  <visual><headlight ambient=".4 .4 .4"/></visual>
  <option timestep="0.02" gravity="0 0 0"/>
  <worldbody>
    <light directional="true" pos="0 0 5" dir="0 .3 -1" castshadow="false"/>
    <geom type="box" size=".8 .8 .01" rgba=".4 .4 .4 1" contype="0" conaffinity="0"/>
    <body pos="0 0 .2">
      <joint type="slide" axis="0 0 1" springref=".45" stiffness="3" damping="1.1"/>
      <geom size=".15" mass=".1" rgba="1 .4 0 1"/>
    </body>
  </worldbody>
</mujoco>
"""
# Below Studio's gizmo.
VIEWPORT = np.s_[130:640, 260:1010]
RIGHT = np.s_[50:640, 1040:1280]
TIMELINE = np.s_[650:765, 250:1280]


def where(picture, region, test):
    """Returns the (x, y) of the pixels in a region whose (r, g, b) pass a test."""
    mask = np.zeros(picture.shape[:2], bool)
    mask[region] = test(*np.moveaxis(picture[region], -1, 0))
    return np.argwhere(mask)[:, ::-1]


def orange(r, g, b):
    return (r > g + 40) & (g > b + 20)


def blue(r, g, b):
    return (b > r + 90) & (b > 180)


def balls(picture):
    """Returns the balls' centres in reading order, or nothing unless all four are seen."""
    pixels = where(picture, VIEWPORT, orange)
    if not len(pixels):
        return []
    right, low = (pixels > (pixels.min(axis=0) + pixels.max(axis=0)) / 2).T
    quarters = [pixels[2 * low + right == index] for index in range(4)]
    return [each.mean(axis=0) for each in quarters] if min(map(len, quarters)) > 50 else []


def ring_is_round(picture, position):
    ring = where(picture, VIEWPORT, blue)
    if not balls(picture) or len(ring) < 100:
        return False
    right, low = ring.mean(axis=0) > [np.mean(balls(picture), axis=0)[0], 335]
    return 2 * low + right == position


def knob(picture):
    """Returns the right end of the timeline's filled bar."""
    bar = where(picture, TIMELINE, blue)
    bar = bar[bar[:, 1] > 700]
    return np.array([bar[:, 0].max(), np.median(bar[:, 1])])


def steady(user):
    """Returns the picture once the balls and the timeline have stopped changing."""

    def probe():
        first = user.look()
        user.settle()
        second = user.look()
        still = np.abs(first[TIMELINE] - second[TIMELINE]).max() < 30
        return (
            still and balls(first) and np.allclose(balls(first), balls(second), atol=1) and [second]
        )

    return until(probe, "the picture to stand still")[0]


def lift(picture, position):
    """Returns how far the selected ball is above the middle of its ring, in widths of the ring."""
    ring, found = where(picture, VIEWPORT, blue), balls(picture)
    if not found or len(ring) < 100:
        return np.nan
    low, high = ring.min(axis=0), ring.max(axis=0)
    return ((low[1] + high[1]) / 2 - found[position][1]) / (high[0] - low[0])


def select_pause_and_scrub(user):
    until(lambda: ring_is_round(user.look(), 0), "four balls, with the first selected")
    until(lambda: lift(user.look(), 0) > 0.25, "the balls to rise")
    user.window.wait_for_frame(lambda frame: frame["time"] > 3, "the balls to come to rest")
    user.move(700, 100)
    user.key("Space")
    user.click(*balls(steady(user))[3])
    until(lambda: ring_is_round(user.look(), 3), "the click")
    paused = steady(user)
    risen = np.array(balls(paused))

    x, y = knob(paused)
    assert x > 990
    user.move(x - 10, y)
    user.button(True)
    user.move(200, y)
    user.button(False)
    until(lambda: knob(user.look())[0] < 290, "the cursor to reach the start")

    def sunk():
        found = balls(user.look())
        return np.array(found)[:, 1] - risen[:, 1] if found else np.full(4, np.nan)

    until(lambda: (sunk() > 30).all(), "the balls of row 0")
    user.click(x - 8, y)
    until(lambda: (np.abs(sunk()) < 3).all(), "the newest balls")


@pytest.fixture
def options(tmp_path):
    (tmp_path / "lifts.xml").write_text(LIFTS)
    return "--env", tmp_path / "lifts.xml", "--num-envs=4", "--history=900"


def push_and_zoom(user):
    """Holds a ball down with Ctrl and the right button, and then turns the wheel."""
    before = balls(steady(user))
    user.key("Space")
    user.move(*before[0])
    user.xdotool("keydown", "ctrl")
    user.settle()
    user.button(True, "right")
    until(lambda: ring_is_round(user.look(), 0), "the ball that is grabbed to be selected")
    drops = itertools.chain(range(10, 60, 10), itertools.repeat(60))

    def sunk():
        user.move(before[0][0], before[0][1] + next(drops))
        user.settle()
        return (now := balls(user.look())) and now[0][1] > before[0][1] + 15

    until(sunk, "the ball to sink")
    np.testing.assert_allclose(balls(user.look())[1:], before[1:], atol=4)
    user.xdotool("mouseup", 3, "keyup", "ctrl")
    size = len(where(user.look(), VIEWPORT, orange))
    user.xdotool("click", "--repeat", 3, 5)
    until(lambda: abs(len(where(user.look(), VIEWPORT, orange)) / size - 1) > 0.15, "the zoom")


@pytest.mark.parametrize(("viewer", "layout"), [("studio", ".mujoco.ini"), ("lite", "lite.ini")])
def test_in_a_window(tmp_path, options, viewer, layout):
    with (
        running.virtual_display() as display,
        running.Window(tmp_path, *options, f"--viewer={viewer}", DISPLAY=display) as command,
    ):
        user = running.Desktop(display, command)
        select_pause_and_scrub(user)
        user.click(122, 66)
        for key in ("1", "Enter"):
            user.key(key)
            user.settle()
        until(lambda: ring_is_round(user.look(), 1), "the typed env to be selected")
        # The mouse moves and is pressed within one frame, which Studio takes for a drag.
        user.xdotool("mousemove", *map(round, balls(steady(user))[2]), "click", 1)
        until(lambda: ring_is_round(user.look(), 2), "the quick click")
        user.click(*balls(steady(user))[1])
        until(lambda: ring_is_round(user.look(), 1), "the next click")
        push_and_zoom(user)
        panel = user.look()[RIGHT]
        user.key("F1")
        until(lambda: (np.abs(user.look()[RIGHT] - panel) > 40).mean() > 0.03, "the help")
        # The empty part of the menu bar, then File, then Quit.
        for place in ((700, 12), (16, 12), (24, 40)):
            user.click(*place)
        assert command.process.wait(60) == 0
        assert "Traceback" not in command.output
    assert "batchstudio.help" in next(tmp_path.rglob(layout)).read_text()


PLUGIN = """
import mujoco, numpy as np
from mujoco.studio import messages, plugin
from mujoco.studio.dear_imgui import dear_imgui as imgui

class Own(plugin.ViewerPlugin):
    @messages.handler
    def draw(self, _: messages.BuildGuiEvent):
        ball, green = mujoco.MjvGeom(), np.array([0, 1, 0, 1], np.float32)
        size, place = np.full(3, .1), np.array([.4, 0, .1])
        mujoco.mjv_initGeom(ball, 2, size, place, np.eye(3).ravel(), green)
        self.viewer.extra_geoms[:] = [ball]
        self.submit_hosted_gui("Hosted", lambda: imgui.Button("Press"))
        self.submit_hosted_gui("Broken", lambda: 1 / 0)
        imgui.Begin("Direct")
        imgui.End()
        print("panels:", *(panel.name for panel in self.viewer.hosted_guis), flush=True)
"""


@pytest.mark.parametrize("words", [(), ("--viewer=studio", "--minimal")])
def test_a_users_plugin_draws_in_lite_and_in_the_minimal_window(tmp_path, options, words):
    (tmp_path / "own.py").write_text(PLUGIN)
    words = *options, *words, "--plugins", tmp_path / "own.py"
    with (
        running.virtual_display() as display,
        running.Command(tmp_path, *words, DISPLAY=display) as command,
    ):
        user, everywhere = running.Desktop(display), np.s_[:, :]
        until(
            lambda: len(where(user.look(), everywhere, lambda r, g, b: g > r + b + 60)) > 100,
            "the plugin's ball",
        )
        assert command.interrupt() == 0
    lite = "--minimal" not in words
    panels = [line for line in command.output.splitlines() if line.startswith("panels:")][-1]
    assert ("since OpenGL here is software" in command.output) == lite
    assert ("Direct" in panels) == ("Batch" in panels) == lite
    assert command.output.count("ZeroDivisionError") == 1


OWN_SCRIPT = """
import batchstudio as bs, sys
from mujoco.studio import app, launch_native, viewer_protocol
sim = bs.Simulation(sys.argv[2], num_envs=4)
config = viewer_protocol.ViewerConfig(width=1280, height=800, gfx="opengl_headless")
launch_native.run(config, plugins=[app.App(app.Config(show_inspector=False)), *bs.plugins(sim)])
"""


def test_in_a_script_that_launches_studio_itself(tmp_path, options):
    with (
        running.virtual_display() as display,
        running.Command(tmp_path, *options, program=("-c", OWN_SCRIPT), DISPLAY=display) as command,
    ):
        user = running.Desktop(display)
        until(lambda: ring_is_round(user.look(), 0), "four balls, with the first selected")
        assert command.interrupt() == 0


def test_in_a_browser(tmp_path, options):
    with running.Window(tmp_path, *options) as command:
        command.wait_for("Using --viewer web, since there is no display")
        with running.browser(command) as user:
            select_pause_and_scrub(user)
        assert command.interrupt() == 0
        assert "Traceback" not in command.output


def test_the_default_run_shows_robots_with_their_commands(tmp_path):
    def robots_and_arrows():
        picture = user.look()
        green = where(picture, VIEWPORT, lambda r, g, b: (g > r + 80) & (g > b + 80))
        return len(where(picture, VIEWPORT, orange)) > 5_000 and len(green) > 150

    with (
        running.virtual_display() as display,
        running.Command(tmp_path, "--env", "--backend=mjx", warp=True, DISPLAY=display) as command,
    ):
        user = running.Desktop(display)
        until(robots_and_arrows, "the robots", 300)
        assert command.interrupt() == 0
        assert "Traceback" not in command.output

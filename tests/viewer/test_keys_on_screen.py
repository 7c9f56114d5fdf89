"""Each overlay key, pressed for real in Studio and in lite, and judged by the picture."""

import contextlib

import numpy as np
import pytest

from tests.support import running
from tests.support.running import until
from tests.viewer.test_end_to_end import PLAIN, RIGHT, VIEWPORT, orange, where

pytestmark = pytest.mark.slow

# A grey arm under an orange shell, which a tendon holds, and a grey ball to kick along the floor.
STAGE = f"""
<mujoco>
  {PLAIN}
  <visual><headlight ambient=".5 .5 .5"/></visual>
  <statistic meansize=".3"/>
  <option timestep="0.02"/>
  <default><geom rgba=".6 .6 .6 1"/><site size=".001"/></default>
  <worldbody>
    <light directional="true" pos="0 0 5" dir="0 .3 -1" castshadow="false"/>
    <camera pos="-.5 0 1.8"/>
    <geom type="plane" size="1 .4 1" rgba=".3 .3 .3 1"/>
    <site name="a" pos="-1 0 1"/>
    <body pos="-.6 0 .5">
      <joint axis="0 1 0" range="-60 60" stiffness="9" damping="3"/>
      <geom type="box" size=".12 .12 .12" mass="1" contype="2" conaffinity="2"/>
      <geom size=".2" pos="0 .3 0" rgba="1 .4 0 1" contype="0" conaffinity="0" mass="0"/>
      <site name="b" pos="0 0 .2"/>
    </body>
    <body name="ball" pos=".3 0 .1">
      <joint type="slide" axis="1 0 0" damping="4"/><joint type="slide" axis="0 0 1"/>
      <geom size=".1" mass="1" rgba="0 .6 .6 1"/>
    </body>
    <body mocap="true" pos=".2 .7 .3"><geom type="box" size=".15 .15 .15" contype="2" conaffinity="2"/></body>
  </worldbody>
  <tendon><spatial rgba=".5 .5 .5 1"><site site="a"/><site site="b"/></spatial></tendon>
  <custom><numeric name="launcher/ball/impulse" data="1.6 0 0"/></custom>
</mujoco>
"""
SCENE = np.s_[150:640, 260:1000]


def yellow(r, g, b):
    return (r > b + 90) & (g > b + 90) & (g > r - 40)


def magenta(r, g, b):
    return (r > g + 110) & (b > g + 110) & (abs(r - b) < 12)


def purple(r, g, b):
    return (r > g + 50) & (b > g + 50)


def teal(r, g, b):
    return (g > r + 50) & (abs(g - b) < 12)


def green(r, g, b):
    return (g > r + 60) & (g > b + 15)


@contextlib.contextmanager
def stage(folder, viewer, option):
    """Opens the window on one env of `STAGE`, and yields it with its user once the scene shows."""
    (folder / "stage.xml").write_text(STAGE)
    words = "--env", folder / "stage.xml", "--num-envs=1", option
    with (
        running.virtual_display() as display,
        running.Window(folder, *words, f"--viewer={viewer}", DISPLAY=display) as command,
    ):
        user = running.Desktop(display, command)
        until(lambda: len(where(user.look(), VIEWPORT, orange)) > 500, "the scene")
        yield command, user


@pytest.mark.parametrize("viewer", ["studio", "lite"])
def test_each_key(tmp_path, viewer):
    def count(test):
        return len(where(user.look(), SCENE, test))

    def ball():
        return where(user.look(), SCENE, teal)[:, 0].mean()

    def differs(picture):
        return (np.abs(user.look()[SCENE] - picture[SCENE]).max(axis=-1) > 25).mean()

    with stage(tmp_path, viewer, "--overlays=tendon_radius=0.02") as (command, user):
        user.move(700, 100)
        for key, colour in zip("13457", (yellow, magenta, green, magenta, purple), strict=True):
            until(lambda colour=colour: count(colour) < 10, f"a picture without overlay {key}")
            user.key(key)
            until(lambda colour=colour: count(colour) > 40, f"overlay {key}")
            user.key(key)
        user.key("2")
        until(lambda: count(orange) == 0 and count(teal) > 100, "the shell alone to go")
        user.key("2")
        until(lambda: count(orange) > 500, "the shell")

        plain = last = user.look()
        for _ in range(3):
            user.key("6")
            until(lambda last=last: differs(last) > 0.005, "other colours")
            user.settle()
            last = user.look()
        user.key("6")
        until(lambda: differs(plain) < 0.001, "the model's own colours")

        start = ball()
        user.key("p")
        user.key("f")
        for _ in range(3):
            user.settle()
        assert ball() == pytest.approx(start, abs=2)
        user.key("p")
        until(lambda: ball() > start + 30, "the kicked ball to move")
        user.key("r")
        until(lambda: abs(ball() - start) < 2, "the reset")
        user.key("o")
        until(lambda: count(orange) > 1.5 * len(where(plain, SCENE, orange)), "the near camera")
        assert command.interrupt() == 0
        assert "Traceback" not in command.output


@pytest.mark.parametrize("viewer", ["studio", "lite"])
def test_a_refused_condition_can_be_mended_from_the_keyboard(tmp_path, viewer):
    def notices():
        return len(where(user.look(), np.s_[25:90, 300:980], brown))

    with stage(tmp_path, viewer, "--backend=mujoco") as (command, user):
        # The docks choose their first tabs in the first frames.
        command.wait_frames(8)
        user.move(1190, 35)
        user.settle()
        user.click(1190, 35)
        user.settle()
        user.click(1150, 142)
        for key in (*"time", "greater", "0", "x", "Enter"):
            user.key(key)
        until(lambda: len(where(user.look(), RIGHT, red)) > 20, "the error")
        # The field gets the focus back in the frames after that, and a key until then is dropped.
        command.wait_frames(4)
        assert notices() < 100
        user.key("BackSpace")
        command.wait_frames(4)
        user.key("Enter")
        until(lambda: notices() > 1000, "the breakpoint's notice")


def brown(r, g, b):
    return (r > g + 40) & (g > b + 40) & (r < 170)


def red(r, g, b):
    return (r > g + 70) & (abs(g - b) < 20)

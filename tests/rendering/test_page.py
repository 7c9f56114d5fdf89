"""The page that `render` writes, in Chromium with no network."""

import io
import shutil

import mujoco
import numpy as np
import psutil
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import batchstudio as bs
from batchstudio.overlays import registry
from batchstudio.rendering import page as pages
from tests.support.running import until

XML = """<mujoco><asset><mesh name="m" vertex="0 0 0 .2 0 0 0 .2 0 0 0 .2"/></asset><worldbody>
<geom type="plane" size="0 0 1"/><geom type="mesh" mesh="m" pos=".3 0 0" rgba="0 0 1 1"/>
<body pos="0 0 .2"><joint type="slide"/><geom size=".15" rgba="1 0 0 1"/></body></worldbody></mujoco>"""


def rising():
    """Two envs. The ball of the second rises for two seconds."""
    qpos = np.linspace(0, 0.4, 40)[:, None, None] * np.array([0, 1])[:, None]
    return bs.from_arrays(mujoco.MjSpec.from_string(XML), qpos=qpos, dt=0.05)


def pixels_of(picture, channel):
    """Returns the rows and the columns at which one of red, green and blue dominates."""
    others = np.delete(picture, channel, axis=2).max(axis=2)
    return np.nonzero(picture[..., channel] > 60 + 2 * others)


def test_no_port_is_open_while_a_page_is_written(tmp_path, monkeypatch):
    def listening():
        return {each.laddr for each in psutil.Process().net_connections() if not each.raddr}

    before, during = listening(), []
    monkeypatch.setattr(pages._Scene, "show", lambda *_: during.append(listening() - before))
    bs.render(rising(), tmp_path / "a.html", steps=[0])
    assert during == [set(), set()]


@pytest.mark.slow
def test_the_page_plays_offline_with_its_envs_and_overlays_and_can_be_scrubbed(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(registry, "USERS", {})

    @bs.overlays.register
    def pointer(frame, canvas):
        canvas.arrow([-0.3, 0, 0], [-0.3, 0, 0.4], 0.04, [0, 1, 0, 1])

    bs.render(rising(), tmp_path / "a.html", envs=[0, 1], overlays=["pointer"])
    with sync_playwright() as playwright:
        flags = ["--enable-unsafe-swiftshader", "--disable-background-networking"]
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = chromium.new_page(offline=True, viewport={"width": 640, "height": 480})
        page.set_default_timeout(120_000)
        page.goto((tmp_path / "a.html").as_uri())

        def tops_of_balls():
            picture = np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("RGB"), int)
            for channel in range(3):
                if len(set(pixels_of(picture[:400], channel)[1] < 320)) < 2:
                    return None
            rows, columns = pixels_of(picture, 0)
            return rows[columns < 320].min(), rows[columns >= 320].min()

        until(tops_of_balls, "both envs with their meshes and arrows")
        track = page.locator(".mantine-Slider-track").bounding_box()
        found = []
        for share in (0.02, 0.95):
            page.mouse.click(track["x"] + share * track["width"], track["y"] + track["height"] / 2)
            page.evaluate("new Promise(done => setTimeout(done, 1500))")
            found.append(tops_of_balls())
        chromium.close()
    (still, low), (still_again, high) = found
    assert still == still_again and high < low - 30


@pytest.mark.parametrize(
    ("options", "message"),
    [({"mode": "depth"}, "takes no mode"), ({"steps": [0] * 50_001}, "Give fewer envs or steps")],
)
def test_what_a_page_cannot_have_is_refused(tmp_path, options, message):
    with pytest.raises(bs.Error, match=message):
        bs.render(rising(), tmp_path / "a.html", **options)
    assert not list(tmp_path.iterdir())

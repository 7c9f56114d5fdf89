"""Offscreen pictures, against `mujoco.Renderer` in a process of its own."""

import base64
import io
import json
import os
import subprocess
import sys

import imageio_ffmpeg
import numpy as np
import pytest
from mujoco.studio.dear_imgui import dear_imgui as imgui
from PIL import Image

import batchstudio as bs
from batchstudio import cli
from tests.support import scenes

SIZE = 200, 150
REFERENCE = """
import mujoco, numpy as np, sys
model = mujoco.MjModel.from_xml_string(sys.argv[1])
data = mujoco.MjData(model)
data.qpos = np.load("qpos.npy")
mujoco.mj_forward(model, data)
with mujoco.Renderer(model, 150, 200) as renderer:
    renderer.update_scene(data, "top")
    renderer.scene.geoms[model.geom("floor").id].castshadow = 0
    rgb = renderer.render()
    renderer.enable_depth_rendering()
    depth = renderer.render()
    renderer.enable_segmentation_rendering()
    geoms = renderer.render()[..., 0]
np.savez("reference", rgb=rgb, depth=depth, instance=np.where(geoms < 0, -1, model.geom_bodyid[geoms]))
"""


def test_rgb_depth_and_masks_equal_mujocos(yard, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("qpos", yard.frame(0).data.qpos)
    command = [sys.executable, "-c", REFERENCE, scenes.YARD]
    subprocess.run(command, check=True, env=os.environ | {"MUJOCO_GL": "egl"})
    reference = dict(np.load("reference.npz"))
    yard.save("a.zarr")
    for mode in ("rgb", "depth", "instance", "semantic"):
        words = (
            f"render a.zarr --out {mode}.npy --mode {mode} --camera top --steps 29: --size 200x150"
        )
        assert cli.main(words.split()) == 0
    for mode, expected in reference.items():
        assert np.load(f"{mode}.npy").dtype == expected.dtype
        np.testing.assert_array_equal(np.load(f"{mode}.npy")[1], expected)

    bodies, classes = reference["instance"], np.load("semantic.npy")[1]
    names = [
        json.loads((tmp_path / f"{m}.json").read_text())["ids"] for m in ("instance", "semantic")
    ]
    pairs = np.unique(np.stack([bodies, classes])[:, bodies >= 0], axis=1).T
    seen = {names[0][str(body)]["name"]: names[1][str(kind)]["name"] for body, kind in pairs}
    assert len(seen) == len(pairs) > 8
    assert [seen[name] for name in ("world", "over", "crane1")] == ["scenery", "box", "crane0"]
    assert (bodies < 0).any()
    assert ((bodies < 0) == (classes < 0)).all()


@pytest.mark.filterwarnings("error:os.fork")
def test_videos_have_their_frames_and_play_at_real_time(yard, tmp_path):
    for name in ("a.mp4", "a.gif", "a.png"):
        bs.render(yard, tmp_path / name, size=(65, 49), camera="top")
    count, seconds = imageio_ffmpeg.count_frames_and_secs(tmp_path / "a.mp4")
    assert (count, seconds) == (31, pytest.approx(31 * 0.02, abs=0.03))
    with Image.open(tmp_path / "a.gif") as gif:
        assert sum(gif.seek(k) or gif.info["duration"] for k in range(gif.n_frames)) == 620
    frames = bs.render(yard, size=(65, 49), camera="top", steps=[0, 30])
    np.testing.assert_array_equal(Image.open(tmp_path / "a.png"), frames[1])
    shown = [each._repr_html_() for each in (frames, frames[::-1], frames[1])]
    assert [each.split()[0] for each in shown] == ["<video", "<video", "<img"]
    inline = Image.open(io.BytesIO(base64.b64decode(shown[2].split(",")[1].rstrip('">'))))
    np.testing.assert_array_equal(inline, frames[1])
    assert type(frames.mean()) is np.float64 and type(frames + 1) is np.ndarray


def test_tiles_overlays_and_the_following_camera(puck):
    puck.step(50)
    tiles = bs.render(puck, envs=[0, 1, 2], steps=[0, 50], mode="instance", size=SIZE)
    for frame in tiles:
        assert (frame[[37, 37, 112], [50, 150, 50]] == 1).all()
        assert (frame[75:, 100:] == -1).all()
    plain, drawn = (bs.render(puck, steps=50, overlays=o, size=SIZE)[0] for o in ("", "props"))
    magenta = [(each[..., 0] > each[..., 1] + 80.0).sum() for each in (plain, drawn)]
    assert magenta[0] == 0 < 50 < magenta[1]


def test_the_cameras_panel_owes_nothing_to_the_viewport(show, yard):
    window = show(yard)
    window.pause_at(30)
    window.key(imgui.Key.N6)
    panel = window.open_panel("cameras")
    window.until(lambda: panel.query.result or panel.query.problem)
    expected = bs.render(yard, steps=30, camera="top", size=(240, 180))[0]
    np.testing.assert_array_equal(panel.query.result["rgb"], expected)
    assert len(np.unique(panel.query.result["instance"].reshape(-1, 3), axis=0)) > 8

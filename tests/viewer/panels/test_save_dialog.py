"""The Save dialog, and the names under which a recording may be written."""

import threading
import zipfile

import imageio_ffmpeg
import numpy as np
import pytest
from mujoco.studio.dear_imgui import dear_imgui as imgui
from PIL import Image

import batchstudio as bs
from batchstudio import cli, errors
from batchstudio.base import long_jobs
from batchstudio.rendering.job import RenderJob
from batchstudio.viewer.panels import save_dialog
from tests.support import trainers


@pytest.fixture
def history():
    qpos = np.linspace(0, 1, 12).reshape(4, 3, 1)
    return bs.from_arrays(trainers.MODEL, qpos=qpos, time=np.arange(4)[:, None].repeat(3, 1) / 10)


@pytest.fixture
def window(show, history):
    """Has the dialog open on env 1, at step 2."""
    window = show(history)
    window.controls.select(1)
    window.pause_at(2)
    window.controls.start_saving()
    window.frame(2)
    return window


def test_it_writes_the_chosen_envs_and_overwrites_nothing(window, tmp_path):
    assert not window.write(f" {tmp_path / 'a'} ")
    assert "exists" in window.write(tmp_path / "a", "All envs")
    assert bs.open(tmp_path / "a").env_ids == [1]
    assert not window.write(tmp_path / "b.zip")
    assert zipfile.is_zipfile(tmp_path / "b.zip") and bs.open(tmp_path / "b.zip").num_envs == 3
    window.controls.saver.rename("c")
    assert window.controls.saver.query.result is None
    (tmp_path / "d.png").write_text("mine")
    assert "exists" in window.write(tmp_path / "d.png")
    assert (tmp_path / "d.png").read_text() == "mine"


def test_the_suffix_chooses_the_format(window, history, tmp_path):
    for name in ("x.HTML", "x.mp4", "x.gif", "x.png"):
        assert not window.write(tmp_path / name)
    assert (tmp_path / "x.HTML").read_text().lower().startswith("<!doctype html")
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "x.mp4")[0] == 4
    with Image.open(tmp_path / "x.gif") as gif, Image.open(tmp_path / "x.png") as png:
        assert (gif.format, png.format) == ("GIF", "PNG")
        np.testing.assert_array_equal(png, bs.render(history, envs=[1], steps=2)[0])
    assert "not a .npz file" in window.write(tmp_path / "x.npz")
    assert [each.is_file() for each in tmp_path.iterdir()] == [True] * 4


def test_a_video_of_a_whole_large_batch_is_refused(show, tmp_path):
    window = show(bs.from_arrays(trainers.MODEL, qpos=np.zeros((1, 65, 1))))
    window.controls.start_saving()
    assert "Choose the shown envs" in window.write(tmp_path / "x.mp4", "All envs")
    assert not window.write(tmp_path / "x.zarr")


def test_a_live_batch_waits_on_the_step_that_was_shown(show, counter, tmp_path):
    window = show(counter)
    window.until(lambda: window.report.step > 3)
    seen = window.report.step
    window.controls.start_saving()
    window.until(lambda: window.report.paused)
    window.key(imgui.Key.Space)
    assert window.report.paused and window.report.step == seen
    assert not window.write(tmp_path / "a.zarr")
    assert seen in bs.open(tmp_path / "a.zarr").steps


@pytest.mark.parametrize("error", [errors.NotInHistoryError("Gone."), long_jobs.StoppedError()])
def test_a_write_that_breaks_off_says_so(window, tmp_path, monkeypatch, error):
    def write(*_):
        raise error

    monkeypatch.setattr(save_dialog.SaveSource, "write", write)
    assert window.write(tmp_path / "a")


def test_closing_the_window_finishes_a_video(window, tmp_path, monkeypatch):
    saver, is_closing, save = window.controls.saver, threading.Event(), RenderJob.save

    def save_late(*arguments, **options):
        is_closing.wait()
        save(*arguments, **options)

    monkeypatch.setattr(RenderJob, "save", save_late)
    monkeypatch.setattr(save_dialog._LOG, "warning", lambda *_: is_closing.set())
    saver.rename(str(tmp_path / "x.mp4"))
    saver.write()
    saver.close()
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "x.mp4")[0] == 4


@pytest.mark.parametrize("name", ["x.html", "x.MP4", "x.npz", "x.csv", "x.tar.gz", "x.xml"])
def test_no_recording_has_another_formats_name(history, tmp_path, capsys, name):
    with pytest.raises(bs.Error, match=r"ends in \.zarr or \.zip"):
        history.save(tmp_path / name, force=True)
    words = ["record", "--env", "cartpole", "--steps", "1", "--out", str(tmp_path / name)]
    assert cli.main(words) == 2
    assert "ends in .zarr or .zip" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["x", "lr0.001", "go1.v2", "x.html.zarr"])
def test_any_other_dot_is_part_of_the_name(history, tmp_path, name):
    history.save(tmp_path / name)
    assert bs.open(tmp_path / name).steps == history.steps

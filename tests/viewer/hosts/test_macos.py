"""What happens on macOS, as far as a mocked platform can show it."""

import os
import pathlib
import re
import sys

import glfw
import numpy as np
import pytest

import batchstudio as bs
from batchstudio import cli
from batchstudio.cli import doctor
from batchstudio.viewer.hosts import launch, opengl
from batchstudio.viewer.options import WindowOptions

LINUX_ONLY = re.compile(
    r"sched_[gs]etaffinity|cpu_affinity|[\"']/(proc|sys|dev/shm)\b|SO_PEERCRED|prctl|renameat2|"
    r"O_PATH|O_TMPFILE|O_DIRECT\b|posix_fa|fdatasync|pipe2|memfd|eventfd|pidfd|epoll|libc\.so|"
    r"mujoco\.(egl|osmesa)|[\"'](egl|osmesa)[\"']"
)


@pytest.fixture
def macos(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setenv("DISPLAY", ":xquartz")
    monkeypatch.setattr(glfw, "init", lambda: pytest.fail("glfw was started."))
    for name in filter(LINUX_ONLY.search, dir(os)):
        monkeypatch.delattr(os, name)


def test_the_web_viewer_is_chosen_and_doctor_sees_no_gap(macos, monkeypatch):
    monkeypatch.setattr(launch.web, "check_port", lambda port, public: None)
    options = launch.prepare(WindowOptions())
    assert options.viewer == "web"
    assert "macOS" in options.why
    assert opengl.probe() is None
    ((_, found, fix),) = doctor._opengl()
    assert "web page" in found
    assert not fix


@pytest.mark.parametrize("viewer", ["studio", "lite"])
def test_a_native_viewer_is_refused_with_the_cause_and_the_fix(macos, capsys, viewer):
    assert cli.main(["--viewer", viewer]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "macOS" in line
    assert "--viewer web" in line


def test_a_recording_is_saved_and_replayed_without_linuxs_functions(macos, show, tmp_path):
    model = tmp_path / "ball.xml"
    model.write_text(
        "<mujoco><worldbody><body><joint/><geom size='1'/></body></worldbody></mujoco>"
    )
    qpos = np.linspace(0, 1, 20).reshape(10, 2, 1)
    bs.from_arrays(model, qpos=qpos).save(tmp_path / "ball.zarr")
    window = show(bs.open(tmp_path / "ball.zarr"))
    window.until(lambda: window.controls)
    window.pause_at(4)
    np.testing.assert_allclose(window.viewer.data.qpos, qpos[4, 0], rtol=1e-6)


def test_only_known_files_name_what_only_linux_has():
    package = pathlib.Path(bs.__file__).parent
    naming = {
        str(path.relative_to(package))
        for path in package.rglob("*.py")
        if LINUX_ONLY.search(path.read_text())
    }
    check_first = {"base/machine.py", "rendering/capture.py", "trainers/launch.py"}
    not_in_replay = {"bench/recordings.py", "link/address.py"}
    assert naming <= check_first | not_in_replay

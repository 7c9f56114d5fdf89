"""Choosing the viewer, and what the lite window's renderer rests on."""

import mujoco
import numpy as np
import pytest

from batchstudio import cli
from batchstudio.rendering import geoms
from batchstudio.viewer.hosts import launch
from batchstudio.viewer.hosts.opengl import OpenGl
from tests.support import running


@pytest.mark.parametrize(
    ("found", "viewer"),
    [
        (None, "web"),
        (OpenGl(), "web"),
        (OpenGl("llvmpipe (LLVM 15.0.6, 256 bits)", "4.5 Mesa 22.3.6"), "lite"),
        (OpenGl("Mesa DRI Intel(R) Sandybridge", "3.3 Mesa 21.2"), "lite"),
        (OpenGl("NVIDIA GeForce RTX 4090/PCIe/SSE2", "4.6.0 NVIDIA 550.54"), "studio"),
    ],
)
def test_auto_suits_the_display(found, viewer):
    assert launch.suited(found)[0] == viewer


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--viewer lite", "no display"),
        ("--viewer studio", "no display"),
        ("--viewer lite --port 8123", "for the web viewer"),
        ("--hot_reload=modle", "Did you mean 'model'"),
    ],
)
def test_a_window_that_cannot_open_gets_one_message(capsys, words, message):
    assert cli.main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.slow
def test_a_display_that_is_gone_by_the_time_the_window_opens_gets_one_message(tmp_path):
    code = (
        "import sys; from batchstudio import cli; from batchstudio.viewer.hosts import opengl\n"
        "opengl.probe = lambda: opengl.OpenGl('llvmpipe', '4.5')\n"
        "sys.exit(cli.main(['--viewer=lite', '--env=cartpole']))"
    )
    with running.Command(tmp_path, program=("-c", code)) as command:
        assert command.process.wait(300) == 2
    assert "error: The window could not be opened" in command.output.splitlines()[-1]


def test_records_are_laid_out_as_mujocos_geoms():
    scene = mujoco.MjvScene(mujoco.MjSpec().compile(), 3)
    records, rng = geoms.records(scene), np.random.default_rng(0)
    for name in set(records.dtype.names) - {"surface", "rest"}:
        records[name] = rng.integers(1, 100, records[name].shape)
        for geom, value in zip(scene.geoms, records[name], strict=True):
            np.testing.assert_array_equal(np.ravel(getattr(geom, name)), value)
    assert geoms.copied(scene.geoms[::-1]).tobytes() == records[::-1].tobytes()

"""`batchstudio run` keeps a log unless told not to, in a folder that no other job has."""

import os
import signal
import subprocess
import sys

import pytest

import batchstudio as bs
from batchstudio import cli
from batchstudio.trainers import default_log
from batchstudio.trainers.launch import Launch
from tests.support import logged
from tests.support.running import WITHOUT_WARP
from tests.trainers.test_adapter import package  # noqa: F401

TWO_PROCESSES = """
import os, subprocess, sys, train_swing
subprocess.run([sys.executable, "train_swing.py"], check=True)
if sys.argv[1:]:
    os.killpg(0, 9)
"""
OWN_PROBE = """
import mujoco, numpy as np, batchstudio as bs
probe = bs.Probe(mujoco.MjModel.from_xml_string(
    '<mujoco><worldbody><body><joint/><geom size="1"/></body></worldbody></mujoco>'
))
for _ in range(200):
    probe.record({"qpos": np.zeros((8, 1))}, reward=np.ones(8))
"""
OWN_WATCH = """
import numpy as np, batchstudio as bs, swing_trainer
envs = swing_trainer.SwingEnvs(8)
bs.watch(envs, "mine")
for _ in range(200):
    envs.step(np.zeros((8, 1)))
"""


def run(folder, *words):
    (temporary := folder / "tmp").mkdir()
    paths = os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])
    return subprocess.run(
        [sys.executable, "-m", "batchstudio", "run", *words],
        cwd=folder,
        env=os.environ | WITHOUT_WARP | {"PYTHONPATH": paths, "TMPDIR": str(temporary)},
        capture_output=True,
        text=True,
        start_new_session=True,
    )


@pytest.mark.slow
def test_each_process_gets_a_new_folder_and_a_kill_leaves_no_temporary_file(package):  # noqa: F811
    done = run(package, "--log-every=100", "--", sys.executable, "-c", TWO_PROCESSES, "kill")
    first, second = sorted((package / "batchstudio-runs").iterdir())
    assert done.returncode == -signal.SIGKILL and second.name == f"{first.name}-2"
    for folder in (first, second):
        assert f"log is in {folder}" in done.stderr
        assert bs.Run(folder).curve("reward")[0][-1] == 199
    assert not list((package / "tmp").iterdir())


@pytest.mark.slow
def test_no_log_keeps_none(package):  # noqa: F811
    done = run(package, "--no-log", "--", sys.executable, "train_swing.py")
    assert "recording" in done.stderr and not (package / "batchstudio-runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize("script", [OWN_PROBE, OWN_WATCH], ids=["Probe", "watch"])
def test_a_scripts_own_probe_keeps_the_log(package, script):  # noqa: F811
    done = run(package, "--log-every=100", "--", sys.executable, "-c", script)
    (folder,) = (package / "batchstudio-runs").iterdir()
    assert bs.Run(folder).curve("reward")[0].tolist() == [99, 199]
    assert not bs.Run(folder).marks
    assert f"replay {folder}" in done.stderr and "nothing was recorded" not in done.stderr


def test_a_command_that_makes_no_env_leaves_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="0"):
        cli.main(["run", "--when=done", "--", "true"])
    assert not list(tmp_path.iterdir()) and "batchstudio-runs" not in capsys.readouterr().err


def test_jobs_of_one_second_differ_and_a_folder_that_cannot_be_written_is_left(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    paths = {default_log.new_path() for _ in range(20)}
    assert len(paths) == 20 and {path.parent for path in paths} == {tmp_path / "batchstudio-runs"}
    (tmp_path / "batchstudio-runs").touch()
    assert default_log.new_path().is_relative_to(os.environ["HOME"])


@pytest.mark.parametrize("launcher", [{}, {"SLURM_NTASKS": "2"}, {"LOCAL_WORLD_SIZE": "1"}])
def test_ranks_with_a_run_each_share_a_folder_that_the_next_job_leaves_alone(
    tmp_path, monkeypatch, launcher
):
    monkeypatch.chdir(tmp_path)
    for rank in "1001":
        for name, value in {"WORLD_SIZE": "2", "RANK": rank, **launcher}.items():
            monkeypatch.setenv(name, value)
        options: dict[str, str | float] = {"log": str(default_log.new_path())}
        given = Launch([], "", options, ("", 0), [], has_default_log=True, has_rank=not launcher)
        logged.log(default_log.options_of(given)["log"], logged.rows(3))
    runs = [bs.Run(path) for path in (tmp_path / "batchstudio-runs").iterdir()]
    assert [[list(part.points) for part in run.parts] for run in runs] == [[[0, 1]]] * 2

"""The examples run, and do what they say."""

import runpy
import subprocess
import sys

import pytest

import batchstudio as bs
from tests.support.running import ROOT

pytestmark = pytest.mark.slow


def test_find_a_fall_shows_a_robot_that_ends_on_its_side(monkeypatch):
    shown = []
    monkeypatch.setattr(bs, "view", shown.append, raising=False)
    runpy.run_path(str(ROOT / "examples" / "find_a_fall.py"))
    (history,) = shown
    assert history.frame(history.env_ids[0]).data.body("torso").xmat[8] < 0.3


def test_own_task_pumps_every_pendulum_over_the_top():
    file = ROOT / "examples" / "own_task.py"
    sim = bs.Simulation(f"{file}:Pendulum", policy=f"{file}:pump", num_envs=4, history=10)
    sim.step(999)
    assert {episode.env for episode in sim.history.episodes()} == {0, 1, 2, 3}


def test_the_flax_policy_holds_the_poles_up(monkeypatch):
    shown = []
    monkeypatch.setattr(bs, "view", shown.append, raising=False)
    runpy.run_path(str(ROOT / "examples" / "flax_policy.py"))
    shown[0].step(100)
    assert len(shown[0].history.episodes()) < 8


def test_training_writes_checkpoints_that_run_on_warp(tmp_path):
    example = ROOT / "examples" / "train_cartpole.py"
    subprocess.run(
        [sys.executable, example, tmp_path, "--steps=9000", "--checkpoints=2"], check=True
    )
    sim = bs.Simulation("CartpoleBalance", backend="warp", num_envs=2, policy=tmp_path)
    sim.step(3)
    assert len(list(tmp_path.iterdir())) == 2
    assert len(set(sim.history.read("action", steps=[1, 2, 3]).ravel())) == 6

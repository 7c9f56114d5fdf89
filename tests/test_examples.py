"""The examples run, and do what they say."""

import runpy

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

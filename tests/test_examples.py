"""The examples, the docs' code and the wheel run, and do what they say."""

import os
import re
import runpy
import subprocess
import sys

import pytest

import batchstudio as bs
from batchstudio.overlays import registry
from batchstudio.viewer import studio_internals
from batchstudio.viewer.hosts import launch
from tests.support import trainers
from tests.support.running import PAGES, ROOT, STARTUP, WITHOUT_WARP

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


def run(example, monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", [example, *map(str, words)])
    return runpy.run_path(str(ROOT / "examples" / example))


def test_training_writes_checkpoints_that_run(tmp_path, monkeypatch):
    made, probe = [], bs.Probe
    monkeypatch.setattr("mujoco_playground.registry.load", lambda *_, **__: trainers.pole())
    monkeypatch.setattr(
        bs, "Probe", lambda *given: made.append(probe(*given)) or made[0], raising=False
    )
    run("train_cartpole.py", monkeypatch, tmp_path, "--steps=9000", "--checkpoints=2")
    # Its 16 evaluation envs have taken 75 steps each time, and those do not count.
    # Of the 32 rows, the host has been told of every eighth.
    trained = bs.open("ppo")
    assert (trained.num_envs, trained.dt, trained.steps) == (128, 0.04, range(25))
    made[0].close()
    sim = bs.Simulation(trainers.pole(), num_envs=2, policy=tmp_path)
    sim.step(3)
    assert len(list(tmp_path.iterdir())) == 2
    assert len(set(sim.history.read("action", steps=[1, 2, 3]).ravel())) == 6


def test_the_probed_loop_records_each_round_as_an_episode(monkeypatch):
    names = run("probe_a_loop.py", monkeypatch, "--rounds=3")
    with names["probe"] as probe:
        episodes = probe.history(names["tape"]).episodes()
    totals = [each.total_reward for each in episodes if each.steps == range(400, 600)]
    assert sum(totals) / 256 / 200 == pytest.approx(float(names["reward"]), abs=1e-4)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_docs_code_runs(page, monkeypatch, own_checks, tmp_path):
    """A page's blocks run one after another. A fragment is marked `py`, and is only read."""
    shown = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launch, "run", lambda *given: shown.append(given))
    monkeypatch.setattr(registry, "USERS", {})
    studio_internals.native_viewer_class()
    monkeypatch.setattr("mujoco.studio.launch_native.run", lambda *_, **given: shown.append(given))
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    exec(compile(code, str(page), "exec"), {})
    assert len(shown) == len(re.findall(r"bs\.view\(|launch_native\.run\(", code))


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    def python(*words):
        environment = os.environ | WITHOUT_WARP | {"PYTHONPATH": f"{tmp_path}/site:{STARTUP}"}
        return subprocess.check_output(
            [sys.executable, *words], cwd=tmp_path, env=environment, text=True
        )

    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    (wheel,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target=site", wheel)
    files = {path.name for path in (tmp_path / "site").rglob("*")}
    assert {"py.typed", "LICENSE", "quadruped.xml", "arm.xml", "pile.xml"} < files
    assert str(tmp_path) in python("-c", "import batchstudio; print(batchstudio.__file__)")
    assert (
        python("site/bin/batchstudio", "--version") == f"batchstudio {wheel.name.split('-')[1]}\n"
    )
    python("site/bin/batchstudio", "record", "--env=cartpole", "--steps=20", "--out=run.zarr")
    assert bs.open(tmp_path / "run.zarr").frame(31, 20).data.time == pytest.approx(0.4)

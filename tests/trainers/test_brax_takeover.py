"""`evaluate` and `branch` inside an unchanged Brax script."""

import json
import shutil
import sys

import numpy as np
import pytest

import batchstudio as bs
from batchstudio import cli
from tests.support import trainers
from tests.support.running import ROOT, WITHOUT_WARP, Command

pytestmark = pytest.mark.slow


def script(folder):
    return "--", sys.executable, "-m", "tests.support.brax_script", str(folder)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    with Command(folder, "run", "--log", folder / "run", *script(folder)) as command:
        assert command.process.wait(600) == 0
    (folder / "saved_at_the_end").unlink()
    return folder


@pytest.fixture
def in_script(trained, monkeypatch, capfd):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv(*next(iter(WITHOUT_WARP.items())))

    def run(*words):
        assert cli.main([*map(str, words), "--json", *script(trained)]) == 0
        assert not (trained / "saved_at_the_end").exists()
        return json.loads(capfd.readouterr().out)

    return run


def test_a_run_alone_prints_the_command_to_use(trained, capsys):
    options = "--conditions push --seconds 2.0 --num-envs 8"
    assert cli.main(["evaluate", str(trained / "run"), *options.split()]) == 0
    command = capsys.readouterr().out.splitlines()[-1]
    assert command.startswith(f"batchstudio evaluate --checkpoint {trained}/checkpoints/0")
    assert command.endswith(" ".join([options, *script(trained)]))


def test_evaluate_runs_the_scripts_own_task_and_network(trained, in_script, tmp_path):
    folder = shutil.copytree(trained / "checkpoints", tmp_path / "checkpoints")
    (folder / "000000009999").mkdir()
    options = "--conditions", "gain", "--num-envs", 8, "--out", tmp_path / "report"
    found = in_script("evaluate", "--checkpoint", folder, *options)
    assert len(found["checkpoints"]["tried"]) == 2 and "9999 was left out" in found["notes"][0]
    # The same checkpoint, loaded in another way, gives the same actions for the same observations.
    clip = bs.open(tmp_path / "report" / found["clip"])
    assert (clip.dt, len(clip.steps)) == (pytest.approx(2 * trainers.pole().dt), 40)
    actor = bs.Simulation(trainers.pole(), num_envs=1, policy=found["policy"]).batch.task.policy
    obs, actions = clip.read("obs")[:-1, 0], clip.read("action")[1:, 0]
    own = [actor.act(actor.params, each, (), None)[0] for each in obs]
    np.testing.assert_allclose(actions, own, atol=1e-5)


def test_branch_repeats_a_runs_moment_or_lets_a_checkpoint_act(trained, in_script, tmp_path):
    clip = bs.Run(trained / "run").clips[-1].history
    row = np.flatnonzero(clip.read("episode_step")[:-30, 1] == 10)[0]
    place = "branch", trained / "run", "--env", clip.env_ids[1], "--step", clip.steps[row]
    assert in_script(*place, "--out", tmp_path / "a.zip")["gap"] < 1e-4
    again = bs.open(tmp_path / "a.zip")
    for name in ("qpos", "action", "reward", "episode_step"):
        np.testing.assert_allclose(
            again.read(name)[:26, 0], clip.read(name)[row:, 1][:26], atol=1e-4
        )
    options = "--checkpoint", trained / "checkpoints", "--num-envs", 3, "--noise", 0.1
    assert in_script(*place, *options, "--out", tmp_path / "b.zip")["gap"] is None
    poses = bs.open(tmp_path / "b.zip").read("qpos")
    assert (poses[0] == clip.read("qpos")[row, 1]).all() and len(np.unique(poses[5])) == 3

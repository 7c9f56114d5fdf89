"""Gymnasium's envs and Stable-Baselines3, with only the probe installed beside them."""

import json
import subprocess

import numpy as np
import pytest

import batchstudio as bs
from tests.support.running import ROOT

pytestmark = pytest.mark.slow

BIN = ROOT / ".venv" / "probe-3.11" / "bin"
ENVS = [BIN / "python", ROOT / "tests" / "support" / "gymnasium_envs.py"]
SB3 = [BIN / "python", ROOT / "tests" / "support" / "sb3_trainer.py"]
RUN = [BIN / "batchstudio", "run", "--log", "logs/run"]
MODES = ["NEXT_STEP", "SAME_STEP", "DISABLED"]
VECTORS = [f"{kind}VectorEnv-{mode}" for kind in ("Sync", "Async") for mode in MODES]
STOCK = [
    *("Ant", "HalfCheetah", "Hopper", "Humanoid", "HumanoidStandup", "InvertedDoublePendulum"),
    *("InvertedPendulum", "Pusher", "Reacher", "Swimmer", "Walker2d"),
]


def finished(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and "batchstudio cannot" not in done.stderr, done.stderr
    return done


def result_of(command, folder):
    return json.loads(finished(command, folder).stdout.splitlines()[-1])


def terms_of(history):
    names = [name for name in history.channels if name.startswith("metrics/reward/")]
    return {name.rpartition("/")[2]: history.read(name) for name in names}


def assert_rows_are_the_envs_own(history, path):
    seen = np.load(path)
    for env in range(2):
        is_step = history.read("episode_step")[:, env] > 0
        for name in ("qpos", "obs", "action", "reward", "done", "truncated", "metrics/reward/ctrl"):
            own = seen[f"{env}/{name}"][: is_step.sum()]
            np.testing.assert_array_equal(history.read(name)[is_step, env], own, name)
        masses = [history.frame(env, step).model.body_mass[1] for step in np.flatnonzero(is_step)]
        np.testing.assert_array_equal(masses, seen[f"{env}/mass"][: len(masses)])
    assert 0 < history.read("truncated").sum() < history.read("done").sum()


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    return folder, result_of([*ENVS, "vectors", folder], folder)


@pytest.fixture(scope="module")
def singles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("singles")
    return folder, result_of([*ENVS, "singles", folder], folder)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder, the rows that a viewer got, and the script's own result."""
    folder = tmp_path_factory.mktemp("sb3")
    (folder / "wait").touch()
    command = [*RUN, "--name", "hop", "--log-every", "64", "--", *SB3, folder, "forkserver"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=folder, text=True, **pipes) as process:
        try:
            lines = list(iter(lambda: process.stdout.readline() or "trained\n", "trained\n"))
            history = bs.open("hop", timeout=60).snapshot()
        finally:
            (folder / "wait").unlink()
            lines += process.stdout
            print(*lines)
    assert process.returncode == 0 and "batchstudio cannot" not in "".join(lines)
    return folder, history, next(json.loads(line) for line in lines if line.startswith("{"))


@pytest.mark.parametrize("name", VECTORS)
def test_a_vector_envs_rows_are_taken_beneath_the_reset_and_the_normalisers(vectors, name):
    folder, is_unchanged = vectors
    history = bs.open(folder / f"{name}.zip")
    assert is_unchanged[name] and history.steps == range(150)
    assert_rows_are_the_envs_own(history, folder / f"{name}.npz")
    only_resets = history.read("episode_step") == 0
    assert (only_resets[1:] == history.read("done")[:-1] * name.endswith("NEXT_STEP")).all()
    assert not history.read("reward")[only_resets].any()
    (problem,) = [each.text for each in history.explain() if each.severity != "note"]
    assert "the time limit is only 22 steps" in problem
    rewards = np.load(folder / f"{name}.npz")["1/reward"]
    ends = np.cumsum([len(each.steps) for each in history.episodes() if each.env == 1])
    totals = [each.total_reward for each in history.episodes() if each.env == 1]
    np.testing.assert_allclose(totals, [each.sum() for each in np.split(rewards, ends)[:-1]], 1e-5)
    check = bs.cross_check(history, 1, int(np.flatnonzero(history.read("done")[:, 1])[1]) + 1)
    assert len(check.steps) > 5 and check.gap.max() < 1e-6 and not check.restarts


def test_a_row_spans_all_of_a_repeated_action(singles):
    history, seen = bs.open(singles[0] / "repeat.zip"), np.load(singles[0] / "repeat.npz")
    assert (
        history.dt == pytest.approx(3 * 0.008) and history.store.origin.tags["action_repeat"] == 3
    )
    ends = [np.flatnonzero((seen["0/qpos"] == row).all(1))[0] for row in history.read("qpos")[:, 0]]
    counts = np.diff(ends, prepend=-1)
    assert len(ends) == 40 and {3} < set(counts)
    for name in ("reward", "metrics/reward/ctrl"):
        sums = np.add.reduceat(seen[f"0/{name}"].astype(float), ends - counts + 1)
        np.testing.assert_allclose(history.read(name)[:, 0], sums)
    is_first = history.read("episode_step")[:, 0] == 1
    assert (history.read("state_was_set")[:, 0] == is_first | (counts < 3)).all()
    assert bs.cross_check(history, 0, 0).gap.max() < 1e-6


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Ant-v4", {"forward", "ctrl", "survive"}),
        ("Humanoid-v4", {"linvel", "quadctrl", "alive"}),
        ("Swimmer-v4", {"fwd", "ctrl"}),
        ("pushed", {"run", "ctrl_cost"}),
    ],
)
def test_the_terms_add_up_to_the_reward_and_none_comes_twice(singles, name, expected):
    history = bs.open(singles[0] / f"{name}.zip")
    assert terms_of(history).keys() == expected
    np.testing.assert_allclose(sum(terms_of(history).values()), history.read("reward"), atol=1e-5)


def test_a_users_env_with_a_push_a_dict_and_a_reset_in_mid_episode(singles):
    history = bs.open(singles[0] / "pushed.zip")
    assert history.setup.policy_obs == ("obs/goal", "obs/joints")
    np.testing.assert_array_equal(
        history.read("obs/joints")[..., :8], history.read("qpos")[..., 1:]
    )
    assert history.read("episode_step")[:, 0].tolist() == [*range(1, 41), *range(1, 6)]
    assert history.read("episode_reward")[40] == pytest.approx(history.read("reward")[40])
    check = bs.cross_check(history, 0, 0, count=30)
    assert check.restarts == (19,) and check.gap.max() < 1e-6


@pytest.mark.parametrize("task", STOCK)
def test_a_stock_task_has_no_fault_or_warning(singles, task):
    run = bs.Run(singles[0] / task)
    assert [each.text for each in run.explain() if each.severity != "note"] == []
    history = run.clips[-1].history
    np.testing.assert_allclose(sum(terms_of(history).values()), history.read("reward"), atol=1e-4)
    assert ("other" in terms_of(history)) == (task == "HumanoidStandup")


def test_planted_faults_are_named(singles):
    def problems(name):
        return [each for each in bs.Run(singles[0] / name).explain() if each.severity != "note"]

    texts = " ".join(each.text for each in problems("broken"))
    assert "NaN" in texts and "forward" in texts and "ctrl_cost" in texts
    assert any("inside the ground" in each.text for each in problems("sunk"))


def test_watch_refuses_other_envs_and_closing_leaves_no_hook(singles):
    assert "CartPoleEnv is not a MujocoEnv" in singles[1]["refusal"] and singles[1]["hooks"] == []


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_run_takes_only_the_training_envs_of_a_plain_loop(tmp_path, mode):
    finished([*RUN, "--", *ENVS, "own_loop", tmp_path, mode], tmp_path)
    (log,) = (tmp_path / "logs").iterdir()
    (clip,) = bs.Run(log).clips
    assert clip.history.steps == range(150) and clip.tags["train_step"] == 300
    assert_rows_are_the_envs_own(clip.history, tmp_path / "seen.npz")


def test_a_scripts_own_probe_keeps_the_log_of_run(tmp_path):
    finished([*RUN, "--", *ENVS, "own_probe", tmp_path], tmp_path)
    (log,) = (tmp_path / "logs").iterdir()
    assert "mine" in bs.Run(log).curves


def test_a_script_can_choose_mujocos_renderer_after_it_has_imported_the_trainer(tmp_path):
    script = (
        "import os, gymnasium, stable_baselines3; os.environ['MUJOCO_GL'] = 'disable'; "
        "import mujoco; assert not hasattr(mujoco, 'GLContext')"
    )
    finished([*RUN, "--", BIN / "python", "-c", script], tmp_path)


def test_evaluate_is_refused(tmp_path):
    command = [BIN / "batchstudio", "evaluate", "--checkpoint", __file__, "--out", "report", "--"]
    done = subprocess.run(
        [*command, *ENVS, "own_loop", tmp_path, "sync"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "evaluate and branch do not work with them" in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_stable_baselines3_learns_the_same_and_sees_the_same_infos(trained, tmp_path):
    assert result_of([*SB3, tmp_path, "fork"], tmp_path) == trained[2]


def test_a_viewer_gets_the_rows_of_training_and_none_of_an_evaluation(trained):
    folder, history, _ = trained
    assert history.steps == range(192)
    assert_rows_are_the_envs_own(history, folder / "seen.npz")
    runs = [bs.Run(each) for each in sorted((folder / "logs").iterdir())]
    found = [(run.clips[-1].tags["task"], run.clips[-1].step) for run in runs]
    assert found == [("Hopper-v5", 191), ("Reacher-v5", 63)]
    assert {"learner/alpha", "learner/value_loss", "learner/policy_loss"} < set(runs[1].curves)


def test_the_log_has_the_config_the_timesteps_the_checkpoints_and_the_learner(trained):
    folder, _, own = trained
    run = bs.Run(folder / "logs" / "run")
    assert [clip.tags["train_step"] for clip in run.clips] == [128, 256, 384]
    assert run.clips[-1].tags["checkpoint"] == str(folder / "models" / "rl_model_300_steps.zip")
    settings = run.setup.settings
    assert settings["agent.n_steps"] == 64 and settings["agent.class"].endswith(".PPO")
    assert settings["VecNormalize.norm_obs"] is True and settings["env.ctrl_cost_weight"] == 0.001
    assert settings["TimeLimit.max_episode_steps"] == 22
    # The last update comes after the last row, so its point has two.
    first, *rest = own["kls"]
    np.testing.assert_allclose(run.curve("learner/kl")[1][:, 1], [first, np.mean(rest)], 1e-6)
    assert (run.curve("learner/entropy")[1] > 0).all()

"""mjlab under `batchstudio run` and `watch`, with only the probe installed beside it."""

import json
import re
import subprocess

import numpy as np
import pytest

import batchstudio as bs
from tests.support.running import ROOT

pytestmark = pytest.mark.slow

BIN = ROOT / ".venv" / "probe-3.11" / "bin"
TRAINER = [BIN / "python", "-P", ROOT / "tests" / "support" / "mjlab_trainer.py"]


def result_of(program, folder):
    output = subprocess.check_output([*TRAINER, program, folder], cwd=folder, text=True)
    return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The rows that a viewer got, mjlab's own tensors, and the command's output."""
    folder = tmp_path_factory.mktemp("run")
    (folder / "wait").touch()
    command = [BIN / "batchstudio", "run", "--name", "pole", "--history", "9"]
    command += ["--log", "run", "--log-every", "32", "--", *TRAINER]
    with subprocess.Popen(
        [*command, "train", folder, "Mjlab-Cartpole-Balance"],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            lines = []
            for line in process.stdout:
                lines.append(line)
                if "batchstudio attach" in line:
                    live = bs.open("pole", timeout=600)
                if line == "trained\n":
                    break
                if "Learning iteration" in line:
                    live.rank("reward")
            history = live.snapshot()
        finally:
            (folder / "wait").unlink()
            lines += process.stdout
            print(*lines[-40:-1])
    assert process.returncode == 0
    return history, dict(np.load(folder / "own.npz")), lines, folder


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    return result_of("watch", tmp_path_factory.mktemp("watch"))


def test_the_rows_are_mjlabs_own_tensors_from_before_the_reset(run):
    history, own, lines, _ = run
    assert "batchstudio: recording. To see the envs, run: batchstudio attach pole\n" in lines
    assert (history.steps, history.dt) == (range(128), pytest.approx(0.05))
    assert (history.store.origin.task, history.frame(0).backend) == (
        "Mjlab-Cartpole-Balance",
        "warp",
    )
    for name in own.keys() - {"body_mass", "weight"}:
        np.testing.assert_array_equal(history.read(name), own[name], name)
    fell, timed_out = own["termination/tilted"], own["termination/time_out"]
    assert fell.any() and timed_out.any()
    np.testing.assert_array_equal(history.read("truncated"), timed_out & ~fell)
    terms = history.read("metrics/reward/smooth_reward")
    np.testing.assert_allclose(terms * history.dt, own["reward"], rtol=1e-6)
    assert (history.read("command") == [0.5, 0, 0.25]).all() and not history.read("health").any()
    assert history.rank("action", component="slider")


def in_trainer(folder, *words):
    """Runs one of our commands with the trainer's, and returns its JSON."""
    command = [BIN / "batchstudio", *words, "--json", "--", *TRAINER, "train", folder]
    return json.loads(subprocess.check_output(command, cwd=folder, text=True))


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_evaluate_takes_over_the_command_and_leaves_only_its_report(run, tmp_path):
    folder = run[-1]
    before, (logs,) = files_in(folder), {each.parent for each in folder.glob("*/*/model_*.pt")}
    options = "--conditions", "mass=0:40,delay", "--num-envs", "16", "--out", tmp_path / "report"
    found = in_trainer(folder, "evaluate", "--checkpoint", logs, *options)
    assert files_in(folder) == before
    assert [each["name"] for each in found["checkpoints"]["tried"]] == ["model_0.pt", "model_3.pt"]
    assert found["relies_on"].keys() == {"cart_pos", "pole_angle", "cart_vel", "pole_vel"}
    assert found["num_envs"] == 16 and list(found["limits"]) == ["mass", "delay"]
    low, high = found["limits"]["mass"]["trained"]
    assert -0.5 <= low < 0 < high <= 1
    assert "not shown in 3D" in (tmp_path / "report" / "index.html").read_text()
    bs.render(bs.Evaluation(tmp_path / "report"), tmp_path / "page.html")
    assert "<iframe" in (tmp_path / "page.html").read_text()


def test_branch_repeats_a_clip_in_the_trainers_env_with_its_mass_and_its_pushes(run, tmp_path):
    history, own, _, folder = run
    # This is an episode's second row, and a push comes before its end.
    is_pushed = np.abs(history.read("qvel_push")).sum(axis=2) > 0
    step, env = next(
        (step, env)
        for step, env in np.argwhere(history.read("episode_step") == 2).tolist()
        if step > 20
        and not own["done"][step : step + 7, env].any()
        and is_pushed[step + 1 : step + 7, env].any()
    )
    history.save(clip := tmp_path / "clip.zip")
    place = "--env", str(env), "--step", str(step), "--out", tmp_path / "again.zip"
    assert in_trainer(folder, "branch", clip, *place)["gap"] < 1e-5
    again = bs.open(tmp_path / "again.zip")
    steps = slice(step, step + len(again.steps))
    assert len(again.steps) > 7 and again.store.is_branch
    for name in ("qpos", "qvel", "done", "commands/count"):
        np.testing.assert_allclose(again.read(name)[:, 0], own[name][steps, env], atol=1e-5)
    for name in ("episode_step", "episode_reward", "reset_qpos"):
        np.testing.assert_allclose(
            again.read(name)[:, 0], history.read(name)[steps, env], atol=1e-5
        )
    np.testing.assert_array_equal(again.read("original_qpos")[:, 0], own["qpos"][steps, env])
    np.testing.assert_allclose(again.frame(0).model.body_mass, own["body_mass"][step, env])
    for given in ({"task": "Mjlab-Cartpole-Balance"}, {"policy": "model_3.pt"}):
        with pytest.raises(bs.Error, match=f"batchstudio branch {clip} --env {env} .* -- .*train"):
            bs.branch(bs.open(clip), env, step, **given)


def test_an_observation_is_what_the_step_returned_and_goes_by_its_terms(run):
    history, own, *_ = run
    goes_on = ~own["done"]
    assert history.rank("obs/critic", component="cart_vel")
    names = history.store.origin.component_names("obs/critic", history.channels["obs/critic"])
    speeds = history.read("obs/critic")[..., names.index("cart_vel")]
    np.testing.assert_allclose(speeds[goes_on], own["qvel"][..., 0][goes_on], atol=1e-6)


def test_the_log_has_mjlabs_rewards_and_rsl_rls_iterations(run):
    _, own, _, folder = run
    logged = bs.Run(folder / "run")
    means = own["reward"].reshape(4, 32, -1).mean(axis=1)
    np.testing.assert_allclose(logged.curve("reward")[1][:, 1], np.median(means, axis=1), 1e-5)
    assert logged.episodes()[1]["tilted"].sum() == own["termination/tilted"].sum()
    tags = [clip.tags for clip in logged.clips]
    assert [each["train_step"] for each in tags] == [0, 1, 2, 3]
    assert "checkpoint" not in tags[0] and tags[1]["checkpoint"].endswith("/model_0.pt")
    assert tags[0]["task"] == "Mjlab-Cartpole-Balance"
    assert tags[0]["settings"]["episode_length_s"] == 0.6
    assert logged.clips[1].history.frame(3, 40).model.body_mass == pytest.approx(
        own["body_mass"][40, 3]
    )


def test_the_setup_has_both_configs_and_the_step_of_a_curriculums_change(run):
    history, own, _, folder = run
    step = int(np.argmax(own["weight"] == 0.5))
    for setup in (bs.Run(folder / "run").setup, history.setup):
        assert step >= 50 and setup.changes == ((step, "rewards.smooth_reward.weight", 1, 0.5),)
        assert setup.settings["events.mass.params.ranges"] == [0.5, 2]
        assert setup.settings["events.push.func"] == "__main__.push"
        assert setup.settings["agent.max_iterations"] == 4
        assert (setup.policy_obs, setup.folder) == (("obs/actor",), str(folder))
        assert setup.command.startswith(f"{BIN / 'python'} -P ")


def test_episodes_are_counted_across_the_rows_that_are_written_together(run):
    history, own, *_ = run
    episodes = history.episodes()
    assert len(episodes) == own["done"].sum()
    for env, steps, total, _ in episodes:
        assert len(steps) == round(own["time"][steps[-1], env] / history.dt)
        assert total == pytest.approx(own["reward"][steps, env].sum(), rel=1e-5)


def test_each_row_has_the_mass_that_was_drawn_for_its_episode(run):
    history, own, *_ = run
    assert len(np.unique(own["body_mass"][:, 3], axis=0)) > 5
    masses = [[history.frame(env, k).model.body_mass for env in (0, 3)] for k in history.steps]
    np.testing.assert_allclose(masses, own["body_mass"][:, [0, 3]], rtol=1e-6)


def test_the_cross_check_and_a_replay_follow_the_pushes(run):
    history, *_ = run
    pushes = history.read("qvel_push")
    np.testing.assert_allclose(pushes[pushes != 0], 0.5, atol=1e-6)
    env, steps = next(
        (env, steps) for env, steps, *_ in history.episodes()[6:] if pushes[steps[1:-2], env].any()
    )
    assert bs.cross_check(history, env, steps[0]).gap.max() < 1e-4
    with pytest.warns(UserWarning, match="replays the recorded inputs"):
        twin = bs.branch(history, env, steps[0], backend="mjx")
    twin.step(len(steps) - 1)
    np.testing.assert_allclose(
        twin.history.read("qpos"), history.read("qpos", env, steps), atol=1e-4
    )


def test_a_delayed_actuator_and_a_command_that_moves_a_body_are_recorded(watched):
    history = bs.open(watched["delayed"])
    assert history.read("ctrl_substeps", 1, 4).ravel().tolist() == [-1, -1, 1, 1, 1]
    assert np.flatnonzero(history.read("state_was_set", 1)[1:]).tolist() == [7 - 1]
    found = bs.cross_check(history, 1, 0)
    assert found.restarts == (7,) and found.gap.max() < 1e-4


def test_the_trained_weights_are_the_same_without_batchstudio(run, tmp_path):
    weights = json.loads(max(run[2], key=len))
    assert len(weights) > 1000 and weights == result_of("train", tmp_path)


def test_bad_options_are_refused_at_once(watched):
    condition, dt = watched["refusals"]
    assert "Did you mean 'reward'" in condition and "reads dt= from the env" in dt
    with pytest.raises(bs.Error, match=r"no adapter for dict.*brax, .*mjlab, mujoco_playground"):
        bs.watch({})


def test_a_users_own_edits_resets_and_closing_are_followed(watched):
    assert watched["masses"] == [pytest.approx(0.1), 7]
    assert watched["episode steps"] == [4, 1]
    assert watched["after close"] == [4, False]
    assert watched["is freed"] == [True, 18]


def test_a_nan_is_saved_as_an_incident(watched):
    name, health = watched["incident"]
    assert name == "nan-env4-step26.zarr" and health[-1] & 1 and not any(health[:-1])


def test_the_rows_after_a_block_that_could_not_be_written_have_their_true_steps(watched):
    steps, actions = watched["lost block"]
    assert steps == actions == list(range(25, 60))


def test_a_private_name_that_is_gone_loses_one_channel_and_is_said_once(watched):
    channels, (message,) = watched["later version"]
    assert "cannot read metrics/reward" in message and "_step_reward" in message
    assert {"reward", "action", "termination/tilted", "commands/count"} < set(channels)
    assert not [name for name in channels if name.startswith("metrics")]


def test_the_example_on_plain_mujoco_warp_learns_and_is_recorded(tmp_path):
    program = f"""
import runpy, sys
sys.argv[1:] = ["--envs=32", "--rounds=6"]
found = runpy.run_path({str(ROOT / "examples" / "warp_torch.py")!r})
found["probe"].history().save("pole.zarr")
print("last", *found["qpos"][:, 0].tolist())
"""
    output = subprocess.check_output([BIN / "python", "-c", program], cwd=tmp_path, text=True)
    first, *_, last = map(float, re.findall(r"mean return (\S+)", output))
    assert first < 40 < 45 < last
    history = bs.open(tmp_path / "pole.zarr")
    own = [float(word) for word in output.rpartition("last")[2].split()]
    assert history.steps[-1] == 299 and history.read("qpos")[-1, :, 0].tolist() == own
    fell = history.read("termination/fell")
    assert fell.any() and (np.abs(history.read("qpos")[fell]) > 1).all()

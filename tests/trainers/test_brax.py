"""Brax's PPO under a probe."""

import json
import re

import numpy as np
import pytest

import batchstudio as bs
from tests.link.test_link import TRAINER, devices
from tests.support.running import Command, until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("count", [1, 2])
def test_ppo_learns_the_same_bits_without_a_probe_with_one_and_with_a_viewer(tmp_path, count):
    """The probed training runs two epochs with no viewer, and then two with one."""
    copies, gate = [], tmp_path / "gate"
    environment = devices(count, optimised=count == 1)
    with Command(tmp_path, "ppo", f"gate={gate}", program=TRAINER, **environment) as trainer:
        until(lambda: trainer.process.poll() or "halfway" in trainer.output, "two epochs", 900)
        history = bs.open("watched", timeout=600)
        gate.touch()
        with pytest.raises(bs.Error, match="is gone"):
            while True:
                with history.paused():
                    copies.append(history.snapshot())
                    history.rank("reward")
        assert trainer.process.wait(600) == 0
        plain, probed = re.findall(r"digest (\w+)", trainer.output)
        assert probed == plain
        assert "loaded []" in trainer.output

    # The viewer sees the last two epochs of 200 steps, with a reset between them.
    assert len(copies) > 10
    assert all(c.steps[-1] < 800 and c.steps[0] // 200 == c.steps[-1] // 200 for c in copies)
    last = max((c for c in copies if c.steps[0] >= 600), key=lambda c: len(c.steps))
    assert (last.num_envs, last.dt, len(last.steps)) == (16, 0.02, 34)
    # Beneath the auto-reset, an episode's last row has all of its time.
    done, time_ = last.read("done"), last.read("time")
    np.testing.assert_allclose(time_, 0.02 * last.read("episode_step"), atol=1e-5)
    assert done.any() and (time_[done] > 0.39).all() and last.read("truncated")[done].all()
    np.testing.assert_array_equal(last.read("obs")[..., 0], last.read("qpos")[..., 0])
    masses = {last.frame(env).model.body_mass[1] for env in range(16)}
    assert len(masses) == 16 // count

    # The log has every step, although each epoch has a new tape, and it counts as Brax does.
    run = bs.Run(f"{gate}-run")
    clips = [clip for clip in run.clips if clip.why == "periodic"]
    assert [clip.tags["train_step"] for clip in clips] == [160 * 32 * k for k in range(1, 6)]
    assert run.episodes()[1]["out of steps"].tolist() == [16 * 8] * 5
    assert [clip.tags.get("checkpoint", "")[-5:] for clip in clips] == ["", "", *["12800"] * 3]
    assert (clips[0].tags["task"], clips[0].tags["action_repeat"]) == ("Pole", 2)

    # `progress_fn` gets every second epoch's metrics. The last point has the last two epochs'.
    reported = json.loads(re.findall(r"metrics (.*)", trainer.output)[0])
    names = {"kl": "kl_mean", "action_std": "policy_dist_mean_std", "value_loss": "v_loss"}
    for name, own in {**names, "policy_loss": "policy_loss"}.items():
        values = run.curve(f"learner/{name}")[1][:, 1]
        assert values[1] == pytest.approx(reported[f"training/{own}"], rel=1e-4, abs=1e-7)
    assert run.setup.settings["agent.network_factory.policy_hidden_layer_sizes"] == [8]
    assert run.setup.policy_obs == ("obs",) and not run.setup.changes

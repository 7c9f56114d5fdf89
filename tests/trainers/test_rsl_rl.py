"""RSL-RL's config and learner, in versions 5 and 6."""

import json
import os
import subprocess

import numpy as np
import pytest

import batchstudio as bs
from tests.support.running import ROOT

pytestmark = pytest.mark.slow

BOARD = {
    5: {"action_std": "Policy/mean_std", "learning_rate": "Loss/learning_rate"},
    6: {"action_std": "Model/mean_policy_std", "learning_rate": "Optimizer/learning_rate"},
}


@pytest.mark.parametrize("version", [5, 6])
def test_the_learners_curves_are_rsl_rls_own_and_change_no_weight(tmp_path, version):
    command = [ROOT / ".venv/probe-3.11/bin/python", "-P", ROOT / "tests/support/rsl_rl_trainer.py"]
    paths = [os.environ.get("PYTHONPATH", ""), str(ROOT / ".venv" / "rsl-rl-6") * (version == 6)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    done = subprocess.run([*command, tmp_path], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "batchstudio cannot" not in done.stderr, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    tags = {"value_loss": "Loss/value", "policy_loss": "Loss/surrogate", **BOARD[version]}
    for schedule, own in found.items():
        run = bs.Run(tmp_path / schedule)
        curves = {name.removeprefix("learner/"): run.curve(name)[1][:, 1] for name in run.curves}
        assert own["is_same"]
        for name, tag in tags.items():
            np.testing.assert_allclose(curves[name], own["board"][tag], 1e-6, err_msg=name)
        np.testing.assert_allclose(curves["entropy"], np.abs(own["board"]["Loss/entropy"]), 1e-6)
        # PPO computes the KL only for an adaptive learning rate.
        if schedule == "adaptive":
            np.testing.assert_allclose(curves["kl"], np.reshape(own["kls"], (3, 4)).mean(1), 1e-5)
        assert len(curves["kl"]) == 3 and (curves["kl"] > 0).all()
        assert all(clip.tags["train_step"] == clip.step // 4 for clip in run.clips)
        assert run.setup.policy_obs == ("obs/noisy",) and not run.setup.changes
        assert run.setup.settings["agent.algorithm.schedule"] == schedule

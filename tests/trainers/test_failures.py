"""What is pending is saved as soon as an exception leaves the trainer, and `run` prints it."""

import os
import sys
import types

import numpy as np
import pytest

import batchstudio as bs
from tests.support.running import ROOT, Command, until
from tests.support.trainers import MODEL


@pytest.mark.slow
def test_a_nan_of_any_rank_is_saved_and_printed_while_torchrunx_waits(tmp_path):
    python = ROOT / ".venv" / "probe-3.11" / "bin" / "python"
    trainer = "env", "-C", tmp_path, python, ROOT / "tests" / "support" / "failing_rank.py"
    with Command(tmp_path, "run", "--no-log", "--", *trainer) as command:
        try:
            path = command.wait_for(r"Env 6 turned unhealthy \(reward is NaN\).* replay (\S+)\n")[1]
            until(lambda: os.path.exists(path), "the incident")
            assert bs.open(path).explain()[0].step == 6
        finally:
            (tmp_path / "go").touch()
            status = command.process.wait(120)
        assert status == 1 and "contain NaN values" in command.output
        assert [command.output.count(f"Env {env} turned unhealthy") for env in (0, 6)] == [1, 1]


class Fragile:
    """Its third step gives a NaN, and its fourth raises."""

    steps = 0

    def step(self):
        self.steps += 1
        if self.steps == 4:
            raise ValueError("The state is NaN.")
        return np.full((2, 1), np.nan if self.steps == 3 else 0)


class FragileAdapter(bs.Adapter):
    @classmethod
    def describe(cls, env):
        return bs.EnvDescription(MODEL)

    def attach(self):
        self.after(self.env, "step", lambda qpos: self.recorder.record({"qpos": qpos}))


def test_an_exception_in_a_step_saves_the_incident_before_it(tmp_path):
    with bs.watch(env := Fragile(), adapter=FragileAdapter, incidents=tmp_path, answer_every=16):
        for _ in range(3):
            env.step()
        assert not list(tmp_path.glob("*.zarr"))
        with pytest.raises(ValueError, match="The state is NaN"):
            env.step()
        assert [clip.step for clip in bs.Run(tmp_path).clips] == [2]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_runner_has_its_own_learn_again_once_all_probes_are_closed(tmp_path, monkeypatch, order):
    class Runner:
        def learn(self):
            return "trained"

    own = Runner.learn
    monkeypatch.setitem(sys.modules, "rsl_rl.runners", types.SimpleNamespace(Runner=Runner))
    probes = [bs.Probe(MODEL, incidents=tmp_path) for _ in order]
    for index in order:
        assert Runner.learn is not own and Runner().learn() == "trained"
        probes[index].close()
    assert Runner.learn is own

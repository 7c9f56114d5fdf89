"""`info`'s table of a policy's inputs and outputs, against the script that made the rows."""

import dataclasses
import json

import numpy as np
import pytest

import batchstudio as bs
from batchstudio import cli
from batchstudio.analysis.history import History
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.setup import TrainingSetup
from tests.support import walker
from tests.support.walker import DAMPING, HOME, JOINTS, KD, KP

ACTIONS, ENVS = walker.random_actions(), 6
BACKWARDS = np.arange(8)[::-1]


@pytest.fixture
def info(tmp_path, capsys):
    def info(history, **changes):
        origin = dataclasses.replace(history.store.origin, **changes)
        rows = {name: history.read(name) for name in history.channels}
        History(MemoryStore.of_channels(origin, rows)).save(path := tmp_path / "rows.zarr")
        printed = []
        for words in ([], ["--json"]):
            assert cli.main(["info", str(path), *words]) == 0
            printed.append(capsys.readouterr().out)
        return [" ".join(line.split()) for line in printed[0].splitlines()], json.loads(printed[1])

    return info


def test_noisy_rows_give_the_scripts_own_numbers(info):
    rows, rng = walker.rollout(ACTIONS), np.random.default_rng(0)
    parts = [
        0.25 * rows["qvel"][..., 3:6] + 0.05 * rng.normal(size=(100, ENVS, 3)),
        rows["qpos"][..., 7:] - HOME + 0.01 * rng.normal(size=ACTIONS.shape),
        0.05 * rows["qvel"][..., 6:][..., BACKWARDS] + 0.02 * rng.normal(size=ACTIONS.shape),
        rng.normal(size=(100, ENVS, 2)),
        np.roll(ACTIONS, 1, axis=0),
        np.ones((100, ENVS, 1)),
    ]
    lines, found = info(walker.history(rows, obs=np.dstack(parts)))
    assert {
        "[0:3] base_ang_vel rad/s, base frame x, y, z 0.25 0 0",
        "[3:11] joint_pos rad or m as the actions 1 -scale * default 0",
        "[11:19] joint_vel rad/s or m/s see below 0.05 0 0",
        f"[11:19] order: {', '.join(JOINTS[::-1])}",
        "[19:21] unknown",
        "[21:29] last_action the policy's raw output as the actions 1 0 1",
        "[29] unknown always 1 here",
        "[1] knee_fl position 0.25 -1.2 40 1 (0.2 in the joint) 0",
    } <= set(lines)
    assert any("50 Hz" in line for line in lines)
    (channel,), outputs = found["policy"]["inputs"], found["policy"]["outputs"]
    assert [at for term in channel["terms"] for at in term["indices"]] == list(range(30))
    assert channel["terms"][1]["offset"] == (-HOME).tolist()
    assert channel["terms"][2]["order"] == JOINTS[::-1]
    assert [(each["name"], each["offset"], each["kp"], each["kd"]) for each in outputs] == [
        (name, home, KP, KD + DAMPING) for name, home in zip(JOINTS, HOME, strict=True)
    ]


def test_only_the_channels_that_the_policy_reads_in_its_order(info):
    rows = walker.rollout(ACTIONS)
    obs = {"a": rows["qpos"][..., 7:], "b": rows["qvel"][..., 6:], "c": rows["qvel"][..., 3:6]}
    history = walker.history(rows | {f"obs/{name}": values for name, values in obs.items()})
    lines, found = info(history, setup=TrainingSetup(policy_obs=("obs/c", "obs/a")))
    assert [each["channel"] for each in found["policy"]["inputs"]] == ["obs/c", "obs/a"]
    assert "[0:8] joint_pos rad or m as the actions 1 0 0" in lines


def test_an_encoders_bias_is_not_taken_for_the_default_pose(info):
    biases = np.random.default_rng(0).uniform(0, 0.03, (ENVS, 8))
    rows = walker.rollout(ACTIONS)
    rows["ctrl"] += 0.012 - biases
    rows["encoder_bias/robot"] = np.broadcast_to(biases, ACTIONS.shape)
    history = walker.history(rows, obs=rows["qpos"][..., 7:] + biases - HOME - 0.012)
    names = {"encoder_bias/robot": JOINTS}
    policy = info(history, components=names)[1]["policy"]
    assert [each["offset"] for each in policy["outputs"]] == [0.612, -1.188] * 4
    assert policy["inputs"][0]["terms"][0]["offset"] == [-0.612, 1.188] * 4


def test_actions_that_are_not_understood_are_said_to_be_unknown(info):
    lines, found = info(walker.history(walker.rollout(ACTIONS[:30]), action=ACTIONS[30:60]))
    assert "[0:8] unknown" in lines
    assert found["policy"]["outputs"] == [{"index": at, "control": "unknown"} for at in range(8)]


def test_rows_without_a_policy_have_no_table(info):
    history = bs.from_arrays(
        walker.model(), qpos=walker.rollout(ACTIONS[:5])["qpos"], dt=0.02, axes="steps,envs"
    )
    lines, found = info(history)
    assert found["policy"] is None and not any("Hz" in line for line in lines)

"""Noisy logs of a robot that C MuJoCo stands for, against its training."""

import functools

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.analysis.deployment import logged
from batchstudio.analysis.deployment.pair import Pair
from tests.support import walker
from tests.support.walker import DAMPING, HOME, JOINTS, KD, KP

NOISE = {"pos": 0.002, "vel": 0.05, "target": 0, "torque": 0.1}
OWN = np.arange(8)
SWAPPED = np.array([2, 3, 0, 1, 4, 5, 6, 7])


@functools.cache
def training():
    return walker.history(walker.rollout(walker.random_actions(60, 4)))


@pytest.fixture
def found(tmp_path):
    def found(kp=KP, kd=KD, hold=4, every=1, order=OWN, sign=1, home=HOME, **options):
        """The robot takes a target every `hold` physics steps, and logs every `every`."""
        model, rng = walker.model("motor"), np.random.default_rng(2)
        data, rows = mujoco.MjData(model), []
        data.qpos[7:] = HOME
        actions = options.get("actions", walker.random_actions)(600, 1)[:, 0]
        for step in range(600):
            target = home + options.get("scale", 0.15) * actions[step // hold]
            given = HOME + sign * (target[order] - HOME)
            data.ctrl = np.clip(kp * (given - data.qpos[7:]) - kd * data.qvel[6:], -12, 12)
            rows.append(np.array([data.qpos[7:], data.qvel[6:], target, data.ctrl]))
            mujoco.mj_step(model, data)
        columns = dict(zip(NOISE, np.swapaxes(rows, 0, 1), strict=True))
        columns["target"] = columns["target"] * options.get("unit", 1)
        for name in options.get("late", ()):
            columns[name] = np.roll(columns[name], 1, axis=0)
        kept = [name for name in NOISE if name not in options.get("without", ())]
        table = [columns[name] + NOISE[name] * rng.normal(size=(600, 8)) for name in kept]
        time = 0.005 * np.arange(600) + rng.uniform(0, 0.001, 600)
        header = ",".join(["time", *(f"{joint}_{name}" for name in kept for joint in JOINTS)])
        header = header.replace(options.get("misnamed", "?"), "other")
        path = tmp_path / "lab.csv"
        np.savetxt(path, np.column_stack([time, *table])[1::every], "%.4f", ",", header=header)
        return list(logged.findings(Pair(bs.open(path, model=walker.model()), [training()])))

    return found


def only(findings, topic):
    (finding,) = (each for each in findings if not each.is_left_out)
    assert finding.topic == topic
    return finding


@pytest.mark.parametrize("actions", [walker.random_actions, walker.trot_actions])
@pytest.mark.parametrize("late", [(), ("pos", "vel"), ("torque",), ("target",)])
@pytest.mark.parametrize("every", [1, 2, 4])
def test_a_correct_robot_has_no_mismatch_though_a_column_is_5_ms_late(found, actions, late, every):
    for without in [(), ("torque",), ("vel",)]:
        findings = found(actions=actions, late=late, every=every, without=without)
        assert [each.text for each in findings if not each.is_left_out] == []


def test_a_whole_log_is_wholly_examined_and_the_motor_may_have_the_joints_damping(found):
    assert found() == found(kd=KD + DAMPING) == found(kp=1.1 * KP) == []


@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.parametrize(("gain", "value"), [("kp", 20), ("kp", 60), ("kd", 2), ("kd", 0.1)])
def test_a_gain(found, gain, value, every):
    finding = only(found(**{gain: value}, every=every), f"gain/{gain}")
    assert finding.values["deployment"] == pytest.approx(value, rel=0.1, abs=0.05)
    assert finding.values["training"] == pytest.approx({"kp": KP, "kd": KD}[gain], rel=0.15)


def test_the_gain_of_one_joint(found):
    finding = only(found(kp=np.where(OWN == 3, 15, KP)), "gain/kp")
    assert finding.values["names"] == ["knee_fr"]
    (torques,) = finding.exhibits
    assert "knee_fr" in torques.title
    assert np.std(torques.values["the log"]) < 0.7 * np.std(torques.values["with training's gains"])


@pytest.mark.parametrize(("hold", "every"), [(2, 1), (8, 1), (5, 2), (6, 4), (1, 1)])
def test_the_rate_is_how_often_the_targets_change(found, hold, every):
    finding = only(found(hold=hold, every=every), "rate")
    assert finding.values["deployment"] == pytest.approx(0.005 * hold, rel=0.03)


@pytest.mark.parametrize("without", [(), ("torque",)])
def test_swapped_legs_and_a_reversed_motor(found, without):
    swap = only(found(order=SWAPPED, without=without), "target/order")
    assert swap.values["training"] == JOINTS[:4]
    assert swap.values["deployment"] == [JOINTS[at] for at in SWAPPED[:4]]
    assert [*swap.exhibits[0].values][2] == f"{JOINTS[SWAPPED[0]]}'s target"
    sign = only(found(sign=np.where(OWN == 5, -1, 1), without=without), "target/sign")
    assert sign.values["names"] == ["knee_hl"]


def test_targets_in_degrees_or_around_another_pose(found):
    only(found(unit=180 / np.pi), "target/units")
    far = only(found(home=np.where(OWN == 1, 0, HOME)), "target/range")
    assert far.values["names"] == ["knee_fl"]
    (shown,) = far.exhibits
    assert np.median(shown.values["the log"]) > shown.levels["training's highest"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"without": ["target"]}, "has no targets"),
        ({"without": ["torque"], "kp": 20}, "has no torques"),
        ({"without": ["vel"], "kd": 0.4}, "has no velocities"),
        ({"misnamed": "knee_fr_pos"}, "gains of knee_fr were not examined: the log lacks"),
        ({"every": 8}, "Log more often"),
        ({"every": 100}, "12 rows"),
        ({"scale": 0}, "hardly change"),
        ({"scale": 3e-5}, "hardly change"),
    ],
)
def test_what_the_columns_do_not_allow_is_said(found, options, words):
    findings = found(**options)
    assert all(each.is_left_out for each in findings)
    assert any(words in each.text for each in findings)


def test_rows_that_are_no_log_give_nothing():
    assert list(logged.findings(Pair(training(), [training()]))) == []

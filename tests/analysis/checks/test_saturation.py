"""Action scales and force limits are planted in real physics, and healthy ones stay silent."""

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.analysis.measures import drives
from tests.support.driven import STANCE, around, found, hinge, noise, quadruped, rollout, smooth

MOTOR = 'motor gear="2" ctrlrange="-1 1"'
SERVO = 'position kp="20" kv=".5" forcerange="-2 2"'


@pytest.mark.parametrize("policy", [noise(), smooth, noise(0)])
@pytest.mark.parametrize("scale", [0.15, 0.5])
def test_a_healthy_robot_has_no_finding(policy, scale):
    assert not found(rollout(quadruped(), around(scale=scale), policy))


def test_the_forces_are_those_that_mujoco_computes():
    model = hinge('position kp="3" kv=".1" gear="-2" forcerange="-1 2" ctrlrange="-1 .5"')
    history = rollout(model, around(0, 1))
    own, data = drives.drives_of(history), mujoco.MjData(model)
    for step in range(0, 100, 5):
        for name in ("qpos", "qvel", "ctrl"):
            getattr(data, name)[:] = history.read(name, 1, step)[0, 0]
        mujoco.mj_forward(model, data)
        force = np.clip(own.force[step, 1], *own.force_range[:, 1])
        assert force == pytest.approx(data.qfrc_actuator, abs=1e-4)


@pytest.mark.parametrize(("scale", "severity"), [(1.5, "warning"), (10, "fault")])
def test_targets_outside_the_range_name_the_scale(scale, severity):
    history = rollout(quadruped(), around(scale=scale))
    (finding,) = found(history).values()
    assert (finding.key, finding.severity) == ("saturation/action_scale", severity)
    outside = np.abs(history.read("ctrl") - STANCE) > np.tile([1.3, 1], 4)
    assert finding.values["outside"] == pytest.approx(outside.mean(), abs=0.005)
    assert finding.values["scale"] == pytest.approx(scale, rel=0.01)


def test_large_actions_are_not_blamed_on_the_scale():
    assert list(found(rollout(quadruped(), around(), noise(20)))) == ["saturation/large_actions"]


@pytest.mark.parametrize("scale", [0, 0.025, np.array([0.25, 0, *[0.25] * 6])])
def test_a_scale_that_cannot_move_a_joint_is_found(scale):
    (finding,) = found(rollout(quadruped(), around(scale=scale))).values()
    assert finding.key == "saturation/small_action_scale"
    assert np.ndim(scale) == 0 or finding.component == "knee_fl"


def test_a_small_scale_is_fine_for_large_actions_and_for_actions_that_add_up():
    assert not found(rollout(quadruped(), around(scale=0.025), noise(10)))
    assert not found(rollout(hinge(SERVO), lambda action, data: data.ctrl + action / 200))


@pytest.mark.parametrize(
    ("scale", "std", "keys"),
    [
        (1, 1, []),
        (1, 10, []),
        (6, 1, ["saturation/action_scale"]),
        (0.01, 1, ["saturation/small_action_scale"]),
    ],
)
def test_a_motor_is_judged_by_its_scale_and_not_by_bang_bang_actions(scale, std, keys):
    history = rollout(hinge(MOTOR, 'damping="1"'), around(0, scale), noise(std))
    assert list(found(history)) == keys


def test_rows_that_were_given_without_ctrl_have_no_scale_of_0():
    action = np.random.default_rng(0).normal(size=(50, 4, 1))
    assert not found(bs.from_arrays(hinge(SERVO), qpos=0 * action, action=action))


def test_a_servo_that_is_stuck_in_one_env_is_found():
    qpos, ctrl = np.zeros((2, 100, 40, 1))
    ctrl[10:20, 3] = 1
    assert not found(bs.from_arrays(hinge(SERVO), dt=0.02, qpos=qpos, ctrl=ctrl))
    ctrl[50:90, 3] = 1
    history = bs.from_arrays(hinge(SERVO), dt=0.02, qpos=qpos, ctrl=ctrl)
    (finding,) = found(history).values()
    assert (finding.topic, finding.env, finding.step) == ("stuck", 3, 50)
    assert (finding.severity, finding.values) == ("warning", {"share": 0.5, "other_envs": 0})
    assert not found(history, env=2)


def test_a_servo_that_brakes_a_swing_and_brings_it_back_is_not_stuck():
    qpos, ctrl = np.zeros((2, 100, 40, 1))
    qpos[50:90, 3, 0], ctrl[50:90, 3] = -0.5 * np.sin(np.linspace(0, np.pi, 40)), 2.5
    history = bs.from_arrays(hinge(SERVO), dt=0.02, qpos=qpos, ctrl=ctrl)
    assert "saturation/stuck" not in found(history)


@pytest.mark.parametrize(
    ("gravity", "envs", "severity"), [(20, 3, "note"), (5, 3, "warning"), (20, 30, "warning")]
)
def test_a_few_arms_in_a_pose_that_is_too_heavy_are_a_note(gravity, envs, severity):
    model = hinge(SERVO)
    # The arm hangs down at rest. The servo's 2 N m hold it level against 10 m/s².
    model.body_ipos[1], model.body_sameframe[1], model.opt.gravity = [0.2, 0, 0], 0, [gravity, 0, 0]
    qpos, ctrl = np.zeros((2, 100, 40, 1))
    qpos[50:90, :envs], ctrl[50:90, :envs] = 1.5, 2.5
    finding = found(bs.from_arrays(model, dt=0.02, qpos=qpos, ctrl=ctrl))["saturation/stuck"]
    assert (finding.severity, "too weak" in finding.text) == (severity, severity == "note")


@pytest.mark.parametrize(("scale", "is_found"), [(0.5, False), (0.8, True)])
def test_an_arms_servo_may_be_stiffer_than_a_legs(scale, is_found):
    findings = found(rollout(hinge(SERVO), around(0, scale)))
    assert ("saturation/action_scale" in findings) == is_found


def test_a_velocity_servo_beside_a_position_servo_is_its_damper():
    pair = 'position kp="3" joint="wrist"/><velocity kv=".2"'
    model = hinge(pair, joint='actuatorfrcrange="-1 1"')
    rows = np.random.default_rng(0).normal(size=(20, 2, 4)) / 4
    qpos, qvel, ctrl = rows[..., :1], rows[..., 1:2], rows[..., 2:]
    history = bs.from_arrays(model, dt=0.02, axes="steps,envs", qpos=qpos, qvel=qvel, ctrl=ctrl)
    own = drives.drives_of(history)
    assert (own.actuators.tolist(), own.kd[0, 0]) == ([0], pytest.approx(0.2))
    for step in history.steps:
        force = np.clip(own.force[step, 1], -1, 1)
        assert force == pytest.approx(history.frame(1, step).data.qfrc_actuator, abs=1e-5)


def test_pressing_on_something_is_a_note_and_a_grip_is_nothing():
    post = '<geom name="post" size=".05" pos=".18 .1 0"/>'
    (finding,) = found(rollout(hinge(SERVO, beside=post), around(1.5), noise(0))).values()
    assert finding.severity == "note" and "presses against post" in finding.text
    cube = '<body pos="1 0 0"><freejoint/><geom size=".02"/></body>'
    assert not found(rollout(hinge(SERVO, beside=post + cube), around(1.5), noise(0)))


@pytest.mark.parametrize("steps", [1, 12, 40])
@pytest.mark.parametrize("fill", [np.nan, np.inf, 1e30, 0])
def test_bad_numbers_raise_nothing(steps, fill):
    model = quadruped()
    sizes = {"qpos": model.nq, "qvel": model.nv, "ctrl": model.nu, "action": model.nu, "obs": 3}
    healthy = rollout(model, around(), envs=2, steps=steps)
    for start in (0, steps // 2):
        for spoilt in (sizes, ["ctrl"], ["action"], ["qvel"]):
            arrays = {n: healthy.read("qvel" if n == "obs" else n).astype(float) for n in sizes}
            for name in spoilt:
                arrays[name][start:] = fill
            if fill == 0:
                arrays["qpos"][..., 3] = 1
                arrays["qpos"][..., 4:7] = 0
            found(bs.from_arrays(model, dt=0.02, axes="steps,envs", **arrays))


def test_a_generous_force_limit_does_not_make_the_scale_small():
    assert not found(rollout(hinge('motor ctrlrange="-500 500"', 'damping="1"'), around(0, 1)))


def test_actions_that_are_mapped_onto_the_whole_range_are_fine():
    model = quadruped(knee="-2.9 -0.3")
    assert not found(rollout(model, around(scale=1.3)))


@pytest.mark.parametrize("is_by_action", [False, True])
def test_a_script_whose_force_is_always_clipped_whatever_the_action(is_by_action):
    action, other = np.random.default_rng(0).normal(size=(2, 100, 8, 1))
    ctrl = np.sign(action if is_by_action else other)
    rows = {"qpos": np.cumsum(ctrl, axis=0) / 100, "ctrl": ctrl, "action": action}
    findings = bs.from_arrays(hinge(MOTOR), dt=0.02, axes="steps,envs", **rows).explain()
    assert any("that the script gives" in each.text for each in findings) != is_by_action

"""The bounds of stability are held against C MuJoCo, and shakes are made by real physics."""

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.analysis.checks import chatter
from tests.support.driven import STANCE, around, found, hinge, noise, quadruped, rollout, smooth

MOTOR = 'motor ctrlrange="-20 20"'


@pytest.mark.parametrize("integrator", ["Euler", "implicitfast", "RK4"])
@pytest.mark.parametrize(
    ("kp", "kv", "damping"),
    [
        (1400, 0, 0),
        (1800, 0, 0),
        (1800, 0, 1),
        (3600, 0, 0),
        (20, 3.5, 0),
        (20, 4.5, 0),
        (20, 6, 0),
    ],
)
def test_the_bound_is_where_mujoco_becomes_unstable(integrator, kp, kv, damping):
    model = hinge(
        f'position kp="{kp}" kv="{kv}"', f'damping="{damping}"', f'integrator="{integrator}"'
    )
    data = mujoco.MjData(model)
    data.qpos[:] = 1e-3
    for _ in range(200):
        mujoco.mj_step(model, data, int(abs(data.qpos[0]) < 1))
    history = bs.from_arrays(model, qpos=np.zeros((10, 1, 1)))
    excess = chatter._stability(history, np.array([0])).excess.item()
    assert (excess > 1) == (abs(data.qpos[0]) > 1)


def test_unstable_gains_take_the_place_of_their_symptoms():
    (finding,) = found(rollout(quadruped(kp=5000, kv=0), around())).values()
    assert (finding.key, finding.severity) == ("chatter/unstable_gains", "fault")
    assert "stiffness" in finding.text and finding.values["kp"] == 5000


@pytest.mark.parametrize("substeps", [4, 5])
@pytest.mark.parametrize("damping", [0.5, 8])
def test_a_shake_is_found_even_between_two_rows(substeps, damping):
    def law(action, data):
        return -20 * data.qpos - damping * data.qvel

    findings = found(rollout(hinge(MOTOR), law, noise(0), substeps=substeps))
    assert list(findings) == ["chatter/shake"] * (damping == 8)
    assert all("wrist" in each.text and "below 4 " in each.text for each in findings.values())


@pytest.mark.parametrize("damping", [1, 12])
def test_the_damping_of_a_script_is_held_against_the_inertia(damping):
    def law(action, data):
        return 40 * (STANCE + action / 4 - data.qpos[7:]) - damping * data.qvel[6:]

    findings = found(rollout(quadruped(motors=True), law))
    assert [each.kind for each in findings.values()] == ["chatter"] * (damping == 12)


def test_impacts_and_a_wrong_dt_are_no_shake():
    model = hinge(MOTOR, 'range="-.3 .3" solreflimit="-10000 -5"')
    assert not found(rollout(model, around(0, 8), envs=16))
    slow = rollout(hinge('position kp="20" kv="1"'), around(0, 1), smooth)
    arrays = {name: slow.read(name) for name in ("qpos", "qvel")}
    assert not found(bs.from_arrays(hinge(MOTOR), dt=0.2, **arrays))


@pytest.mark.parametrize(("kp", "kv"), [(20, 0.05), (100, 0.05), (100, 0.3), (250, 1.5)])
def test_noise_on_a_lightly_damped_servo_is_no_chatter(kp, kv):
    findings = found(rollout(hinge(f'position kp="{kp}" kv="{kv}"'), around(0), envs=16, steps=250))
    assert not [each for each in findings.values() if each.severity != "note"]


@pytest.mark.parametrize("std", [0, 0.5])
def test_an_action_that_chatters_is_named_and_its_joint_is_not_blamed(std):
    def policy(step, random, size):
        action = std * random.normal(size=size)
        action[3] += 0.6 * (-1) ** step
        return action

    (finding,) = found(rollout(quadruped(), around(), policy)).values()
    assert (finding.topic, finding.severity, finding.component) == ("action", "warning", "knee_fr")


def test_chatter_in_one_env_is_found_unless_it_is_tiny():
    action = np.random.default_rng(0).normal(size=(100, 40, 1))
    for size, places in ((1e-3, []), (1, [(12, 30)])):
        action[:, 12, 0] = size * np.where(np.arange(100) < 30, -1, (-1) ** np.arange(100))
        history = bs.from_arrays(hinge('position kp="1"'), qpos=0 * action, action=action)
        assert [(each.env, each.step) for each in found(history).values()] == places


def test_bang_bang_control_of_a_motor_is_a_note():
    history = rollout(hinge(MOTOR), around(0, 20), lambda step, *_: np.array([(-1.0) ** step]))
    assert [each.severity for each in found(history).values()] == ["note"]


@pytest.mark.parametrize("damping", [0.4, 2])
def test_a_law_that_is_held_for_a_whole_step_has_a_lower_bound(damping):
    held = {}

    def law(action, data):
        force = 10 * (action / 4 - data.qpos) - damping * data.qvel
        return held.setdefault(action.item(), force)

    findings = found(rollout(hinge('motor ctrlrange="-8 8"'), law))
    assert list(findings) == ["chatter/unstable_gains"] * (damping == 2)
    assert all("every physics step" in each.text for each in findings.values())


@pytest.mark.parametrize(("decay", "keys"), [(-1, ["chatter/shake"]), (-0.5, []), (0.8, [])])
def test_a_force_that_flips_at_each_physics_step_shows_a_shake_in_a_moving_joint(decay, keys):
    moving = rollout(hinge('position kp="20" kv="1"'), around(0, 1))
    arrays = {name: moving.read(name) for name in ("qpos", "qvel")}
    substeps = np.zeros((100, 4, 4, 1)) + decay ** np.arange(4)[:, None]
    history = bs.from_arrays(hinge(MOTOR), dt=0.02, ctrl_substeps=substeps, **arrays)
    assert list(found(history)) == keys

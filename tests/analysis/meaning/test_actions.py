"""The meaning of actions, against the scripts that made the rows."""

import numpy as np
import pytest

from batchstudio.analysis.meaning import actions
from tests.support import driven, walker
from tests.support.walker import DAMPING, HOME, KD, KP

NOISE = walker.random_actions(60, 3)
MOTOR = 'motor gear="2" ctrlrange="-8 8"'


def meanings(script, actuator=walker.SERVO, given=NOISE, **options):
    rows = walker.rollout(given, script, actuator, **options)
    return actions.of(walker.history(rows, actuator))


def assert_all(found, tolerance=1e-3, **expected):
    assert [each.name for each in found] == walker.JOINTS
    for name, value in expected.items():
        values = [getattr(each, name) for each in found]
        if isinstance(value, str | bool | None):
            assert values == [value] * len(found), name
        else:
            wanted = np.broadcast_to(value, np.shape(values))
            np.testing.assert_allclose(values, wanted, tolerance, tolerance, err_msg=name)


@pytest.mark.parametrize("given", [NOISE, walker.trot_actions(60, 3)])
def test_a_servo_with_its_actions_in_another_order(given):
    order, scales = np.roll(np.arange(8), 2), np.linspace(0.1, 0.4, 8)
    found = meanings(lambda _, a: HOME + scales * a[-1][order], given=given)
    assert_all(found, index=order, scale=scales, offset=HOME, kp=KP, kd=KD + DAMPING, lag=0)
    assert_all(found, control="position", is_relative=False, in_script=False)


@pytest.mark.parametrize(("every_substep", "tolerance"), [(False, 1e-3), (True, 0.25)])
def test_a_pd_law_in_the_script_comes_to_the_same(every_substep, tolerance):
    def script(data, a):
        torque = 15 * (HOME + 0.25 * a[-1] - data.qpos[7:]) - 0.3 * data.qvel[6:]
        return np.clip(torque / 2, -3, 3)

    found = meanings(script, MOTOR, every_substep=every_substep)
    assert_all(found, tolerance, control="position", in_script=True, kp=15, kd=0.3 + DAMPING)
    assert_all(found, tolerance / 5, scale=0.25, offset=HOME)


@pytest.mark.parametrize(
    "script",
    [
        lambda data, a: data.qpos[7:] + 0.1 * a[-1],
        lambda data, a: np.clip(data.ctrl + 0.1 * np.clip(a[-1], -1, 1), HOME - 0.3, HOME + 0.3),
    ],
)
def test_relative_targets(script):
    assert_all(meanings(script), is_relative=True, scale=0.1, offset=0, kp=KP, in_script=False)


def test_a_delay_a_filter_and_a_clip():
    assert_all(meanings(lambda _, a: HOME + 0.25 * a[max(len(a) - 3, 0)]), lag=2, scale=0.25)
    filtered = meanings(lambda data, a: 0.7 * data.ctrl + 0.3 * (HOME + 0.25 * a[-1]))
    assert_all(filtered, scale=0.25, offset=HOME, is_relative=False)
    clipped = meanings(lambda _, a: HOME + 0.25 * np.clip(a[-1], -0.5, 1))
    assert_all(clipped, scale=0.25)


def test_a_random_delay_does_not_bias_the_scale():
    rng = np.random.default_rng(0)
    found = meanings(lambda _, a: HOME + 0.25 * a[max(len(a) - 1 - (rng.random() < 0.3), 0)])
    assert_all(found, 0.02, scale=0.25, lag=0)


def test_forces_and_velocities():
    assert_all(meanings(lambda _, a: 0.5 * a[-1], MOTOR), control="force", scale=1, kp=0, kd=0)
    found = meanings(lambda _, a: 3 * a[-1], 'velocity kv="2"')
    assert_all(found, control="velocity", scale=3, kp=0, kd=2 + DAMPING)


def test_episodes_of_one_step():
    assert_all(meanings(walker.servo_targets, episode=1), scale=0.25, offset=HOME)


def test_what_the_actions_do_not_explain_is_left_out():
    rng = np.random.default_rng(3)
    assert meanings(lambda *_: HOME + 0.2 * rng.normal(size=8)) == ()
    assert meanings(lambda data, _: 5 * (HOME - data.qpos[7:]), MOTOR) == ()
    assert meanings(walker.servo_targets, given=0 * NOISE) == ()
    assert meanings(walker.servo_targets, given=NOISE[:1]) == ()


def test_an_env_that_has_run_away_changes_nothing():
    rows = walker.rollout(NOISE)
    rows["action"][20:, 0] *= 1.3 ** np.arange(40)[:, None]
    rows["action"][50:, 0] = np.nan
    rows["ctrl"] = HOME + 0.25 * rows["action"]
    assert_all(actions.of(walker.history(rows)), index=np.arange(8), scale=0.25)


def test_a_pd_law_is_found_although_a_dc_motors_curve_clips_most_of_its_forces():
    def law(action, data):
        low, high = np.clip(2 * (np.array([-1, 1]) - data.qvel[0] / 4), -2, 2)
        return np.clip(5 * (4 * action - data.qpos) - 0.05 * data.qvel, low, high)

    history = driven.rollout(driven.hinge("motor"), law, envs=16, steps=200, substeps=1)
    (meaning,) = actions.of(history)
    assert (meaning.control, meaning.in_script) == ("position", True)
    assert (meaning.scale, meaning.kp, meaning.kd) == pytest.approx((4, 5, 0.05), rel=0.01)

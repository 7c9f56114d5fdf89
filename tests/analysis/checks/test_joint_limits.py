"""Only a range, a default pose or a gait that is wrong is a warning."""

import numpy as np

import batchstudio as bs
from tests.support.driven import STANCE, around, found, hinge, noise, quadruped, rollout, smooth


def test_a_default_pose_outside_the_range_is_found():
    pose = STANCE * [1, 1, 1, -1, 1, 1, 1, 1]
    for policy in (noise(), noise(0)):
        (finding,) = found(rollout(quadruped(), around(pose), policy)).values()
        assert (finding.topic, finding.component) == ("default_pose", "knee_fr")
        assert finding.severity == "fault" and abs(finding.values["default"] - 1.6) < 0.01


def test_ranges_that_were_read_as_degrees_are_not_blamed_on_the_scale():
    findings = found(rollout(quadruped(angle="degree"), around()))
    assert "compiler" in findings["joint_limit/narrow_range"].text
    assert "saturation/action_scale" not in findings


def test_a_leg_on_its_stop_is_a_warning_only_once_the_policy_has_learnt():
    model = quadruped(knee="-1.62 -0.6")

    def crouching(step, random, size):
        return smooth(step, random, size) - np.tile([0, 0.7], 4)

    (finding,) = found(rollout(model, around(), crouching)).values()
    assert (finding.topic, finding.severity) == ("pinned", "warning")
    assert finding.component.startswith("knee") and "lower stop" in finding.text
    assert not found(rollout(model, around(scale=0.1), noise()))


def test_an_arm_on_its_stop_is_a_note_and_a_cart_at_the_end_is_nothing():
    qpos = np.zeros((100, 12, 1))
    qpos[30:, 8] = -1
    (finding,) = found(bs.from_arrays(hinge("motor", 'range="-1 1"'), qpos=qpos)).values()
    assert (finding.severity, finding.env, finding.step) == ("note", 8, 30)
    assert "70%" in finding.text
    assert not found(bs.from_arrays(hinge("motor", 'type="slide" range="-1 1"'), qpos=qpos))

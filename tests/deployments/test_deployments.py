"""The benchmark of deployments on the cases of tune.py, and that it counts what is wrong."""

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from tests.deployments import cases, held, scoring, script, tune, writing


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployments")
    writing.write(folder, tune.CASES)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("rows", [scoring.FEWEST_ROWS, None])
def test_the_mistakes_are_named_and_the_correct_scripts_have_no_alarm(cache, rows):
    verdicts = {case.name: scoring.score(cache, case, rows) for case in tune.CASES}
    totals = scoring.Totals.of(verdicts.values())
    assert totals.mistakes >= 25 and totals.correct >= 17
    assert totals.passes, {name: each for name, each in verdicts.items() if not each.is_right}


@pytest.mark.slow
def test_a_delay_that_ends_within_a_call_has_its_true_length(cache):
    (case,) = (each for each in held.CASES if each.script is held.TargetsOverASlowLink)
    writing.write(cache, [case])
    assert scoring.score(cache, case).is_right


@pytest.mark.slow
def test_a_mistake_that_changes_nothing_is_refused(cache):
    unspoiled = cases.Case("tune", tune.CASES[0].script, ("scale",))
    with pytest.raises(AssertionError, match="quadruped changes nothing"):
        scoring.score(cache, unspoiled)


@pytest.mark.slow
@pytest.mark.parametrize("robot", [script.Quadruped, script.Go1])
def test_in_trainings_states_the_correct_script_has_trainings_obs_and_targets(cache, robot):
    own, folder = robot(cache / robot.robot), cache / robot.robot / "run"
    is_go1 = robot is script.Go1
    history = bs.Run(folder).clips[-1].history if is_go1 else bs.open(folder)
    names = ("qpos", "qvel", "action", "ctrl", "obs/actor" if is_go1 else "obs")
    rows = zip(*(history.read(name, steps=range(5, 25))[:, 0] for name in names), strict=True)
    model = history.frame(0).nominal_model
    joints = [model.joint("robot/" * is_go1 + name) for name in own.joints]
    servos = [model.actuator(joint.name).id for joint in joints]
    # mjlab's encoders have a bias. The command and the clock are the script's own.
    bias = 0.015 * is_go1
    widths = own.noise | {"joint_pos": 0.01 + bias, "command": np.inf, "clock": np.inf}
    for index, (qpos, qvel, action, ctrl, obs) in enumerate(rows):
        own.data.qpos[:7], own.data.qvel[:6], own.action = qpos[:7], qvel[:6], action
        own.data.qpos[own.qpos_ids] = [qpos[joint.qposadr[0]] for joint in joints]
        own.data.qvel[own.qvel_ids] = [qvel[joint.dofadr[0]] for joint in joints]
        mujoco.mj_forward(own.model, own.data)
        allowed = [
            np.tile(np.ones_like(own.term(name)) * own.scales.get(name, 1), own.history)
            * widths.get(name, 0)
            for name in own.terms
        ]
        errors = np.abs(own.observe() - obs.ravel())
        assert index < own.history or (errors <= np.concatenate(allowed) + 1e-4).all()
        np.testing.assert_allclose(own.targets(action), ctrl[servos], atol=bias + 2e-3)
    np.testing.assert_allclose(own.kp, model.actuator_gainprm[servos, 0], atol=1e-3)
    np.testing.assert_allclose(own.kd, -model.actuator_biasprm[servos, 2], atol=1e-3)


def finding(severity="warning", kind="mismatch", text="The Gyro is in degrees."):
    return bs.Finding(kind=kind, severity=severity, text=text)


@pytest.mark.parametrize(
    ("naming", "findings", "is_right"),
    [
        (("gyro", "degree"), [finding(), finding("note")], True),
        (("gyro", "sign"), [finding()], False),
        (("gyro",), [finding(), finding()], False),
        (("gyro",), [finding("note"), finding()], False),
        (("gyro",), [finding(kind="gait")], False),
        (("gyro",), [], False),
        ((), [finding("note")], True),
        ((), [finding("note"), finding(kind="gait")], False),
    ],
)
def test_a_mistake_must_be_the_first_finding_and_the_only_alarm(naming, findings, is_right):
    assert scoring.judge(naming, findings).is_right == is_right


def test_the_benchmark_fails_below_nine_in_ten_or_with_one_false_alarm():
    assert scoring.Totals(9, 10, 0, 5).passes
    assert not scoring.Totals(8, 9, 0, 5).passes and not scoring.Totals(10, 10, 1, 5).passes

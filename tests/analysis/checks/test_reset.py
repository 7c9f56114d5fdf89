"""Episodes that begin in a bad pose, and the many ways in which a start is merely untidy."""

import dataclasses

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from tests.support import stool

MODEL = stool.model()
PLATEAU = stool.FLOOR + '<geom name="plateau" type="box" pos="6 0 .14" size="2 2 .14"/>'


def raised_by(metres):
    def reset(data, _old, _env, _rng):
        data.qpos[2] += metres

    return reset


def found(model=MODEL, env=None, **options):
    return stool.found(model, stool.rows(model, **options), env)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("metres", [-0.02, 0, 0.1])
def test_a_start_near_the_floor_is_none(metres, exact):
    assert found(reset=raised_by(metres), exact=exact) == {}


@pytest.mark.parametrize(("metres", "severity"), [(0.05, "warning"), (0.2, "fault")])
def test_a_start_in_the_floor_has_its_depth(metres, severity):
    (finding,) = found(reset=raised_by(-metres), exact=True).values()
    assert (finding.key, finding.severity) == ("reset/inside", severity)
    assert finding.values["depth"] == pytest.approx(metres)
    assert "deep in floor" in finding.text and "Raise" in finding.text


def test_the_depth_is_that_before_the_first_step_even_without_reset_qpos():
    (finding,) = found(reset=raised_by(-0.05)).values()
    assert finding.values["depth"] == pytest.approx(0.05, rel=0.15)


def test_noise_on_a_pose_at_the_limit_is_none():
    def reset(data, _old, env, _rng):
        data.qpos[8] = MODEL.joint("hip1").range[1] + (0.25 if env < 5 else -0.25)

    assert found(reset=reset, exact=True) == {}


@pytest.mark.parametrize("fails", [None, lambda data: data.qpos[0] > 3 and data.qpos[2] < 0.45])
def test_some_envs_start_in_raised_ground_and_that_explains_their_ends(fails):
    def reset(data, _old, env, _rng):
        data.qpos[0] += 6 * (env % 4 == 1)

    model = stool.model(PLATEAU)
    arrays = stool.rows(model, reset, fails)
    (finding,) = stool.found(model, arrays).values()
    assert finding.key == "reset/inside" and finding.env % 4 == 1
    assert "plateau" in finding.text and "height of the ground" in finding.text
    assert stool.found(model, arrays, env=5)["reset/inside"].env == 5
    assert stool.found(model, arrays, env=4) == {}


@pytest.mark.parametrize(("lift", "keys"), [(0, ["reset/inside"]), (0.2, [])])
def test_the_depth_in_a_height_field_is_that_below_its_surface(lift, keys):
    field = '<asset><hfield name="hills" nrow="40" ncol="40" size="2 2 .2 .1"/></asset>'
    model = stool.model('<geom name="hills" type="hfield" hfield="hills"/>', field)
    model.hfield_data[:] = 1
    findings = found(model, reset=raised_by(lift), exact=True, envs=2, steps=8, limit=99)
    assert list(findings) == keys
    assert all(each.values["depth"] == pytest.approx(0.2, abs=0.03) for each in findings.values())


def test_a_limb_that_random_joints_put_in_the_floor_is_none():
    model = mujoco.MjModel.from_xml_string("""
<mujoco><worldbody><geom type="plane" size="1 1 1"/><body pos="0 0 .3"><joint axis="0 1 0"/>
  <geom type="capsule" fromto="0 0 0 0 0 .6" size=".02"/></body></worldbody></mujoco>""")
    qpos = np.linspace(-3, 3, 32).reshape(1, 32, 1)
    assert stool.found(model, {"qpos": qpos}) == {}
    assert list(stool.found(model, {"qpos": qpos / 10 + 3})) == ["reset/inside"]


@pytest.mark.parametrize(("x", "keys"), [(0, ["reset/inside"]), (0.285, [])])
def test_a_prop_starts_in_the_robot_or_merely_touches_it(x, keys):
    cube = (
        f'<body pos="{x} 0 .3"><freejoint/><geom name="cube" type="box" size=".04 .04 .04"/></body>'
    )
    model = stool.model(stool.FLOOR + cube)
    findings = stool.found(model, {"qpos": model.qpos0[None, None]})
    assert list(findings) == keys
    assert all("cube" in each.text and "seat" in each.text for each in findings.values())


@pytest.mark.parametrize("exact", [False, True])
def test_a_long_fall_is_found_unless_the_robot_hovers_or_is_tossed(exact):
    finding = found(reset=raised_by(0.6), exact=exact)["reset/in_the_air"]
    assert finding.values["height"] == pytest.approx(0.6, abs=0.01)
    assert finding.component == "root.z"

    def hover(data, _action):
        data.qfrc_applied[2] = 9.81 * MODEL.body_mass.sum()

    def toss(data, _old, _env, rng):
        data.qpos[2], data.qpos[3:7] = 0.9, (turn := rng.normal(size=4)) / np.linalg.norm(turn)

    assert found(reset=raised_by(0.6), control=hover, exact=exact) == {}
    assert found(reset=toss, exact=exact) == {}


@pytest.mark.parametrize(("angle", "keys"), [(0.55, []), (0.9, ["reset/beyond_range"])])
def test_a_joint_that_starts_far_outside_its_range(angle, keys):
    def reset(data, _old, _env, _rng):
        data.qpos[8] = angle

    findings = found(reset=reset, exact=True)
    assert list(findings) == keys
    assert all((f.component, f.values["value"]) == ("hip1", angle) for f in findings.values())


def test_a_few_starts_on_a_bump_are_none_even_if_they_end_at_once():
    qpos = np.tile(MODEL.qpos0, (1, 64, 1))
    qpos[0, :4, 2] -= 0.1
    assert "reset/inside" not in stool.found(MODEL, {"qpos": qpos, "done": qpos[..., 2] < 0.25})
    qpos[0, :16, 2] = 0.2
    assert "reset/inside" in stool.found(MODEL, {"qpos": qpos})


def test_an_env_outside_a_clips_sample_counts_if_all_of_its_starts_are_deep():
    qpos = np.tile(MODEL.qpos0, (20, 8, 1))
    qpos[:, 7, 2] -= 0.1
    history = bs.from_arrays(MODEL, dt=0.02, axes="steps,envs", qpos=qpos, done=qpos[..., 2] < 0.25)
    history.store.origin = dataclasses.replace(history.store.origin, sample=(0, 1, 2, 3))
    first = history.explain()[0]
    assert (first.key, first.env) == ("reset/inside", 7) and "In some envs" in first.text

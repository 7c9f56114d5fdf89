"""Bodies that always collide, and what sinks or falls through the ground."""

import mujoco
import numpy as np
import pytest

from tests.support import stool

ARM = """<mujoco><option gravity="0 0 0">{flag}</option><worldbody>
<body name="mount" pos="0 0 1">{joint}<geom name="mount" size=".1"/>
  <body name="link" pos="0 0 -.1"><joint name="hinge" axis="0 1 0" range="-35 35" damping=".1"/>
    <geom name="link" type="capsule" fromto=".03 0 -.02 .03 0 -.4" size=".05"/></body></body>
</worldbody><contact>{contact}</contact></mujoco>"""
GRIPPER = """<mujoco><worldbody><body name="palm"><joint name="wrist"/><geom size=".01" pos="0 0 .1"/>
  <body pos="-.01 0 0"><joint type="slide" axis="-1 0 0" range="0 .04"/><geom size=".0102"/></body>
  <body pos=".01 0 0"><joint type="slide" axis="1 0 0" range="0 .04"/><geom size=".0102"/></body>
</body><body><freejoint/><geom name="cube" type="box" size=".02 .02 .02"/></body>
</worldbody></mujoco>"""


def arm(flag="", joint="", contact=""):
    model = mujoco.MjModel.from_xml_string(ARM.format(flag=flag, joint=joint, contact=contact))
    data, qpos = mujoco.MjData(model), []
    for _ in range(50):
        mujoco.mj_step(model, data, 10)
        qpos.append([data.qpos.copy()])
    return stool.found(model, {"qpos": np.array(qpos)})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "fixed to the world"),
        ({"joint": "<joint/>", "flag": '<flag filterparent="disable"/>'}, "filterparent"),
        ({"joint": "<joint/>", "contact": '<pair geom1="link" geom2="mount"/>'}, "<pair>"),
    ],
)
def test_a_self_collision_has_its_pair_and_the_reason_why_it_is_not_filtered(options, reason):
    (finding,) = arm(**options).values()
    assert (finding.key, finding.severity) == ("penetration/self_collision", "fault")
    assert "mount and link" in finding.text and reason in finding.text
    assert "tiffen" not in finding.text


def test_the_exclude_that_it_advises_mends_it_and_so_does_a_joint():
    (finding,) = arm().values()
    advice = finding.text[finding.text.index("<exclude") : finding.text.index("/>") + 2]
    assert arm(contact=advice) == arm(joint="<joint/>") == {}


@pytest.mark.parametrize(("opening", "cube_z"), [(0, -1), (0.015, 0)], ids=["closed", "holding"])
def test_closed_fingers_and_a_squeezed_object_are_none(opening, cube_z):
    model = mujoco.MjModel.from_xml_string(GRIPPER)
    qpos = np.tile([0, opening, opening, 0, 0, cube_z, 1, 0, 0, 0], (50, 4, 1)).astype(float)
    data = mujoco.MjData(model)
    data.qpos = qpos[0, 0]
    mujoco.mj_forward(model, data)
    assert data.ncon and stool.found(model, {"qpos": qpos}) == {}


@pytest.mark.parametrize(("seconds", "keys"), [(0.08, []), (0.5, ["penetration/sinks"])])
def test_a_soft_floor_is_judged_against_the_robot_and_not_its_feet(seconds, keys):
    floor = f'<geom name="floor" type="plane" size="1 1 1" priority="1" solref="{seconds} 1"/>'
    model = stool.model(floor.replace("/>", ' solimp=".7 .7 .001"/>'))
    arrays = stool.rows(model, limit=100, envs=2)
    depth = stool.HEIGHT - arrays["qpos"][50:, :, 2].mean()
    assert depth > 0.02, "It has sunk by more than the radius of a leg."
    found = stool.found(model, arrays)
    assert list(found) == keys
    assert all(each.values["depth"] == pytest.approx(depth, rel=0.3) for each in found.values())
    assert all("Stiffen" in each.text for each in found.values())


def test_a_high_friction_is_named_where_it_has_softened_the_contact():
    model = stool.model(stool.FLOOR.replace("/>", ' friction="8"/>'))
    found = stool.found(model, stool.rows(model, limit=100, envs=2))
    assert "A friction of 8 " in found["penetration/sinks"].text


def test_a_robot_falls_through_a_floor_that_it_cannot_touch_but_may_step_off_an_edge():
    ghost = '<geom name="floor" type="plane" size="1 1 1" contype="2" conaffinity="2"/>'
    model = stool.model(ghost)
    (finding,) = stool.found(model, stool.rows(model, envs=2)).values()
    assert finding.key == "penetration/through" and "seat has passed through floor" in finding.text
    model = stool.model('<geom type="box" pos="5 0 0" size="1 1 .1"/>')
    assert stool.found(model, stool.rows(model, envs=2)) == {}

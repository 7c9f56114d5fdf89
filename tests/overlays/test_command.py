"""The `command` overlay, on a box that faces +y and drifts along +x."""

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.history.model import anatomy


def by_colour(canvas, channel):
    return [shape for shape in canvas.shapes if np.argmax(shape.rgba[:3]) == channel]


def test_the_command_is_green_above_the_torso_and_in_the_world_frame(puck):
    puck.step(50)
    canvas = bs.overlays.draw(puck.history.frame(0), ["command"])
    (asked, *arc), (achieved,) = by_colour(canvas, 1), by_colour(canvas, 2)
    assert (asked.kind, achieved.kind, canvas.geom_rgba) == ("arrow", "arrow", None)
    assert asked.start[:2] == pytest.approx([1, 0], abs=1e-4)
    assert asked.start[2] > 0.4

    seconds = achieved.end[0] - achieved.start[0]
    assert achieved.end - achieved.start == pytest.approx([seconds, 0, 0], abs=1e-6)
    assert asked.end - asked.start == pytest.approx([0, 0.5 * seconds, 0], abs=1e-6)
    bearings = [np.arctan2(*(point - asked.start)[1::-1]) for point in (arc[0].start, arc[-1].end)]
    assert bearings == pytest.approx([np.pi / 2, np.pi / 2 + seconds], abs=1e-5)


def test_there_is_nothing_to_draw_without_a_command_or_on_nan(puck, counter):
    puck.batch.set_overrides(0, xfrc_applied=np.full((2, 6), np.nan))
    puck.step(1)
    for history in (puck.history, counter.history):
        assert bs.overlays.draw(history.frame(0), ["command"]).shapes == []


def test_an_unknown_overlay_is_refused(puck):
    with pytest.raises(bs.Error, match="Did you mean 'command'"):
        bs.overlays.draw(puck.history.frame(0), ["comand"])


def test_the_robot_is_an_articulation_though_a_prop_has_more_freedom():
    prop, arm = '<body><freejoint/><geom size="1"/></body>', '<body><joint/><geom size="1"/></body>'
    model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{prop}{arm}</worldbody></mujoco>")
    assert anatomy.torso(model) == 2


def ball_with(**channels):
    model = mujoco.MjModel.from_xml_string(
        '<mujoco><statistic meansize="0.001"/><worldbody><body><joint type="slide" axis="1 0 0"/>'
        '<geom size=".5"/></body></worldbody></mujoco>'
    )
    arrays = {name: np.array([[value]], float) for name, value in channels.items()}
    return bs.from_arrays(model, qpos=np.zeros((1, 1, 1)), **arrays).frame(0)


def test_a_goal_is_a_marker_and_a_reference_is_a_ghost_of_a_size_that_can_be_seen():
    frame = ball_with(command_goal=[1, 2, 3], command_qpos=[4])
    goal, ghost = bs.overlays.draw(frame, ["command"]).shapes
    assert (goal.kind, goal.start.tolist(), goal.radius) == ("sphere", [1, 2, 3], 0.15)
    assert (ghost.kind, ghost.start.tolist()) == ("geom", [4, 0, 0])


def test_any_channel_can_be_a_marker_with_axes():
    frame = ball_with(target=[1, 0, 0, 1, 0, 0, 1], cost=2)
    sphere, *axes = bs.overlays.draw(frame, ["marker"], marker_channel="target").shapes
    assert sphere.start.tolist() == [1, 0, 0]
    directions = [(axis.end - axis.start) / 0.75 for axis in axes]
    np.testing.assert_allclose(directions, [[0, 1, 0], [-1, 0, 0], [0, 0, 1]], atol=1e-9)
    with pytest.raises(bs.Error, match="Choose from: target"):
        bs.overlays.draw(frame, ["marker"], marker_channel="cost")

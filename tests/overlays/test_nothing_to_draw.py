"""An overlay either changes the picture or says why not, and a ghost says what it is."""

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from tests.support import scenes

FALLING = '<body pos="0 0 5"><freejoint/><geom size=".1" contype="0" conaffinity="0"/></body>'
PENDULUM = '<body pos="0 0 1"><joint axis="0 1 0"/><geom size=".1" pos=".3 0 0"/></body>'
UNSEEN = '<body><joint/><inertial pos="0 0 0" mass="1" diaginertia="1 1 1"/></body>'


def history_of(body, **channels):
    model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{body}</worldbody></mujoco>")
    return scenes.stepped(model, 3, every=100, **channels)[0]


@pytest.mark.parametrize("body", [FALLING, PENDULUM, UNSEEN])
def test_each_overlay_draws_or_says_why_not(body):
    history = history_of(body)
    model = history.frame(0).model
    broken = bs.from_arrays(model, qpos=[np.nan * model.qpos0]).frame(0)
    for frame in (history.frame(0, 0), history.frame(0, 3), broken):
        for name in set(bs.overlays.names()) - {"command"}:
            canvas = bs.overlays.draw(frame, [name])
            fields = canvas.changed_fields.items()
            is_changed = any((value != getattr(model, field)).any() for field, value in fields)
            assert canvas.shapes or is_changed or canvas.notes, (name, frame.step)


def test_an_overlay_that_draws_makes_no_excuse():
    names = ["props", "collision", "joints", "hide_visuals", "trail", "ghost"]
    assert bs.overlays.draw(scenes.yard().frame(0), names).notes == []
    notes = bs.overlays.draw(history_of(PENDULUM).frame(0), ["props", "tendons"]).notes
    assert "no tendon" in notes[0] and "no prop" in notes[1]


def test_a_ghost_is_labelled_where_it_is_with_what_it_is():
    poses = np.tile([2.0, 3, 4, 1, 0, 0, 0], (4, 1))
    history = history_of(FALLING, wanted=poses, command_qpos=poses)
    for overlays, text, point in [
        ("ghost,ghost_seconds=0.6", "ghost: 0.6 s earlier", (0, 0, 5)),
        ("ghost,ghost_channel=wanted", "ghost: wanted", (2, 3, 4)),
        ("command", "ghost: the reference motion", (2, 3, 4)),
    ]:
        canvas = bs.overlays.draw(history.frame(0), overlays.split(","))
        assert canvas.labels == [(text, canvas.shapes[0].rgba[:3], point)]


def test_the_quick_pass_has_the_poses_and_velocities_of_the_full_one():
    history = scenes.yard()
    frame, full = history.frame(0, 5), history.frame(0, 5).data
    for name in ("xpos", "xipos", "geom_xmat", "xanchor", "xaxis", "cvel", "subtree_com"):
        np.testing.assert_array_equal(getattr(frame.kinematics, name), getattr(full, name))
    np.testing.assert_array_equal(frame.data.qacc, full.qacc)

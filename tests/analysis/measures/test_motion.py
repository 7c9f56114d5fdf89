"""The base, its velocity and its tracking, on puppets whose motion is known."""

import mujoco
import numpy as np
import pytest

from batchstudio.analysis.measures import motion
from tests.support import walkers

MODEL, COMMANDS = walkers.puppet(), walkers.commands()
LINK = '<body><joint name="a"/><geom size="0.1" pos="0.2 0 0"/></body>'
CUBE = '<body><freejoint/><geom type="box" size="0.1 0.1 0.1"/></body>'
GANTRY = (
    '<body><joint name="x" type="slide" axis="1 0 0"/><joint name="y" type="slide" axis="0 1 0"/>'
    '<geom size="0.1"/></body></worldbody><actuator><motor joint="x"/><motor joint="y"/></actuator>'
    "<worldbody>"
)


@pytest.mark.parametrize("bodies", ["", CUBE, LINK + CUBE, GANTRY])
def test_what_cannot_travel_has_no_base(bodies):
    model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{bodies}</worldbody></mujoco>")
    assert motion.base_of(model) is None


def test_the_base_is_the_robots_and_not_a_cubes():
    model = walkers.puppet(world=f"<worldbody>{CUBE}</worldbody>")
    assert motion.base_of(model).body == model.body("trunk").id


def test_the_gains_are_those_of_the_motion():
    gains = np.array([0.9, 0.3, -1.0])
    history = walkers.history(MODEL, walkers.walk(MODEL, COMMANDS * gains), COMMANDS)
    tracked = motion.tracking(motion.steady_windows(history))
    assert list(tracked) == ["forward", "left", "turn"]
    np.testing.assert_allclose([each.gain for each in tracked.values()], gains, atol=0.01)
    rmse = np.sqrt(((COMMANDS * (gains - 1)) ** 2).mean(axis=0))
    np.testing.assert_allclose([each.rmse for each in tracked.values()], rmse, atol=0.01)


def test_one_speed_for_every_command_is_no_gain():
    command = np.linspace(0.2, 1, 12)[:, None] * [1, 0, 0]
    history = walkers.history(MODEL, walkers.walk(MODEL, 0 * command + [0.6, 0, 0]), command)
    assert abs(motion.tracking(motion.steady_windows(history))["forward"].gain) < 0.01


def test_windows_keep_clear_of_what_disturbs_a_robot():
    rows = walkers.walk(MODEL, COMMANDS[:6], steps=260)
    command, force = np.tile(COMMANDS[:6], (260, 1, 1)), np.zeros((260, 6, MODEL.nv))
    done, push = np.zeros((260, 6), bool), np.zeros_like(force)
    done[130, 0], force[130, 1, 0], push[130, 2, 0], rows["qpos"][130, 3] = True, 50, 1, np.nan
    command[130:, 4] += 0.5
    rows |= {"done": done, "qfrc_applied": force, "qvel_push": push}
    windows = motion.steady_windows(walkers.history(MODEL, rows, command))
    is_near = (windows.starts < 160) & (windows.starts + windows.length >= 130)
    assert set(windows.positions[is_near]) == {5} and set(windows.positions) == set(range(6))
    assert windows.starts.min() >= 29

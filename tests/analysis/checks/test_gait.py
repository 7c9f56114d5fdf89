"""The `gait` findings, on puppets and on a trot in real physics."""

import numpy as np
import pytest

from batchstudio.analysis.checks.gait import gait, slippery_ground
from tests.support import walkers

COMMANDS = walkers.commands()
ROBOTS = {"quadruped": (walkers.FOUR, walkers.SPHERE), "biped": (walkers.TWO, walkers.SOLE)}


def found(model, velocity=COMMANDS, command=COMMANDS, **options):
    history = walkers.history(model, walkers.walk(model, velocity, **options), command)
    return slippery_ground(history) + gait(history)


@pytest.mark.parametrize("robot", ROBOTS)
def test_each_fault_names_its_foot(robot):
    model = walkers.puppet(*ROBOTS[robot])
    is_second = np.arange(len(ROBOTS[robot][0])) == 1
    name = "foot1" if robot == "quadruped" else "leg1"
    assert not found(model)
    faults = {"spared": {"raised": 0.05 * is_second}, "dragged": {"lift": 0.06 * ~is_second}}
    for topic, options in faults.items():
        (finding,) = found(model, **options)
        assert (finding.topic, finding.severity) == (topic, "warning")
        assert f"the foot {name}" in finding.text


def test_a_shuffle_is_not_blamed_on_the_friction():
    (finding,) = found(walkers.puppet(), slip=0.5)
    assert finding.topic == "skating" and "is not the cause" in finding.text
    assert finding.values["slip"] == pytest.approx(0.5, abs=0.02)


def test_low_friction_without_slip_is_no_fault():
    assert not found(walkers.puppet(friction=0.1))


def test_a_robot_that_stands_on_three_feet_has_no_gait():
    assert not found(walkers.puppet(), 0 * COMMANDS, lift=0, raised=np.array([0, 0.05, 0, 0]))


def test_noise_has_no_gait():
    model = walkers.puppet()
    rows = walkers.walk(model, COMMANDS, slip=0.5)
    rows["action"] = np.random.default_rng(0).normal(size=rows["action"].shape)
    assert not list(gait(walkers.history(model, rows)))


def test_a_planar_walker_may_run_as_it_likes():
    model = walkers.puppet(walkers.TWO, root=walkers.PLANAR)
    (finding,) = found(model, np.array([[0.8, 0, 0]] * 3), None, raised=np.array([0, 0.05]))
    assert (finding.topic, finding.severity) == ("spared", "note")


def test_a_body_that_scrapes_along_is_named():
    belly = '<geom type="capsule" size="0.03" fromto="0 0 0 0 0 -0.372"/>'
    (finding,) = found(walkers.puppet(extra=belly))
    assert finding.topic == "kneeling" and "trunk" in finding.text


def test_wheels_are_no_feet():
    model = walkers.puppet()
    model.jnt_limited[:] = False
    (finding,) = found(model, lift=0, slip=0.5)
    assert finding.kind == "not_examined" and "no feet were found" in finding.text


def test_a_real_trot():
    assert not list(gait(walkers.trot()))
    (on_ice,) = slippery_ground(walkers.trot(friction=0.05))
    assert on_ice.topic == "low_friction" and "a friction of only 0.05" in on_ice.text
    (lame,) = gait(walkers.trot(lame_lift=0.0))
    assert lame.topic == "dragged" and "paw3" in lame.text

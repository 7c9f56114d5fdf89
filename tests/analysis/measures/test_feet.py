"""Which geoms are feet, and their duty, clearance and slip, on puppets whose steps are known."""

import numpy as np
import pytest

import batchstudio as bs
from batchstudio.analysis.measures import feet, motion
from tests.support import walkers

FORWARD = np.array([[0.5, 0, 0], [0.8, 0, 0]])
ARM = '<body name="hand" pos="0 0.2 0"><joint/><geom size="0.03" pos="0 0 -0.1"/></body>'
TAIL = '<body name="tail" pos="-0.3 0 0"><joint/><geom size="0.01" pos="0.1 0 -0.37"/></body>'
PAIRS = "".join(f'<pair geom1="floor" geom2="foot{i}"/>' for i in range(4))


def measured(model, **options):
    history = walkers.history(model, walkers.walk(model, FORWARD, **options))
    return feet.gait(history, motion.steady_windows(history)).feet


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"extra": TAIL}, ["foot0", "foot1", "foot2", "foot3"]),
        ({"hips": walkers.TWO, "foot": walkers.SOLE, "extra": ARM}, ["leg0", "leg1"]),
        ({"hips": walkers.TWO, "root": walkers.PLANAR}, ["foot0", "foot1"]),
        (
            {
                "foot": '<geom name="foot{0}" size="0.03" contype="0" conaffinity="0"/>',
                "world": f"<contact>{PAIRS}</contact>",
            },
            ["foot0", "foot1", "foot2", "foot3"],
        ),
    ],
)
def test_feet_are_found_and_measured(options, names):
    found = measured(walkers.puppet(friction=0.7, **options), slip=0.2)
    assert [foot.name for foot in found] == names
    for foot in found:
        assert foot.duty == pytest.approx(0.5, abs=0.03)
        assert foot.clearance == pytest.approx(walkers.LIFT, abs=0.002)
        assert foot.slip == pytest.approx(0.2, abs=0.005)


def test_a_foot_that_rolls_does_not_slip():
    assert max(foot.slip for foot in measured(walkers.puppet(), slip=0.1, rolls=True)) < 0.01


def test_clearance_is_above_a_slope():
    model = walkers.puppet()
    rows = walkers.walk(model, FORWARD[:1])
    # The whole scene is tilted by 0.2 rad about y.
    model.geom_quat[0] = tilt = np.cos(0.1), 0, np.sin(0.1), 0
    model.geom_sameframe[0] = 0
    x, z = rows["qpos"][..., 0].copy(), rows["qpos"][..., 2].copy()
    rows["qpos"][..., 0] = x * np.cos(0.2) + z * np.sin(0.2)
    rows["qpos"][..., 2] = z * np.cos(0.2) - x * np.sin(0.2)
    rows["qpos"][..., 3:7] = tilt
    history = walkers.history(model, rows)
    for foot in feet.gait(history, motion.steady_windows(history)).feet:
        assert foot.clearance == pytest.approx(walkers.LIFT, abs=0.005) and foot.slip < 0.001


def test_each_env_has_its_own_model():
    model = walkers.puppet(friction=0.05)
    friction = np.tile(model.geom_friction, (2, 1, 1))
    friction[:, model.geom("foot1").id, 0] = 0.6
    with bs.Probe(model, model={"geom_friction": friction}, dt=walkers.DT) as probe:
        for qpos in walkers.walk(model, FORWARD)["qpos"]:
            probe.record({"qpos": qpos})
        history = probe.history().snapshot()
    found = feet.gait(history, motion.steady_windows(history)).feet
    assert [foot.friction for foot in found] == pytest.approx([0.05, 0.6, 0.05, 0.05])

"""Each env's model at each step, against a table that is filled in step by step."""

import mujoco
import numpy as np

from batchstudio.history.model.models import ModelLog

BALL = '<mujoco><worldbody><body><joint/><geom size="1" mass="1"/></body></worldbody></mujoco>'


def test_rows_in_any_order_get_the_fields_that_their_envs_had():
    random, ids = np.random.default_rng(0), np.array([0, 3, 4, 9, 2**31 - 1], np.int32)
    log = ModelLog(mujoco.MjModel.from_xml_string(BALL), {}, ids)
    masses = np.ones((40, len(ids)))
    # Some steps have two changes, of which the later counts. The second env has none.
    for step in np.sort(random.integers(1, 40, 30)).tolist():
        changed = random.choice([0, 2, 3, 4], 2, replace=False)
        masses[step:, changed] = drawn = random.uniform(2, 3, 2)
        log.add(step, ids[changed], {"body_mass": np.stack([0 * drawn, drawn], 1)}, oldest_step=0)
    steps, positions = np.divmod(random.permutation(masses.size), len(ids))
    found = log.models.fields_of(ids[positions], steps)["body_mass"]
    np.testing.assert_array_equal(found[:, 1], masses[steps, positions])
    np.testing.assert_array_equal(log.models.fields_of(ids)["body_mass"][:, 1], masses[-1])
    assert log.models.of(9, 20).body_mass[1] == masses[20, 3]


def test_a_free_cube_may_have_its_centre_of_mass_randomised():
    cube = '<body><freejoint/><geom type="box" size=".1 .1 .1"/></body>'
    nominal = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{cube}</worldbody></mujoco>")
    centres = np.array([[[0, 0, 0], [0.01, 0, 0]]])
    model = ModelLog(nominal, {"body_ipos": centres}, np.array([0], np.int32)).models.of(0, 0)
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    np.testing.assert_allclose(data.xipos[1], [0.01, 0, 0])

"""The window's floors, and the flat shadows on them."""

import mujoco
import numpy as np
import pytest

from batchstudio.rendering import appearance

SCENE = """
<mujoco>
  <asset>
    <texture name="t" type="2d" builtin="flat" rgb1="{shade}" width="4" height="4"/>
    <material name="floor" texture="t"/>
  </asset>
  <worldbody>
    <geom type="plane" size="0 0 1" pos="0 0 -.25" material="floor"/>
    <body pos="1 2 1" euler="20 50 70"><freejoint/>
      <geom type="ellipsoid" size=".3 .1 .05"/><geom size=".01"/><geom size=".5" group="3"/>
    </body>
    <body pos="0 0 -1"><freejoint/><geom size=".1"/></body>
  </worldbody>
</mujoco>
"""


def test_a_shadow_covers_the_points_from_which_a_ray_upwards_hits_the_body():
    model = mujoco.MjModel.from_xml_string(SCENE.format(shade="1 1 1"))
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    poses = appearance.caster_poses(model, data)[None]
    (shadow,) = appearance.shadows(model, poses, np.array([[5.0, 0, 0]]))
    np.testing.assert_allclose(shadow["pos"], [6, 2, -0.25], atol=0.02)
    points = np.random.default_rng(0).uniform(-0.3, 0.3, (2000, 3)) * [1, 1, 0]
    inside = np.linalg.norm(points @ shadow["mat"].reshape(3, 3) / shadow["size"], axis=1) < 1
    geom, up = data.geom(1), np.array([0.0, 0, 1])
    hit = [
        mujoco.mju_rayGeom(geom.xpos, geom.xmat, model.geom_size[1], point, up, model.geom_type[1])
        > 0
        for point in points + np.array([1, 2, 0])
    ]
    assert inside.sum() > 100
    assert inside.tolist() == hit


@pytest.mark.parametrize(("shade", "tint"), [("1 1 1", 0.75), (".2 .3 .4", 1)])
def test_only_a_bright_floor_is_toned_down(shade, tint):
    model = mujoco.MjModel.from_xml_string(SCENE.format(shade=shade))
    appearance.dim_floors(model)
    np.testing.assert_allclose(model.mat_rgba[0], [tint, tint, tint, 1], rtol=1e-6)

"""How the grid brings a mounted robot from its env's origin to its cell."""

import mujoco
import numpy as np
import pytest

from batchstudio.rendering.footprint import Footprint

SCENE = """
<mujoco><worldbody>
  <geom type="plane" size="0 0 1"/>{scenery}
  <body mocap="true" pos="5 5 1"><geom type="box" size=".01 1 .01"/>
    <body><joint type="slide" axis="0 1 0"/><geom size=".1"/></body>
  </body>
</worldbody></mujoco>
"""
TABLE = '<geom type="box" size=".5 .5 .5" pos="5 5 .5"/>'
TERRAIN = '<geom type="box" size="50 50 .1"/>'


@pytest.mark.parametrize(
    ("scenery", "moved"), [("", [2, -3, 0]), (TABLE, [2, -3, 0]), (TERRAIN, [0, 0, 0])]
)
def test_a_cart_is_placed_by_its_rail_unless_it_is_on_a_terrain(scenery, moved):
    model = mujoco.MjModel.from_xml_string(SCENE.format(scenery=scenery))
    found = Footprint.of(model).displacements(model, np.array([[0.4, 7, 2, 1]]))
    np.testing.assert_allclose(found, [moved])

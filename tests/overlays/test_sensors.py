"""The sensors' overlay, and clouds of points."""

import mujoco
import numpy as np

import batchstudio as bs
from batchstudio.overlays import readings

# The sled is turned, so that its sites' frames are not the world's.
SLED = """
<mujoco><worldbody>
  <geom type="plane" size="0 0 1"/>
  <body pos="1 2 .095" euler="0 0 90">
    <freejoint/><geom size=".1"/>
    <site name="skin" size=".11"/><site name="eye" pos=".3 0 .4" euler="180 0 0"/>
  </body>
</worldbody><sensor>
  <velocimeter site="skin"/><touch site="skin"/><rangefinder site="eye"/><clock/>
</sensor></mujoco>
"""


def shapes(canvas, rgba, kind):
    return [each for each in canvas.shapes if (each.rgba, each.kind) == (rgba, kind)]


def test_each_sensor_is_drawn_where_it_is_with_what_it_reads():
    model = mujoco.MjModel.from_xml_string(SLED)
    history = bs.from_arrays(model, qpos=[model.qpos0], qvel=[[2, 0, 0, 0, 0, 0]])
    canvas = bs.overlays.draw(history.frame(0), ["sensors"])
    (arrow,), (ray,) = (
        shapes(canvas, readings.VELOCITY, "arrow"),
        shapes(canvas, readings.RAY, "tube"),
    )
    direction = arrow.end - arrow.start
    np.testing.assert_allclose(direction / np.linalg.norm(direction), [1, 0, 0], atol=1e-6)
    np.testing.assert_allclose([ray.start, ray.end], [[1, 2.3, 0.495], [1, 2.3, 0]], atol=1e-6)
    assert len(shapes(canvas, readings.SITE, "sphere")) == 2
    assert len(shapes(canvas, readings.TOUCHED, "sphere")) == 2 and "C MuJoCo" in canvas.notes[0]


def test_recorded_readings_are_drawn_in_place_of_recomputed_ones():
    model = mujoco.MjModel.from_xml_string(SLED)
    history = bs.from_arrays(model, qpos=[model.qpos0], sensordata=[[0, 0, 0, 0, -1, 0]])
    canvas = bs.overlays.draw(history.frame(0), ["sensors"])
    assert not canvas.notes and not [each for each in canvas.shapes if each.rgba == readings.RAY]


def test_a_height_scan_is_drawn_point_by_point():
    model = mujoco.MjModel.from_xml_string(SLED)
    scan = np.random.default_rng(0).random((1, 1, 17, 11, 3))
    history = bs.from_arrays(model, qpos=[[model.qpos0]], scan=scan)
    canvas = bs.overlays.draw(history.frame(0), ["marker"], marker_channel="scan")
    np.testing.assert_allclose([each.start for each in canvas.shapes], scan.reshape(-1, 3))

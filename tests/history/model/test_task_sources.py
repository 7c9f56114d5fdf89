"""The source of a task's model, when its meshes are given as bytes, as Playground gives them."""

import types

import mujoco
import numpy as np

from batchstudio.history.model import model_files, playground_internals

XML = """
<mujoco>
  <asset><mesh name="wedge" file="wedge.obj"/></asset>
  <worldbody><body><freejoint/><geom type="sdf" mesh="wedge"/></body></worldbody>
</mujoco>
"""
WEDGE = b"v 0 0 0\nv 1 0 0\nv 0 2 0\nv 0 0 3\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"


def test_a_source_with_assets_in_memory_is_kept(tmp_path):
    path, assets = tmp_path / "robot.xml", {"wedge.obj": WEDGE}
    path.write_text(XML)
    model = mujoco.MjModel.from_xml_string(XML, assets)
    task = types.SimpleNamespace(xml_path=path, _model_assets=assets, mj_model=model)
    playground_internals.remember_model_source(task)
    (tmp_path / "again.mjz").write_bytes(model_files.pack(model)["mjz"])
    again = model_files.load(tmp_path / "again.mjz")
    np.testing.assert_allclose(again.mesh_vert, model.mesh_vert, atol=1e-6)
    np.testing.assert_allclose(again.body_mass, [0, 1000], rtol=1e-5)

"""Each test shows a fault in a dependency. When one fails, take out the workaround it names."""

import inspect
import itertools
import subprocess
import sys

import mujoco
import numpy as np
import pytest
import websockets.sync.client

from batchstudio.history.model import playground_internals
from tests.support import running
from tests.viewer.hosts.test_web import get

pytestmark = pytest.mark.slow

STUDIO = """
import collections.abc, os, sys, numpy
collections.abc.Buffer = getattr(collections.abc, "Buffer", numpy.ndarray)
from mujoco.studio import launch_native, launch_web, messages, plugin, viewer_protocol
class Quit(plugin.ViewerPlugin):
    frames = 0
    @messages.handler
    def count(self, _: messages.UpdateEvent):
        self.frames += 1
        if self.frames == 5:
            os._exit(0)
gfx = sys.argv[1]
launcher = launch_web if gfx == "web" else launch_native
launcher.run(viewer_protocol.ViewerConfig(gfx=gfx, private=True), plugins=[Quit()])
"""


def python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_studios_renderer_needs_buffer():
    """`viewer/studio_internals` lends it one."""
    done = python(
        "import collections.abc, mujoco.studio.messages\n"
        "vars(collections.abc).pop('Buffer', None)\n"
        "import mujoco.studio.native_viewer"
    )
    assert "cannot import name 'Buffer'" in done.stderr


@pytest.mark.parametrize(
    ("gfx", "version", "opens"),
    [("opengl_headless", "4.6", True), ("", "4.6", False), ("opengl_headless", "4.5", False)],
)
def test_studios_window_opens_only_one_way(tmp_path, gfx, version, opens):
    """`viewer/studio_internals` picks the mode and raises Mesa's version."""
    with (
        running.virtual_display() as display,
        running.Command(
            tmp_path, gfx, program=("-c", STUDIO), DISPLAY=display, MESA_GL_VERSION_OVERRIDE=version
        ) as studio,
    ):
        assert (studio.process.wait(120) == 0) == opens


def test_studios_web_viewer_answers_any_site_and_sends_everything_again(tmp_path):
    """`viewer/hosts/web.py` guards it, and adds caching, compression and deltas."""
    with running.Command(tmp_path, "web", program=("-c", STUDIO)) as studio:
        assert get(studio.port(), Host="other.example", Origin="http://x.example").status == 200
        script = get(studio.port(), "/web_client.js", **{"Accept-Encoding": "gzip"})
        assert not {"ETag", "Content-Encoding"} & set(script.headers)
        with websockets.sync.client.connect(
            f"ws://127.0.0.1:{studio.port()}/state", proxy=None
        ) as page:
            states = (message for message in page if isinstance(message, bytes))
            assert any(a == b for a, b in itertools.pairwise(itertools.islice(states, 20)))


def test_studios_simulation_menu_is_empty():
    """`viewer/studio_internals` takes it out."""
    from mujoco.studio import app

    source = " ".join(inspect.getsource(app.App.build_gui).split())
    assert "if imgui.BeginMenu('Simulation'): imgui.EndMenu()" in source


def test_mjx_prints_when_warp_is_missing():
    """`steppers/__init__.py` silences it."""
    assert (
        "Failed to import"
        in python("import sys; sys.modules['warp'] = None\nimport mujoco.mjx").stdout
    )


def test_studio_spaces_cells_by_the_index_in_the_whole_batch():
    """`viewer/scene/grid.py` packs them."""
    from mujoco.studio import batch, messages

    model = mujoco.MjModel.from_xml_string("<mujoco/>")
    grid, sig = batch.Batch(), int(mujoco.mjtState.mjSTATE_TIME)
    states = messages.BatchStates(np.array([0, 99]), np.zeros((2, 1)), sig, nsim=100)
    grid.apply_snapshot(
        messages.StateSnapshot(np.zeros(1), sig, states), model, mujoco.MjData(model)
    )
    assert grid.view(model).offsets[1, 0] > 5 * grid.spacing(model)


def test_an_arrow_is_drawn_at_half_its_length():
    """`rendering/geoms.py` doubles it."""
    done = python("""
import os; os.environ["MUJOCO_GL"] = "egl"
import mujoco, numpy as np
model = mujoco.MjModel.from_xml_string("<mujoco><statistic extent='2' center='0 0 0'/></mujoco>")
with mujoco.Renderer(model) as renderer:
    for kind in (mujoco.mjtGeom.mjGEOM_ARROW, mujoco.mjtGeom.mjGEOM_CYLINDER):
        renderer.update_scene(mujoco.MjData(model))
        geom, renderer.scene.ngeom = renderer.scene.geoms[0], 1
        mujoco.mjv_initGeom(geom, kind, np.ones(3), np.zeros(3), np.eye(3).ravel(), np.ones(4, "f"))
        mujoco.mjv_connector(geom, kind, 0.03, np.zeros(3), np.array([1.0, 0, 0]))
        print(renderer.render().any(axis=(0, 2)).sum())
""")
    arrow, cylinder = map(int, done.stdout.split())
    assert arrow / cylinder == pytest.approx(0.5, abs=0.05)


def test_warp_cannot_trace_a_sensor_of_a_high_type_number():
    """`steppers/engines/warp_patches.py` narrows the operands."""
    done = python("""
import jax, mujoco
from mujoco import mjx
model = mujoco.MjModel.from_xml_string('''<mujoco>
  <worldbody><body name="b"><joint/><geom size="1"/></body></worldbody>
  <sensor><framelinvel objtype="body" objname="b"/></sensor></mujoco>''')
jax.eval_shape(mjx.step, mjx.put_model(model, impl="warp"), mjx.make_data(model, impl="warp"))
""")
    assert "OverflowError" in done.stderr


def test_brax_calls_a_function_that_jax_has_dropped():
    """`trainers/workarounds.py` puts it back."""
    done = python("import brax.training.pmap as p; p.bcast_local_devices(1.0)")
    assert "device_put_replicated" in done.stderr


def test_mjx_takes_the_first_device_of_all_hosts(monkeypatch):
    """`steppers/engines/mjx.py` has it take this host's."""
    import jax
    from mujoco.mjx._src import io

    monkeypatch.setattr(jax, "devices", lambda: ["another host's"])
    assert io._resolve_device("jax") == "another host's"


def test_jax_refuses_the_old_name_with_which_playground_calls_clip():
    import jax.numpy as jnp
    from mujoco_playground._src.manipulation.leap_hand import reorient

    assert "a_max=" in inspect.getsource(reorient)
    with pytest.raises(TypeError, match="a_max"):
        jnp.clip(2.0, a_max=1.0)
    with playground_internals.with_old_clip(object.__new__(reorient.CubeReorient)):
        assert jnp.clip(2.0, a_max=1.0) == 1

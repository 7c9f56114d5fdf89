"""When the web viewer draws, and what it sends. The real server runs here, with no browser."""

import gzip
import http.client
import socket
import threading
import types

import mujoco
import numpy as np
import pytest
import websockets.sync.client
from mujoco.studio import launch_thread, viewer_protocol
from mujoco.studio import web_viewer as studios

from batchstudio.viewer.hosts import web
from batchstudio.viewer.studio_internals import web_viewer
from tests.viewer.hosts.test_web import printed_token

BALL = "<mujoco><worldbody><body><freejoint/><geom size='{}'/></body></worldbody></mujoco>"


class Clock:
    """Stands in for `time`, and for the event that the viewer waits on."""

    def __init__(self):
        self.now, self.waits = 100.0, []
        self.event = types.SimpleNamespace(
            set=lambda: None, clear=lambda: None, wait=self.waits.append
        )

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        pass


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(web_viewer, "time", clock)
    monkeypatch.setattr(web_viewer, "threading", types.SimpleNamespace(Event=lambda: clock.event))
    return clock


@pytest.fixture
def viewer(clock, monkeypatch, tmp_path, capsys):
    """The web viewer of a ball, with as many overlay shapes as a page can take."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(studios.WebViewer, "prepare_next_frame", lambda self: True)
    rng, shapes = np.random.default_rng(0), [mujoco.MjvGeom() for _ in range(1024)]
    for shape in shapes:
        parts = rng.random(3), rng.random(3), rng.random(9), rng.random(4, "f")
        mujoco.mjv_initGeom(shape, mujoco.mjtGeom.mjGEOM_BOX, *parts)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    web.guard_servers()
    viewer = web_viewer.WebViewer(
        viewer_protocol.ViewerConfig(gfx="web", private=True, http_port=port),
        launch_thread.make_thread_endpoints()[0],
        model=mujoco.MjModel.from_xml_string(BALL.format(1)),
        extra_geoms=shapes,
    )
    viewer.token = printed_token(capsys)
    yield viewer
    viewer.close()


def get(viewer, path, **headers):
    headers["X-Batchstudio-Token"] = viewer.token
    connection = http.client.HTTPConnection("127.0.0.1", viewer.port, timeout=60)
    connection.request("GET", path, headers={k.replace("_", "-"): v for k, v in headers.items()})
    response = connection.getresponse()
    response.body = response.read()
    connection.close()
    return response


class CountingSocket(socket.socket):
    received = 0

    def recv(self, size):
        data = super().recv(size)
        self.received += len(data)
        return data


def connect(viewer, path):
    link = CountingSocket()
    link.connect(("127.0.0.1", viewer.port))
    address = f"ws://127.0.0.1:{viewer.port}{path}&token={viewer.token}"
    return websockets.sync.client.connect(address, sock=link)


def next_state(page):
    state = next(message for message in page if isinstance(message, bytes))
    page.send("state_ack")
    return state


def test_frames_stop_when_the_browsers_input_stops_and_begin_again_with_it(viewer, clock):
    drawn = [viewer.prepare_next_frame()]
    for has_input, seconds in [(True, 0.5), (False, 2.0), (True, 0.0)]:
        if has_input:
            viewer._web_server.ui.push_input(b"the same")
        clock.now += seconds
        drawn.append(viewer.prepare_next_frame())
    assert drawn == [False, True, False, True]


def test_frames_are_slow_only_while_neither_the_scene_nor_the_input_changes(viewer, clock):
    def is_slow(message):
        viewer._web_server.ui.push_input(message)
        viewer._publish_state()
        clock.waits.clear()
        assert viewer.prepare_next_frame()
        clock.now += 0.6
        return bool(clock.waits)

    assert [is_slow(b"here") for _ in range(4)] == [False, False, True, True]
    assert [is_slow(b"there") for _ in range(3)] == [False, False, True]
    viewer.data.qpos[0] = 1
    assert [is_slow(b"there") for _ in range(3)] == [False, False, True]


def test_input_ends_the_wait_for_a_slow_frame(monkeypatch):
    monkeypatch.setattr(web_viewer, "_FRAME_AT_REST_SECONDS", None)
    activity = web_viewer._Activity()
    threading.Timer(0.01, activity.note_input, [b"a click"]).start()
    activity.wait_if_at_rest()


def test_a_scene_at_rest_or_a_turn_of_the_camera_costs_little_on_the_wire(viewer):
    def cost():
        before = page.socket.received
        viewer._publish_state()
        next_state(page)
        return page.socket.received - before

    with connect(viewer, "/state?sid=a&deltas=1") as page:
        assert len(next_state(page)) > 200_000
        assert max(cost() for _ in range(20)) < 20
        viewer.camera.azimuth += 1
        assert cost() < 2000


def test_a_page_without_our_script_gets_whole_states(viewer):
    with connect(viewer, "/state?sid=a") as page:
        first = next_state(page)
        viewer._publish_state()
        assert next_state(page) == first


def test_a_watching_tab_is_not_shown_overlays_that_the_scene_has_left_behind(viewer, clock):
    def has_overlays():
        viewer._publish_state()
        return len(next_state(page)) > 200_000

    with connect(viewer, "/state?sid=a") as page:
        next_state(page)
        assert has_overlays()
        viewer.data.time += 1
        assert not has_overlays()
        viewer._web_server.ui.push_input(b"back in view")
        assert has_overlays()


@pytest.mark.parametrize(
    "path", ["/", "/web_client.js", "/assets/pbr.filamat", "/model?offset_bytes=0&size_bytes=9999"]
)
def test_a_file_is_compressed_and_is_not_sent_again(viewer, path):
    plain = get(viewer, path, Accept_Encoding="br, gzip;q=0")
    packed = get(viewer, path, Accept_Encoding="gzip, deflate, br")
    assert packed.headers["Content-Encoding"] == "gzip"
    assert packed.headers["Content-Type"] == plain.headers["Content-Type"]
    assert gzip.decompress(packed.body) == plain.body
    assert packed.headers["Cache-Control"] == "no-cache"
    again = get(viewer, path, If_None_Match=packed.headers["ETag"])
    assert (again.status, again.body) == (304, b"")


def test_another_model_is_fetched_again(viewer):
    old = get(viewer, "/model")
    viewer.load_model(mujoco.MjModel.from_xml_string(BALL.format(2)))
    viewer._update_model()
    new = get(viewer, "/model", If_None_Match=old.headers["ETag"])
    assert new.status == 200
    assert new.body != old.body
    assert get(viewer, "/missing.js").status == 404


def test_only_the_browser_may_keep_a_model(viewer):
    kept = get(viewer, f"/model?crc32={viewer._model_crc32}").headers["Cache-Control"]
    assert kept.startswith("private") and "immutable" in kept


def test_the_page_runs_our_script_before_studios(viewer):
    page = get(viewer, "/").body.decode()
    assert page.index("Take control") < page.index('src="web_client.js')

"""The web viewer draws only while the browser does, since a trainer's pause depends on that."""

import time
import types

from mujoco.studio import web_viewer

from batchstudio.viewer import studio_internals


def test_frames_stop_when_the_browsers_input_stops_and_begin_again_with_it(monkeypatch):
    received, now = [], [100.0]
    ui = types.SimpleNamespace(push_input=received.append, last_frame_index=lambda: 7)
    studios = web_viewer.WebViewer
    monkeypatch.setattr(studios, "__init__", lambda self: None)
    monkeypatch.setattr(studios, "_create_server", lambda self: types.SimpleNamespace(ui=ui))
    monkeypatch.setattr(studios, "prepare_next_frame", lambda self: True)
    clock = types.SimpleNamespace(monotonic=lambda: now[0], sleep=time.sleep)
    monkeypatch.setattr(studio_internals, "time", clock)
    viewer = studio_internals.WebViewer()
    server = viewer._create_server()

    drawn = [viewer.prepare_next_frame()]
    for message, seconds in [(b"first", 0.5), (None, 2.0), (b"second", 0.0)]:
        if message:
            server.ui.push_input(message)
        now[0] += seconds
        drawn.append(viewer.prepare_next_frame())
    assert drawn == [False, True, False, True]
    assert received == [b"first", b"second"]
    assert server.ui.last_frame_index() == 7

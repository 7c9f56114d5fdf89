"""Who the web viewer answers."""

import contextlib
import http.client
import re
import shutil
import socket

import psutil
import pytest
import websockets.exceptions
import websockets.sync.client
from mujoco.studio.web import state_payload, web_server
from playwright.sync_api import sync_playwright

import batchstudio as bs
from batchstudio.viewer.hosts import web
from tests.support import logged
from tests.support.running import CHROMIUM_FLAGS, Command, until
from tests.web_traffic import Tunnel

pytestmark = pytest.mark.slow

TASK = "--env", "tests.support.tasks:Counter", "--num-envs", "2"
NOTE_JOINING = """
window.WebSocket = class extends WebSocket {
  constructor(...given) {
    super(...given);
    this.addEventListener("message", ({data}) => window.hasJoined ||= /^viewers=/.test(data));
  }
};
"""
GET_BY_XHR = """new Promise((done) => {
  const request = new XMLHttpRequest();
  request.open("GET", "/model");
  request.onload = () => done(request.status);
  request.send();
})"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Command(tmp_path_factory.mktemp("web"), *TASK) as command:
        yield command, command.port(), command.query()


def printed_token(capsys):
    """Waits until a server in this process has printed its address."""
    return until(lambda: re.search(r"token=(\w+)", capsys.readouterr().out), "it", every=0.01)[1]


def get(port, path="/model", method="GET", body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request(method, path, body, headers)
    response = connection.getresponse()
    response.body = response.read()
    connection.close()
    return response


def listening(command):
    sockets = psutil.Process(command.process.pid).net_connections()
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


def test_it_listens_on_loopback_only(served):
    assert listening(served[0]) == {"127.0.0.1"}


@pytest.mark.parametrize("path", ["/", "/model", "/web_client.wasm", "/assets/pbr.filamat"])
def test_only_the_printed_token_gets_a_file(served, path):
    _, port, query = served
    token = query.removeprefix("?token=")
    assert len(token) >= 32
    assert get(port, path + query).status == 200
    assert get(port, path, **{"X-Batchstudio-Token": token}).status == 200
    for wrong in ("", "?token=", query[:-1], query + "0", "?token=%C3%A9%FF", f"?other={token}"):
        response = get(port, path + wrong)
        assert response.status == 403
        assert b"address that batchstudio printed" in response.body
        assert token.encode() not in response.body
    assert get(port, path, **{"X-Batchstudio-Token": "é"}).status == 403


@pytest.mark.parametrize("method", ["GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"])
@pytest.mark.parametrize(("path", "body"), [("/missing", None), ("/drop", b"<mujoco/>")])
def test_any_request_without_the_token_is_refused(served, method, path, body):
    assert get(served[1], path, method, body).status == 403
    assert "Traceback" not in served[0].output


def test_the_token_is_in_no_command_line_and_in_no_file_that_others_can_read(served):
    command, _, query = served
    token, process = query.removeprefix("?token="), psutil.Process(command.process.pid)
    for each in (process, *process.children(recursive=True)):
        assert token not in " ".join(each.cmdline())
    files = [path for path in command.folder.rglob("*") if path.is_file()]
    (output,) = [path for path in files if token.encode() in path.read_bytes()]
    assert output.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("host", ["localhost:{}", "127.0.0.1:{}", "[::1]:{}", "LOCALHOST:9999"])
def test_its_own_page_is_answered_through_any_tunnel(served, host):
    _, port, query = served
    host = host.format(port)
    for headers in ({}, {"Origin": f"http://{host}"}):
        response = get(port, f"/model{query}", Host=host, **headers)
        assert response.status == 200
        assert "Access-Control-Allow-Origin" not in response.headers


@pytest.mark.parametrize("path", ["/", "/model"])
@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Host": "localhost.other.example"},
        {"Host": "other.example", "Origin": "http://other.example"},
        {"Origin": "http://other.example"},
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
    ],
)
def test_a_foreign_host_or_origin_is_refused(served, path, headers):
    assert get(served[1], path + served[2], **headers).status == 403


@pytest.mark.parametrize("path", ["/state", "/ui", "/drop"])
def test_only_its_own_page_with_the_token_gets_a_websocket(served, path):
    def connect(query, origin):
        return websockets.sync.client.connect(
            f"ws://{host}{path}{query}", origin=origin, proxy=None
        )

    host, query = f"127.0.0.1:{served[1]}", served[2]
    own = f"http://{host}"
    for wrong in [(query, "http://x.example"), ("", own), ("", None), (query[:-1], own)]:
        with pytest.raises(websockets.exceptions.InvalidStatus, match="403"):
            connect(*wrong)
    with connect(query, own) as accepted:
        assert accepted.response.status_code == 101


def test_public_listens_everywhere_and_still_checks_the_token_and_the_origin(tmp_path):
    with Command(tmp_path, *TASK, "--public") as command:
        port, model = command.port(), f"/model{command.query()}"
        assert f"http://{socket.getfqdn()}:{port}/{command.query()}" in command.output
        assert listening(command) <= {"::", "0.0.0.0"}
        assert get(port, model, Host="trainer.example").status == 200
        assert get(port, Host="trainer.example").status == get(port).status == 403
        assert get(port, model, Host="trainer.example", Origin="http://x.example").status == 403


def test_studios_own_launcher_gets_a_token_with_our_plugins(tmp_path):
    script = """
import batchstudio as bs, mujoco, numpy
from mujoco.studio import launch_web, viewer_protocol
history = bs.from_arrays(mujoco.MjModel.from_xml_string(%r), qpos=numpy.zeros((3, 2, 1)), dt=0.1)
launch_web.run(viewer_protocol.ViewerConfig(gfx="web", private=True), plugins=bs.plugins(history))
"""
    with Command(tmp_path, program=("-c", script % logged.XML)) as command:
        assert get(command.port(), f"/model{command.query()}").status == 200
        assert get(command.port()).status == 403


def test_nobody_else_can_be_localhost_at_the_viewers_port(monkeypatch):
    """A browser tries `::1` first, and would give the token to whoever listens there."""
    web.guard_servers()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setattr(web, "_USUAL_PORTS", range(port, port + 20))
    with web_server.bind_public_socket("127.0.0.1", 0) as ours:
        assert ours.getsockname()[1] == port
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("::1", port), family=socket.AF_INET6)
    with socket.create_server(("::1", port), family=socket.AF_INET6):
        with pytest.raises(bs.Error, match=f"Port {port} is in use"):
            web.check_port(port, public=False)
        with web_server.bind_public_socket("127.0.0.1", 0) as ours:
            assert ours.getsockname()[1] != port


@pytest.fixture
def start_server(capsys):
    """Starts Studio's server for a ball with no viewer behind it. Returns its port and token."""
    web.guard_servers()
    model = state_payload.serialize_model_bundle(logged.MODEL)
    with contextlib.ExitStack() as closing:

        def start():
            listener = closing.enter_context(web_server.bind_public_socket("127.0.0.1", 0))
            server = web_server.WebServer(listener, mjb_data=model)
            server.start()
            closing.callback(server.stop)
            return listener.getsockname()[1], printed_token(capsys)

        yield start


def test_reloads_second_tabs_tunnels_and_two_viewers_work_in_one_browser(start_server):
    def joins(action, *arguments):
        """Does something that loads the page, and waits until the server lets its stream in."""
        with page.expect_websocket(lambda each: "/state" in each.url) as stream:
            action(*arguments)
        page.wait_for_function("window.hasJoined")
        return stream.value.url

    def is_refused(address):
        status = page.goto(address).status
        return status == 403 and "Open the whole address" in page.inner_text("body")

    (first, first_token), (second, second_token) = start_server(), start_server()
    tunnel, refused = Tunnel(first).port(), set()
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS
        )
        context = chromium.new_context(viewport={"width": 320, "height": 200})
        context.set_default_timeout(120_000)
        context.add_init_script(NOTE_JOINING)
        context.on("response", lambda each: each.status == 403 and refused.add(each.request))
        page = context.new_page()
        assert is_refused(f"http://localhost:{first}/")
        joins(page.goto, f"http://localhost:{tunnel}/?token={first_token}")
        joins(page.reload)
        assert is_refused(f"http://localhost:{second}/?token={first_token}")
        joins(page.goto, f"http://localhost:{second}/?token={second_token}")
        page.close()

        page = context.new_page()
        assert first_token in joins(page.goto, f"http://localhost:{tunnel}/?camera=tumble")
        assert "camera=tumble" in page.url
        # Studio's client asks in this way for the model's fields that differ by env.
        assert page.evaluate(GET_BY_XHR) == 200
        assert second_token in joins(page.goto, f"http://localhost:{second}/?token=of-yesterday")
        assert {each.resource_type for each in refused} == {"document"}
        # A cookie would go to every other port of localhost too.
        assert context.cookies() == []
        chromium.close()

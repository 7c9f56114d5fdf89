"""Who the web viewer answers."""

import http.client

import psutil
import pytest
import websockets.exceptions
import websockets.sync.client

from tests.support.running import Command

pytestmark = pytest.mark.slow

TASK = "--env", "tests.support.tasks:Counter", "--num-envs", "2"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Command(tmp_path_factory.mktemp("web"), *TASK) as command:
        yield command, command.port()


def get(port, path="/model", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET", path, headers=headers)
    response = connection.getresponse()
    response.read()
    connection.close()
    return response


def listening(command):
    sockets = psutil.Process(command.process.pid).net_connections()
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


def test_it_listens_on_loopback_only(served):
    assert listening(served[0]) == {"127.0.0.1"}


@pytest.mark.parametrize("host", ["localhost:{}", "127.0.0.1:{}", "[::1]:{}", "LOCALHOST:9999"])
def test_its_own_page_is_answered_through_any_tunnel(served, host):
    host = host.format(served[1])
    for response in (get(served[1], Host=host), get(served[1], Host=host, Origin=f"http://{host}")):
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
    assert get(served[1], path, **headers).status == 403


@pytest.mark.parametrize("path", ["/state", "/ui", "/drop"])
def test_a_foreign_page_gets_no_websocket(served, path):
    address = f"127.0.0.1:{served[1]}"
    with pytest.raises(websockets.exceptions.InvalidStatus, match="403"):
        websockets.sync.client.connect(
            f"ws://{address}{path}", origin="http://x.example", proxy=None
        )
    with websockets.sync.client.connect(
        f"ws://{address}{path}", origin=f"http://{address}", proxy=None
    ) as accepted:
        assert accepted.response.status_code == 101


def test_public_listens_everywhere_with_a_warning_and_still_checks_the_origin(tmp_path):
    with Command(tmp_path, *TASK, "--public") as command:
        port = command.port()
        assert "has no login" in command.output
        assert listening(command) <= {"::", "0.0.0.0"}
        assert get(port, Host="trainer.example").status == 200
        assert get(port, Host="trainer.example", Origin="http://other.example").status == 403

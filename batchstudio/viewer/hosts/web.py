"""Studio's web server, closed to all but its owner and made cheap to use through a tunnel.

Studio has no login, and checks neither `Origin` nor `Host`. Any other account on the machine, and
any page that the user has open, could otherwise read the model, drive the window or upload a file.

Every request must bring the token from the printed address. It is never put in a cookie, because
a browser sends the cookies of `localhost` to every port, and so to other users' servers.
"""

import asyncio
import contextlib
import dataclasses
import errno
import functools
import gzip
import hashlib
import http
import ipaddress
import os
import re
import secrets
import socket
import stat
import sys
import urllib.parse
from collections.abc import Awaitable, Callable

from mujoco.studio.web import web_server
from websockets.asyncio.server import Server, ServerConnection
from websockets.datastructures import Headers
from websockets.extensions.permessage_deflate import ServerPerMessageDeflateFactory
from websockets.http11 import Request, Response

from batchstudio import errors
from batchstudio.viewer.studio_internals import web_viewer

_USUAL_PORTS = range(8080, 8100)
# Any port is accepted, because an SSH tunnel may use a different port from the server's.
_LOOPBACK_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")
_TOKEN_HEADER = "X-Batchstudio-Token"
# `web_page.js` stores the token for its own host and port. A second tab finds it there.
_NO_TOKEN = """Open the whole address that batchstudio printed when this viewer started, with the
<code>?token=</code> at its end. The token is new at every start. Through an SSH tunnel, change only
the port.
<script>
  const page = new URL(location.href), token = localStorage.getItem("batchstudio-token");
  if (window === top && token && token !== page.searchParams.get("token")) {
    page.searchParams.set("token", token);
    location.replace(page);
  }
</script>"""

_studios_bind = web_server.bind_public_socket

# Higher levels take several times as long on meshes, and save only a few percent more.
_GZIP_LEVEL = 3
_REFUSED = re.compile(r"q=0(\.0*)?")


def check_port(port: int | None, public: bool) -> None:
    """Refuses a port that cannot be listened on."""
    _listen("::" if public else "127.0.0.1", port or 0).close()


@functools.cache
def guard_servers() -> None:
    """Adds our token, script and compression to every server that Studio starts from now on."""
    web_viewer.patch_server(_listen, lambda serve: functools.partial(_serve, serve))


class _Listener(socket.socket):
    """A listening socket that keeps other programs off its port at IPv6's loopback address.

    Browsers and SSH try `localhost` at `::1` first. Whoever listened there would get the token.
    """

    def __init__(self, host: str, port: int) -> None:
        super().__init__(fileno=_studios_bind(host, port).detach())
        self._held = contextlib.ExitStack()
        if self.getsockname()[0] != "127.0.0.1":
            return
        try:
            twin = self._held.enter_context(socket.socket(socket.AF_INET6))
            # The option lets this take over from closed connections. Without it, nobody can join.
            twin.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            twin.bind(("::1", port))
            twin.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)
        except OSError as error:
            # Any other error means that the machine has no IPv6.
            if error.errno == errno.EADDRINUSE:
                self.close()
                raise

    def close(self) -> None:
        self._held.close()
        super().close()


def _listen(host: str, port: int) -> socket.socket:
    """Listens on a port, or on the first free one of the usual ports if it is 0."""
    for candidate in [port] if port else _USUAL_PORTS:
        with contextlib.suppress(RuntimeError, OSError):
            return _Listener(host, candidate)
    which = f"Port {port} is" if port else f"The usual ports, from {_USUAL_PORTS[0]} up, are"
    raise errors.Error(f"{which} in use, or not open to this user. Choose another with --port.")


def _serve(
    serve: web_viewer.Serve,
    handler: Callable[[ServerConnection], Awaitable[None]],
    *,
    sock: socket.socket,
    process_request: Callable[[ServerConnection, Request], Response | None],
    process_response: Callable[[ServerConnection, Request, Response], None],
    **settings: object,
) -> Awaitable[Server]:
    """Calls `serve` with Studio's arguments, and with our hooks around Studio's."""
    host, port = sock.getsockname()[:2]
    private, token = ipaddress.ip_address(host).is_loopback, secrets.token_hex(24)
    _print_address(port, token, private)

    async def on_request(connection: ServerConnection, request: Request) -> Response | None:
        if reason := _reason_to_refuse(request, token, private):
            return _refusal(reason)
        response = process_request(connection, request)
        if response is None or response.status_code != http.HTTPStatus.OK:
            return response
        if response.headers["Content-Type"].startswith("text/html"):
            response = dataclasses.replace(
                response, body=web_viewer.with_script(bytes(response.body), token)
            )
        # Compressing a large model here would stop the streams of the tabs that are open.
        return await asyncio.to_thread(_cacheable, response, request.headers)

    def on_response(connection: ServerConnection, request: Request, response: Response) -> None:
        process_response(connection, request, response)
        if "Access-Control-Allow-Origin" in response.headers:
            del response.headers["Access-Control-Allow-Origin"]

    return serve(
        handler,
        sock=sock,
        process_request=on_request,
        process_response=on_response,
        create_connection=_Connection,
        # This is the quickest level, since it runs on every frame.
        extensions=[ServerPerMessageDeflateFactory(compress_settings={"level": 1})],
        **settings,
    )


def _print_address(port: int, token: str, private: bool) -> None:
    hosts = ["localhost"] if private else ["localhost", socket.getfqdn()]
    lines = [
        "The web viewer is running. Ctrl-C stops it. Whoever has this address can control it:",
        *(f"\n    http://{host}:{port}/?token={token}" for host in dict.fromkeys(hosts)),
        "",
    ]
    # A job's output usually goes to a file that everyone can read.
    with contextlib.suppress(OSError):
        output = sys.stdout.fileno()
        mode = os.fstat(output).st_mode
        if stat.S_ISREG(mode) and mode & (stat.S_IRGRP | stat.S_IROTH):
            os.fchmod(output, mode & stat.S_IRWXU)
            lines.append("This output goes to a file, which now only you can read.")
    print("\n".join(lines), flush=True)


def _reason_to_refuse(request: Request, token: str, private: bool) -> str:
    """Returns the reason as HTML, or an empty string if the request is allowed."""
    host = ",".join(request.headers.get_all("Host")).lower()
    if private and not _LOOPBACK_HOST.fullmatch(host):
        return "This viewer answers only as localhost. Use an SSH tunnel, or start with --public."
    own = (f"http://{host}", f"https://{host}")
    if any(origin.lower() not in own for origin in request.headers.get_all("Origin")):
        return "This viewer answers only its own page."
    query = urllib.parse.parse_qs(request.path.partition("?")[2])
    given = [*query.get("token", []), *request.headers.get_all(_TOKEN_HEADER)]
    is_owner = any(each.isascii() and secrets.compare_digest(each, token) for each in given)
    return "" if is_owner else _NO_TOKEN


def _refusal(reason: str) -> Response:
    body = f"""<!doctype html>
<title>batchstudio</title>
<body style="max-width: 36em; margin: 4em auto; font: 16px/1.5 system-ui, sans-serif">
{reason}
""".encode()
    headers = {
        "Content-Type": "text/html; charset=utf-8",
        "Content-Length": str(len(body)),
        "Cache-Control": "no-store",
        "Connection": "close",
    }
    status = http.HTTPStatus.FORBIDDEN
    return Response(status.value, status.phrase, Headers(headers), body)


class _Connection(web_viewer.DeltaConnection):
    """A connection that also refuses a request which `websockets` cannot parse, such as a POST."""

    def send_data(self) -> None:
        # `websockets` would hang up, which an empty write stands for, and give no answer.
        if self.request is None and self.protocol.writes == [b""]:
            self.transport.write(_refusal(_NO_TOKEN).serialize())
        super().send_data()


def _cacheable(response: Response, asked: Headers) -> Response:
    """Returns a successful response in the smallest form that a request's headers allow.

    That is an empty 304 if the browser has the same content, and else the content with gzip.
    """
    tag = f'W/"{hashlib.sha256(response.body).hexdigest()[:32]}"'
    headers = {name.title(): value for name, value in response.headers.raw_items()} | {
        "Etag": tag,
        "Vary": "Accept-Encoding",
    }
    del headers["Content-Length"]
    if "immutable" in headers.get("Cache-Control", ""):
        # A proxy must not keep it, or it would answer those who have no token.
        headers["Cache-Control"] = headers["Cache-Control"].replace("public", "private")
    else:
        # The browser keeps it, but asks each time, since the same port may serve another model.
        headers["Cache-Control"] = "no-cache"
    if tag in _listed(asked, "If-None-Match"):
        status = http.HTTPStatus.NOT_MODIFIED
        return Response(status.value, status.phrase, Headers(headers))
    body = response.body
    if _takes_gzip(asked):
        body = gzip.compress(body, _GZIP_LEVEL, mtime=0)
        headers["Content-Encoding"] = "gzip"
    headers["Content-Length"] = str(len(body))
    return Response(response.status_code, response.reason_phrase, Headers(headers), body)


def _listed(headers: Headers, name: str) -> list[str]:
    """Returns the items of a header that has commas between them."""
    return [item.strip() for line in headers.get_all(name) for item in line.split(",")]


def _takes_gzip(asked: Headers) -> bool:
    codings = (item.lower().partition(";") for item in _listed(asked, "Accept-Encoding"))
    return any(
        name.strip() == "gzip" and not _REFUSED.fullmatch(weight.strip())
        for name, _, weight in codings
    )

"""Studio's web server, closed to other sites and made cheap to use through a tunnel.

Studio checks neither `Origin` nor `Host`. Any page that the user has open could otherwise read
the model, drive the window or upload a file, even on loopback.
"""

import asyncio
import contextlib
import dataclasses
import functools
import http
import ipaddress
import re
import socket
from collections.abc import Awaitable, Callable

from mujoco.studio.web import web_server
from websockets.asyncio.server import Server, ServerConnection
from websockets.datastructures import Headers
from websockets.extensions.permessage_deflate import ServerPerMessageDeflateFactory
from websockets.http11 import Request, Response

from batchstudio import errors
from batchstudio.viewer.hosts import http_cache
from batchstudio.viewer.studio_internals import web_page

# Any port is accepted, because an SSH tunnel may use a different port from the server's.
_LOOPBACK_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")


def check_port(port: int | None, public: bool) -> None:
    """Refuses a port that cannot be listened on."""
    try:
        web_server.bind_public_socket("::" if public else "127.0.0.1", port or 0).close()
    except (RuntimeError, OSError) as error:
        which = f"Port {port} is" if port else "The usual ports, from 8080 up, are"
        cause = "not open to this user" if isinstance(error, PermissionError) else "in use"
        raise errors.Error(f"{which} {cause}. Choose another with --port.") from error


def serving() -> contextlib.AbstractContextManager[None]:
    """Adds our checks, script and compression to every server that Studio starts in the block."""
    return web_page.wrapped_serve(lambda serve: functools.partial(_serve, serve))


def _serve(
    serve: web_page.Serve,
    handler: Callable[[ServerConnection], Awaitable[None]],
    *,
    sock: socket.socket,
    process_request: Callable[[ServerConnection, Request], Response | None],
    process_response: Callable[[ServerConnection, Request, Response], None],
    **settings: object,
) -> Awaitable[Server]:
    """Calls `serve` with Studio's arguments, and with our hooks around Studio's."""
    private = ipaddress.ip_address(sock.getsockname()[0]).is_loopback

    async def on_request(connection: ServerConnection, request: Request) -> Response | None:
        if refusal := _refusal(request.headers, private):
            return connection.respond(http.HTTPStatus.FORBIDDEN, refusal)
        response = process_request(connection, request)
        if response is None or response.status_code != http.HTTPStatus.OK:
            return response
        if response.headers["Content-Type"].startswith("text/html"):
            response = dataclasses.replace(
                response, body=web_page.with_script(bytes(response.body))
            )
        # Compressing a large model here would stop the streams of the tabs that are open.
        return await asyncio.to_thread(http_cache.cacheable, response, request.headers)

    def on_response(connection: ServerConnection, request: Request, response: Response) -> None:
        process_response(connection, request, response)
        if "Access-Control-Allow-Origin" in response.headers:
            del response.headers["Access-Control-Allow-Origin"]

    return serve(
        handler,
        sock=sock,
        process_request=on_request,
        process_response=on_response,
        create_connection=web_page.DeltaConnection,
        # This is the quickest level, since it runs on every frame.
        extensions=[ServerPerMessageDeflateFactory(compress_settings={"level": 1})],
        **settings,
    )


def _refusal(headers: Headers, private: bool) -> str:
    """Returns the reason for refusing a request, or an empty string if it is allowed."""
    host = ",".join(headers.get_all("Host")).lower()
    if private and not _LOOPBACK_HOST.fullmatch(host):
        return "This viewer answers only as localhost. Use an SSH tunnel, or start with --public.\n"
    own = (f"http://{host}", f"https://{host}")
    if any(origin.lower() not in own for origin in headers.get_all("Origin")):
        return "This viewer answers only its own page.\n"
    return ""

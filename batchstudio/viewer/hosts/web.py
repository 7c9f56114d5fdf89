"""Studio's web viewer, closed to other sites and, unless it is public, to other machines.

Studio checks neither `Origin` nor `Host`. Any page that the user has open could otherwise read
the model, drive the window or upload a file, even on loopback.
"""

import contextlib
import http
import ipaddress
import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from mujoco.studio.web import web_server

from batchstudio import errors
from batchstudio.viewer import studio_internals

if TYPE_CHECKING:
    from websockets.asyncio.server import Server, ServerConnection
    from websockets.datastructures import Headers
    from websockets.http11 import Request, Response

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


def guarded() -> contextlib.AbstractContextManager[None]:
    """Adds the `Host` and `Origin` checks to every server that Studio starts in the block."""
    return studio_internals.wrapped_web_serve(_with_checks)


def _with_checks(serve: studio_internals.Serve) -> studio_internals.Serve:
    def guarded_serve(
        handler: "Callable[[ServerConnection], Awaitable[None]]", **settings: Any
    ) -> "Awaitable[Server]":
        private = ipaddress.ip_address(settings["sock"].getsockname()[0]).is_loopback
        on_request, on_response = settings["process_request"], settings["process_response"]

        def process_request(
            connection: "ServerConnection", request: "Request"
        ) -> "Response | None":
            refusal = _refusal(request.headers, private)
            if refusal:
                return connection.respond(http.HTTPStatus.FORBIDDEN, refusal)
            return on_request(connection, request)

        def process_response(
            connection: "ServerConnection", request: "Request", response: "Response"
        ) -> None:
            on_response(connection, request, response)
            if "Access-Control-Allow-Origin" in response.headers:
                del response.headers["Access-Control-Allow-Origin"]

        hooks = {"process_request": process_request, "process_response": process_response}
        return serve(handler, **settings | hooks)

    return guarded_serve


def _refusal(headers: "Headers", private: bool) -> str:
    """Returns the reason for refusing a request, or an empty string if it is allowed."""
    host = ",".join(headers.get_all("Host")).lower()
    if private and not _LOOPBACK_HOST.fullmatch(host):
        return "This viewer answers only as localhost. Use an SSH tunnel, or start with --public.\n"
    own = (f"http://{host}", f"https://{host}")
    if any(origin.lower() not in own for origin in headers.get_all("Origin")):
        return "This viewer answers only its own page.\n"
    return ""

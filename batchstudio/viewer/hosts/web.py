"""Studio's web viewer, closed to other sites and, unless it is public, to other machines.

Studio checks neither `Origin` nor `Host`. Any page that the user has open could otherwise read
the model, drive the window or upload a file, even on loopback.
"""

import contextlib
import http
import ipaddress
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

from mujoco.studio import messages, web_viewer
from mujoco.studio.web import web_server

from batchstudio import errors

# Any port will do, since an SSH tunnel may use another than ours.
_LOOPBACK_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")


class WebViewer(web_viewer.WebViewer):
    """Does not announce the first model as a change."""

    @messages.handler(priority=messages.Priority.INTERNAL)
    def _on_post_model(self, event: messages.PostModelEvent) -> None:
        self._update_model()


def check_port(port: int | None, public: bool) -> None:
    """Refuses a port that cannot be listened on."""
    try:
        web_server.bind_public_socket("::" if public else "127.0.0.1", port or 0).close()
    except (RuntimeError, OSError) as error:
        which = f"Port {port} is" if port else "The usual ports, from 8080 up, are"
        cause = "not open to this user" if isinstance(error, PermissionError) else "in use"
        raise errors.Error(f"{which} {cause}. Choose another with --port.") from error


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Guards every server that Studio starts inside."""
    serve = web_server.serve

    def guarded_serve(handler: Any, **settings: Any) -> Any:
        private = ipaddress.ip_address(settings["sock"].getsockname()[0]).is_loopback
        on_request, on_response = settings["process_request"], settings["process_response"]

        def process_request(connection: Any, request: Any) -> Any:
            refusal = _refusal(request.headers, private)
            if refusal:
                return connection.respond(http.HTTPStatus.FORBIDDEN, refusal)
            return on_request(connection, request)

        def process_response(connection: Any, request: Any, response: Any) -> None:
            on_response(connection, request, response)
            if "Access-Control-Allow-Origin" in response.headers:
                del response.headers["Access-Control-Allow-Origin"]

        hooks = {"process_request": process_request, "process_response": process_response}
        return serve(handler, **settings | hooks)

    with mock.patch.object(web_server, "serve", guarded_serve):
        yield


def _refusal(headers: Any, private: bool) -> str:
    """Returns why a request is refused, or nothing."""
    host = ",".join(headers.get_all("Host")).lower()
    if private and not _LOOPBACK_HOST.fullmatch(host):
        return "This viewer answers only as localhost. Use an SSH tunnel, or start with --public.\n"
    own = (f"http://{host}", f"https://{host}")
    if any(origin.lower() not in own for origin in headers.get_all("Origin")):
        return "This viewer answers only its own page.\n"
    return ""

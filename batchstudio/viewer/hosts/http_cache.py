"""Makes HTTP responses cheap on a slow link: each is compressed, and a browser fetches it once."""

import gzip
import hashlib
import http
import re

from websockets.datastructures import Headers
from websockets.http11 import Response

# Higher levels take several times as long on meshes, and save only a few percent more.
_GZIP_LEVEL = 3
_REFUSED = re.compile(r"q=0(\.0*)?")


def cacheable(response: Response, asked: Headers) -> Response:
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

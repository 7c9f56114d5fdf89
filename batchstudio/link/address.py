"""Finds, opens and connects to a trainer's Unix socket, by the trainer's name."""

import contextlib
import os
import pathlib
import socket
import urllib.parse
import warnings
from collections.abc import Iterator

import platformdirs

from batchstudio import errors

_SUFFIX = ".sock"
_MAX_NAME_LENGTH = 72
_MAX_ADDRESS_BYTES = 100


def folder() -> pathlib.Path:
    """Returns the folder of this user's sockets, which nobody else can enter."""
    with warnings.catch_warnings(action="ignore"):
        return platformdirs.user_runtime_path("batchstudio", ensure_exists=True)


def file_name(name: str) -> str:
    """Returns the file name of a trainer's socket. Raises `Error` if the name cannot be used."""
    escaped = urllib.parse.quote(name, "", errors="replace") if isinstance(name, str) else ""
    if not 0 < len(escaped) <= _MAX_NAME_LENGTH:
        raise errors.Error(
            f"A trainer's name must be text of 1 to {_MAX_NAME_LENGTH} plain characters, "
            f"not {name!r}."
        )
    return escaped + _SUFFIX


def running() -> dict[str, pathlib.Path]:
    """Returns the sockets of the running trainers by name, and removes those of dead trainers."""
    paths = sorted(folder().glob(f"*{_SUFFIX}"))
    return {urllib.parse.unquote(p.name.removesuffix(_SUFFIX)): p for p in paths if alive(p)}


def alive(path: pathlib.Path) -> bool:
    """Returns whether something listens there. A file that nothing listens on is removed."""
    try:
        connect(path, 1.0).close()
    except ConnectionRefusedError:
        path.unlink(missing_ok=True)
    except OSError:
        # A trainer whose process is suspended has a full queue, but is alive.
        pass
    return path.exists()


def connect(path: pathlib.Path, seconds: float) -> socket.socket:
    with contextlib.ExitStack() as on_error, _short_address(path) as address:
        link = on_error.enter_context(socket.socket(socket.AF_UNIX))
        link.settimeout(seconds)
        link.connect(address)
        on_error.pop_all()
    return link


def listen(path: pathlib.Path) -> socket.socket:
    """Returns a socket that listens at `path`.

    The file appears only once it listens, or a viewer could take it for stale.
    """
    draft = path.with_name(f"{os.getpid()}.draft")
    draft.unlink(missing_ok=True)
    with contextlib.ExitStack() as on_error, _short_address(draft) as address:
        listener = on_error.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(address)
        try:
            draft.chmod(0o600)
            listener.listen()
            os.link(draft, path)
        finally:
            draft.unlink()
        on_error.pop_all()
    return listener


@contextlib.contextmanager
def _short_address(path: pathlib.Path) -> Iterator[str]:
    """Yields a socket address for `path`, even if the path is too long to be an address."""
    if len(os.fsencode(path)) <= _MAX_ADDRESS_BYTES:
        yield str(path)
        return
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/{path.name}"
    finally:
        os.close(descriptor)

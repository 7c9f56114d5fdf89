"""Where a trainer's socket is, by its name."""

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
_LONGEST_NAME, _LONGEST_ADDRESS = 72, 100


def folder() -> pathlib.Path:
    """Returns the folder of this user's sockets, which nobody else can enter."""
    with warnings.catch_warnings(action="ignore"):
        return platformdirs.user_runtime_path("batchstudio", ensure_exists=True)


def file_name(name: object) -> str:
    escaped = urllib.parse.quote(name, "", errors="replace") if isinstance(name, str) else ""
    if not 0 < len(escaped) <= _LONGEST_NAME:
        raise errors.Error(
            f"A trainer's name must be text of 1 to {_LONGEST_NAME} plain characters, not {name!r}."
        )
    return escaped + _SUFFIX


def running() -> dict[str, pathlib.Path]:
    """Returns the sockets of the trainers that are alive, by name, and clears the others away."""
    paths = sorted(folder().glob(f"*{_SUFFIX}"))
    return {urllib.parse.unquote(p.name.removesuffix(_SUFFIX)): p for p in paths if alive(p)}


def alive(path: pathlib.Path) -> bool:
    """Returns whether something listens there. A file that nothing listens on is removed."""
    try:
        connect(path, 1.0).close()
    except ConnectionRefusedError:
        path.unlink(missing_ok=True)
    except OSError:
        # One that is stopped has a full queue.
        pass
    return path.exists()


def connect(path: pathlib.Path, seconds: float) -> socket.socket:
    with contextlib.ExitStack() as failing, _short(path) as address:
        link = failing.enter_context(socket.socket(socket.AF_UNIX))
        link.settimeout(seconds)
        link.connect(address)
        failing.pop_all()
    return link


def listen(path: pathlib.Path) -> socket.socket:
    """The file appears only once it listens, or a viewer could take it for stale."""
    draft = path.with_name(f"{os.getpid()}.draft")
    draft.unlink(missing_ok=True)
    with contextlib.ExitStack() as failing, _short(draft) as address:
        listener = failing.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(address)
        try:
            draft.chmod(0o600)
            listener.listen()
            os.link(draft, path)
        finally:
            draft.unlink()
        failing.pop_all()
    return listener


@contextlib.contextmanager
def _short(path: pathlib.Path) -> Iterator[str]:
    """Yields an address for a path, which may be longer than an address can be."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        yield str(path)
        return
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/{path.name}"
    finally:
        os.close(descriptor)

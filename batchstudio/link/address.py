"""Finds, opens and connects to a trainer's Unix socket, by the trainer's name."""

import contextlib
import fcntl
import functools
import glob
import itertools
import json
import os
import pathlib
import re
import secrets
import socket
import time
import urllib.parse
import warnings
from collections.abc import Iterator, Mapping

import platformdirs

from batchstudio import errors

_SUFFIX = ".sock"
# The file beside a rank's socket that says which job has the name.
_JOB_SUFFIX = ".job"
_CHOOSE_SECONDS = 5.0
_MAX_NAME_LENGTH, _MAX_LENGTH_BEFORE_NUMBER = 72, 60
_MAX_FILE_BYTES = 240
_MAX_ADDRESS_BYTES = 100


def folder() -> pathlib.Path:
    """Returns the folder of this user's sockets, which nobody else can enter."""
    _swallow_fallback_warning()
    return platformdirs.user_runtime_path("batchstudio", ensure_exists=True)


@functools.cache
def _swallow_fallback_warning() -> None:
    """platformdirs warns the first time that it does without `XDG_RUNTIME_DIR`, as in a container.

    This runs only once, because each `catch_warnings` lets a trainer's once-only warnings repeat.
    """
    if not os.environ.get("XDG_RUNTIME_DIR"):
        with warnings.catch_warnings(action="ignore"):
            platformdirs.user_runtime_path("batchstudio", ensure_exists=True)


def file_name(name: str) -> str:
    """Returns the file name of a trainer's socket. Raises `Error` if the name cannot be used."""
    escaped = ""
    if isinstance(name, str) and len(name) <= _MAX_NAME_LENGTH:
        escaped = "".join(
            letter if letter.isalnum() else urllib.parse.quote(letter, "", errors="replace")
            for letter in name
        )
    if not 0 < len(escaped.encode()) <= _MAX_FILE_BYTES:
        raise errors.Error(
            f"A trainer's name must be text of 1 to {_MAX_NAME_LENGTH} letters, not {name!r}."
        )
    return escaped + _SUFFIX


def numbered(name: str) -> Iterator[str]:
    """Yields `name`, `name-2`, `name-3` and so on."""
    yield name
    yield from (f"{name[:_MAX_LENGTH_BEFORE_NUMBER]}-{number}" for number in itertools.count(2))


@contextlib.contextmanager
def choosing_name(name: str, job: str) -> Iterator[Iterator[str]]:
    """Yields the names to try, without a rank. Other trainers wait with their choice meanwhile.

    First comes any that another rank of the same `job` has got. See `mark_job`.
    """
    with open(folder() / "names.lock", "w", encoding="utf-8") as lock:
        deadline = time.monotonic() + _CHOOSE_SECONDS
        # The process that has the lock may be suspended, so the wait is limited.
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.01)
        jobs = dict(_name_and_job(*each) for each in running().items())
        ours = [each for each in jobs if job and jobs[each] == job]
        yield itertools.chain(ours, (each for each in numbered(name) if each not in jobs))


def mark_job(path: pathlib.Path, name: str, job: str) -> None:
    """Notes beside a socket that it is a rank of a job, which has that name."""
    path.with_suffix(_JOB_SUFFIX).write_text(json.dumps([name, job]), encoding="utf-8")


def remove(path: pathlib.Path) -> None:
    path.with_suffix(_JOB_SUFFIX).unlink(missing_ok=True)
    path.unlink(missing_ok=True)


def _name_and_job(name: str, path: pathlib.Path) -> tuple[str, str]:
    with contextlib.suppress(OSError, ValueError):
        jobs_name, job = json.loads(path.with_suffix(_JOB_SUFFIX).read_bytes())
        return jobs_name, job
    return name, ""


def ranks_of(name: str, sockets: Mapping[str, pathlib.Path]) -> dict[str, pathlib.Path]:
    """Returns the socket of that name, or else those of its ranks: `name.0`, `name.1` and so on."""
    if name in sockets:
        return {name: sockets[name]}
    return {each: path for each, path in sockets.items() if without_rank(each) == name}


def without_rank(name: str) -> str:
    return re.sub(r"\.(0|[1-9]\d*)$", "", name)


def rank_files(path: pathlib.Path) -> list[pathlib.Path]:
    """Returns the sockets `x.0.sock`, `x.1.sock` and so on, given the path of `x.sock`."""
    found = (
        path.parent.glob(f"{glob.escape(path.stem)}.*{_SUFFIX}") if path.suffix == _SUFFIX else ()
    )
    return sorted(each for each in found if without_rank(each.stem) == path.stem)


def job_files(path: pathlib.Path) -> list[pathlib.Path]:
    """Returns where the sockets of a job are, given one rank's. JAX's first has no number."""
    unnumbered = path.with_stem(without_rank(path.stem))
    return [unnumbered, *rank_files(unnumbered), *rank_files(path)]


def running() -> dict[str, pathlib.Path]:
    """Returns the sockets of the running trainers by name, and removes those of dead trainers."""
    paths = sorted(folder().glob(f"*{_SUFFIX}"))
    return {urllib.parse.unquote(p.name.removesuffix(_SUFFIX)): p for p in paths if alive(p)}


def alive(path: pathlib.Path) -> bool:
    """Returns whether something listens there. A file that nothing listens on is removed."""
    try:
        connect(path, 1.0).close()
    except ConnectionRefusedError:
        remove(path)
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

    Raises:
        FileExistsError: If another trainer has just taken the name.
    """
    draft = path.with_name(f"{secrets.token_hex(4)}.draft")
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
    # A socket that is about to be bound has a short name, and is reached through its folder.
    exists = path.exists()
    descriptor = os.open(path if exists else path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}" + ("" if exists else f"/{path.name}")
    finally:
        os.close(descriptor)

"""Validates the user's arguments and files. Each function raises `Error` with cause and fix."""

import contextlib
import importlib.util
import numbers
import os
import pathlib
import tempfile
from collections.abc import Iterable, Iterator

import psutil

from batchstudio.base.machine import size_text
from batchstudio.errors import Error, exists, install_command, unknown

# An allocation of up to this size is not checked against the free memory.
_UNCHECKED_BYTES = 64 << 20


def whole_number(name: str, value: object, least: int, most: int = 2**31 - 1) -> int:
    """Returns `value` as an int from `least` to `most`. The error calls it `name`."""
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise Error(f"{name} must be a whole number, {least} or more, not {value!r}.")
    if int(value) > most:
        raise Error(f"{name} can be {most} at most, not {value}.")
    return int(value)


def not_negative(name: str, value: object) -> float:
    """Returns `value` as a finite float that is 0 or more. The error calls it `name`."""
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < float("inf"):
        raise Error(f"{name} must be a finite number, 0 or more, not {value!r}.")
    return float(value)


def positive(name: str, value: object) -> float:
    """Returns `value` as a finite float that is above 0. The error calls it `name`."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < float("inf"):
        raise Error(f"{name} must be a finite number above 0, not {value!r}.")
    return float(value)


def envs_to_record(envs: list[int] | None, total: int | None) -> None:
    """Checks `--envs` against the size of the batch, if that is known."""
    if envs is not None and total is not None and not (envs and max(envs) < total):
        raise Error(f"--envs must name some of the batch's envs, 0 to {total - 1}.")


def names_among(kind: str, names: Iterable[str], known: Iterable[str]) -> tuple[str, ...]:
    """Returns `names` without repeats, and raises if one of them is not in `known`.

    `names` is a list or comma-separated text. `kind` says in the error what they are names of.
    """
    if isinstance(names, str):
        names = [name.strip() for name in names.split(",") if name.strip()]
    names, known = tuple(dict.fromkeys(names)), list(known)
    for name in names:
        if name not in known:
            raise unknown(kind, name, known)
    return names


def require_extra(extra: str, what: str, *modules: str) -> None:
    """Raises unless `modules` are installed. The error says that `what` needs that pip extra."""
    if not all(importlib.util.find_spec(module) for module in modules):
        raise Error(f"{what} needs the {extra} extra. Run: {install_command(extra)}")


def check_file(what: str, path: pathlib.Path) -> None:
    """Raises unless `path` is a file. The error calls it `what`, such as `The model file`."""
    if not os.path.isfile(path):
        cause = "is a folder" if os.path.isdir(path) else "does not exist"
        raise Error(f"{what} {path} {cause}. Check the path.")


def check_writable(path: pathlib.Path) -> None:
    """Raises unless something can be made at `path`, with any folders that are missing above it."""
    folder = next(filter(os.path.exists, path.absolute().parents), path)
    if not folder.is_dir():
        raise Error(f"Cannot write {path}: {folder} is a file. Choose another path.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise Error(f"Cannot write {path}: you may not write in {folder}. Choose another path.")


@contextlib.contextmanager
def replacing(path: pathlib.Path, force: bool) -> Iterator[pathlib.Path]:
    """Yields a path to write a file to. It moves to `path` once the `with` block has succeeded."""
    if path.is_dir() or (os.path.lexists(path) and not force):
        raise exists(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
            yield (draft := pathlib.Path(folder, f"draft{path.suffix}").absolute())
            os.replace(draft, path)
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror or error}.") from error


def check_room(what: str, size: int, fix: str) -> None:
    """Raises if `size` bytes do not fit in the free CPU memory."""
    if size > _UNCHECKED_BYTES:
        free = psutil.virtual_memory().available
        if size > free:
            raise Error(
                f"{what} would take {size_text(size)}, but {size_text(free)} is free. {fix}"
            )

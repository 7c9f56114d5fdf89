"""Checks of the user's arguments and machine. Each raises `Error` with the cause and the fix."""

import importlib.util
import numbers
from collections.abc import Iterable

import psutil

from batchstudio.byte_sizes import size_text
from batchstudio.errors import Error, install_command, unknown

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


def check_room(what: str, size: int, fix: str) -> None:
    """Raises if `size` bytes do not fit in the free CPU memory."""
    if size > _UNCHECKED_BYTES:
        free = psutil.virtual_memory().available
        if size > free:
            raise Error(
                f"{what} would take {size_text(size)}, but {size_text(free)} is free. {fix}"
            )

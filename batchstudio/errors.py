"""The errors that a user can mend, and help in wording them."""

import difflib
import importlib.util
import math
import numbers
from collections.abc import Iterable

import psutil

REPLACING = ", or replace it with --force (in Python, force=True)"


class Error(Exception):
    """Something that the user can mend. The message gives the cause and the fix."""


class NotHeldError(Error, IndexError):
    """A step or an env that the history does not hold."""


def suggestion(name: object, known: Iterable[str]) -> str:
    """Returns a question with the nearest names, whatever their case, or nothing."""
    spelled = {each.lower(): each for each in known}
    near = [repr(spelled[each]) for each in difflib.get_close_matches(str(name).lower(), spelled)]
    return f" Did you mean {' or '.join(near)}?" if near else ""


def unknown(kind: str, name: object, known: Iterable[str]) -> Error:
    """Returns the error for a name that is not on offer, with the nearest ones that are."""
    known = list(known)
    offer = f"Choose from: {', '.join(known)}." if known else "There are none."
    return Error(f"Unknown {kind} {name!r}.{suggestion(name, known)} {offer}")


def exists(path: object) -> Error:
    return Error(f"{path} exists. Choose another name{REPLACING}.")


def describe(error: BaseException) -> str:
    """Returns an exception from someone else's code as text for one of our messages."""
    return f"{type(error).__name__}: {str(error).strip()}"


def whole_number(name: str, value: object, least: int, most: int = 2**31 - 1) -> int:
    """Returns `value` as an int, or refuses it under `name`."""
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise Error(f"{name} must be a whole number, {least} or more, not {value!r}.")
    if int(value) > most:
        raise Error(f"{name} can be {most} at most, not {value}.")
    return int(value)


def not_negative(name: str, value: object) -> float:
    """Returns `value` as a finite float, or refuses it under `name`."""
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < float("inf"):
        raise Error(f"{name} must be a finite number, 0 or more, not {value!r}.")
    return float(value)


def names_among(kind: str, names: Iterable[str], known: Iterable[str]) -> tuple[str, ...]:
    """Returns `names`, a list or comma-separated text, without repeats; refuses an unknown one."""
    if isinstance(names, str):
        names = [name.strip() for name in names.split(",") if name.strip()]
    names, known = tuple(dict.fromkeys(names)), list(known)
    for name in names:
        if name not in known:
            raise unknown(kind, name, known)
    return names


def install_command(extra: str) -> str:
    return f"pip install 'batchstudio[{extra}]'"


def require_extra(extra: str, what: str, *modules: str) -> None:
    """Refuses `what` unless the modules that come with one of our extras are installed."""
    if not all(importlib.util.find_spec(module) for module in modules):
        raise Error(f"{what} needs the {extra} extra. Run: {install_command(extra)}")


def size_text(size: float) -> str:
    """Returns a number of bytes as people write it."""
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = min(int(math.log(max(size, 1), 1024)), len(units) - 1)
    return f"{size / 1024**power:,.{1 if power else 0}f} {units[power]}"


def check_room(what: str, size: int, fix: str) -> None:
    """Refuses to put more on the host than it has memory for."""
    if size > 1 << 26 and size > (free := psutil.virtual_memory().available):
        raise Error(f"{what} would take {size_text(size)}, but {size_text(free)} is free. {fix}")

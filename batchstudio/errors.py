"""The errors that a user can fix, and helpers that write their messages."""

import difflib
import os
from collections.abc import Iterable

REPLACING = ", or replace it with --force (in Python, force=True)"


class Error(Exception):
    """A problem that the user can fix. The message gives the cause and the fix."""

    def __str__(self) -> str:
        return printable(super().__str__())


class NotInHistoryError(Error, IndexError):
    """The step or env that was asked for is not in the history."""


def printable(text: str) -> str:
    """Returns text that can be shown, even if it has a file's name that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def suggestion(name: object, known: Iterable[str]) -> str:
    """Returns " Did you mean ...?" with the nearest names, ignoring case, or "" if none is near."""
    spelled = {each.lower(): each for each in known}
    near = [repr(spelled[each]) for each in difflib.get_close_matches(str(name).lower(), spelled)]
    return f" Did you mean {' or '.join(near)}?" if near else ""


def unknown(kind: str, name: object, known: Iterable[str]) -> Error:
    """Returns the error for a name that is not in `known`. It suggests the nearest ones."""
    known = list(known)
    offer = f"Choose from: {', '.join(known)}." if known else "There are none."
    return Error(f"Unknown {kind} {name!r}.{suggestion(name, known)} {offer}")


def exists(path: str | os.PathLike[str]) -> Error:
    """Returns the error for an output path that already exists."""
    return Error(f"{path} exists. Choose another name{REPLACING}.")


def describe(error: BaseException) -> str:
    """Returns an exception from someone else's code as text for one of our messages."""
    return f"{type(error).__name__}: {str(error).strip()}"


def install_command(extra: str) -> str:
    return f"pip install 'batchstudio[{extra}]'"

"""The errors that a user can mend, and help in wording them."""

import difflib
from collections.abc import Iterable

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


def install_command(extra: str) -> str:
    return f"pip install 'batchstudio[{extra}]'"

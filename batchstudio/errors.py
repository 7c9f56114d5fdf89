"""The errors that a user can fix, and helpers that write messages which are safe to show."""

import contextlib
import difflib
import logging
import os
import pathlib
import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from typing import TextIO

REPLACING = ", or replace it with --force (in Python, force=True)"

# These are the control characters other than a tab and a line's end, the marks that reverse the
# direction of text, and what stands for the bytes of a file's name that are not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Error(Exception):
    """A problem that the user can fix. The message gives the cause and the fix."""

    def __str__(self) -> str:
        return printable(super().__str__())


class NotInHistoryError(Error, IndexError):
    """The step or env that was asked for is not in the history."""


def printable(text: str) -> str:
    r"""Returns text in which whatever a terminal would act on is spelled out, as in `\x1b`.

    Names and tags come from other people's files. So every error, warning, log record and line of
    a command's output passes through here.
    """
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(text: object, file: TextIO | None = None) -> None:
    """Prints text that may have a name in it."""
    print(printable(str(text)), file=file, flush=True)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), None
    if record.exc_info:
        record.exc_text = printable(logging.Formatter().formatException(record.exc_info))
    return True


logging.getLogger("batchstudio").addFilter(_make_printable)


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


def cause_of(error: BaseException) -> str:
    """Like `describe`, but an `Error` has whole sentences already and needs no class name."""
    return str(error) if isinstance(error, Error) else describe(error)


def install_command(extra: str) -> str:
    return f"pip install 'batchstudio[{extra}]'"


@contextlib.contextmanager
def user_errors(who: str, hint: str = "") -> Iterator[None]:
    """Turns an exception in the user's code into an `Error` that names their file and line."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        libraries = (sysconfig.get_path("purelib"), str(pathlib.Path(__file__).parent) + "/")
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames[1:] if not f.filename.startswith(libraries)]
        place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        cause = describe(error).splitlines()[0]
        ending = f".{hint}" if hint else ""
        raise Error(f"{who} failed{place}: {cause}{ending}") from error

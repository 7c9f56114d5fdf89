"""Explains an exception in a function that the user has given."""

import contextlib
import pathlib
import sysconfig
import traceback
from collections.abc import Iterator

from batchstudio import errors


@contextlib.contextmanager
def user_errors(who: str, hint: str = "") -> Iterator[None]:
    """Turns an exception in the user's code into an `Error` that names their file and line."""
    try:
        yield
    except errors.Error:
        raise
    except Exception as error:
        libraries = (sysconfig.get_path("purelib"), str(pathlib.Path(__file__).parent) + "/")
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames[1:] if not f.filename.startswith(libraries)]
        place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        cause = errors.describe(error).splitlines()[0]
        ending = f".{hint}" if hint else ""
        raise errors.Error(f"{who} failed{place}: {cause}{ending}") from error
